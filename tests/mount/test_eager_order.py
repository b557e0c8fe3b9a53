"""create=eager: the order in which other clients see a new tree, and what they never see."""

import fcntl
import os
import stat
import time
from pathlib import Path

import pytest
from eager import CHANGES, DELAY, EAGER, NewTree, assert_waits, contents, fill, holding_changes
from eager import creations, new_tree

from lab import Background, listing, make_tree, run, wait_until
from lab.locks import is_free, open_file

pytestmark = [pytest.mark.backends("nfs"), pytest.mark.one_is_enough]
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")


def changes_in(counts):
    return {kind: counts[kind] for kind in CHANGES if counts[kind]}


@pytest.mark.parametrize(
    "command, sign", [("mv tmp final", "final"), ("touch done", "done")], ids=["mv", "touch"]
)
@pytest.mark.parametrize(
    "late, name",
    [("creation", "b"), ("write", None), ("link", None), ("creation", "soft")],
    ids=["directory", "data", "link", "symlink"],
)
@one_of_each_protocol
def test_whoever_sees_the_sign_sees_the_whole_tree(share, link, command, sign, late, name):
    tree = new_tree(share, name="tmp")
    with link.hold_call(late, name=name) as held:
        expected = tree.early(fill)
        publisher = Background(lambda: run(*command.split(), cwd=tree.mount))
        held.wait()
        assert_waits(publisher)
        assert listing(share) == ["tmp"]
    wait_until((share / sign).exists, "the sign")
    assert contents(share / ("final" if sign == "final" else "tmp")) == expected
    publisher.result()


OUTSIDE = {
    "mkdir": "mkdir other",
    "symlink": "ln -s new current",
    "link": "ln new/f1 published",
    "rename out": "mv new/f1 published",
    "unlink": "rm old",
    "chmod": "chmod 600 old",
    "times": "touch -c old",
    "truncate": ": >old",
    "append": "echo done >>old",
}


@pytest.mark.parametrize("change", OUTSIDE)
@pytest.mark.backends("nfs3")
def test_any_change_outside_the_tree_waits_for_it(share, link, change):
    def outside():
        found = (share / "old").stat()
        return listing(share), found.st_ctime_ns, found.st_size

    (share / "old").write_text("old")
    tree = new_tree(share)
    before = outside()
    with link.hold_call("creation", name="soft") as held:
        tree.early(fill)
        changer = tree.start(run, "sh", "-ec", f"cd ..; {OUTSIDE[change]}")
        held.wait()
        assert_waits(changer)
        assert outside() == before
    changer.result()
    assert (tree.real / "a/soft").is_symlink()


@one_of_each_protocol
def test_so_does_a_write_to_a_file_that_was_open_before(share, link):
    mount = share.mount(EAGER)
    with open(mount / "journal", "wb", buffering=0) as journal:
        tree = NewTree(share, mount)
        with link.hold_call("creation", name="soft") as held:
            expected = tree.early(fill)
            writer = Background(lambda: (journal.write(b"done"), os.fsync(journal)))
            held.wait()
            assert_waits(writer)
            assert (share / "journal").read_bytes() == b""
        writer.result()
        assert contents(tree.real) == expected


@pytest.mark.parametrize("how", ["unlock", "close"])
@one_of_each_protocol
def test_so_does_an_unlock(share, link, how):
    def fill_under_the_lock():
        with open_file(mount / "lock") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            (mount / "new").mkdir()
            made = fill(mount / "new")
            if how == "unlock":
                fcntl.lockf(file, fcntl.LOCK_UN)
        return made

    (share / "lock").touch()
    mount, rival = share.mount(EAGER), share.second_mount()
    with link.hold_call("creation", name="soft") as held:
        holder = Background(fill_under_the_lock)
        held.wait()
        holder.done(within=0.1)
        assert not is_free(rival / "lock")
    wait_until(lambda: is_free(rival / "lock"), "the unlock")
    found = contents(share / "new")
    assert found == holder.result()


@pytest.mark.backends("nfs4.2")
def test_so_does_a_change_in_the_users_other_tree(share, link):
    mount = share.mount(EAGER)
    signs, tree = NewTree(share, mount, "signs"), NewTree(share, mount)
    with link.hold_call("creation", name="soft") as held:
        expected = tree.early(fill)
        signer = signs.start(run, "sh", "-ec", "echo >done; sync done")
        held.wait()
        assert_waits(signer)
        assert listing(signs.real) == []
    signer.result()
    assert contents(tree.real) == expected


@one_of_each_protocol
def test_a_sign_in_the_tree_follows_what_lies_deeper(share, link):
    tree = new_tree(share)
    with link.hold_call("write") as held:
        tree.shell("mkdir -p part/deep; echo data >part/deep/f; : >done")
        held.wait()
        time.sleep(0.1)
        assert listing(tree.real) == ["part"]
    wait_until((tree.real / "done").exists, "the sign")
    assert (tree.real / "part/deep/f").read_text() == "data\n"


@one_of_each_protocol
def test_a_directory_is_closed_before_what_is_then_put_into_it(share, link):
    tree = new_tree(share)
    tree.shell("mkdir -p d/e")
    tree.wait_until_sent()
    with link.hold_call("setattr") as held:
        tree.shell("chmod 700 d; echo secret >d/e/f")
        held.wait()
        time.sleep(DELAY)
        assert listing(tree.real / "d/e") == []
    tree.assert_synced({"d": "directory", "d/e": "directory", "d/e/f": b"secret\n"})
    assert stat.S_IMODE((tree.real / "d").stat().st_mode) == 0o700


@one_of_each_protocol
def test_a_file_is_closed_before_what_is_then_written_to_it(share, link):
    tree = new_tree(share)
    tree.shell("echo public >f")
    tree.wait_until_sent()
    with link.hold_reply("write") as held:
        tree.shell("chmod 600 f; echo secret >>f")
        held.wait()
        wait_until(lambda: "secret" in (tree.real / "f").read_text(), "the write")
        assert stat.S_IMODE((tree.real / "f").stat().st_mode) == 0o600
    tree.assert_synced({"f": b"public\nsecret\n"})


@one_of_each_protocol
def test_a_file_is_opened_to_others_only_after_what_was_done_before(share, link):
    tree = new_tree(share)
    tree.shell("umask 077; mkdir d; echo secret >f; (umask 022; echo secret >d/f)")
    tree.wait_until_sent()
    with link.hold_call("write", count=None) as held:
        tree.shell("echo public 1<>f; chmod 644 f; echo public 1<>d/f; chmod 755 d")
        held.wait()
        time.sleep(DELAY)
        assert [(tree.real / name).stat().st_mode & 0o077 for name in "df"] == [0, 0]
    tree.assert_synced({"d": "directory", "f": b"public\n", "d/f": b"public\n"})
    assert [(tree.real / name).stat().st_mode & 0o077 for name in "df"] == [0o055, 0o044]


def test_what_is_removed_at_once_costs_no_call(share, link):
    def make_and_remove():
        """Returns the names that went well within the delay. A slow machine makes them fewer."""
        quick = set()
        for name in (f"tmp{number}" for number in range(30)):
            began = time.monotonic()
            Path(name).write_text("data")
            os.unlink(name)
            os.symlink("text", name)
            os.unlink(name)
            os.mkdir(name)
            os.rmdir(name)
            if time.monotonic() - began < DELAY / 2:
                quick.add(name)
        return quick

    tree = new_tree(share)
    link.reset()
    quick = tree.early(make_and_remove)
    tree.assert_synced({})
    assert not quick & {call.name for call in link.calls()}
    assert len(quick) < 30 or changes_in(link.counts()) == {}


@one_of_each_protocol
def test_a_rename_of_an_unsent_file_is_only_its_creation(share, link):
    tree = new_tree(share)
    with link.hold_call("creation", name="d"):
        tree.shell("mkdir d; cd d; for n in 1 2 3; do echo $n >lock; mv lock config; done")
    tree.assert_synced({"d": "directory", "d/config": b"3\n"})
    assert [call.name for call in link.calls("creation")] == ["new", "d", "config"]
    assert link.counts()["rename"] == link.counts()["removal"] == 0


def test_rm_r_of_an_unsent_tree_costs_only_what_was_on_its_way(share, link):
    tree = new_tree(share)
    with link.hold_call("creation", name="top") as held:
        tree.early(make_tree, "top", 2, 3, 10)
        held.wait()
        link.reset()
        tree.shell("rm -r top/*")
        remover = Background(run, "rm", "-r", tree)
    remover.result()
    assert listing(share) == listing(tree.mount) == []
    assert changes_in(link.counts()) == {"removal": 2}


@pytest.mark.parametrize("stage, skip", [("creation", 20), ("write", 5), ("setattr", 3)])
@one_of_each_protocol
def test_rm_r_of_a_tree_that_is_being_sent(share, link, stage, skip):
    tree = new_tree(share)
    link.set_round_trip(ms=1)
    with link.hold_reply(stage, skip=skip, count=3) as held:
        names = len(tree.early(fill, ".", 15))
        held.wait()
        remover = Background(run, "rm", "-r", tree)
        remover.done(within=0.1)
    remover.result()
    assert listing(share) == listing(tree.mount) == []
    run("sync", tree.mount)
    # An RMDIR that comes too soon is sent again.
    assert link.counts()["creation"] <= names + 1 and link.counts()["removal"] <= names + 4


@one_of_each_protocol
def test_a_sent_file_is_removed_early_and_its_name_used_again(share, link):
    tree = new_tree(share)
    tree.shell("echo first >f; echo first >g")
    tree.wait_until_sent()
    with holding_changes(link):
        assert tree.shell("rm f g; ls") == ""
        writer = tree.start(Path("f").write_text, "second\n")
        writer.done(within=0.1)
    writer.result()
    tree.assert_synced({"f": b"second\n"})


@pytest.mark.backends("nfs3")
def test_with_delete_sync_the_removal_of_a_sent_file_waits(share, link):
    tree = new_tree(share, "delete=sync")
    tree.shell("echo data >f")
    tree.wait_until_sent()
    with link.hold_call("removal") as held:
        remover = tree.start(os.unlink, "f")
        held.wait()
        assert_waits(remover)
    remover.result()
    assert listing(tree.real) == []


@pytest.mark.parametrize("way_out", ["mv", "ln"])
@one_of_each_protocol
def test_a_file_that_has_left_the_tree_is_written_after_it(share, link, way_out):
    tree = new_tree(share)
    tree.shell(f"echo running >status; {way_out} status ../status")
    with link.hold_call("creation", name="f") as held:
        tree.shell("echo data >f")
        writer = Background(run, "sh", "-c", f"echo done >>{tree.mount}/status")
        held.wait()
        assert_waits(writer)
        assert (share / "status").read_text() == "running\n"
    writer.result()
    assert (tree.real / "f").read_text() == "data\n"


@one_of_each_protocol
def test_a_sync_waits_for_the_size_of_a_file_that_is_written_meanwhile(lab, share, link):
    signals = lab.directory()

    def size_and_write():
        os.mkdir("d")
        file = os.open("d/f", os.O_WRONLY | os.O_CREAT)
        os.ftruncate(file, 5000)
        (signals / "sized").touch()
        wait_until((signals / "go").exists, "the sync")
        os.write(file, b"data")
        os.close(file)

    tree = new_tree(share)
    with link.hold_call("write", count=None) as data:
        with link.hold_call("creation", name="d"):
            writer = tree.start(size_and_write)
            wait_until((signals / "sized").exists, "the truncation")
            syncer = Background(run, lab.briskctl, "sync", tree)
            wait_until(lambda: creations(lab, tree.mount)["trees"] == 0, "the tree's end")
            (signals / "go").touch()
            assert_waits(writer)
        data.wait()
        assert_waits(syncer)
    syncer.result()
    assert (tree.real / "d/f").stat().st_size == 5000
    writer.result()
