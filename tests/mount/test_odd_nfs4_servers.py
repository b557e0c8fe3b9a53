"""NFSv4 servers that use the freedom which the RFCs give them, played by the forger."""

import errno
import fcntl
import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from lab import Background, MountError, listing, make_files, run, wait_until
from lab.files import error_of, fails_with
from lab.forger import NVERIFY, PUTFH, RENEW, SEQUENCE, VERIFY
from lab.forger import cut_before, operations_start, with_word, word_at, words
from lab.locks import assert_lock_is_lost, is_free, lock_byte_as_another_process
from lab.locks import open_file, set_lock

pytestmark = pytest.mark.backends("nfs4")
with_sessions = pytest.mark.backends("nfs4.1", "nfs4.2")

CLOSE, COMMIT, DELEGRETURN, LOCK, OPEN, READ, SETATTR, WRITE = 4, 5, 8, 12, 18, 25, 34, 38
PUTROOTFH, SETCLIENTID, EXCHANGE_ID = 24, 35, 42
CREATE_SESSION, FREE_STATEID, TEST_STATEID = 43, 45, 55
ALLOCATE, COPY, DEALLOCATE, SEEK, CLONE = 59, 60, 62, 69, 71
PERM, NOSPC, NOTSUPP, STALE_CLIENTID, BAD_STATEID = 1, 28, 10004, 10022, 10025
NXIO, ADMIN_REVOKED, ATTRNOTSUPP = 6, 10047, 10032
HIGHEST, TARGET, FLAGS = 68, 72, 76  # places in a reply that begins with SEQUENCE
ADMIN_STATE_REVOKED = 0x20


def has_sequence(reply):
    return reply[36:44] == words(SEQUENCE, 0)


def calls_with(forger, operation):
    """Each one from that operation's arguments on."""
    found = ((call, cut_before(call, words(operation))) for call in list(forger.calls))
    return [call[len(before) + 4 :] for call, before in found if before]


def remove_all(directory, names):
    for name in names:
        os.unlink(directory / name)


def fill_the_slots(share, link, mount, count):
    """Has that many calls waiting at once, as far as there are slots, and gives the most."""
    names = [f"{len(listing(share))}-{number}/f" for number in range(count)]
    for name in names:
        (share / name).parent.mkdir()
        (share / name).touch()
    run("ls", "-lR", mount)
    link.reset()
    link.set_round_trip(ms=100)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda name: os.unlink(mount / name), names))
    link.set_round_trip(ms=0)
    return link.most_in_flight("removal")


def test_an_exclusive_create_succeeds_where_attributes_cannot_be_set(share, forger, forged):
    refused = forger.fail(words(SETATTR), PERM, count=None)
    descriptor = os.open(forged / "f", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o640)
    os.write(descriptor, b"data")
    os.close(descriptor)
    assert (share / "f").read_text() == "data" and refused
    if share.backend != "nfs4.0":
        assert (share / "f").stat().st_mode & 0o777 == 0o640


@pytest.mark.backends("nfs4.0")
def test_a_refused_mode_does_not_leave_the_verifier_in_the_times(share, forger, forged):
    forger.fail(words(SETATTR), PERM)
    os.close(os.open(forged / "f", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o640))
    assert abs((share / "f").stat().st_mtime - time.time()) < 600


@pytest.mark.backends("nfs4.0")
def test_a_removal_that_loses_a_race_with_its_own_first_copy(share, link, forger):
    remove, stale = 28, 70
    (share / "f").touch()
    mount = share.lab.mount(share.source_through(forger), f"{share.options},timeo=1,retrans=1")
    os.stat(mount / "f")
    lost = forger.fail(words(remove), stale, skip=1, count=None)
    forge = forger.edit_reply

    def remove_and_forge(reply):
        if reply[:4] in lost:
            (share / "f").unlink(missing_ok=True)
        return forge(reply)

    forger.edit_reply = remove_and_forge
    with link.drop_call("removal"):
        os.unlink(mount / "f")
    assert lost and listing(share) == []


@with_sessions
def test_fewer_slots_are_used_and_claimed_when_the_server_asks(share, link, forger, forged):
    forger.edit_reply = lambda reply: with_word(reply, TARGET, 3) if has_sequence(reply) else reply
    os.statvfs(forged)
    forger.calls.clear()
    assert fill_the_slots(share, link, forged, 12) == 4
    assert {word_at(call, 24) for call in calls_with(forger, SEQUENCE)} == {3}
    assert calls_with(forger, CREATE_SESSION) == []
    forger.behave()
    assert fill_the_slots(share, link, forged, 12) > 4


@with_sessions
def test_a_slot_that_the_server_took_back_is_not_used_again(share, link, forger, forged):
    forger.edit_reply = lambda reply: with_word(reply, HIGHEST, 3) if has_sequence(reply) else reply
    os.statvfs(forged)
    forger.behave()
    session = calls_with(forger, SEQUENCE)[-1][:16]
    forger.calls.clear()
    assert fill_the_slots(share, link, forged, 12) > 4
    assert max(word_at(c, 20) for c in calls_with(forger, SEQUENCE) if c[:16] == session) == 3


@with_sessions
@pytest.mark.slow
def test_idle_sessions_are_given_back(share, link, mount):
    fill_the_slots(share, link, mount, 200)
    made = link.counts()["CREATE_SESSION"]
    assert made > 0
    wait_until(lambda: link.counts()["DESTROY_SESSION"] == made, "them to be destroyed")
    assert listing(mount / "0-0") == []


@with_sessions
def test_a_server_that_allows_one_session_is_asked_for_another_once(share, link, forger, forged):
    refused = forger.fail(words(CREATE_SESSION), STALE_CLIENTID, count=None)
    with open_file(forged / "locked", "wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        fill_the_slots(share, link, forged, 150)
        assert len(refused) == 1 and link.counts()["EXCHANGE_ID"] == 0
        file.write(b"kept")


@with_sessions
@pytest.mark.parametrize("counted", [True, False])
def test_a_session_can_be_made_after_one_was_refused(share, link, forger, forged, counted):
    """The RFC has a refusal use its sequence number up, and some servers do not count it."""

    def refuse_afterwards(reply):
        if reply[36:44] != words(CREATE_SESSION, 0):
            return reply
        return with_word(reply[:44], 24, NOSPC)[:-4] + words(NOSPC)

    def lose_the_session(call):
        forger.behave()
        return with_word(call, operations_start(call) + 4, 0xDEAD)

    with open_file(forged / "locked", "wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        if counted:
            forger.edit_reply = refuse_afterwards
        else:
            forger.fail(words(CREATE_SESSION), NOSPC)
        forger.calls.clear()
        fill_the_slots(share, link, forged, 150)
        forger.edit_call = lose_the_session
        file.write(b"kept")
        os.fsync(file.fileno())
    first, *later = [word_at(call, 8) for call in calls_with(forger, CREATE_SESSION)]
    assert later == ([first + 1] if counted else [first + 1, first])


def allow_operations(forger, most):
    def edit_reply(reply):
        return with_word(reply, 84, most) if reply[36:44] == words(CREATE_SESSION, 0) else reply

    forger.edit_reply = edit_reply


@with_sessions
def test_no_call_has_more_operations_than_the_server_allows(lab, share, link, forger):
    allow_operations(forger, 7)
    mount = lab.mount(share.source_through(forger), share.options)
    (mount / "d").mkdir()
    (mount / "f").write_text("data")
    os.link(mount / "f", mount / "d/link")
    os.rename(mount / "f", mount / "d/g")
    assert (mount / "d/g").stat().st_nlink == 2
    assert (listing(mount), sorted(listing(mount / "d"))) == (["d"], ["g", "link"])
    assert max(word_at(call, operations_start(call) - 4) for call in forger.calls) == 7


@with_sessions
def test_a_server_that_allows_too_few_is_spoken_to_in_4_0(lab, share, forger):
    allow_operations(forger, 6)
    lab.mount(share.source_through(forger), "vers=4").wait_for_log(r"\(nfs4\.0\)")
    with pytest.raises(MountError, match="takes 6 operations"):
        lab.mount(share.source_through(forger), share.options)


@pytest.fixture(params=[NOTSUPP, ATTRNOTSUPP])
def without_verify(request, forger, forged):
    return forger.fail((words(VERIFY), words(NVERIFY)), request.param, count=None)


def test_removals_work_without_verify(lab, share, forged, without_verify):
    (share / "d").mkdir()
    make_files(share / "d", 100)
    run("rm", "-r", forged / "d")
    assert listing(share) == [] and len(without_verify) == 1


def test_without_verify_a_removal_still_spares_what_took_the_name(
    lab, share, link, forged, without_verify
):
    names = make_files(share, 40)
    (share / "d").mkdir()
    run("ls", "-l", forged)
    (share / "d").rmdir()
    (share / "d").write_text("a file now")
    assert error_of(os.rmdir, forged / "d") == errno.ENOTDIR

    with link.hold_call("LOOKUP", name=names[-1]) as held:
        Background(remove_all, forged, names).result()
        held.wait()
        (share / "next").write_text("new")
        os.rename(share / "next", share / names[-1])
    assert run(lab.briskctl, "sync", forged, check=False).returncode != 0
    assert sorted(listing(share)) == sorted(["d", names[-1]])


def test_without_verify_a_lost_call_is_made_up_for(share, link, forged, without_verify):
    for name in "abc":
        (share / name).write_text("data")
    changes = {
        "removal": lambda: os.unlink(forged / "a"),
        "rename": lambda: os.rename(forged / "b", forged / "d"),
        "setattr": lambda: os.truncate(forged / "c", 1),
    }
    for selector, change in changes.items():
        os.listdir(forged)
        lost = link.drop_call(selector, cut=True)
        change()
        assert lost.caught == 1
    assert {path.name: path.read_text() for path in share.path.iterdir()} == {"c": "d", "d": "data"}


def test_an_early_delete_spares_a_file_whose_size_and_mtime_hide_a_write(lab, share, link):
    names = make_files(share, 40, content=b"old")
    victim = share / names[-1]
    os.utime(victim, (1, 1))
    made = victim.stat().st_ctime_ns
    mount = share.mount()
    with link.hold_call("removal", name=victim.name) as held:
        Background(remove_all, mount, names).result()
        held.wait()
        wait_until(lambda: time.time_ns() > made + 20e6)
        victim.write_text("new")
        os.utime(victim, (1, 1))
    assert run(lab.briskctl, "sync", mount, check=False).returncode != 0
    assert victim.read_text() == "new"


@pytest.mark.parametrize("mode", ["rb", "xb"])
def test_a_delegation_that_comes_with_an_open_is_returned(share, forger, forged, mode):
    stateid = words(1) + b"a delegation"

    def delegate(reply):
        before, found, _ = reply.partition(words(PUTFH, 0, OPEN, 0))
        if not found:
            return reply
        bitmap = len(before) + len(found) + 40
        at = bitmap + 4 + 4 * word_at(reply, bitmap)
        return reply[:at] + words(1) + stateid + words(0, 0, 0, 0, 0) + reply[at + 4 :]

    if mode == "rb":
        (share / "f").touch()
    forger.edit_reply = delegate
    with open_file(forged / "f", mode):
        wait_until(lambda: calls_with(forger, DELEGRETURN) == [stateid], "its return")


def lock_two_bytes(forger, loser, keeper, lock_byte=lock_byte_as_another_process):
    """Gives what identifies the first lock's stateid."""
    granted = []

    def note(reply):
        granted.append(reply.partition(words(PUTFH, 0, LOCK, 0))[2][4:16])
        return reply

    forger.edit_reply = note
    lock_byte(loser, 0)
    lock_byte(keeper, 1)
    return next(filter(None, granted))


def assert_only_the_first_is_lost(share, forged, loser, keeper):
    forged.wait_for_log("lock.*lost")
    keeper.write(b"kept")
    os.fsync(keeper.fileno())
    assert not is_free(share.second_mount() / "f", fcntl.lockf, fcntl.LOCK_EX, 1, 1)
    assert_lock_is_lost(forged, loser)
    error_of(keeper.close)  # every open of a file hears of data that was dropped
    assert (share / "f").read_text() == "kept"


@with_sessions
def test_a_revocation_costs_only_the_lock_that_was_revoked(share, forger, forged):
    def announce(reply):
        if not has_sequence(reply) or calls_with(forger, FREE_STATEID):
            return reply
        call = next(call for call in forger.calls if call[:4] == reply[:4])
        if cut_before(call, words(TEST_STATEID)) and call.endswith(revoked):
            reply = reply[:-4] + words(ADMIN_REVOKED)
        return with_word(reply, FLAGS, ADMIN_STATE_REVOKED)

    (share / "f").touch()
    with open_file(forged / "other", "wb") as other:
        with open_file(forged / "f") as loser, open_file(forged / "f") as keeper:
            fcntl.lockf(other, fcntl.LOCK_EX)
            revoked = lock_two_bytes(forger, loser, keeper)
            forger.edit_reply = announce
            (forged / "unrelated").mkdir()
            assert_only_the_first_is_lost(share, forged, loser, keeper)
        assert calls_with(forger, FREE_STATEID)[0].endswith(revoked)
        other.write(b"unharmed")


def test_a_write_names_its_lock_so_that_the_server_can_refuse_it(share, forger, forged):
    (share / "f").touch()
    with open_file(forged / "f") as loser, open_file(forged / "f") as keeper:
        revoked = lock_two_bytes(forger, loser, keeper)
        markers = tuple(words(WRITE, seqid) + revoked for seqid in (0, 1))
        forger.fail(markers, ADMIN_REVOKED, count=None)
        with fails_with(errno.EIO):
            loser.write(b"late")
            os.fsync(loser.fileno())
        error_of(os.fsync, keeper.fileno())
        assert_only_the_first_is_lost(share, forged, loser, keeper)


def test_a_process_that_has_lost_a_lock_writes_through_none_of_its_files(share, forger, forged):
    def lock_byte(file, start):
        set_lock(file, fcntl.F_WRLCK, start, 1, fcntl.F_OFD_SETLK if start else fcntl.F_SETLK)

    (share / "f").write_text("mine")
    with open_file(forged / "f") as first, open_file(forged / "f") as second:
        revoked = lock_two_bytes(forger, first, second, lock_byte)
        forger.fail(tuple(words(WRITE, n) + revoked for n in (0, 1)), ADMIN_REVOKED, count=None)
        assert error_of(lambda: (first.write(b"late"), os.fsync(first.fileno()))) == errno.EIO
        error_of(os.fsync, second.fileno())
        assert_lock_is_lost(forged, second)
        error_of(first.close)
    assert (share / "f").read_text() == "mine"


def test_a_read_that_locks_keep_overtaking_gets_through(share, forger, forged):
    def overtake(call):
        """On 4.0 the second copy holds up the locks, so this does not wait for them."""
        if cut_before(call, words(READ)):
            wait([pool.submit(lambda: [set_lock(file, kind, 9, 1) for kind in kinds])], 0.2)
        return call

    kinds = (fcntl.F_WRLCK, fcntl.F_UNLCK)
    (share / "f").write_bytes(b"x" * 4096)
    with open(os.open(forged / "f", os.O_RDWR | os.O_DIRECT), "r+b", buffering=0) as file:
        set_lock(file, fcntl.F_RDLCK, 0, 1)
        with ThreadPoolExecutor(1) as pool:
            forger.edit_call = overtake
            assert os.preadv(file.fileno(), [mmap.mmap(-1, 4096)], 0) == 4096
            forger.behave()
    assert len(calls_with(forger, READ)) <= 2


@with_sessions
def test_a_revocation_of_nothing_that_we_hold_is_looked_into_once(forger, forged):
    with open_file(forged / "f", "wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        forger.edit_reply = lambda reply: (
            with_word(reply, FLAGS, ADMIN_STATE_REVOKED) if has_sequence(reply) else reply
        )
        for number in range(20):
            (forged / str(number)).mkdir()
        forger.behave()
        file.write(b"unharmed")
    assert 2 <= len(calls_with(forger, TEST_STATEID)) < 20


@with_sessions
def test_an_open_that_is_found_revoked_at_its_close_is_freed(forger, forged):
    forger.fail(words(CLOSE), ADMIN_REVOKED)
    (forged / "f").write_text("mine")
    wait_until(lambda: calls_with(forger, FREE_STATEID), "FREE_STATEID")


@with_sessions
def test_slots_come_back_after_the_server_has_shrunk_a_session(share, link, forger, forged):
    def offer(highest):
        forger.edit_reply = lambda reply: (
            with_word(with_word(reply, HIGHEST, highest), TARGET, highest)
            if has_sequence(reply)
            else reply
        )

    offer(0)
    os.statvfs(forged)
    assert fill_the_slots(share, link, forged, 12) == 1
    offer(7)
    assert fill_the_slots(share, link, forged, 12) > 1


@pytest.mark.backends("nfs4.2")
def test_a_server_that_says_nxio_to_every_seek_does_not_hide_the_data(share, forger, forged):
    with open_file(share / "from", "wb") as file:
        file.write(b"data")
        file.truncate(1 << 20)
    forger.fail(words(SEEK), NXIO, count=None)
    with open_file(forged / "from", "rb") as file:
        assert os.lseek(file.fileno(), 0, os.SEEK_DATA) == 0
    assert calls_with(forger, SEEK)


@with_sessions
def test_a_revocation_that_cannot_be_traced_costs_every_lock(share, forger, forged):
    (share / "f").write_text("mine")
    with open_file(forged / "f") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        forger.fail(words(TEST_STATEID), NOTSUPP, count=None)
        refuse = forger.edit_reply

        def announce(reply):
            forger.edit_reply = refuse
            return with_word(reply, FLAGS, ADMIN_STATE_REVOKED)

        forger.edit_reply = announce
        (forged / "unrelated").mkdir()
        assert_lock_is_lost(forged, file)
    assert (share / "f").read_text() == "mine"


@pytest.mark.backends("nfs4.0")
@pytest.mark.parametrize("may_open_for_writing", [True, False])
def test_a_write_under_a_shared_lock_cannot_outlive_the_lease(
    share, forger, forged, may_open_for_writing
):
    """Even after the server has dropped the open, which is all that the lock then restores."""
    (share / "f").write_text("mine")
    with open_file(forged / "f") as file:
        forger.fail(words(READ), BAD_STATEID, 2)
        assert file.read() == b"mine"
        forger.fail(words(OPEN), PERM, count=0 if may_open_for_writing else 1)
        fcntl.lockf(file, fcntl.LOCK_SH)
        file.write(b"!")
        os.fsync(file.fileno())
        write = next(call for call in forger.calls if cut_before(call, words(WRITE)))
        names_state = calls_with(forger, WRITE)[0][:16] != bytes(16)
        renews = cut_before(write, words(RENEW)) is not None
        assert (names_state, renews) == (may_open_for_writing, not may_open_for_writing)


@pytest.mark.backends("nfs4.2")
def test_a_server_without_the_new_operations_gives_the_usual_answers(share, forger, forged):
    data = os.urandom(5000)
    (share / "f").write_bytes(data)
    operations = tuple(map(words, [ALLOCATE, DEALLOCATE, SEEK, CLONE, COPY]))
    refused = forger.fail(operations, NOTSUPP, count=None)
    for name in ("first", "second"):
        with open_file(forged / "f") as source, open_file(forged / name, "wb") as target:
            assert os.lseek(source.fileno(), 0, os.SEEK_HOLE) == len(data)
            assert os.copy_file_range(source.fileno(), target.fileno(), 9999, 0) == len(data)
        assert (share / name).read_bytes() == data
    assert [word_at(call, 0) for call in refused.values()] == [SEEK, CLONE, COPY]
    refusal = run("fallocate", "-l", "1M", forged / "f", check=False)
    assert "not supported" in refusal.stderr and (share / "f").read_bytes() == data


def copy_by_hand(share, forger, verifiers):
    """The server seems to have COPY. It gives the next pair of verifiers, and no attributes."""
    refused = forger.fail((words(CLONE), words(COPY)), NOTSUPP, count=None)
    refuse = forger.edit_reply

    def edit_reply(reply):
        reply = refuse(reply)
        if not reply.endswith(words(COPY, NOTSUPP)):
            return reply
        data = (share / "from").read_bytes()
        (share / "to").write_bytes(data)
        written, committed = verifiers.pop(0)
        reply = with_word(with_word(reply[:-4], 24, 0), 32, word_at(reply, 32) + 1)
        return reply + words(0, 0, 0, len(data), 0, 0, written, 1, 1, COMMIT, 0, 0, committed)

    forger.edit_reply = edit_reply
    return refused


@pytest.mark.backends("nfs4.2")
@pytest.mark.parametrize("losses", [0, 1, 3])
def test_a_copy_that_a_restart_may_have_lost_is_made_again(share, link, forger, forged, losses):
    (share / "from").write_text("data")
    verifiers = [(1, 2)] * losses + [(2, 2)]
    copy_by_hand(share, forger, verifiers)
    with open_file(forged / "from") as source, open_file(forged / "to", "wb") as target:
        error = error_of(os.copy_file_range, source.fileno(), target.fileno(), 4)
    assert (error, len(verifiers)) == ((errno.EIO, 1) if losses == 3 else (None, 0))
    assert (forged / "to").read_text() == "data" and link.counts()["write"] == 0


@pytest.mark.timeout(15)
def test_a_client_that_is_turned_away_on_its_way_to_the_export_fails_the_mount(lab, share, forger):
    calls = tuple(map(words, (SETCLIENTID, EXCHANGE_ID, PUTROOTFH)))
    refused = forger.fail(calls, STALE_CLIENTID, count=100, skip=1)
    with pytest.raises(MountError):
        lab.mount(share.source_through(forger), share.options)
    assert next(iter(refused.values())).startswith(words(PUTROOTFH))
