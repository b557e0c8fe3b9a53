"""O_EXCL in one call, with a birthmark as the proof that a lost reply needs."""

import errno
import os
import stat
import time

import pytest

from lab import Background
from lab.files import error_of
from lab.scripted_files import EXCLUSIVE, PERM, Node

pytestmark = pytest.mark.backends("nfs")


def create(path):
    file = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o440)
    os.write(file, b"ours")
    os.close(file)


@pytest.fixture
def proven(mount):
    """A mount that has seen the server keep a birthmark."""
    for number in range(4):
        create(mount / f"first{number}")
    return mount


def test_it_sets_no_attributes_afterwards(share, proven, link):
    with link.counting() as calls:
        for number in range(20):
            create(proven / str(number))
    assert calls["creation"] == 20 and calls["setattr"] == calls["OPEN_CONFIRM"] < 10
    made = os.stat(share / "19")
    assert stat.S_IMODE(made.st_mode) == 0o440 and abs(made.st_atime - made.st_ctime) < 60


@pytest.mark.parametrize("ran", [False, True], ids=["another client's", "its own"])
@pytest.mark.parametrize(
    "fault", ["cut", pytest.param("restart", marks=[pytest.mark.slow, pytest.mark.own_server()])]
)
def test_a_second_copy_knows_whose_file_it_finds(share, proven, link, ran, fault):
    with (link.hold_reply if ran else link.hold_call)("creation") as held:
        caller = Background(error_of, create, proven / "lock")
        held.wait()
        if not ran:
            (share / "lock").touch(0o440)
        if fault == "restart":
            time.sleep(1)  # servers tell their lives apart by the second in which they began
            share.server.restart()
        link.cut()
    assert caller.result() == (None if ran else errno.EEXIST)
    assert (share / "lock").read_bytes() == (b"ours" if ran else b"")


@pytest.mark.backends("nfs3")
@pytest.mark.parametrize("refuses", [False, True], ids=["dropped", "refused"])
def test_verifiers_stay_where_a_birthmark_does_not(lab, scripted, backend, refuses):
    mount = lab.mount(scripted.source, "vers=3")
    create(mount / "first")
    if refuses:
        scripted.script("SETATTR", lambda call: call.fail(PERM), times=1)
    for name in "abc":
        create(mount / name)
    assert [call.arguments.how[0] for call in scripted.seen("CREATE")] == [EXCLUSIVE] * 4
    assert [scripted.find(name).mode for name in "abc"] == [0o440] * 3


@pytest.mark.backends("nfs3")
def test_a_create_that_is_refused_its_birthmark_takes_a_verifier(
    lab, scripted, backend, monkeypatch
):
    mount = lab.mount(scripted.source, "vers=3")
    monkeypatch.setattr(Node, "keeps_atime", True)
    for name in "abc":
        create(mount / name)
    assert scripted.seen("CREATE")[-1].arguments.how[0] != EXCLUSIVE
    scripted.script("CREATE", lambda call: call.fail(PERM), times=1)
    create(mount / "lock")
    assert scripted.seen("CREATE")[-1].arguments.how[0] == EXCLUSIVE
