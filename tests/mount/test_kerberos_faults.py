"""Kerberos when things go wrong: restarts, changed bytes and the sequence window."""

import errno
import fcntl
import os

import pytest

from lab import ALICE, BOB, Background, at_once, listing, make_files, make_tree, run, run_as
from lab import wait_until
from lab.files import error_of, fails_with, holds, open_as
from lab.kerberos import LIFETIME
from lab.locks import is_free, open_file

pytestmark = pytest.mark.kerberos
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")
LARGEST_WINDOW = 128  # Linux's


@pytest.mark.own_server
def test_contexts_are_made_again_after_a_restart(open_share, realm):
    share, data = open_share, os.urandom(3 * 2**20)
    make_files(share / "d", 300)
    realm.kinit(ALICE)
    mount = share.mount("sec=krb5i")
    run("rm", "-r", mount / "d")
    with share.link.hold_call("write", skip=1) as held:
        writer = Background((mount / "f").write_bytes, data, user=ALICE)
        held.wait()
        tickets = realm.log().count("TGS_REQ")
        share.server.restart()

    writer.result()
    assert holds(share / "f", data)
    assert listing(mount) == run_as(ALICE, listing, mount) == ["f"]
    assert realm.log().count("TGS_REQ") == tickets
    assert "cannot use Kerberos" not in mount.log()


@pytest.mark.backends("nfs4.1")
@pytest.mark.own_server(lease=3, grace=3)
@pytest.mark.slow
def test_a_lock_is_reclaimed_with_its_users_ticket(open_share, realm):
    realm.kinit(ALICE)
    mount, other = open_share.mount("sec=krb5i"), open_share.second_mount("sec=krb5i")
    with open_file(open_as(ALICE, mount / "f")) as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        open_share.server.restart()
        file.write(b"text")
        os.fsync(file.fileno())
        assert not is_free(other / "f")
    assert "lost" not in mount.log()


@pytest.mark.backends("nfs4.0", "nfs4.1")
@pytest.mark.own_server(lease=10, grace=10)  # the shortest that Linux's server allows
@pytest.mark.slow
def test_one_users_silent_kdc_costs_nobody_a_lock_after_a_restart(open_share, realm):
    mount, other = open_share.mount("sec=krb5i"), open_share.second_mount("sec=krb5i")
    realm.kinit(ALICE)
    hers = open_as(ALICE, mount / "f")  # it waits for the end of the first grace period
    end = realm.kinit(BOB, lifetime=LIFETIME)
    with open_file(hers) as file, open_file(open_as(BOB, mount / "his")):
        fcntl.lockf(file, fcntl.LOCK_EX)
        realm.wait_until_expired(end, for_servers=False)
        realm.kinit(BOB)
        with realm.hold_requests(BOB) as held:
            open_share.server.restart()
            file.write(b"text")
            os.fsync(file.fileno())
            held.wait()
            assert not is_free(other / "f")
    assert holds(open_share / "f", b"text")


@one_of_each_protocol
def test_a_call_that_many_overtake_stays_inside_the_sequence_window(share, link):
    count = 3 * LARGEST_WINDOW
    make_files(share / "d", count)
    mount = share.mount("sec=krb5i")
    with link.hold_call("removal", skip=20) as held:
        rm = Background(run, "rm", "-r", mount / "d")
        held.wait()
        wait_until(lambda: link.counts()["removal"] >= count, "the other removals")
    rm.result()
    assert listing(share) == []
    assert len([call for call in link.calls("removal") if call.name != "d"]) == count


@one_of_each_protocol
def test_the_sequence_window_does_not_cap_what_is_in_flight(share, link):
    files = [f"d{number}/f0000000" for number in range(LARGEST_WINDOW + 20)]
    make_tree(share.path, 1, len(files), 1)
    mount = share.mount("sec=krb5i")
    with link.hold_reply("removal", count=None) as held:
        callers = Background(at_once, os.unlink, [mount / file for file in files])
        held.wait(len(files))
    callers.result()
    assert not any((share / file).exists() for file in files)


@one_of_each_protocol
@pytest.mark.parametrize("flavour", ["krb5i", "krb5p"])
def test_a_changed_byte_is_never_taken_for_data(share, tap, flavour):
    data = os.urandom(50_000)
    (share / "old").write_bytes(data)
    mount = tap.mount(f"sec={flavour}")
    with tap.spoil_call(larger_than=len(data)) as call:
        (mount / "new").write_bytes(data)
    with tap.spoil_reply(larger_than=len(data)) as reply:
        assert holds(mount / "old", data)
    assert holds(share / "new", data)
    assert call.caught == reply.caught == 1
    assert "has failed its Kerberos check" in mount.log()


@one_of_each_protocol
def test_bytes_that_keep_being_changed_end_in_an_error(share, tap):
    data = os.urandom(50_000)
    (share / "old").write_bytes(data)
    mount = tap.mount("sec=krb5i")
    with tap.spoil_reply(containing=data[100:120], count=None), fails_with(errno.EIO):
        (mount / "old").read_bytes()
    with tap.spoil_call(containing=data[100:120], count=None):
        # Linux's server blames the credential for it.
        assert error_of((mount / "new").write_bytes, data) in (errno.EIO, errno.EACCES)
        assert holds(share / "new", b"")
    assert holds(mount / "old", data)


@one_of_each_protocol
def test_a_changed_verifier_is_noticed_under_plain_krb5(share, tap):
    mount = tap.mount("sec=krb5")
    with tap.spoil_call(containing=b"first", part="verifier") as call:
        (mount / "first").mkdir()
    connections = share.link.traffic().connections
    with tap.spoil_reply(part="verifier") as reply:
        (mount / "second").mkdir()
    assert call.caught == reply.caught == 1
    assert share.link.traffic().connections > connections
    assert listing(share) == ["first", "second"]

    with tap.spoil_call(part="verifier", count=None):
        assert error_of(os.mkdir, mount / "third") == errno.EACCES
    assert "the server refuses calls" in mount.log()
    (mount / "third").mkdir()


@pytest.mark.backends("nfs4.1")
def test_a_lock_call_that_is_turned_away_costs_no_other_lock(share, tap):
    mount = tap.mount("sec=krb5")
    with open_file(mount / "f", "wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, 0)
        with tap.spoil_call(part="verifier", count=None), fails_with(errno.EACCES):
            fcntl.lockf(file, fcntl.LOCK_EX, 1, 5)
        file.write(b"text")
    assert holds(share / "f", b"text") and "lost" not in mount.log()


@one_of_each_protocol
@pytest.mark.slow
def test_a_silent_server_is_not_taken_to_refuse_the_ticket(open_share, realm):
    realm.kinit(ALICE)
    mount = open_share.mount("sec=krb5,soft,timeo=10,retrans=1")
    run_as(ALICE, listing, mount)
    with open_share.link.stalled():
        errors = [run_as(ALICE, error_of, os.mkdir, mount / name) for name in "abc"]
    assert errors == [errno.EIO] * 3
    assert "cannot use Kerberos" not in mount.log()
