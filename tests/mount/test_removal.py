"""Bulk deletes are pipelined, and `rm -r` still tells the truth (P5).

Whether an answer is early is seen by holding its call on the link: an early one returns anyway.
"""

import errno
import fcntl
import os
import re
import threading
import time

import pytest

from lab import ALICE, BOB, Background, Directory, listing, make_files, make_tree, run, snapshot
from lab import wait_until
from lab.files import error_of

nfs_only = pytest.mark.backends("nfs")
BULK = 40  # well past the 16 removals that begin a bulk delete
MOMENT = 0.15  # seconds in which a caller that should be waiting must not finish


def unlink_all(directory, names):
    for name in names:
        os.unlink(directory / name)


def sync(directory):
    with Directory(directory) as handle:
        os.fsync(handle.fd)


def assert_waits_for(held, function, *arguments, user=None):
    caller = Background(function, *arguments, user=user)
    held.wait()
    assert not caller.done(within=MOMENT)
    held.release()
    return caller.result()


@pytest.fixture
def names(share):
    """Files in the share's directory `d`, which everyone may change."""
    made = make_files(share / "d", BULK)
    os.chmod(share / "d", 0o777)
    return made


@pytest.fixture
def pending(share, names, mount, link):
    """Deletes `names` in bulk, and gives the rule that keeps the last one from the server."""
    held = link.hold_call("removal", name=names[-1])
    Background(unlink_all, mount / "d", names).result()
    held.wait()
    return held


@nfs_only
def test_a_bulk_delete_is_answered_early_and_shows_at_once(share, names, mount, pending):
    assert (share / "d" / names[-1]).exists()
    assert not (mount / "d" / names[-1]).exists()
    assert listing(mount / "d") == []


@nfs_only
@pytest.mark.parametrize("count", [1, 16])
def test_the_first_sixteen_removals_wait(names, mount, link, count):
    held = link.hold_reply("removal", name=names[count - 1])
    assert_waits_for(held, unlink_all, mount / "d", names[:count])


def test_a_lone_removal_returns_the_servers_answer(share, names, mount):
    share.make_undeletable(f"d/{names[0]}")
    with pytest.raises(PermissionError):
        (mount / "d" / names[0]).unlink()
    (mount / "d" / names[1]).stat()
    (share / "d" / names[1]).unlink()
    assert error_of(os.unlink, mount / "d" / names[1]) == errno.ENOENT
    (mount / "d" / names[2]).unlink()
    assert listing(share / "d") == listing(mount / "d") == names[:1] + names[3:]


INTERRUPTIONS = {
    "mkdir": lambda mount, fd: os.mkdir(mount / "new"),
    "rename": lambda mount, fd: os.rename(mount / "other", mount / "renamed"),
    "chmod": lambda mount, fd: os.chmod(mount / "other", 0o600),
    "open": lambda mount, fd: os.open(mount / "other", os.O_RDONLY),
    "write": lambda mount, fd: os.write(fd, b"x"),
    "flush": lambda mount, fd: os.close(fd),
    "fsync": lambda mount, fd: os.fsync(fd),
}


def assert_starts_the_count_again(share, names, interrupt):
    (share / "other").touch()
    mount = share.mount()

    def work():
        fd = os.open(mount / "other", os.O_RDWR)
        unlink_all(mount / "d", names[:-1])
        interrupt(mount, fd)
        unlink_all(mount / "d", names[-1:])

    assert_waits_for(share.link.hold_call("removal", name=names[-1]), work)


@nfs_only
@pytest.mark.parametrize("interruption", INTERRUPTIONS)
def test_other_work_starts_the_count_again(share, names, interruption):
    assert_starts_the_count_again(share, names, INTERRUPTIONS[interruption])


@pytest.mark.backends("nfs4")
def test_a_lock_starts_the_count_again(share, names):
    assert_starts_the_count_again(share, names, lambda _, fd: fcntl.lockf(fd, fcntl.LOCK_EX))


@nfs_only
def test_the_count_belongs_to_a_process_and_its_threads(share, names, mount, link):
    unlink_all(mount / "d", names[:-2])
    with link.hold_call("removal", name=names[-2]):
        thread = threading.Thread(target=unlink_all, args=(mount / "d", names[-2:-1]))
        thread.start()
        thread.join()
        assert not (mount / "d" / names[-2]).exists() and (share / "d" / names[-2]).exists()
    held = link.hold_call("removal", name=names[-1])
    assert_waits_for(held, unlink_all, mount / "d", names[-1:])


@nfs_only
def test_a_caller_that_the_daemon_cannot_see_always_waits(share, names, link):
    mount = share.mount(contained=True)
    assert_waits_for(link.hold_call("removal", name=names[-1]), unlink_all, mount / "d", names)


@nfs_only
@pytest.mark.parametrize("options", ["delete=sync", "noac", "actimeo=0"])
def test_early_answers_can_be_turned_off(share, names, link, options):
    mount = share.mount(options)
    assert_waits_for(link.hold_call("removal", name=names[-1]), unlink_all, mount / "d", names)


@nfs_only
@pytest.mark.export("root_squash")
@pytest.mark.parametrize("mode", [0o755, 0o1777], ids=["not writable", "sticky"])
def test_no_early_answer_where_the_server_would_refuse(share, names, mode):
    guarded = make_files(share / "guarded", BULK)
    os.chmod(share / "guarded", mode)
    mount = share.mount()
    unlink_all(mount / "d", names)
    for name in guarded:
        assert error_of(os.unlink, mount / "guarded" / name) in (errno.EACCES, errno.EPERM)
    assert listing(share / "guarded") == guarded


@pytest.mark.export("read_only")
def test_no_early_answer_on_a_read_only_export(names, mount):
    assert {error_of(os.unlink, mount / "d" / name) for name in names} == {errno.EROFS}


@nfs_only
def test_the_caller_waits_when_the_window_is_full(share, names, link):
    mount = share.mount("max_inflight=4")
    held = link.hold_call("removal", skip=20, count=None)
    assert_waits_for(held, unlink_all, mount / "d", names)
    sync(mount / "d")
    assert link.most_in_flight("removal") <= 4
    assert listing(share / "d") == []


@nfs_only
def test_the_caller_waits_when_the_server_has_gone_quiet(names, mount, link):
    def work():
        unlink_all(mount / "d", names[:-1])
        time.sleep(1)
        unlink_all(mount / "d", names[-1:])

    with link.hold_call("removal", name=names[-2]) as held:
        caller = Background(work)
        held.wait()
        assert not caller.done(within=1 + MOMENT)
    caller.result()


@nfs_only
def test_rm_r_waits_for_everything_beneath(share, link):
    make_tree(share / "top", depth=2, branching=3, files=10)
    (share / "top/d1/d1/straggler").touch()
    mount = share.mount()
    assert_waits_for(link.hold_call("removal", name="straggler"), run, "rm", "-r", mount / "top")
    assert listing(share) == []


@nfs_only
def test_a_directory_is_removed_after_its_children(share, link):
    for number in range(10):
        make_files(share / f"top/{number}", 15, prefix=f"{number}-")
    mount = share.mount()
    link.set_round_trip(ms=5)
    run("rm", "-r", mount / "top")
    first_calls = {call.name: call for call in reversed(link.calls("removal"))}
    assert len(first_calls) == 161 and link.counts()["removal"] <= 161 + 11
    for name, call in first_calls.items():
        if name != "top":
            assert call.sent < first_calls[name.split("-")[0] if "-" in name else "top"].sent
    assert link.most_in_flight("removal") > 1


@nfs_only
def test_the_last_rmdir_is_sent_before_the_replies_and_returns_after_them(share, names, link):
    mount = share.mount()
    with link.hold_reply("removal", skip=BULK - 1):
        rm = Background(run, "rm", "-r", mount / "d")
        wait_until(lambda: "d" in [call.name for call in link.calls("removal")], "the RMDIR")
        assert not rm.done(within=MOMENT)
    rm.result()
    assert listing(share) == []


@nfs_only
def test_an_rmdir_that_overtakes_a_removal_is_sent_again(share, names, link):
    mount = share.mount()
    with link.hold_call("removal", skip=BULK - 1), link.hold_reply("removal", name="d") as refusal:
        rm = Background(run, "rm", "-r", mount / "d")
        refusal.wait()
    rm.result()
    assert listing(share) == []
    assert [call.name for call in link.calls("removal")].count("d") == 2


@nfs_only
def test_a_removal_that_finds_its_directory_removed_is_no_failure(share, names, link):
    mount, other = share.mount(), share.second_mount("delete=sync")
    with link.hold_call("removal", skip=BULK - 1):
        with link.hold_call("removal", name="d") as rmdir:
            rm = Background(run, "rm", "-r", mount / "d")
            rmdir.wait()
            for name in listing(other / "d"):
                (other / "d" / name).unlink(missing_ok=True)
        wait_until(lambda: listing(share) == [], "the RMDIR to run")
    rm.result()
    sync(mount)
    assert "could not remove" not in mount.log()


@nfs_only
def test_rmdir_by_path_is_never_early(share, names, mount, link):
    def work():
        listing(mount / "d")
        unlink_all(mount / "d", names)
        os.rmdir(mount / "d")

    assert_waits_for(link.hold_call("removal", name="d"), work)


def test_rmdir_spares_a_file_that_another_client_added(share, names, mount):
    (share / "empty").mkdir()
    assert listing(mount / "empty") == []
    (share / "empty/theirs").touch()
    assert error_of(os.rmdir, mount / "empty") == errno.ENOTEMPTY
    assert listing(share / "empty") == listing(mount / "empty") == ["theirs"]


def test_rm_r_fails_if_the_server_refuses_one_file(share):
    make_tree(share / "top", depth=2, branching=5, files=30)
    share.make_undeletable("top/d2/d2/f0000015")
    mount = share.mount()
    assert run("rm", "-rf", mount / "top", check=False).returncode != 0
    # rm does not try the directories above a failure that it has seen, so nothing has waited.
    run("sync", mount, check=False)
    left = ["top", "top/d2", "top/d2/d2", "top/d2/d2/f0000015"]
    assert sorted(snapshot(share)) == sorted(snapshot(mount)) == left


@nfs_only
@pytest.mark.parametrize("user", [None, BOB], ids=["same user", "another user"])
def test_reusing_a_name_waits_for_its_removal(share, names, mount, pending, user):
    assert_waits_for(pending, (mount / "d" / names[-1]).write_text, "new", user=user)
    assert snapshot(share / "d") == {names[-1]: b"new"}


def test_files_created_straight_after_a_bulk_delete_survive(share):
    names = make_files(share.path, 200, content=b"old")
    mount = share.mount()
    if share.link:
        share.link.set_round_trip(ms=1)
    unlink_all(mount, names)
    for name in reversed(names):
        (mount / name).write_bytes(b"new")
    sync(mount)
    assert snapshot(share) == dict.fromkeys(names, b"new")


@nfs_only
def test_the_same_users_next_change_waits_and_anothers_does_not(share, mount, pending):
    (share / "elsewhere").mkdir()
    os.chmod(share / "elsewhere", 0o777)
    run("touch", mount / "elsewhere/alice", user=ALICE)
    marker = Background(run, "touch", mount / "elsewhere/done")
    assert not marker.done(within=MOMENT)
    assert not (share / "elsewhere/done").exists()
    pending.release()
    marker.result()
    assert listing(share / "d") == []


@pytest.mark.backends("nfs4")
def test_an_unlock_waits_for_earlier_removals(share, names, mount, link):
    def work():
        fd = os.open(mount / "lock", os.O_RDWR | os.O_CREAT)
        fcntl.lockf(fd, fcntl.LOCK_EX)
        unlink_all(mount / "d", names)
        fcntl.lockf(fd, fcntl.LOCK_UN)

    assert_waits_for(link.hold_call("removal", name=names[-1]), work)
    assert link.calls("removal")[-1].answered < link.calls("LOCKU")[0].sent


@nfs_only
def test_syncing_a_directory_waits_for_everything_beneath(share, mount, pending):
    assert_waits_for(pending, run, "sync", mount)
    assert listing(share / "d") == []


@nfs_only
def test_a_late_enoent_is_success(share, names, mount, pending):
    (share / "d" / names[-1]).unlink()
    pending.release()
    sync(mount / "d")
    assert listing(mount / "d") == []
    assert names[-1] not in mount.log()


def test_a_late_failure_is_put_back_logged_and_reported_once(share, names, mount):
    share.make_undeletable(f"d/{names[-1]}")
    (share / "unrelated").mkdir()
    unlink_all(mount / "d", names)
    mount.wait_for_log(re.escape(f"d/{names[-1]}") + ".*(not permitted|denied)")
    assert (mount / "d" / names[-1]).exists()
    sync(mount / "unrelated")
    assert error_of(sync, mount) in (errno.EPERM, errno.EACCES)
    sync(mount)
    assert listing(mount / "d") == listing(share / "d") == names[-1:]


@pytest.mark.slow
def test_rounds_of_making_and_removing_leave_nothing(share, mount):
    for _ in range(1000):
        os.mkdir(mount / "d")
        (mount / "d/f").write_bytes(b"x")
        os.unlink(mount / "d/f")
        os.rmdir(mount / "d")
    assert listing(share) == []


def test_two_rm_rf_of_one_tree_leave_nothing(share):
    make_tree(share / "top", depth=2, branching=4, files=30)
    mount = share.mount()
    for remover in [Background(run, "rm", "-rf", mount / "top") for _ in range(2)]:
        remover.result()
    assert listing(share) == []


@pytest.mark.slow
def test_rm_r_of_more_files_than_rm_reads_at_once(share):
    make_files(share / "d", 100_001)
    run("rm", "-r", share.mount() / "d")
    assert listing(share) == []
