"""create=eager: what the server refuses late is seen, is named, and harms nothing else (P10)."""

import contextlib
import errno
import fcntl
import os
import re
import time
from pathlib import Path

import pytest
from eager import DELAY, EAGER, IDLE, NewTree, assert_waits, contents, fill, fill_up
from eager import holding_changes, new_tree

from lab import ALICE, BOB, Background, listing, make_files, namespaces, run, run_as, wait_until
from lab.control import briskctl
from lab.files import error_of, replace
from lab.rights import denial, make_file
from lab.scripted_files import ACCES, DQUOT, INVAL

pytestmark = [pytest.mark.backends("nfs"), pytest.mark.one_is_enough]
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")
scripted_only = pytest.mark.backends("nfs3")
full_disk = pytest.mark.export("small")
DATA = os.urandom(400_000)


def assert_reported(lab, mount, path, cause, user=None):
    """The log and one `briskctl sync` name the path and the cause."""
    result = briskctl(lab, "sync", mount, user=user, check=False)
    said = result.stdout + result.stderr
    assert result.returncode != 0 and re.search(f"{re.escape(path)}.*{cause}", said), said
    assert re.search(f"could not .*{re.escape(path)} .*{cause}", mount.log())
    briskctl(lab, "sync", mount, user=user)


def fail_late(share, user=ALICE, **arguments):
    """Returns a tree whose file `big` has found the disk full."""
    fill_up(share, leaving=len(DATA) // 4)
    tree = new_tree(share, user=user, **arguments)
    with holding_changes(share.link):
        tree.early(Path("big").write_bytes, DATA)
    tree.mount.wait_for_log("could not .*/big")
    return tree


@full_disk
def test_a_full_disk_is_reported_with_the_path(lab, open_share):
    (open_share / "old").write_text("old")
    tree = fail_late(open_share)
    assert_reported(lab, tree.mount, "new/big", "No space left", ALICE)
    assert (open_share / "old").read_text() == "old"
    # What it shows is now what the server has.
    assert (tree / "big").stat().st_size == (tree.real / "big").stat().st_size
    assert (tree / "big").read_bytes() == (tree.real / "big").read_bytes()


@full_disk
@one_of_each_protocol
def test_a_file_that_the_server_holds_in_part_is_never_reported_as_synced(open_share):
    tree = fail_late(open_share)
    (open_share / "ballast").unlink()
    for _ in range(2):
        assert "No space left" in run("sync", tree / "big", user=ALICE, check=False).stderr
    assert "No space left" in tree.sync().stderr
    assert run("sync", tree / "big", user=ALICE, check=False).returncode != 0


@full_disk
@one_of_each_protocol
def test_an_fsync_that_is_waiting_gets_the_error(share):
    def write_and_sync():
        file = os.open("big", os.O_WRONLY | os.O_CREAT)
        os.write(file, b"data")
        return error_of(os.fsync, file)

    fill_up(share)
    tree = new_tree(share)
    assert tree.early(write_and_sync) == errno.ENOSPC
    tree.sync()


CHANGES = {
    "create inside": lambda: Path("more").touch(),
    "mkdir inside": lambda: os.mkdir("more"),
    "unlink inside": lambda: os.unlink("big"),
    "create": lambda: Path("../done").touch(),
    "mkdir": lambda: os.mkdir("../done"),
    "symlink": lambda: os.symlink("new", "../done"),
    "link": lambda: os.link("../old", "../done"),
    "mknod": lambda: os.mkfifo("../done"),
    "rename": lambda: os.rename("../new", "../final"),
    "unlink": lambda: os.unlink("../old"),
    "rmdir": lambda: os.rmdir("../hollow"),
    "chmod": lambda: os.chmod("../old", 0o600),
    "truncate": lambda: os.truncate("../old", 0),
    "overwrite": lambda: Path("../old").write_text("new"),
    "patch": lambda: os.write(os.open("../old", os.O_WRONLY), b"new"),
}


@full_disk
@pytest.mark.parametrize("options", ["", "delete=eager"], ids=["default", "delete=eager"])
@one_of_each_protocol
def test_the_users_changes_fail_until_a_sync_has_reported_it(open_share, options):
    make_file(open_share / "old", 0o644, ALICE.uid, ALICE.gid)
    (open_share / "hollow").mkdir()
    tree = fail_late(open_share, options=options)
    (open_share / "ballast").unlink()
    tree.wait_until_sent()
    before = contents(open_share)
    errors = {name: tree.start(error_of, change).result() for name, change in CHANGES.items()}
    assert errors == dict.fromkeys(CHANGES, errno.ENOSPC)
    assert run_as(ALICE, (tree.mount / "old").read_text) == "secret"
    assert "No space left" in tree.sync().stderr
    assert contents(open_share) == before
    run("sh", "-ec", "rm -r new old; echo again >again", cwd=tree.mount, user=ALICE)
    assert listing(open_share) == ["again", "hollow"]


@full_disk
@one_of_each_protocol
def test_other_users_go_on_and_do_not_take_the_report(lab, open_share):
    (open_share / "elsewhere").mkdir()
    tree = fail_late(open_share)
    (open_share / "ballast").unlink()
    his = NewTree(open_share, tree.mount, "his", BOB)
    his.assert_synced(his.early(fill))
    (tree.mount / "roots").write_text("data")

    run("sync", tree.mount, user=BOB, check=False)
    assert "big" not in briskctl(lab, "sync", tree.mount, user=BOB, check=False).stderr
    run("sync", tree.mount / "elsewhere", user=ALICE)
    assert "No space left" in run("sync", tree.mount, check=False).stderr
    assert denial(ALICE, os.mkdir, tree.mount / "hers") == errno.ENOSPC
    assert_reported(lab, tree.mount, "new/big", "No space left")
    assert denial(ALICE, os.mkdir, tree.mount / "hers") is None


@full_disk
@pytest.mark.parametrize("options", ["", "delete=eager"], ids=["default", "delete=eager"])
def test_copying_and_then_removing_leaves_the_original_whole(share, link, options):
    make_files(share / "old/d", 30, content=DATA[:20_000])
    expected = contents(share / "old")
    fill_up(share, leaving=100_000)
    mount = share.mount(f"{EAGER},{options}".strip(","))
    link.set_round_trip(ms=1)
    result = run("sh", "-c", "cp -a old new && rm -rf old", cwd=mount, check=False)
    assert result.returncode != 0 and "No space left" in result.stderr
    run("sync", mount, check=False)
    assert contents(share / "old") == contents(mount / "old") == expected


@full_disk
@pytest.mark.parametrize("command", ["rm -rf old", "mv new final", "touch done"])
@one_of_each_protocol
def test_a_change_that_was_waiting_when_the_failure_came_is_refused(share, link, command):
    make_files(share / "old", 30)
    fill_up(share)
    tree = new_tree(share)
    with link.hold_call("write", count=None) as held:
        tree.early(Path("big").write_bytes, DATA)
        changer = Background(lambda: run(*command.split(), cwd=tree.mount, check=False))
        held.wait()
        assert_waits(changer)
    assert "No space left" in changer.result().stderr
    assert "No space left" in tree.sync().stderr
    assert listing(share) == ["ballast", "new", "old"] and len(listing(share / "old")) == 30


@full_disk
@one_of_each_protocol
def test_so_is_an_early_removal_of_the_only_whole_copy(share, link):
    fill_up(share, leaving=len(DATA) * 3 // 2)
    tree = new_tree(share)
    tree.early(Path("first").write_bytes, DATA)
    tree.wait_until_sent()
    with holding_changes(link):
        tree.shell("cat first >second; rm first")
    assert "No space left" in tree.sync().stderr
    assert (tree.real / "first").read_bytes() == (tree / "first").read_bytes() == DATA


@full_disk
@pytest.mark.backends("nfs4.2")
def test_a_failure_at_the_daemons_end_makes_its_exit_status(share, link):
    fill_up(share)
    tree = new_tree(share)
    with holding_changes(link):
        tree.early(Path("big").write_bytes, DATA)
        namespaces.unmount(tree.mount.path)
        tree.mount.wait_for_log("finishing")
    assert tree.mount.wait() == 1 and "new/big" in tree.mount.log()


def shell_in_scripted_tree(lab, scripted, script):
    """Returns the mount. On a slow machine the script itself may see the error."""
    mount = lab.mount(scripted.source, f"vers=3,{EAGER}")
    began = time.monotonic()
    result = run("sh", "-c", f"cd {mount}; mkdir new; cd new; {script}", check=False)
    if result.stderr and time.monotonic() - began > DELAY:
        pytest.skip("the machine was so slow that the error came before the script's end")
    assert result.stderr == ""
    return mount


@scripted_only
@pytest.mark.parametrize(
    "procedure, script",
    [("CREATE", "echo data >'a:b'"), ("MKDIR", "mkdir -p a:b/c"), ("SYMLINK", "ln -s x a:b")],
    ids=["file", "directory", "symlink"],
)
def test_a_refused_name_is_reported_and_the_rest_is_sent(lab, backend, scripted, procedure, script):
    scripted.script(
        procedure, lambda call: call.fail(INVAL) if ":" in call.arguments.name else None
    )
    mount = shell_in_scripted_tree(lab, scripted, f"echo 1 >before; {script}; echo 2 >after")
    mount.wait_for_log("could not create new/a:b ")
    assert error_of(os.mkdir, mount / "other") == errno.EIO
    assert_reported(lab, mount, "new/a:b", "Invalid argument")
    assert listing(mount / "new") == sorted(scripted.find("new").entries) == ["after", "before"]
    assert (scripted.find("new/before").data, scripted.find("new/after").data) == (b"1\n", b"2\n")
    assert error_of(os.lstat, mount / "new/a:b") == errno.ENOENT
    assert mount.log().count("could not") == 1


@scripted_only
@pytest.mark.parametrize("procedure", ["CREATE", "WRITE"])
def test_a_quota_is_reported_as_such(lab, backend, scripted, procedure):
    scripted.script(procedure, lambda call: call.fail(DQUOT))
    mount = shell_in_scripted_tree(lab, scripted, "echo data >f")
    mount.wait_for_log("could not .*new/f ")
    assert error_of(os.mkdir, mount / "other") == errno.EDQUOT
    assert_reported(lab, mount, "new/f", "quota")


@scripted_only
def test_a_refused_mode_is_reported(lab, backend, scripted):
    scripted.script("SETATTR", lambda call: call.fail(ACCES))
    mount = lab.mount(scripted.source, f"vers=3,{EAGER}")
    began = time.monotonic()
    (mount / "new/d").mkdir(parents=True)
    wait_until(lambda: scripted.find("new/d"), "the directory")
    error = error_of(os.chmod, mount / "new/d", 0o700)
    if error and time.monotonic() - began > IDLE:
        pytest.skip("the machine stalled for so long that the tree has ended")
    assert_reported(lab, mount, "new/d", "Permission denied")
    assert (mount / "new/d").stat().st_mode & 0o777 == 0o755


@scripted_only
@pytest.mark.parametrize(
    "script, inside",
    [("echo lower >name; echo upper >NAME", ""), ("mkdir name NAME; echo lower >name/f", "/f")],
    ids=["files", "directories"],
)
def test_names_that_differ_only_in_case_are_not_merged(lab, backend, scripted, script, inside):
    scripted.ignores_case = True
    mount = shell_in_scripted_tree(lab, scripted, script)
    wait_until(lambda: "could not" in mount.log(), "the failure")
    (winner,) = scripted.find("new").entries
    assert_reported(lab, mount, f"new/{winner.swapcase()}", "File exists")
    assert listing(mount / "new") == [winner]
    if winner == "name" or not inside:
        assert scripted.find(f"new/{winner}{inside}").data == (
            b"lower\n" if winner == "name" else b"upper\n"
        )
    else:
        assert not scripted.find("new/NAME").entries


OURS = {
    "file": "echo ours >d/x",
    "directory": "mkdir d/x; echo ours >d/x/f",
    "symlink": "ln -s ours d/x",
    "link": "echo ours >d/f; ln d/f d/x",
    "rename": "echo ours >d/f; mv d/f d/x",
}


@pytest.mark.parametrize("ours", OURS)
@one_of_each_protocol
def test_another_clients_name_is_not_overwritten(lab, share, link, ours):
    tree = new_tree(share)
    with link.hold_reply("creation", name="d"):
        tree.shell(f"mkdir d; {OURS[ours]}; echo ours >d/other")
        wait_until((tree.real / "d").exists, "the directory")
        if ours == "directory":
            (tree.real / "d/x").mkdir()
        theirs = tree.real / ("d/x/f" if ours == "directory" else "d/x")
        theirs.write_text("theirs")
        before = theirs.stat()
    assert_reported(lab, tree.mount, "new/d/x", "File exists")
    assert theirs.stat() == before and theirs.read_text() == "theirs"
    assert (tree.real / "d/other").read_text() == "ours\n"
    assert contents(tree.path) == contents(tree.real)


def tree_with_a_changed_file(share, change):
    """Our f has been sent, and then another client has put its own text there."""
    tree = new_tree(share)
    tree.shell("echo first >f")
    tree.wait_until_sent()
    change(tree.real / "f", "their longer text")
    return tree


@pytest.mark.parametrize(
    "ours, theirs",
    [("echo ours >>f", Path.write_text), (": >f", Path.write_text), ("echo ours >f", replace)],
    ids=["append", "truncate", "replaced"],
)
@one_of_each_protocol
def test_nor_is_a_sent_file_that_another_client_has_changed(lab, share, ours, theirs):
    tree = tree_with_a_changed_file(share, theirs)
    tree.shell(ours)
    assert_reported(lab, tree.mount, "new/f", "")
    assert (tree.real / "f").read_text() == (tree / "f").read_text() == "their longer text"


@one_of_each_protocol
def test_an_early_removal_spares_another_clients_file_of_that_name(share):
    tree = tree_with_a_changed_file(share, replace)
    tree.shell("rm f")
    tree.sync()
    assert contents(tree.real) == contents(tree.path) == {"f": b"their longer text"}


@pytest.mark.parametrize("removed", ["new", "new/d"])
@one_of_each_protocol
def test_a_tree_that_another_client_removes_is_not_reported_as_synced(lab, share, link, removed):
    tree = new_tree(share)
    with link.hold_call("creation", name="f") as held:
        tree.shell("mkdir d; echo data >d/f")
        held.wait()
        run("rm", "-r", share / removed)
    assert_reported(lab, tree.mount, "new/d/f", "")
    assert contents(tree.mount) == contents(share)


@one_of_each_protocol
def test_another_clients_other_names_do_no_harm(share, link):
    tree = new_tree(share)
    with holding_changes(link):
        expected = tree.early(fill)
        (tree.real / "theirs").write_text("theirs")
    tree.assert_synced({**expected, "theirs": b"theirs"})
    assert contents(tree.path) == contents(tree.real)


@pytest.mark.parametrize("ours", ["echo ours >taken", "mkdir -p taken/d; echo ours >taken/d/f"])
@one_of_each_protocol
def test_what_another_client_has_under_our_name_is_not_reported_as_synced(lab, share, ours):
    tree = new_tree(share)
    paths = ["taken", "taken/d"] if "mkdir" in ours else ["taken"]
    if "mkdir" in ours:
        (tree.real / "taken/d").mkdir(parents=True)
    else:
        (tree.real / "taken").write_text("theirs")
    tree.shell(ours)
    tree.mount.wait_for_log("could not create .*new/taken")
    for path in paths:
        assert "File exists" in run("sync", tree / path, check=False).stderr
    if "mkdir" in ours:
        assert "new/taken" in briskctl(lab, "sync", tree / "taken/d", check=False).stderr
    assert_reported(lab, tree.mount, "new/taken", "File exists")
    run("sync", *(tree / path for path in paths))


@pytest.mark.parametrize("target", ["free", "ours"])
@one_of_each_protocol
def test_a_rename_that_waits_spares_a_name_that_the_tree_has_hidden(share, target):
    tree = new_tree(share)
    tree.shell("echo source >source; echo ours >ours")
    tree.wait_until_sent()
    (tree.real / "next").write_text("theirs")
    (tree.real / "next").rename(tree.real / target)
    assert tree.early(error_of, os.rename, "source", target) == errno.EEXIST
    assert (tree / target).read_text() == "theirs"
    # Now that the caller can see it, a rename replaces it as anywhere.
    os.rename(tree / "source", tree / target)
    assert (tree.real / target).read_text() == "source\n"


def truncate_by_name():
    os.truncate("f", 0)


def lock_and_write():
    with open("f", "r+") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
            os.write(file.fileno(), b"ours")
        with contextlib.suppress(OSError):
            file.close()


@pytest.mark.parametrize("change", [truncate_by_name, lock_and_write])
@one_of_each_protocol
def test_a_file_that_another_client_has_moved_is_not_changed_by_its_old_name(lab, share, change):
    tree = tree_with_a_changed_file(share, lambda path, _: path.rename(share / "kept"))
    tree.early(change)
    assert_reported(lab, tree.mount, "new/f", "")
    assert re.search("could not write new/f .*another client has moved", tree.mount.log())
    assert (share / "kept").read_text() == "first\n"
