"""fcntl() and flock() locks, within one mount and between two."""

import contextlib
import errno
import fcntl
import os
import random
import signal
import sqlite3
import struct
from fcntl import F_RDLCK, F_UNLCK, F_WRLCK, LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN

import pytest

from lab import ALICE, Background, run, run_as, wait_until
from lab.locks import FLOCK, is_free, open_file, set_lock

both_kinds = pytest.mark.parametrize("take", [fcntl.lockf, fcntl.flock], ids=["fcntl", "flock"])


@pytest.fixture
def paths(share):
    """One file, as two mounts see it."""
    (share / "f").write_text("0")
    return share.mount() / "f", share.second_mount() / "f"


def lock_and_read(path, take):
    with open_file(path) as file:
        take(file, LOCK_EX)
        return file.read()


def waiting_for(function, *arguments):
    waiter = Background(function, *arguments)
    assert not waiter.done(within=0.2)
    return waiter


@both_kinds
def test_a_lock_keeps_out_other_processes_on_both_mounts(paths, take):
    with open_file(paths[0]) as file:
        take(file, LOCK_EX)
        assert [is_free(path, take, LOCK_SH) for path in paths] == [False, False]
        take(file, LOCK_SH)
        assert [is_free(path, take, LOCK_SH) for path in paths] == [True, True]
        assert [is_free(path, take, LOCK_EX) for path in paths] == [False, False]
        take(file, LOCK_UN)
        assert [is_free(path, take, LOCK_EX) for path in paths] == [True, True]


@both_kinds
def test_closing_releases_the_lock(paths, take):
    lock_and_read(paths[0], take)
    wait_until(lambda: is_free(paths[1], take))


@both_kinds
def test_a_killed_process_leaves_no_lock(paths, take):
    def hold():
        file = open_file(paths[0])
        take(file, LOCK_EX)
        signal.pause()

    holder = Background(hold)
    wait_until(lambda: not is_free(paths[1], take))
    holder.kill()
    wait_until(lambda: is_free(paths[1], take))


def test_a_process_owns_its_ranges_through_all_its_descriptors(paths):
    with open_file(paths[0], "rb") as reader, open_file(paths[0]) as writer:
        fcntl.lockf(reader, LOCK_SH | LOCK_NB)
        fcntl.lockf(writer, LOCK_EX | LOCK_NB)
        assert not is_free(paths[1], how=LOCK_SH)
        reader.close()
        assert is_free(paths[1])


def test_flock_belongs_to_the_open_file(paths):
    with open_file(paths[0]) as first, open_file(paths[0]) as second:
        fcntl.flock(first, LOCK_EX)
        with pytest.raises(BlockingIOError):
            fcntl.flock(second, LOCK_EX | LOCK_NB)
        second.close()
        os.close(os.dup(first.fileno()))
        assert not is_free(paths[1], fcntl.flock)


@pytest.mark.parametrize("mode, how", [("rb", LOCK_EX), ("ab", LOCK_SH)])
def test_flock_takes_either_kind_on_any_descriptor(paths, mode, how):
    with open_file(paths[0], mode) as file:
        fcntl.flock(file, how)
        assert not is_free(paths[1], fcntl.flock)


def test_an_open_file_description_lock_ends_with_its_file(paths):
    with open_file(paths[0]) as first, open_file(paths[0]) as second:
        assert set_lock(first, F_WRLCK, 0, 0, fcntl.F_OFD_SETLK)
        assert not set_lock(second, F_WRLCK, 0, 0, fcntl.F_OFD_SETLK)
        second.close()
        assert not is_free(paths[1])
    wait_until(lambda: is_free(paths[1]))


@pytest.mark.parametrize("length", [5, 0])
def test_getlk_describes_the_lock_in_the_way(tests_see_shared_locks, paths, length):
    def ask(file, start):
        answer = fcntl.fcntl(file, fcntl.F_GETLK, struct.pack(FLOCK, F_WRLCK, 0, start, 1, 0))
        kind, _, start, length, _ = struct.unpack(FLOCK, answer)
        return (kind, start, length) if kind != F_UNLCK else None

    with open_file(paths[0]) as mine, open_file(paths[1]) as theirs:
        assert set_lock(mine, F_RDLCK, 1 << 40, length)
        assert ask(theirs, (1 << 40) + 2) == (F_RDLCK, 1 << 40, length)
        assert ask(theirs, 0) is None
        assert ask(mine, (1 << 40) + 2) is None


@pytest.mark.parametrize("seed", range(2))
def test_random_ranges_conflict_as_on_a_plain_file(lab, paths, seed):
    generator = random.Random(seed)
    plain = lab.directory() / "f"
    plain.touch()
    with contextlib.ExitStack() as stack:
        owners = [
            [stack.enter_context(open_file(each)) for each in (path, plain)]
            for path in (*paths, paths[0])
        ]
        for step in range(200):
            kind = generator.choice([F_RDLCK, F_RDLCK, F_WRLCK, F_UNLCK, F_UNLCK])
            # No lock reaches to the end: nfs-ganesha 4.3 does not merge or downgrade those.
            length = generator.randrange(0 if kind == F_UNLCK else 1, 8)
            lock = kind, generator.randrange(30), length, fcntl.F_OFD_SETLK
            mounted, expected = generator.choice(owners)
            assert set_lock(mounted, *lock) == set_lock(expected, *lock), (step, lock)


@both_kinds
def test_a_waiter_gets_the_lock_and_what_was_written_under_it(paths, take):
    with open_file(paths[0]) as file:
        take(file, LOCK_EX)
        waiter = waiting_for(lock_and_read, paths[1], take)
        file.write(b"written")
        take(file, LOCK_UN)
        assert waiter.result() == b"written"


@both_kinds
def test_locking_drops_what_was_cached(paths, take):
    with open_file(paths[0]) as file:
        for text in (b"1", b"2", b"longer"):
            os.pread(file.fileno(), 100, 0)
            paths[1].write_bytes(text)
            take(file, LOCK_EX)
            assert os.pread(file.fileno(), 100, 0) == text
            take(file, LOCK_UN)


@both_kinds
def test_a_signal_ends_a_wait_and_leaves_no_lock(paths, take):
    def interrupt(*_):
        raise InterruptedError

    def wait_then_look():
        signal.signal(signal.SIGALRM, interrupt)
        with open_file(paths[1]) as file:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(InterruptedError):
                take(file, LOCK_EX)
            os.write(interrupted, b"!")
            wait_until(lambda: is_free(paths[0], take))

    heard, interrupted = os.pipe()
    with open_file(paths[0]) as held, open(heard, "rb", 0) as pipe:
        take(held, LOCK_EX)
        waiter = Background(wait_then_look)
        os.close(interrupted)
        pipe.read(1)
        take(held, LOCK_UN)
        waiter.result()


@both_kinds
def test_a_waiter_can_be_killed(paths, take):
    with open_file(paths[0]) as file:
        take(file, LOCK_EX)
        waiting_for(lock_and_read, paths[1], take).kill()
        take(file, LOCK_UN)
        assert is_free(paths[0], take)


@both_kinds
def test_a_lock_shows_what_the_last_holder_added_after_a_write_here(paths, take):
    with open_file(paths[0]) as here, open_file(paths[1]) as there:
        for size in range(1, 7):
            file = there if size % 2 else here
            take(file, LOCK_EX)
            assert os.pread(file.fileno(), 100, 0) == b"0" * size
            os.pwrite(file.fileno(), b"0", size)
            take(file, LOCK_UN)


@both_kinds
def test_two_mounts_count_without_losing_an_update(share, paths, take):
    def count(path):
        with open_file(path) as file:
            for _ in range(25):
                take(file, LOCK_EX)
                value = int(os.pread(file.fileno(), 100, 0))
                os.pwrite(file.fileno(), b"%d" % (value + 1), 0)
                take(file, LOCK_UN)

    for counter in [Background(count, path) for path in paths * 2]:
        counter.result()
    assert (share / "f").read_text() == "100"


def test_two_mounts_write_one_sqlite_database(share):
    def connect(top):
        return contextlib.closing(sqlite3.connect(top / "db", timeout=50, isolation_level=None))

    def write(top):
        with connect(top) as database:
            for _ in range(15):
                database.execute("BEGIN IMMEDIATE")
                database.execute("INSERT INTO t SELECT count(*), randomblob(3000) FROM t")
                database.execute("COMMIT")

    mounts = share.mount(), share.second_mount()
    with connect(mounts[0]) as database:
        database.execute("CREATE TABLE t (number, filler)")
    for writer in [Background(write, mount) for mount in mounts]:
        writer.result()
    with connect(share) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert [number for number, in database.execute("SELECT number FROM t")] == [*range(30)]


def test_a_user_can_lock_a_file_that_they_may_only_read(paths):
    def lock():
        with open_file(paths[0], "rb") as file:
            fcntl.lockf(file, LOCK_SH)
            assert set_lock(theirs, F_WRLCK, 0, 0) is False

    with open_file(paths[1]) as theirs:
        run_as(ALICE, lock)


@both_kinds
def test_a_file_can_be_locked_after_a_rename_or_an_unlink(mount, take):
    (mount / "f").touch()
    with open_file(mount / "f", "rb") as file:
        os.rename(mount / "f", mount / "g")
        os.link(mount / "g", mount / "h")
        os.unlink(mount / "g")
        take(file, LOCK_SH)
        assert not is_free(mount / "h", take)


def test_a_renamed_file_takes_an_exclusive_flock_on_a_read_only_descriptor(mount, backend):
    (mount / "f").touch()
    wait_until(lambda: "nfs4" not in backend or mount.link.counts()["close"])
    with open_file(mount / "f", "rb") as file:
        os.rename(mount / "f", mount / "g")
        fcntl.flock(file, LOCK_EX)
        assert not is_free(mount / "g", fcntl.flock)


def test_the_flock_command_works(mount):
    inner = run("flock", mount / "f", "flock", "-n", "-E", "7", mount / "f", "true", check=False)
    assert inner.returncode == 7


@pytest.mark.backends("local")
@both_kinds
def test_locks_are_taken_on_the_source_file(share, paths, take):
    for held, tried in [(share / "f", paths[0]), (paths[0], share / "f")]:
        with open_file(held) as file:
            take(file, LOCK_EX)
            assert not is_free(tried, take)


@pytest.mark.backends("nfs")
@pytest.mark.parametrize(
    "option, kinds",
    [
        ("nolock", [fcntl.lockf, fcntl.flock]),
        ("local_lock=all", [fcntl.lockf, fcntl.flock]),
        ("local_lock=posix", [fcntl.lockf]),
        ("local_lock=flock", [fcntl.flock]),
    ],
)
def test_local_locks_hold_within_the_mount_alone(share, link, option, kinds):
    (share / "f").touch()
    mine, theirs = share.mount(option), share.second_mount(option)
    for take in kinds:
        with open_file(mine / "f") as file:
            take(file, LOCK_EX)
            assert not is_free(mine / "f", take)
            assert is_free(theirs / "f", take)
    assert link.counts()["lock"] == 0


@pytest.mark.backends("nfs")
def test_closing_an_unlocked_file_sends_no_unlock(mount, link):
    (mount / "f").write_text("x")
    assert (mount / "f").read_text() == "x"
    assert link.counts()["lock"] == 0


@pytest.mark.backends("nfs")
@pytest.mark.parametrize("fault", ["drop_call", "drop_reply"])
def test_locks_survive_lost_calls_and_replies(paths, link, fault):
    with open_file(paths[0]) as file:
        for kind, start in [(F_WRLCK, 0), (F_WRLCK, 10), (F_UNLCK, 0), (F_UNLCK, 10)]:
            assert is_free(paths[1]) == (kind == F_WRLCK and start == 0)
            rule = getattr(link, fault)("lock", cut=True)
            assert set_lock(file, kind, start, 5)
            assert rule.caught == 1
        assert is_free(paths[1])
        file.write(b"still usable")


@pytest.mark.backends("nfs")
def test_a_lock_that_timed_out_on_a_soft_mount_is_not_kept(share, link):
    (share / "f").touch()
    mine, theirs = share.mount("soft,timeo=5,retrans=1"), share.second_mount()
    with open_file(mine / "f") as file:
        with link.hold_reply("LOCK", count=None):
            with pytest.raises(OSError) as failure:
                fcntl.lockf(file, LOCK_EX)
            assert failure.value.errno == errno.EIO
            assert not is_free(theirs / "f")
        wait_until(lambda: is_free(theirs / "f"))


@pytest.mark.backends("nfs4")
def test_the_server_is_told_to_forget_each_owner_that_holds_nothing(mount, link):
    with open_file(mount / "f", "wb") as file:
        for _ in range(200):
            fcntl.lockf(file, LOCK_EX)
            fcntl.lockf(file, LOCK_UN)
    wait_until(lambda: link.counts()["RELEASE_LOCKOWNER"] + link.counts()["FREE_STATEID"] == 200)
