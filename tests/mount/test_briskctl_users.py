"""briskctl as ordinary users run it on root's mount."""

import errno
import json
import os

import pytest

from lab import ALICE, BOB, User, listing, run, run_as
from lab.control import briskctl, fail_late, leave_backlog, status
from lab.files import error_of

pytestmark = pytest.mark.backends("local", "nfs3")


def sync_error(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return error_of(os.fsync, descriptor)
    finally:
        os.close(descriptor)


def failed_paths(lab, mount, user):
    return [failure["path"] for failure in status(lab, mount, user=user)["recent_failures"]]


def test_users_see_and_clear_only_their_own_failures(lab, share, mount):
    fail_late(lab, share, mount, "hers", ALICE, "a")
    assert status(lab, mount, user=BOB)["state"] == "ok"
    assert briskctl(lab, "sync", mount, user=BOB).stderr == ""
    fail_late(lab, share, mount, "his", BOB, "b")

    assert failed_paths(lab, mount, ALICE) == ["a/hers"]
    assert failed_paths(lab, mount, None) == ["a/hers", "b/his"]
    result = briskctl(lab, "sync", mount, user=BOB, check=False)
    assert result.returncode == 1 and "b/his" in result.stderr and "hers" not in result.stderr
    states = [status(lab, mount, user=user)["state"] for user in (BOB, ALICE, None)]
    assert states == ["ok", "failed-deletes", "failed-deletes"]
    assert run_as(ALICE, sync_error, mount / "a") == errno.EPERM
    assert status(lab, mount)["healthy"]


def test_sync_names_the_files_behind_an_error_of_sync_dir(lab, share, mount):
    for directory in "ab":
        fail_late(lab, share, mount, "stuck", ALICE, directory)
    assert run_as(ALICE, sync_error, mount) == errno.EPERM
    assert briskctl(lab, "sync", mount, user=BOB).stderr == ""
    assert ["stuck" in briskctl(lab, "sync", mount).stderr for _ in range(2)] == [True, False]

    text = briskctl(lab, "sync", mount / "a", user=ALICE).stderr
    assert f"could not remove {mount}/a/stuck: Operation not permitted (an earlier" in text
    (found,) = json.loads(briskctl(lab, "sync", "-j", mount, user=ALICE).stdout)["mounts"]
    assert [failure["path"] for failure in found["earlier_failures"]] == ["b/stuck"]
    assert briskctl(lab, "sync", mount, user=ALICE).stderr == ""
    assert failed_paths(lab, mount, ALICE) == ["a/stuck", "b/stuck"]


@pytest.mark.backends("nfs3")
def test_a_users_sync_waits_for_the_backlog(lab, share, mount):
    with leave_backlog(share, mount):
        assert briskctl(lab, "sync", "-t0.1", mount, user=ALICE, check=False).returncode == 3
    briskctl(lab, "sync", mount, user=ALICE)
    assert listing(share / "d") == []


def test_a_user_may_refresh_but_not_over_and_over(lab, share):
    mount = share.mount("actimeo=600")

    def grow_and_refresh(user):
        size = (mount / "f").stat().st_size
        os.truncate(share / "f", size + 1)
        result = briskctl(lab, "refresh", mount, user=user, check=False)
        assert (mount / "f").stat().st_size == size + (result.returncode == 0)
        return result

    (share / "f").touch()
    assert [grow_and_refresh(ALICE).returncode for _ in range(5)] == [0] * 5
    # A slow machine earns her another now and then.
    results = (grow_and_refresh(ALICE) for _ in range(5))
    refused = next(result for result in results if result.returncode)
    assert refused.returncode == 2 and "only root may refresh this often" in refused.stderr
    assert [grow_and_refresh(user).returncode for user in [BOB] + [None] * 8] == [0] * 9


@pytest.mark.backends("local")
def test_many_user_ids_share_one_allowance_of_refreshes(lab, mount):
    users = (User(uid, 62000) for uid in range(62000, 62100))
    results = (briskctl(lab, "refresh", mount, user=user, check=False) for user in users)
    assert [next(results).returncode for _ in range(30)] == [0] * 30
    assert any("only root may refresh this often" in result.stderr for result in results)
    briskctl(lab, "refresh", mount)


@pytest.mark.backends("local")
@pytest.mark.parametrize("own_users", [False, True])
def test_it_works_from_another_network_namespace(lab, share, mount, own_users):
    alice = ["setpriv", f"--reuid={ALICE.uid}", f"--regid={ALICE.gid}", "--clear-groups"]
    prefix = [*alice, "unshare", "--map-root-user", "--net"] if own_users else ["unshare", "--net"]
    prefix += [] if own_users else alice
    if own_users and run(*prefix, "true", cwd="/", check=False).returncode:
        pytest.skip("ordinary users may not make namespaces here")
    fail_late(lab, share, mount, "his", BOB)

    shown = run(*prefix, lab.briskctl, "status", "--json", mount, cwd="/").stdout
    (found,) = json.loads(shown)["mounts"]
    assert (found["daemon"]["pid"], found["recent_failures"]) == (mount.pid, [])
    for command in ("sync", "refresh"):
        run(*prefix, lab.briskctl, command, mount, cwd="/")
    assert status(lab, mount)["state"] == "failed-deletes"


def test_a_refresh_shows_a_directorys_new_mode_to_the_very_next_call(lab, share, mount):
    (share / "d").mkdir()
    assert run_as(ALICE, error_of, os.mkdir, mount / "d/new") == errno.EACCES
    (share / "d").chmod(0o777)
    briskctl(lab, "refresh", mount, user=ALICE)
    run_as(ALICE, os.mkdir, mount / "d/new")
