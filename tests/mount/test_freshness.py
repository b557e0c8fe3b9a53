"""What another client changes shows as soon as it would on NFS (P4)."""

import errno
import os
import shutil
import time

import pytest

from lab import ALICE, listing, make_files, make_tree, repeating, run, snapshot
from lab.files import error_of


def test_a_pass_sees_every_finished_change_even_within_one_clock_tick(share, mount):
    for number in range(100):
        (share / f"n{number}").touch()
        if number % 3 == 2:
            (share / f"n{number - 1}").unlink()
            os.rename(share / f"n{number}", share / f"renamed{number}")
        assert listing(mount) == listing(share)


def test_their_change_is_not_hidden_by_ours(share, mount):
    assert listing(mount) == []
    for number in range(30):
        (mount / f"before{number}").touch()
        (share / f"theirs{number}").touch()
        (mount / f"after{number}").touch()
        assert listing(mount) == listing(share)


def test_a_change_to_a_still_directory_shows_even_with_its_mtime_put_back(share):
    names = make_files(share.path, 10)
    share.settle()
    mount = share.mount()
    assert listing(mount) == names
    before = os.stat(share)
    os.rename(share / names.pop(), share / "renamed")
    os.utime(share, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert listing(mount) == [*names, "renamed"]


def test_a_name_that_a_pass_shows_can_be_used_and_one_that_it_drops_cannot(share, mount):
    (share / "old").touch()
    assert (mount / "old").exists() and not (mount / "new").exists()
    os.rename(share / "old", share / "new")
    assert listing(mount) == ["new"]
    assert (mount / "new").read_bytes() == b""
    assert error_of(open, mount / "old") == errno.ENOENT


def test_opening_sees_what_was_closed_elsewhere(share, mount):
    other = share.second_mount()
    for text in ("first", "other", "a longer one", "", "short"):
        (other / "f").write_text(text)
        assert (mount / "f").read_text() == text


def test_a_file_that_became_a_directory_and_back(share, mount):
    for _ in range(3):
        (share / "x").write_text("file")
        assert snapshot(mount) == {"x": b"file"}
        (share / "x").unlink()
        make_files(share / "x", 1)
        assert snapshot(mount) == snapshot(share)
        shutil.rmtree(share / "x")


def test_a_directory_that_was_replaced_is_listed_afresh(share):
    make_files(share / "d", 5, prefix="old")
    mount = share.mount()
    listing(mount / "d")
    shutil.rmtree(share / "d")
    names = make_files(share / "d", 5, prefix="new")
    assert listing(mount / "d") == names


def test_a_second_walk_sees_what_changed_after_the_first(share):
    make_tree(share.path, depth=2, branching=4, files=2)
    share.settle()
    mount = share.mount()

    def walk(top):
        return sorted(run("find", top, "-printf", r"%P\n").stdout.split())

    assert walk(mount) == walk(share)
    for number in range(4):
        (share / f"d{number}/d{number}/theirs").touch()
    assert walk(mount) == walk(share)


def test_what_was_read_ahead_for_one_walk_is_not_served_to_a_later_reader(share):
    make_tree(share.path, depth=2, branching=4, files=2)
    mount = share.mount()
    run("find", mount, "-path", "*/d2/d*/f*", "-quit")
    leaves = [f"d{first}/d{second}" for first in range(4) for second in range(4)]
    for leaf in leaves:
        (share / leaf / "theirs").touch()
    for leaf in leaves:
        assert "theirs" in run("ls", mount / leaf).stdout


@pytest.mark.parametrize("is_still", [True, False], ids=["still", "just made"])
def test_a_walker_that_pauses_sees_what_changed_meanwhile(share, is_still):
    for name in "abcde":
        make_files(share / "q" / name, 1)
    (share / "busy").touch()
    if is_still:
        share.settle()
    mount = share.mount()

    # The pause is the walker's own, however busy others keep the mount.
    with repeating(lambda: ((mount / "busy").read_text(), time.sleep(0.01))):
        listing(mount / "q"), listing(mount / "q/a")
        time.sleep(0.25)
        (share / "q/b/new").touch()
        (share / "q/c/f0000000").unlink()
        shutil.rmtree(share / "q/d")
        make_files(share / "q/d", 2, prefix="other")
        time.sleep(0.25)
        for name in "bcde":
            assert listing(mount / "q" / name) == listing(share / "q" / name), name


def test_a_shell_that_globs_and_sleeps_sees_a_new_name(share):
    for name in "ab":
        make_files(share / "q" / name, 1)
    script = f"echo q/* q/a/* >/dev/null; sleep 0.5; touch {share}/q/b/new; echo q/b/*"
    assert run("bash", "-c", script, cwd=share.mount()).stdout == "q/b/f0000000 q/b/new\n"


def test_attributes_are_never_older_than_acregmax(share, fresh_listings):
    names = make_files(share.path, 50)
    share.settle()
    mount = share.mount("acregmin=1,acregmax=1")
    run("ls", "-l", mount)
    for name in names:
        os.utime(share / name, (1000, 1000))
    time.sleep(1.1)
    assert os.stat(mount / names[0]).st_mtime == 1000
    assert run("find", mount, "-type", "f", "-newermt", "1980-01-01").stdout == ""


@pytest.mark.backends("nfs")
def test_attributes_are_cached_as_long_as_the_options_say(share, link):
    (share / "f").touch()
    mount = share.mount("actimeo=600")
    assert os.stat(mount / "f").st_size == 0
    (share / "f").write_text("changed")
    with link.counting() as calls:
        assert os.stat(mount / "f").st_size == 0
    assert calls.total == 0


@pytest.mark.parametrize("options", ["noac", "actimeo=0"])
def test_without_an_attribute_cache_every_stat_is_fresh(share, options):
    (share / "f").touch()
    mount = share.mount(options)
    for size in range(1, 4):
        listing(mount)
        os.truncate(share / "f", size)
        assert os.stat(mount / "f").st_size == size


@pytest.mark.parametrize("options", ["lookupcache=positive", "lookupcache=none"])
def test_lookupcache_can_stop_missing_names_being_remembered(share, options):
    mount = share.mount(options)
    assert listing(mount) == [] and not (mount / "f").exists()
    (share / "f").touch()
    assert (mount / "f").exists()


def test_names_are_looked_up_again_after_acdirmax(share):
    (share / "old").touch()
    mount = share.mount("actimeo=1")
    assert (mount / "old").exists() and not (mount / "new").exists()
    os.rename(share / "old", share / "new")
    time.sleep(1.1)
    assert (mount / "new").exists() and not (mount / "old").exists()


@pytest.mark.parametrize("user", [None, ALICE], ids=["root", "alice"])
def test_tar_finds_nothing_changing_in_a_tree_that_was_just_written(
    lab, share, user, fresh_listings
):
    """Only root's daemon can pass writes through to a local source."""
    original = lab.directory()
    for number in range(2):
        make_files(original / f"top/{number}", 8, content=b"data" * 2000)
    for directory in (share.path, original):
        directory.chmod(0o777)
    mount = share.mount(user=user)
    writers = [
        f"cp -r {original}/top top",
        f"cp -a {original}/top/. top/copy",
        "for f in top/0/*; do echo more >>$f; done",
        "mv top/1 top/moved; cp -al top/0 top/linked; rm top/0/f0000000",
    ]
    for writer in writers:
        run("sh", "-ec", f"cd {mount}; {writer}; tar -cf {original}/archive top", user=user)
        times = ["-printf", r"%P %C@ %T@\n"]
        ours, real = run("find", mount, *times, user=user).stdout, run("find", share, *times).stdout
        assert sorted(ours.splitlines()) == sorted(real.splitlines()), writer
