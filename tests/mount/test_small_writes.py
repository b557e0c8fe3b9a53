"""Programs that make many small files: calls that are not made, and calls that travel together."""

import os
import time

import pytest

from lab import listing, make_files, run

pytestmark = pytest.mark.backends("nfs")
THEN = 1_000_000_000


def test_a_new_file_that_is_read_back_costs_one_write_and_no_read(share, mount, link):
    with open(mount / "f.o", "w+b", buffering=0) as file:
        for offset in (64, 1000, 5000):
            os.pwrite(file.fileno(), b"section", offset)
            assert os.pread(file.fileno(), 16, offset - 9) == bytes(9) + b"section"
        os.pwrite(file.fileno(), b"header", 0)
        seen = os.pread(file.fileno(), 8192, 0)
    assert (link.counts()["write"], link.counts()["read"]) == (1, 0)
    assert (share / "f.o").read_bytes() == seen and len(seen) == 5007


@pytest.mark.parametrize(
    "gap, reads_back, is_new",
    [(100, False, True), (8192, True, True), (100, True, False)],
    ids=["never read", "wider than a page", "in an old file"],
)
def test_a_hole_is_left_for_another_client_to_fill(share, gap, reads_back, is_new):
    if not is_new:
        (share / "f").touch()
    with open(share.mount() / "f", "w+b", buffering=0) as ours:
        os.pwrite(ours.fileno(), b"a", 0)
        os.pwrite(ours.fileno(), b"c", gap + 1)
        if reads_back:
            assert ours.read() == b"a" + bytes(gap) + b"c"
        with open(share / "f", "r+b", buffering=0) as theirs:
            os.pwrite(theirs.fileno(), b"b" * gap, 1)
    assert (share / "f").read_bytes() == b"a" + b"b" * gap + b"c"


def test_so_is_a_hole_past_the_pages_that_were_read(share, mount):
    with open(mount / "f", "w+b", buffering=0) as ours:
        os.pwrite(ours.fileno(), b"a", 100)
        assert os.pread(ours.fileno(), 1, 0) == bytes(1)
        os.pwrite(ours.fileno(), b"a", 70_000)
        os.pwrite(ours.fileno(), b"c", 70_002)
        with open(share / "f", "r+b", buffering=0) as theirs:
            os.pwrite(theirs.fileno(), b"b", 70_001)
    assert (share / "f").read_bytes()[70_000:] == b"abc"


def test_the_first_name_in_a_new_directory_waits_for_its_own_call_alone(share, mount, link):
    (mount / "d").mkdir()
    with link.hold_reply("access") as asked, link.counting() as calls:
        (mount / "d/sub").mkdir()
        asked.wait()
    assert calls["lookup"] == 0 and listing(share / "d") == ["sub"]


@pytest.mark.reads_ahead
def test_a_run_of_missing_names_in_our_own_directory_turns_into_a_listing(mount, link):
    (mount / "d").mkdir()
    time.sleep(1.1)
    with link.counting() as calls:
        assert not any(os.path.lexists(mount / "d" / str(number)) for number in range(100))
    assert calls.total < 20


def test_times_travel_with_the_data_on_nfs4(share, mount, link, backend):
    with open(mount / "f", "wb", buffering=0) as file:
        file.write(b"data")
        with link.counting() as calls:
            os.utime(file.fileno(), (THEN, THEN))
        assert os.fstat(file.fileno()).st_mtime == THEN
    assert calls.total == (2 if backend == "nfs3" else 1)
    assert (os.stat(share / "f").st_mtime, (share / "f").read_bytes()) == (THEN, b"data")


def test_times_hold_when_the_write_is_sent_again(share, mount, link):
    with open(mount / "f", "wb", buffering=0) as file:
        file.write(b"data")
        with link.drop_reply("write", cut=True):
            os.utime(file.fileno(), (THEN, THEN))
    assert (os.stat(share / "f").st_mtime, (share / "f").read_bytes()) == (THEN, b"data")


def test_a_write_after_the_times_moves_them(share, mount):
    with open(mount / "f", "wb", buffering=0) as file:
        file.write(b"data")
        os.utime(file.fileno(), (THEN, THEN))
        file.write(b"more")
    assert abs(os.stat(share / "f").st_mtime - time.time()) < 60


@pytest.mark.reads_ahead
def test_mv_into_another_directory_looks_no_new_name_up(share, link):
    names = make_files(share / "new", 200)
    (share / "cur").mkdir()
    run("sh", "-c", "mv new/* cur/", cwd=share.mount("actimeo=600"))
    assert listing(share / "cur") == names
    assert link.counts().total <= 2.1 * 200


def test_another_clients_new_names_show_in_a_directory_that_both_fill(share, mount):
    for number in range(20):
        (mount / f"ours{number}").touch()
        time.sleep(0.02)  # so that the two changes do not share a timestamp
        (share / f"theirs{number}").touch()
        os.stat(mount / f"theirs{number}")


def test_a_few_stats_do_not_list_a_huge_directory(share, link):
    names = make_files(share / "d", 40_000)
    run("stat", *names[::2000], cwd=share.mount() / "d")
    assert link.counts()["listing"] == 0
