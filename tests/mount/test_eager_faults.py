"""create=eager: cut links, lost replies, server restarts and the daemon's end lose nothing."""

import os
import signal
import time
from pathlib import Path

import pytest
from eager import EAGER, NewTree, contents, describe, fill, holding_changes, new_tree

from lab import ALICE, Background, run, wait_until
from lab.control import briskctl
from lab.files import error_of

pytestmark = [pytest.mark.backends("nfs"), pytest.mark.one_is_enough]
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")
DATA = os.urandom(3 << 20)
CALLS = {
    "create": ("creation", "f1"),
    "mkdir": ("creation", "b"),
    "symlink": ("creation", "soft"),
    "link": ("link", None),
    "write": ("write", None),
    "setattr": ("setattr", None),
}


def fill_and_set_times(top="."):
    fill(top)
    Path(top, "a/big").write_bytes(DATA)
    for path in [*Path(top).rglob("*")]:
        os.utime(path, (1000, 2000))


@pytest.fixture
def expected(lab):
    local = lab.directory()
    fill_and_set_times(local)
    return describe(local, times=True)


def assert_whole(tree, expected):
    assert (tree.sync().stderr, describe(tree.real, times=True)) == ("", expected)
    assert describe(tree.path, times=True) == expected


@pytest.mark.parametrize("call", CALLS)
def test_a_reply_is_lost_with_its_connection(share, link, expected, call):
    tree, (kind, name) = new_tree(share), CALLS[call]
    dropped = link.drop_reply(kind, name=name, cut=True)
    tree.early(fill_and_set_times)
    assert_whole(tree, expected)
    assert dropped.caught


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.backends("nfs3", "nfs4.0", "nfs4.1")
@pytest.mark.own_server
@pytest.mark.slow
def test_a_reply_is_lost_in_a_restart(share, link, expected, call):
    """The server then has no memory of the call, so its second copy finds the first one's work."""
    born = time.monotonic()
    tree, (kind, name) = new_tree(share), CALLS[call]
    with link.hold_reply(kind, name=name) as held:
        tree.early(fill_and_set_times)
        held.wait()
        # Servers tell their lives apart by the second in which they began.
        time.sleep(max(0, born + 1 - time.monotonic()))
        share.server.restart()
        link.cut()
    assert_whole(tree, expected)


@pytest.mark.parametrize("kind", ["directory", "symlink"])
@one_of_each_protocol
def test_a_second_copy_does_not_take_another_clients_name_for_its_own(share, link, kind):
    tree = new_tree(share)
    with link.hold_call("creation", name="x") as held:
        tree.shell("mkdir x; echo ours >x/f" if kind == "directory" else "ln -s ours x")
        held.wait()
        script = "mkdir x; echo theirs >x/g" if kind == "directory" else "ln -s theirs x"
        run("sh", "-ec", script, cwd=tree.real)
        before = contents(tree.real)
        link.cut()
    assert "File exists" in tree.sync().stderr and "new/x" in tree.mount.log()
    assert contents(tree.real) == before


def test_work_goes_on_while_the_link_is_down(share, link, expected):
    tree = new_tree(share)
    tree.early(os.listdir, ".")
    with holding_changes(link):
        tree.early(fill_and_set_times)
        link.refuse()
        link.cut()
    syncer = Background(tree.sync)
    assert not syncer.done(within=0.2)
    link.accept()
    assert syncer.result().stderr == ""
    assert_whole(tree, expected)


@pytest.mark.slow
def test_the_link_is_cut_again_and_again(lab, share, link):
    local = lab.directory()
    fill(local, files=60)
    tree = new_tree(share)
    link.set_round_trip(ms=2)
    cuts = [link.drop_reply("any", cut=True, skip=skip) for skip in range(30, 300, 37)]
    tree.start(fill, ".", 60).result()
    assert (tree.sync().stderr, describe(tree.real)) == ("", describe(local))
    assert sum(cut.caught for cut in cuts) > 1


@pytest.mark.backends("nfs3")
def test_data_that_a_restart_takes_before_its_commit_is_written_again(lab, backend, scripted):
    def restart(call):
        scripted.lose_uncommitted()
        scripted.write_verifier += 1

    scripted.script("COMMIT", restart, times=1)
    mount = lab.mount(scripted.source, f"vers=3,{EAGER}")
    (mount / "new").mkdir()
    (mount / "new/big").write_bytes(DATA)
    (mount / "new/small").write_bytes(b"small")
    run("sync", mount / "new")
    scripted.lose_uncommitted()
    assert scripted.seen("COMMIT") and scripted.find("new/small").data == b"small"
    assert hash(bytes(scripted.find("new/big").data)) == hash(DATA)


@pytest.mark.backends("nfs3")
@pytest.mark.slow
def test_a_soft_mount_that_gives_up_says_so(share, link):
    tree = new_tree(share, "soft,timeo=5,retrans=1")
    with link.drop_call("creation", count=None):
        tree.shell("echo data >f")
        tree.mount.wait_for_log("could not create new/f")
    wait_until(lambda: run("ls", tree.mount, check=False).returncode == 0, "the server")
    assert tree.sync().returncode != 0


@pytest.mark.parametrize("confirm", ["fsync", "sync DIR", "briskctl sync"])
@one_of_each_protocol
def test_what_was_confirmed_is_whole_after_a_kill(lab, share, link, confirm):
    tree = new_tree(share)
    link.set_round_trip(ms=5)
    made = tree.early(fill)
    if confirm == "fsync":
        run("sync", tree / "a/b/f2", tree / "a/hard")
        made = {name: made[name] for name in ("a/b/f2", "a/hard")}
    elif confirm == "sync DIR":
        run("sync", tree)
    else:
        briskctl(lab, "sync", tree)
    link.stall()
    assert tree.mount.kill() == -signal.SIGKILL
    link.cut()
    assert contents(tree.real).items() >= made.items()


@pytest.mark.parametrize("how", ["unmount", "signal"])
def test_the_daemons_end_finishes_what_is_pending(share, link, expected, how):
    tree = new_tree(share)
    with holding_changes(link):
        tree.early(fill_and_set_times)
        tree.mount.end(how)
        with pytest.raises(TimeoutError):
            tree.mount.wait(timeout=0.1)
    assert tree.mount.wait() == 0
    assert describe(tree.real, times=True) == expected


@one_of_each_protocol
def test_a_signal_saves_a_file_that_is_still_open(share):
    tree = new_tree(share)
    files = [os.open(tree / name, os.O_WRONLY | os.O_CREAT) for name in ("kept", "unlinked")]
    for file in files:
        os.write(file, b"never closed")
    os.unlink(tree / "unlinked")
    assert tree.mount.kill(signal.SIGTERM) == 0
    for file in files:
        error_of(os.close, file)
    assert contents(tree.real) == {"kept": b"never closed"}


@pytest.mark.backends("nfs3")
def test_giving_up_logs_what_is_left(share, link):
    tree = new_tree(share, "shutdown_timeout=1")
    with holding_changes(link):
        tree.shell("echo data >left")
        tree.mount.end("signal")
        assert tree.mount.wait() == 1
    assert "new/left" in tree.mount.log()


@pytest.mark.backends("nfs4.2")
def test_a_users_own_mount_does_the_same(open_share, link):
    tree = NewTree(open_share, open_share.mount(EAGER, user=ALICE), user=ALICE)
    with holding_changes(link):
        made = tree.early(fill)
        run("fusermount3", "-u", tree.mount, user=ALICE)
    assert tree.mount.wait() == 0 and contents(tree.real) == made
