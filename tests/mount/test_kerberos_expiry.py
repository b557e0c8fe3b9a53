"""Tickets that end in the middle of work: what is kept, what is told, and who has to wait."""

import errno
import fcntl
import mmap
import os
import signal

import pytest

from lab import ALICE, BOB, Background, Directory, listing, make_files, run, run_as, wait_until
from lab.control import briskctl, status
from lab.files import error_of, fails_with, holds, open_as
from lab.kerberos import LIFETIME
from lab.locks import is_free, open_file

pytestmark = pytest.mark.kerberos
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")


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


@pytest.mark.slow
@pytest.mark.backends("nfs4.0", "nfs4.1")
def test_a_users_own_mount_gives_a_lock_back_after_kinit(open_share, realm):
    (open_share / "f").touch()
    (open_share / "f").chmod(0o666)
    other = open_share.second_mount("sec=krb5")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    mount = open_share.mount("sec=krb5", user=ALICE)

    def hold_lock_past_the_end():
        with open_file(mount / "f") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            realm.wait_until_expired(end, for_servers=False)
            assert error_of(fcntl.lockf, file, fcntl.LOCK_UN) == errno.EKEYEXPIRED

    run_as(ALICE, hold_lock_past_the_end)
    mount.wait_for_log("the ticket has expired")
    realm.kinit(ALICE)
    wait_until(lambda: is_free(other / "f", fcntl.flock), "the lock to be free")
    assert "lost" not in mount.log()


@pytest.mark.slow
@pytest.mark.backends("nfs3")
def test_an_open_directory_is_not_read_again_with_anothers_ticket(share, realm):
    mount = share.mount("sec=krb5")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    with Directory(mount), Directory(mount) as alices:
        os.close(alices.fd)
        alices.fd = open_as(ALICE, mount, os.O_RDONLY)
        realm.wait_until_expired(end, for_servers=False)
        assert error_of(alices.entries) == errno.EKEYEXPIRED


@pytest.mark.slow
@pytest.mark.backends("nfs4.1")
def test_calls_that_wait_for_a_silent_kdc_leave_the_windows_to_others(open_share, link, realm):
    share, data = open_share, os.urandom(8 * 2**20)
    make_files(share / "a", 300)
    make_files(share / "b", 100)
    run("chmod", "-R", "a+rwX", share)
    mount = share.mount("sec=krb5")
    realm.kinit(BOB)
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    run_as(ALICE, listing, mount)
    realm.kinit(ALICE)
    with realm.hold_requests(ALICE):
        with link.drop_call("write", count=None) as writes:
            with link.drop_call("removal", skip=50, count=None) as removals:
                writer = Background(error_of, (mount / "kept").write_bytes, data, user=ALICE)
                writes.wait()
                rm = Background(lambda: run("rm", "-r", mount / "a", user=ALICE, check=False))
                removals.wait()
                realm.wait_until_expired(end, for_servers=False)
        link.cut()
        run("rm", "-r", mount / "b", user=BOB)
        run_as(BOB, (mount / "large").write_bytes, data)
    assert rm.result().returncode == 1 and writer.result() in (None, errno.EKEYEXPIRED)
    wait_until(lambda: briskctl(share.lab, "sync", mount, check=False).returncode == 0, "the KDC")
    kept = (share / "kept").read_bytes()
    assert kept and data.startswith(kept) and holds(share / "large", data)
