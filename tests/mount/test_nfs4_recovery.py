"""NFSv4 leases, server restarts, and a server that asks for patience or makes no sense."""

import contextlib
import errno
import fcntl
import math
import os
import pwd
import time
from concurrent.futures import ThreadPoolExecutor
from fcntl import F_WRLCK, LOCK_EX

import pytest

from lab import ALICE, BOB, Background, listing, make_files, namespaces, run, wait_until
from lab.files import fails_with
from lab.forger import GETATTR, PUTFH, SEQUENCE, cut_before, opaque, with_word, words
from lab.locks import assert_lock_is_lost, is_free, open_file, set_lock

pytestmark = pytest.mark.backends("nfs4")

COMMIT, DELEGRETURN, LOCK, OPEN = 5, 8, 12, 18
READ, READDIR, REMOVE, WRITE = 25, 26, 28, 38
UNSTABLE, FILE_SYNC = 0, 2
READ_DELEGATION, WRITE_DELEGATION = 1, 2
IO, DQUOT, STALE, BAD_COOKIE, DELAY, GRACE, BAD_STATEID = 5, 69, 70, 10003, 10008, 10013, 10025


@pytest.mark.slow
@pytest.mark.own_server(lease=3)
def test_an_idle_mount_keeps_its_lease(share, mount, link):
    def renewals():
        return link.counts()["RENEW"] + link.counts().signatures["nfs4:SEQUENCE"]

    with open_file(mount / "f", "wb") as file:
        fcntl.lockf(file, LOCK_EX)
        wait_until(lambda: renewals() >= 5, "renewals over more than a lease")
        assert not is_free(share.second_mount() / "f")
        file.write(b"kept")
    assert (share / "f").read_text() == "kept"


@pytest.mark.backends("nfs4.0")
@pytest.mark.slow
@pytest.mark.own_server(lease=10, grace=10)
def test_a_write_that_meets_two_restarts_costs_no_lock(share, mount, link):
    def write_under_a_lock():
        with open_file(mount / "f", "wb") as file:
            fcntl.lockf(file, LOCK_EX)
            file.write(b"data")

    def stop():
        share.server.stop()
        time.sleep(1)  # servers tell their lives apart by the second in which they began

    # With no renewals, it is the write that finds out each time.
    with link.hold_call("RENEW", count=None):
        with link.hold_call("WRITE") as write:
            writer = Background(write_under_a_lock)
            write.wait()
            stop()
        with link.hold_call("LOCK") as reclaim:
            share.server.start()
            reclaim.wait()
            write = link.hold_call("WRITE")
        with write:
            write.wait()
            stop()
        share.server.start()
        writer.result()
    assert (share / "f").read_text() == "data"
    assert "lost" not in mount.log()


@pytest.mark.slow
@pytest.mark.own_server(lease=2)
def test_a_lock_lost_with_the_lease_makes_writes_fail(share, mount, link):
    other = share.second_mount()
    (share / "f").write_text("mine")
    with open_file(mount / "f") as file, open_file(mount / "unlocked", "wb") as unlocked:
        fcntl.lockf(file, LOCK_EX)
        with link.stalled(), open_file(other / "f") as theirs:
            # Without forking, whose end would close the files on the stalled mount.
            wait_until(lambda: set_lock(theirs, F_WRLCK, 0, 0), "the lease to end", timeout=90)
            theirs.write(b"ours")
        assert_lock_is_lost(mount, file)
        unlocked.write(b"unharmed")
    assert (share / "unlocked").read_text() == "unharmed"
    assert (share / "f").read_text() == (mount / "f").read_text() == "ours"
    with open_file(mount / "f") as file:
        fcntl.lockf(file, LOCK_EX)
        file.write(b"anew")
    assert (share / "f").read_text() == "anew"


@pytest.mark.slow
@pytest.mark.own_server(lease=10)
def test_a_shorter_lease_after_a_restart_is_kept(lab, share, link, forger):
    def renewals():
        return link.counts()["RENEW"] + link.counts().signatures["nfs4:SEQUENCE"]

    def lengthen_the_lease(reply):
        # The last attributes: lease, whether case is ignored, largest read and largest write.
        if reply[-24:-16] != words(10, 0):
            return reply
        lengthened.append(reply)
        return reply[:-24] + words(3000) + reply[-20:]

    lengthened = []
    forger.edit_reply = lengthen_the_lease
    mount = lab.mount(share.source_through(forger), share.options)
    forger.edit_reply = lambda reply: reply
    assert lengthened
    share.server.restart()
    (mount / "f").touch()
    link.reset()
    wait_until(lambda: renewals() >= 2, "renewals at the new pace")


@pytest.mark.parametrize("status", [DELAY, GRACE])
def test_a_call_is_repeated_while_the_server_asks_for_patience(share, forger, forged, status):
    (share / "victim").touch()
    refused = forger.fail(words(REMOVE) + opaque(b"victim"), status, count=3)
    (forged / "victim").unlink()
    assert len(refused) == 3 and listing(share) == []


@pytest.mark.own_server(lease=5, grace=5)
@pytest.mark.slow
def test_a_delegation_that_comes_with_a_reclaim_is_returned(share, forger, forged):
    """Linux's server adds one by itself, whose stateid then comes before the forged one."""
    stateid, calls, opens = words(1) + b"a delegation", [], []

    def delegate(reply):
        if words(PUTFH, 0, OPEN, 0) not in reply or not reply.endswith(words(0)):
            return reply
        opens.append(reply[:-4] + words(READ_DELEGATION) + stateid + words(1, 0, 0, 0, 0))
        return opens[-1]

    def returns_one(call):
        grants = [words(kind) + call[-16:] for kind in (READ_DELEGATION, WRITE_DELEGATION)]
        was_granted = any(grant in reply for grant in grants for reply in opens)
        return was_granted and call[:-16].endswith(words(DELEGRETURN))

    (share / "f").touch()
    with open_file(forged / "f"):
        forger.edit_reply = delegate
        forger.edit_call = lambda call: calls.append(call) or call
        share.server.restart()
        wait_until(lambda: any(map(returns_one, calls)), "its return")


@pytest.mark.backends("nfs4.1", "nfs4.2")
def test_a_lost_session_costs_no_lock(share, link, forger, forged):
    def spoil_session_id(call):
        if not cut_before(call, words(WRITE)):
            return call
        forger.edit_call = lambda call: call
        at = call.index(words(4, SEQUENCE)) + 8
        return call[:at] + bytes(16) + call[at + 16 :]

    with open_file(forged / "f", "wb") as file:
        fcntl.lockf(file, LOCK_EX)
        link.reset()
        forger.edit_call = spoil_session_id
        file.write(b"data")
        os.fsync(file.fileno())
        assert link.counts()["CREATE_SESSION"] == 1
        assert not is_free(share.second_mount() / "f")
    assert (share / "f").read_text() == "data"


def test_short_reads_and_writes_are_completed(share, link, forger, forged):
    data = os.urandom(3000)

    def shorten(call):
        if call[-32:-28] == words(READ):
            return call[:-4] + words(1001)
        return call.replace(opaque(data), opaque(data[:1001]))

    (share / "old").write_bytes(data)
    forger.edit_call = shorten
    (forged / "new").write_bytes((forged / "old").read_bytes())
    assert (share / "new").read_bytes() == data
    assert link.counts()["read"] >= 3 and link.counts()["write"] == 2


def test_a_changed_verifier_has_the_data_written_again(share, forger, forged):
    data = os.urandom(3000)

    def lose_the_data(call):
        return call.replace(words(FILE_SYNC) + opaque(data), words(UNSTABLE) + opaque(bytes(3000)))

    def change_the_verifier(reply):
        before, found, after = reply.partition(words(PUTFH, 0, COMMIT, 0))
        if not found:
            return reply
        forger.edit_call = lambda call: call
        return before + found + b"restart!" + after[8:]

    forger.edit_call, forger.edit_reply = lose_the_data, change_the_verifier
    (forged / "f").write_bytes(data)
    assert (share / "f").read_bytes() == data


def test_an_exceeded_quota_is_reported_by_close(forger, forged):
    with fails_with(errno.EDQUOT), open_file(forged / "f", "wb") as file:
        forger.fail(words(WRITE), DQUOT)
        file.write(b"data")


def test_a_rejected_cookie_does_not_spoil_a_listing(share, forger, forged):
    names = make_files(share, 7000)
    refused = []

    def spoil_next_page(reply):
        if len(reply) > 100000:
            refused.append(forger.fail(words(READDIR), BAD_COOKIE))
        return reply

    forger.edit_reply = spoil_next_page
    assert sorted(os.listdir(forged)) == sorted(names)
    assert len(refused[0]) == 1


@pytest.mark.parametrize("name", [b"a/b", b"a\0b", b"", b"x" * 256])
def test_an_impossible_name_fails_the_listing(share, forger, forged, name):
    (share / "marker").touch()
    forger.edit_reply = lambda reply: reply.replace(opaque(b"marker"), opaque(name))
    with fails_with(errno.EIO):
        os.listdir(forged)


def test_damaged_replies_give_errors_and_no_crash(share, forger, forged):
    (share / "d").mkdir()
    (share / "d/f").write_text("data")
    os.symlink("d", share / "link")
    for place in range(4, 200, 12):

        def damage(reply):
            at = len(reply) - place
            # Past the header and SEQUENCE, and not in the calls that set up the client.
            if at < 100 or len(reply) < 200:
                return reply
            return reply[:at] + words(0x7FFFFFF0) + reply[at + 4 :]

        forger.edit_reply = damage
        for use in (os.listdir, lambda path: (path / "f").read_bytes(), os.statvfs):
            with contextlib.suppress(OSError):
                use(forged / "link")
    forger.edit_reply = lambda reply: reply
    (forged / "new").write_text("works")
    assert (share / "new").read_text() == "works"


def test_a_revoked_stateid_loses_the_lock_but_not_an_unlocked_file(share, forger, forged):
    with open_file(forged / "plain", "wb") as plain, open_file(forged / "f", "wb") as file:
        fcntl.lockf(file, LOCK_EX)
        attempts = 2  # after the first, the server is asked what is gone
        refused = forger.fail(words(WRITE), BAD_STATEID, attempts)
        plain.write(b"data")
        os.fsync(plain.fileno())
        assert len(refused) == attempts
        forger.fail(words(WRITE), BAD_STATEID, attempts)
        assert_lock_is_lost(forged, file)
    assert ((share / "plain").read_text(), (share / "f").read_text()) == ("data", "")
    other = share.second_mount()
    wait_until(lambda: is_free(other / "f"))


@pytest.mark.parametrize("status", [BAD_STATEID, STALE])
def test_a_write_outlives_the_release_of_its_stateid(share, link, forger, forged, status):
    """nfs-ganesha says STALE for the moment in which it frees the lock's state."""
    refusals = []

    def refuse_with_the_status(reply):
        if not reply.endswith(words(WRITE, BAD_STATEID)):
            return reply
        refusals.append(reply)
        return with_word(reply, 24, status)[:-4] + words(status)

    def is_released():
        calls = link.calls("RELEASE_LOCKOWNER") + link.calls("FREE_STATEID")
        return any(call.answered < math.inf for call in calls)

    forger.edit_reply = refuse_with_the_status
    with open_file(forged / "f", "wb") as file, ThreadPoolExecutor() as pool:
        fcntl.lockf(file, LOCK_EX)
        with link.hold_call("LOCKU") as unlock, link.hold_call("WRITE") as write:
            unlocking = pool.submit(fcntl.lockf, file, fcntl.LOCK_UN)
            unlock.wait()
            writing = pool.submit(lambda: (file.write(b"data"), os.fsync(file.fileno())))
            write.wait()
            unlock.release()
            wait_until(is_released, "the stateid to be released")
        unlocking.result()
        writing.result()
    assert len(refusals) == 1 and (share / "f").read_text() == "data"


def test_a_stale_file_still_fails_a_write(share, forger, forged):
    with open_file(forged / "f", "wb") as file:
        fcntl.lockf(file, LOCK_EX)
        refused = forger.fail(words(WRITE), STALE, count=2)
        with fails_with(errno.ESTALE):
            file.write(b"data")
            os.fsync(file.fileno())
        assert len(refused) == 1


def test_a_stale_file_that_is_read_without_state_is_not_asked_again(lab, share, forger):
    (share / "f").write_text("data")
    mount = lab.mount(share.source_through(forger), f"{share.options},nocto,actimeo=600")
    assert (mount / "f").read_text() == "data"
    with open(os.open(mount / "f", os.O_WRONLY), "wb"), open_file(mount / "f", "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        refused = forger.fail(words(READ), STALE, count=100)
        with fails_with(errno.ESTALE):
            file.read(4)
    assert 1 <= len(refused) <= 2  # the kernel tries a page twice


def test_a_lock_granted_on_an_open_that_was_given_up_is_asked_for_again(
    share, link, forger, forged
):
    (share / "f").write_text("data")
    with open_file(forged / "f") as file, ThreadPoolExecutor() as pool:
        with link.hold_reply("LOCK") as held:
            locking = pool.submit(fcntl.lockf, file, LOCK_EX)
            held.wait()
            forger.fail(words(READ), BAD_STATEID, 2)
            assert file.read() == b"data"
        locking.result()
        assert link.counts()["LOCK"] > 1
        assert not is_free(share.second_mount() / "f")


@pytest.mark.parametrize("status", [DELAY, IO])
def test_an_append_under_a_lock_never_goes_by_the_old_size(share, forger, forged, status):
    def withhold_the_size(reply):
        before, found, after = reply.partition(words(PUTFH, 0, LOCK, 0))
        if not found:
            return reply
        forger.fail(words(GETATTR, 2), status)
        stateid, rest = after[:16], after[16:]
        if not rest:
            return reply
        return before[:24] + words(status) + before[28:] + found + stateid + words(GETATTR, status)

    (share / "f").write_text("first ")
    theirs = share.second_mount() / "f"
    with open_file(forged / "f", "ab") as file:
        with open_file(theirs, "ab") as other:
            other.write(b"second ")
        forger.edit_reply = withhold_the_size
        fcntl.lockf(file, LOCK_EX)
        if status == IO:
            with fails_with(errno.EIO):
                file.write(b"misplaced")
        file.write(b"third")
    assert (share / "f").read_text() == "first second third"


def spell_owners(forger, names):
    """Makes a server that uses numbers seem to use names of the same length."""

    def edit(reply):
        for number, name in names.items():
            reply = reply.replace(opaque(b"%d" % number), opaque(name))
        return reply

    forger.edit_reply = edit


def test_owners_that_come_as_names_are_mapped(share, forger, forged):
    spell_owners(forger, {1000000001: b"alice@x.test", 1000000002: b"bob@x.test"})
    for name in ("looked-up", "listed"):
        (share / name).mkdir()
        (share / name / "f").touch()
    os.chown(share / "looked-up/f", 1000000001, 0)
    os.chown(share / "listed/f", 1000000002, 1000000001)
    assert os.stat(forged / "looked-up/f").st_uid == ALICE.uid
    (listed,) = [entry.stat() for entry in os.scandir(forged / "listed")]
    assert (listed.st_uid, listed.st_gid) == (BOB.uid, ALICE.gid)


def test_an_unknown_owner_shows_as_nobody(share, forger, forged):
    spell_owners(forger, {1000000001: b"who@x.test"})
    (share / "f").touch()
    os.chown(share / "f", 1000000001, 0)
    assert os.stat(forged / "f").st_uid == 65534
    forged.wait_for_log('"who@x.test" is not known')


@pytest.mark.own_server(domain="x.test")
def test_owners_go_as_names_to_a_server_that_refuses_numbers(share, forger, forged):
    sent = []

    def refuse_numbers(call):
        sent.append(call)
        return call.replace(opaque(b"%d" % BOB.uid), opaque(b"wrong"))

    (forged / "f").touch()
    forger.edit_call = refuse_numbers
    os.chown(forged / "f", BOB.uid, ALICE.gid)
    assert any(opaque(b"bob@x.test") + opaque(b"alice@x.test") in call for call in sent)
    for top in (share, forged):
        assert (os.stat(top / "f").st_uid, os.stat(top / "f").st_gid) == (BOB.uid, ALICE.gid)


def test_owners_are_mapped_as_idmapd_conf_says(lab, share, forger):
    if run("pkg-config", "--modversion", "libnfsidmap").stdout.startswith("0."):
        pytest.skip("this libnfsidmap has no static owners, and no Nobody-User")
    conf = lab.directory() / "idmapd.conf"
    conf.write_text(
        "[General]\nDomain = x.test\n[Mapping]\nNobody-User = daemon\n"
        "[Translation]\nMethod = static,nsswitch\n[Static]\nrob@y.test = bob\n"
    )
    names = {1000000001: b"alice@x.test", 1000000002: b"rob@y.test", 1000000003: b"alice@y.test"}
    spell_owners(forger, names)
    for number in names:
        (share / str(number)).touch()
        os.chown(share / str(number), number, 0)
    namespaces.mount(conf, "/etc/idmapd.conf", flags=namespaces.MS_BIND)
    try:
        mount = lab.mount(share.source_through(forger), share.options)
        owners = [os.stat(mount / str(number)).st_uid for number in names]
    finally:
        namespaces.unmount("/etc/idmapd.conf")
    assert owners == [ALICE.uid, BOB.uid, pwd.getpwnam("daemon").pw_uid]
