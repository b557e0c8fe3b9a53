"""Which version a mount takes, and that the choice never changes which directory it gets."""

import os

import pytest

from lab import MountError, wait_until
from lab.control import status
from lab.forger import LOOKUP, opaque, words
from lab.server import MOUNT_PORT, NFS_PORT, PORTMAP_PORT

pytestmark = pytest.mark.backends("nfs4.2")


def protocol_of(lab, mount):
    return status(lab, mount)["server"]["protocol"]


@pytest.fixture
def both(lab, share, forger):
    """A source whose NFSv4 goes through the forger, and whose NFSv3 does too, unchanged."""
    lab.link(share.server, forger.address, ports=[PORTMAP_PORT, MOUNT_PORT])
    return share.source_through(forger)


@pytest.mark.parametrize("options", ["", "vers=4", "noatime,nolock"])
def test_the_newest_version_is_taken(lab, share, options):
    assert protocol_of(lab, lab.mount(share.source, options)) == "nfs4.2"


@pytest.mark.parametrize("minor", [0, 1])
def test_an_older_server_gets_the_newest_that_it_has(lab, share, forger, minor):
    forger.speak_up_to(minor)
    assert protocol_of(lab, lab.mount(share.source_through(forger))) == f"nfs4.{minor}"
    with pytest.raises(MountError) as refusal:
        lab.mount(share.source_through(forger), f"vers=4.{minor + 1}")
    assert f"does not speak NFSv4.{minor + 1}" in refusal.value.log


def test_mountport_asks_for_nfs3_first(lab, share):
    assert protocol_of(lab, lab.mount(share.source, f"mountport={MOUNT_PORT}")) == "nfs3"
    only_four = share.source_through(share.new_link(ports=[NFS_PORT]))
    assert protocol_of(lab, lab.mount(only_four, f"mountport={MOUNT_PORT}")) == "nfs4.2"


@pytest.mark.parametrize("over_nfs4", ["twin", "none"])
def test_a_path_that_nfs4_takes_elsewhere_is_mounted_with_nfs3(lab, share, forger, both, over_nfs4):
    for name in ("data", "twin"):
        (share / name / f"in-{name}").mkdir(parents=True)
    lookup = words(LOOKUP) + opaque(b"data")
    forger.edit_call = lambda call: call.replace(lookup, lookup[:-4] + over_nfs4.encode())
    mount = lab.mount(f"{both}/data")
    assert os.listdir(mount) == ["in-data"] and protocol_of(lab, mount) == "nfs3"
    assert ("may be another directory" in mount.log()) == (over_nfs4 == "twin")
    if over_nfs4 == "twin":
        assert os.listdir(lab.mount(f"{both}/data", "vers=4")) == ["in-twin"]


def test_owners_that_nfs4_would_show_as_nobody_keep_nfs3(lab, share, forger, both):
    os.chown(share, 1000000001, 0)
    forger.edit_reply = lambda reply: reply.replace(opaque(b"1000000001"), opaque(b"who@x.test"))
    mount = lab.mount(both)
    assert os.stat(mount).st_uid == 1000000001 and "another owner" in mount.log()


def test_a_directory_that_changes_between_the_two_looks_is_the_same(lab, share, link):
    with link.hold_call("MNT") as held:
        mount = lab.mount(share.source, wait=False)
        held.wait()
        before = os.stat(share).st_ctime_ns
        wait_until(lambda: os.utime(share) or os.stat(share).st_ctime_ns != before)
    mount.wait_until_mounted()
    assert protocol_of(lab, mount) == "nfs4.2"
