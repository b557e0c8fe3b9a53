"""create=eager: nobody gains a right to a file by its not having reached the server yet."""

import errno
import os
from pathlib import Path

import pytest
from eager import assert_waits, contents, describe, holding_changes, new_tree
from mounted import directory_of

from lab import ALICE, BOB, Background, run, run_as
from lab.files import error_of

pytestmark = [pytest.mark.backends("nfs3", "nfs4.1"), pytest.mark.one_is_enough]

HERS = """
    mkdir -m 700 private; mkdir -m 711 blind; mkdir -m 1777 sticky; mkdir -m 777 open; mkdir plain
    for d in private blind sticky open plain; do echo public >$d/f; done
    (umask 077; echo secret >plain/secret)
    echo secret >plain/closed; chmod 600 plain/closed
    echo shared >plain/shared; chmod 666 plain/shared
"""
ATTEMPTS = {
    "read a secret": lambda top: (top / "plain/secret").read_text(),
    "read after a chmod": lambda top: (top / "plain/closed").read_text(),
    "read below a closed directory": lambda top: (top / "private/f").read_text(),
    "list a closed directory": lambda top: os.listdir(top / "private"),
    "list a blind directory": lambda top: os.listdir(top / "blind"),
    "write": lambda top: (top / "plain/f").write_text("his"),
    "truncate": lambda top: os.truncate(top / "plain/f", 0),
    "chmod": lambda top: os.chmod(top / "plain/secret", 0o666),
    "chown": lambda top: os.chown(top / "plain/secret", BOB.uid, BOB.gid),
    "set times": lambda top: os.utime(top / "plain/shared", (1, 1)),
    "create": lambda top: (top / "plain/his").touch(),
    "mkdir": lambda top: os.mkdir(top / "plain/his"),
    "symlink": lambda top: os.symlink("f", top / "plain/his"),
    "unlink": lambda top: os.unlink(top / "plain/f"),
    "unlink in a sticky directory": lambda top: os.unlink(top / "sticky/f"),
    "rename": lambda top: os.rename(top / "plain/secret", top / "open/taken"),
    "access": lambda top: os.access(top / "plain/secret", os.R_OK),
    "read what is public": lambda top: (top / "blind/f").read_text(),
    "write what is shared": lambda top: (top / "plain/shared").write_text("his"),
    "create where all may": lambda top: (top / "sticky/his").write_text("his"),
    "unlink where all may": lambda top: os.unlink(top / "open/f"),
}


def outcome(attempt, top):
    try:
        return attempt(top)
    except PermissionError:
        return "refused"


@pytest.mark.every_mode
def test_another_user_may_do_just_what_he_could_on_a_disk(lab, open_share, link):
    local = directory_of(lab, ALICE)
    run("sh", "-ec", HERS, cwd=local, user=ALICE)
    expected = run_as(BOB, lambda: {name: outcome(it, local) for name, it in ATTEMPTS.items()})
    tree = new_tree(open_share, user=ALICE)
    with holding_changes(link):
        tree.shell(HERS)
        callers = {
            name: Background(outcome, attempt, tree.path, user=BOB)
            for name, attempt in ATTEMPTS.items()
        }
        assert_waits(callers["create where all may"])
    assert {name: caller.result() for name, caller in callers.items()} == expected
    assert (tree.sync().stderr, describe(tree.real)) == ("", describe(local))


@pytest.mark.export("root_squash")
@pytest.mark.parametrize("permissions", ["kernel", "server"])
def test_a_squashed_root_cannot_read_what_is_unsent(open_share, link, permissions):
    """The kernel lets root do anything, so only the server can refuse this."""
    tree = new_tree(open_share, f"permissions={permissions}", user=ALICE)
    with holding_changes(link):
        tree.shell("umask 077; mkdir d; echo secret >f; echo secret >d/f; cat f d/f; ls d")
        attempts = [(Path.read_text, "f"), (Path.read_text, "d/f"), (os.listdir, "d")]
        attempts += [(os.unlink, "f"), (os.mkdir, "roots")]
        callers = [Background(error_of, call, tree / name) for call, name in attempts]
        callers[0].done(within=0.1)
    assert [caller.result() for caller in callers] == [errno.EACCES] * len(attempts)
    tree.assert_synced({"d": "directory", "f": b"secret\n", "d/f": b"secret\n"})


@pytest.mark.parametrize("permissions", ["kernel", "server"])
def test_a_closed_top_hides_what_is_below(open_share, link, permissions):
    tree = new_tree(open_share, f"permissions={permissions}", user=ALICE, mode=0o700)
    with holding_changes(link):
        tree.shell("mkdir d; echo public >d/f; cat d/f")
        reader = Background(error_of, (tree / "d/f").read_text, user=BOB)
        reader.done(within=0.1)
    assert reader.result() == errno.EACCES


@pytest.mark.parametrize("permissions", ["kernel", "server"])
def test_the_owner_gains_no_right_either(open_share, link, permissions):
    def attempts():
        return [
            error_of(Path("read-only").write_text, "new"),
            error_of(Path("write-only").read_text),
            error_of(os.truncate, "read-only", 0),
            error_of(os.mkdir, "closed/d"),
            error_of(os.chown, "read-only", BOB.uid, -1),
            error_of(os.chown, "read-only", -1, BOB.gid),
        ]

    tree = new_tree(open_share, f"permissions={permissions}", user=ALICE)
    tree.shell(
        "echo data | tee read-only >write-only; chmod 400 read-only; chmod 200 write-only;"
        "mkdir -m 500 closed"
    )
    assert tree.early(attempts) == [errno.EACCES] * 4 + [errno.EPERM] * 2
    tree.assert_synced({"read-only": b"data\n", "write-only": b"data\n", "closed": "directory"})


def test_another_users_write_and_the_owners_both_arrive(open_share, link):
    tree = new_tree(open_share, user=ALICE)
    with holding_changes(link):
        tree.shell("umask 0; echo first >log")
        his = Background(run, "sh", "-ec", f"echo second >>{tree}/log", user=BOB)
        assert_waits(his)
    his.result()
    run("sh", "-ec", f"echo third >>{tree}/log", user=ALICE)
    tree.assert_synced({"log": b"first\nsecond\nthird\n"})
    assert contents(tree.path) == contents(tree.real)
