"""Which connections the daemon makes, from where and to where, and what it sends when it leaves."""

import os
from pathlib import Path

import pytest

from lab import listing, make_files, namespaces, run, wait_until
from lab.scripted import NFS, Unframed
from lab.scripted_files import EXIST

pytestmark = pytest.mark.backends("nfs")


@pytest.mark.backends("nfs3")
@pytest.mark.parametrize("options", ["", "noresvport"])
def test_a_servers_cache_of_replies_recognises_a_second_copy(lab, backend, scripted, options):
    """Without that cache, a mkdir whose reply was lost must fail with EEXIST."""
    replies = {}

    def remember(call):
        key = call.xid, call.port
        if replies:
            return replies.get(key, call.fail(EXIST))
        replies[key] = call.answer()
        call.hang_up()
        return Unframed()

    mount = lab.mount(scripted.source, f"vers=3,{options}")
    scripted.script("MKDIR", remember)
    (mount / "d").mkdir()
    assert len(scripted.seen("MKDIR")) == 2
    scripted.behave()
    (mount / "e").mkdir()
    calls = [call for call in scripted.calls if call.program == NFS]
    assert len({call.xid for call in calls}) == len(calls) - 1


@pytest.mark.backends("nfs3")
def test_a_check_before_a_second_copy_is_a_call_of_its_own(lab, backend, scripted):
    def lose(call):
        call.hang_up()
        return Unframed()

    scripted.add("f")
    mount = lab.mount(scripted.source, "vers=3")
    scripted.script("REMOVE", lose, times=1)
    (mount / "f").unlink()
    first, check, second = [c for c in scripted.calls if c.procedure in ("LOOKUP", "REMOVE")][-3:]
    assert check.procedure == "LOOKUP" and first.xid == second.xid != check.xid


def test_single_connection_carries_everything(share, link):
    (share / "d").mkdir()
    make_files(share / "d", 100)
    mount = share.mount("single_connection")
    (mount / "big").write_bytes(bytes(3 << 20))
    assert (share.second_mount() / "big").stat().st_size == 3 << 20
    run("rm", "-r", mount / "d")
    assert listing(share) == ["big"]
    assert len({call.connection for call in link.calls()}) == 1


def test_rsize_bounds_every_reply(share, link):
    names = make_files(share, 1000)
    mount = share.mount("rsize=8192")
    before = link.traffic().bytes_to_client
    assert sorted(listing(mount)) == sorted(names)
    assert link.traffic().bytes_to_client - before < link.counts().total * (8192 + 512)


@pytest.fixture
def hosts(lab):
    """The machine's hosts file, which the test may rewrite."""
    path = lab.directory() / "hosts"
    path.touch()
    namespaces.mount(path, "/etc/hosts", flags=namespaces.MS_BIND)
    yield path
    namespaces.unmount(Path("/etc/hosts"), namespaces.MNT_DETACH)


def test_a_server_that_fails_over_is_followed_by_its_name(lab, share, link, hosts):
    hosts.write_text(f"{link.address} filer.test\n")
    mount = lab.mount(f"filer.test:{share.served_as}", share.options)
    successor = share.new_link()
    with open(mount / "f", "wb", buffering=0) as file:
        hosts.write_text(f"{successor.address} filer.test\n")
        link.refuse()
        link.cut()
        file.write(b"data")
    assert (share / "f").read_text() == "data" and successor.counts()["write"] == 1
    assert f"has moved to {successor.address}" in mount.log()


@pytest.mark.backends("nfs3")
def test_another_address_of_the_same_name_is_not_taken_for_the_server(lab, backend, hosts):
    server, stranger = lab.scripted_server(), lab.scripted_server()
    hosts.write_text(f"{server.address} filer.test\n")
    mount = lab.mount("filer.test:/export", "vers=3,soft,timeo=10,retrans=0")
    hosts.write_text(f"{stranger.address} filer.test\n{server.address} filer.test\n")
    server.close()
    with pytest.raises(OSError):
        os.mkdir(mount / "d")
    assert stranger.calls == []


@pytest.mark.backends("nfs3")
def test_the_server_hears_that_the_mount_is_gone(share, mount, link):
    assert mount.unmount() == 0
    assert link.counts().signatures["mount:UMNT"] == 1


@pytest.mark.backends("nfs3")
def test_unmounting_does_not_wait_for_a_silent_mount_service(share, mount, link):
    with link.hold_call("UMNT") as held:
        namespaces.unmount(mount.path)
        held.wait()
        wait_until(lambda: mount.process.poll() is not None, "the daemon to end")
    assert mount.wait() == 0
