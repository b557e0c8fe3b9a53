"""Changes show at once (P1), a pass is consistent (P2), and readers share one fetch (P3)."""

import os
import signal
import sqlite3

import pytest

from lab import Background, Directory, listing, make_files, run, wait_until


def make_pages(directory):
    """More names than one listing call can carry."""
    return make_files(directory, 5000, prefix="f" * 240)


def read_all(path, buffer_size=32768):
    with Directory(path, buffer_size) as directory:
        return sorted(directory.rest())


@pytest.mark.parametrize("listed", [False, True], ids=["cold", "listed"])
def test_each_change_shows_at_once(share, listed):
    (share / "old").touch()
    mount = share.mount()
    if listed:
        listing(mount)
    expected = {"old"}
    for change, added, removed in [
        (lambda: (mount / "file").touch(), "file", None),
        (lambda: (mount / "dir").mkdir(), "dir", None),
        (lambda: os.link(mount / "file", mount / "hard"), "hard", None),
        (lambda: os.symlink("file", mount / "soft"), "soft", None),
        (lambda: os.rename(mount / "old", mount / "new"), "new", "old"),
        (lambda: (mount / "file").unlink(), None, "file"),
        (lambda: (mount / "dir").rmdir(), None, "dir"),
    ]:
        assert not added or not os.path.lexists(mount / added)
        change()
        expected = (expected | {added}) - {removed, None}
        assert not added or os.path.lexists(mount / added)
        assert not removed or not os.path.lexists(mount / removed)
        assert listing(mount) == sorted(expected)


@pytest.mark.backends("nfs")
def test_a_listing_reply_from_before_a_change_does_not_undo_it(share, link):
    kept = make_files(share / "d", 2000)
    (share / "d/old").touch()
    (share / "d/before").touch()
    mount = share.mount()
    # A reader that waits holds the directory in the kernel, so this one leaves only its fetch.
    with link.hold_reply("listing") as held:
        reader = Background(listing, mount / "d")
        held.wait()
        reader.kill()
        (mount / "d/new").touch()
        (mount / "d/old").unlink()
        os.rename(mount / "d/before", mount / "d/after")
    assert listing(mount / "d") == sorted([*kept, "after", "new"])
    assert [(mount / "d" / name).exists() for name in ("new", "after")] == [True, True]
    assert [(mount / "d" / name).exists() for name in ("old", "before")] == [False, False]


@pytest.mark.backends("nfs")
def test_a_listing_reply_from_before_a_write_does_not_shrink_the_file(share, link):
    make_files(share / "d", 10)
    mount = share.mount()
    with open(mount / "d/f0000000", "wb", buffering=0) as file:
        with link.hold_reply("listing") as held:
            reader = Background(listing, mount / "d")
            held.wait()
            file.write(b"x" * 1000)
            os.fsync(file.fileno())
        reader.result()
        assert os.stat(mount / "d/f0000000").st_size == 1000


def test_unlinking_each_batch_skips_and_repeats_nothing(share):
    names = make_files(share / "d", 5000)
    mount = share.mount()
    seen = []
    with Directory(mount / "d", buffer_size=1024) as directory:
        for batch in iter(directory.batch, []):
            seen += batch
            for name in batch:
                os.unlink(name, dir_fd=directory.fd)
    assert sorted(seen) == names
    (mount / "d").rmdir()
    assert listing(share) == []


def test_removals_during_a_fetch_of_several_pages_skip_nothing(share):
    names = make_pages(share / "d")
    mount = share.mount()
    with Directory(mount / "d", buffer_size=4096) as directory:
        seen = directory.batch()
        for name in seen:
            os.unlink(name, dir_fd=directory.fd)
        assert sorted(seen + directory.rest()) == names


def test_rewinding_begins_a_new_pass(share):
    names = make_files(share.path, 100)
    mount = share.mount()
    with Directory(mount) as directory:
        assert sorted(directory.rest()) == names
        (mount / "new").touch()
        (mount / names.pop(0)).unlink()
        (share / "theirs").touch()
        directory.seek(0)
        assert sorted(directory.rest()) == [*names, "new", "theirs"]


def test_positions_survive_removals_and_fit_31_bits(share):
    make_files(share.path, 1000)
    mount = share.mount()
    with Directory(mount) as directory:
        entries = [entry for batch in iter(directory.entries, []) for entry in batch]
        assert all(0 < entry.next_offset < 2**31 for entry in entries)
        assert [entry.name for entry in entries].count("..") == 1
        for entry in entries[490:500]:
            (mount / entry.name).unlink()
        directory.seek(entries[499].next_offset)
        assert directory.rest() == [entry.name for entry in entries[500:]]


def test_renaming_each_entry_as_it_is_read_ends(share):
    names = make_files(share.path, 300)
    mount = share.mount()
    seen = []
    with Directory(mount, buffer_size=512) as directory:
        for batch in iter(directory.batch, []):
            seen += batch
            assert len(seen) <= len(names)
            for name in batch:
                os.rename(mount / name, mount / f"{name}.new")
    assert sorted(seen) == names
    assert listing(mount) == listing(share) == [f"{name}.new" for name in names]


def test_a_name_that_is_renamed_over_keeps_its_place(share):
    names = make_files(share.path, 200)
    mount = share.mount()
    with Directory(mount, buffer_size=512) as directory:
        seen = directory.batch()
        for name in (seen[0], min(set(names) - set(seen)), max(set(names) - set(seen))):
            (mount / "temporary").write_text("new")
            os.rename(mount / "temporary", mount / name)
        assert sorted(seen + directory.rest()) == names


def test_a_pass_is_not_disturbed_by_a_later_fetch(share):
    names = make_files(share.path, 500)
    mount = share.mount()
    with Directory(mount, buffer_size=512) as directory:
        seen = directory.batch()
        added = make_files(share.path, 50, prefix="theirs")
        assert listing(mount) == names + added
        seen += directory.rest()
    assert sorted(name for name in seen if name not in added) == names


def test_readers_see_each_untouched_name_once_while_others_churn(share):
    kept = make_files(share.path, 500, prefix="kept")
    mount = share.mount()

    def churn(prefix):
        for _ in range(3):
            for name in make_files(mount, 40, prefix):
                (mount / name).unlink()

    churners = [Background(churn, prefix) for prefix in "ab"]
    while True:
        assert [name for name in read_all(mount, 700) if name.startswith("kept")] == kept
        if all(churner.done() for churner in churners):
            break
    for churner in churners:
        churner.result()
    assert listing(mount) == kept


def test_journals_are_gone_when_each_commit_returns(share):
    for number in range(20):
        database = sqlite3.connect(share / f"{number}.db")
        database.execute("create table t (x)")
        database.close()
    mount = share.mount("nolock")
    with Directory(mount, buffer_size=256) as directory:
        names = []
        for batch in iter(directory.batch, []):
            for name in batch:
                database = sqlite3.connect(mount / name)
                database.execute("insert into t values (1)")
                database.commit()
                assert not (share / f"{name}-journal").exists()
                database.close()
                names.append(name)
    assert sorted(names) == listing(share)


@pytest.mark.backends("nfs")
def test_a_listing_that_cannot_be_completed_ends_in_an_error(share, link):
    make_pages(share / "d")
    mount = share.mount()
    with Directory(mount / "d") as directory:
        with link.hold_call("listing", skip=1, count=None) as held:
            directory.batch()
            reader = Background(directory.rest)
            held.wait()
            run("rm", "-r", share / "d")
        with pytest.raises(OSError):
            reader.result()


@pytest.mark.backends("nfs")
def test_names_arrive_before_the_last_page(share, link):
    names = make_pages(share / "d")
    mount = share.mount()
    with Directory(mount / "d") as directory:
        with link.hold_reply("listing", skip=1) as held:
            first = directory.batch()
            reader = Background(directory.rest)
            held.wait()
        assert first and sorted(first + reader.result()) == names


@pytest.mark.backends("nfs")
def test_a_cold_listing_holds_up_nothing_else(share, link):
    make_files(share / "huge", 100)
    (share / "other").write_text("other")
    mount = share.mount()
    with link.hold_reply("listing") as held:
        reader = Background(listing, mount / "huge")
        held.wait()
        assert (mount / "other").read_text() == "other"
        assert os.stat(mount / "huge/f0000007").st_size == 0
        assert not reader.done()
    assert len(reader.result()) == 100


@pytest.mark.backends("nfs")
def test_readers_share_one_fetch_and_one_that_gives_up_cancels_nothing(share, link):
    names = make_pages(share / "d")
    share.settle()
    alone = share.second_mount()
    assert listing(alone / "d") == names

    mount = share.mount()
    with link.hold_reply("listing", skip=1) as held:
        quitter = Background(read_all, mount / "d")
        held.wait()
        readers = [Background(read_all, mount / "d", size) for size in (512, 4096, 1 << 20)]
        for reader in readers:
            wait_until(reader.is_waiting)
        os.kill(quitter.pid, signal.SIGKILL)
        assert quitter.done(within=30)
    assert [reader.result() for reader in readers] == [names] * 3
    assert link.counts()["listing"] == alone.link.counts()["listing"]


@pytest.mark.backends("nfs")
def test_late_readers_of_a_changed_directory_share_the_next_fetch(share, link):
    names = make_files(share / "d", 100)
    mount = share.mount()
    with link.hold_reply("listing") as held:
        first = Background(listing, mount / "d")
        held.wait()
        (share / "d/theirs").touch()
        late = [Background(listing, mount / "d") for _ in range(5)]
        for reader in late:
            wait_until(reader.is_waiting)
    assert [reader.result() for reader in late] == [[*names, "theirs"]] * 5
    assert set(first.result()) - {"theirs"} == set(names)
    assert link.counts()["listing"] == 2


@pytest.mark.backends("nfs")
def test_changes_do_not_restart_a_pass(share, link):
    names = make_files(share.path, 50)  # one listing call on any server
    mount = share.mount()
    with Directory(mount, buffer_size=512) as directory:
        seen = directory.batch()
        link.reset()
        make_files(mount, 20, prefix="new")
        gone = max(set(names) - set(seen))
        (mount / gone).unlink()
        assert sorted(seen + directory.rest()) == [name for name in names if name != gone]
    assert link.counts()["listing"] == 0
