"""Kerberos when things go wrong: expiry, restarts, changed bytes and the sequence window."""

import errno
import fcntl
import mmap
import os
import signal

import pytest

from lab import ALICE, BOB, Background, at_once, listing, make_files, make_tree, run, run_as
from lab import wait_until
from lab.control import briskctl, status
from lab.files import error_of, fails_with
from lab.locks import is_free, open_file

pytestmark = pytest.mark.kerberos
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")
LIFETIME = 8  # of which at least six seconds can be used
LARGEST_WINDOW = 128  # Linux's


@pytest.fixture
def open_share(share):
    share.path.chmod(0o777)
    return share


def open_as(user, path, flags=os.O_RDWR | os.O_CREAT):
    """A descriptor of ours, whose I/O goes with that user's ticket."""
    os.seteuid(user.uid)
    try:
        return os.open(path, flags, 0o666)
    finally:
        os.seteuid(0)


def holds(path, data):
    return path.read_bytes() == data


@pytest.mark.parametrize("kind", ["FILE", "KEYRING"])
@pytest.mark.backends("nfs4.2")
@pytest.mark.slow
def test_an_expired_ticket_gives_ekeyexpired_until_kinit(open_share, realm, kind):
    realm.use_cache(kind)
    mount = open_share.mount("sec=krb5p")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    run_as(ALICE, (mount / "f").write_text, "text")
    assert run_as(ALICE, listing, mount) == ["f"]
    realm.wait_until_expired(end, for_servers=False)

    for attempt in [(os.listdir, mount), ((mount / "f").read_text,), (os.unlink, mount / "f")]:
        assert run_as(ALICE, error_of, *attempt) == errno.EKEYEXPIRED
    assert mount.log().count("the ticket has expired; run kinit") == 1
    realm.kinit(ALICE)
    assert run_as(ALICE, (mount / "f").read_text) == "text"


@one_of_each_protocol
@pytest.mark.slow
def test_a_ticket_that_is_renewed_in_time_interrupts_nothing(open_share, realm):
    mount = open_share.mount("sec=krb5i")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    file = open_as(ALICE, mount / "f")
    realm.kinit(ALICE)
    written = []

    def write_more():
        written.append(b"%d\n" % len(written))
        os.write(file, written[-1])
        os.fsync(file)
        return clock.done()

    clock = Background(realm.wait_until_expired, end, False)
    wait_until(write_more)
    os.close(file)
    assert holds(open_share / "f", b"".join(written))
    assert "cannot use Kerberos" not in mount.log()


@one_of_each_protocol
def test_expiry_in_the_middle_of_a_write_loses_nothing(lab, open_share, link, realm):
    share, data = open_share, os.urandom(2**20)
    mount = share.mount("sec=krb5i")
    realm.kinit(BOB)
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    kept, closed, mapped = (open_as(ALICE, mount / name) for name in ("kept", "closed", "mapped"))
    os.ftruncate(mapped, 4096)
    pages = mmap.mmap(mapped, 4096)
    pages[:] = data[:4096]
    with link.hold_call("write", count=None) as held:
        for file in (kept, closed):
            assert os.write(file, data) == len(data)
        held.wait()
        realm.wait_until_expired(end, for_servers=False)
        link.stall()
    link.cut()
    link.resume()

    for attempt in [(os.write, kept, b"more"), (os.fsync, kept), (os.close, closed)]:
        assert error_of(*attempt) == errno.EKEYEXPIRED
    assert error_of(pages.flush) == errno.EKEYEXPIRED
    sync = briskctl(lab, "sync", mount, check=False)
    assert sync.returncode != 0 and "kept" in sync.stderr and "closed" in sync.stderr
    assert not holds(share / "kept", data) and not holds(share / "closed", data)
    run("sh", "-c", f"echo text >{mount}/other && sync {mount}", user=BOB)

    realm.kinit(ALICE)
    os.write(kept, b"more")
    os.fsync(kept)
    assert holds(share / "kept", data + b"more")
    briskctl(lab, "sync", mount)
    assert holds(share / "closed", data) and holds(share / "mapped", data[:4096])
    pages.close()
    os.close(kept)
    os.close(mapped)
    assert "lost" not in mount.log()


@one_of_each_protocol
@pytest.mark.slow
def test_data_that_could_not_be_committed_survives_a_restart(lab, backend, realm):
    share = lab.share(backend, server=lab.own_server(kerberos=realm))
    share.path.chmod(0o777)
    mount, data = share.mount("sec=krb5"), os.urandom(2**20)
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    file = open_as(ALICE, mount / "f")
    with share.link.drop_call("commit", count=None) as dropped:
        os.write(file, data)
        dropped.wait()
        realm.wait_until_expired(end, for_servers=False)
        share.server.stop()
    os.truncate(share / "f", 0)
    share.server.start()

    assert error_of(os.fsync, file) == errno.EKEYEXPIRED
    realm.kinit(ALICE)
    os.close(file)
    assert holds(share / "f", data)


@pytest.mark.backends("nfs4.1")
@pytest.mark.slow
def test_one_users_held_data_leaves_room_for_others(open_share, link, realm):
    share, piece = open_share, os.urandom(200_000)
    mount = share.mount("sec=krb5")
    end = realm.kinit(ALICE, lifetime=2 * LIFETIME)
    files = [open_as(ALICE, mount / f"f{number}") for number in range(280)]
    with link.drop_call("write", count=None):
        for file in files:
            os.write(file, piece)
        realm.wait_until_expired(end, for_servers=False)
    link.cut()
    (mount / "large").write_bytes(piece * 50)

    realm.kinit(ALICE)
    for file in files:
        os.close(file)
    assert all(holds(share / f"f{number}", piece) for number in range(280))


@pytest.mark.backends("nfs4.2")
@pytest.mark.slow
def test_a_users_own_mount_outlasts_their_ticket(open_share, link, realm):
    share = open_share
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    mount = share.mount("sec=krb5", user=ALICE)

    def write_and_close():
        with fails_with(errno.EKEYEXPIRED):
            (mount / "f").write_text("text")

    with link.drop_call("write") as dropped:
        writer = Background(write_and_close, user=ALICE)
        dropped.wait()
    realm.wait_until_expired(end, for_servers=False)
    link.cut()
    writer.result()

    mount.process.send_signal(signal.SIGTERM)
    mount.wait_for_log("finishing the work that is left")
    realm.kinit(ALICE)
    assert mount.wait() == 0
    assert holds(share / "f", b"text")


@pytest.mark.backends("nfs4.0", "nfs4.1")
@pytest.mark.slow
def test_a_lock_is_given_back_after_its_ticket_has_ended(open_share, realm):
    (open_share / "f").touch()
    (open_share / "f").chmod(0o666)
    mount, other = open_share.mount("sec=krb5"), open_share.second_mount("sec=krb5")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    file = open_as(ALICE, mount / "f")
    fcntl.flock(file, fcntl.LOCK_EX)
    realm.wait_until_expired(end, for_servers=False)
    assert not is_free(other / "f", fcntl.flock)
    os.close(file)
    wait_until(lambda: is_free(other / "f", fcntl.flock), "the lock to be free")


@one_of_each_protocol
def test_expiry_in_the_middle_of_a_bulk_delete_is_told(lab, open_share, link, realm):
    share = open_share
    make_files(share / "d", 300)
    (share / "d").chmod(0o777)
    mount = share.mount("sec=krb5i")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    with link.drop_call("removal", skip=100, count=None) as dropped:
        rm = Background(lambda: run("rm", "-r", mount / "d", user=ALICE, check=False))
        dropped.wait(10)
        realm.wait_until_expired(end, for_servers=False)
    link.cut()

    assert rm.result().returncode == 1
    assert len(listing(share / "d")) == 200
    assert status(lab, mount)["deletes"]["late_failures"] >= 10
    assert "Key has expired" in mount.log()
    realm.kinit(ALICE)
    assert run_as(ALICE, listing, mount / "d") == listing(share / "d")
    run("rm", "-r", mount / "d", user=ALICE)
    assert listing(share) == []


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
