"""The fast paths, shown by what crosses the link and not by the clock."""

import itertools
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from lab import Background, Directory, listing, make_files, make_tree, run
from lab.control import status

pytestmark = pytest.mark.backends("nfs")
# Long enough that nothing expires while a loaded machine runs a test.
PATIENT = "actimeo=600"


def long_listing(path, buffer_size):
    with Directory(path, buffer_size) as directory:
        names = directory.rest()
        os.stat(names[-1], dir_fd=directory.fd)
    return len(names)


@pytest.mark.slow
def test_a_huge_directory_is_listed_in_few_calls_and_once_for_ten_readers(share, link):
    make_files(share / "d", 200_000)
    share.settle()
    alone = share.second_mount(PATIENT)
    assert run("ls", "-fl", alone / "d").stdout.count("\n") == 200_003
    assert alone.link.counts().total <= 60
    one = alone.link.counts()["listing"]
    assert alone.unmount() == 0

    mount = share.mount(PATIENT)
    link.set_round_trip(ms=10)
    readers = []
    for number in range(10):
        readers.append(Background(long_listing, mount / "d", 2048 << number))
        time.sleep(0.05)
    assert [reader.result() for reader in readers] == [200_000] * 10
    assert link.counts()["listing"] <= one * 1.1


def test_a_still_directory_costs_one_call_to_confirm(share, link):
    make_files(share / "d", 2000)
    share.settle()
    mount = share.mount(PATIENT)
    first = run("ls", "-l", mount / "d").stdout
    assert link.counts().total <= 6
    link.reset()
    assert run("ls", "-l", mount / "d").stdout == first
    # Opening it checks its name and the caller's rights as well.
    assert link.counts()["listing"] == 0 and link.counts().total <= 3
    with Directory(mount / "d") as directory:
        directory.rest()
        link.reset()
        directory.seek(0)
        assert len(directory.rest()) == 2000
    assert (link.counts()["listing"], link.counts().total) == (0, 1)


@pytest.mark.reads_ahead
def test_expired_attributes_are_refreshed_by_the_page(share, link, fresh_listings):
    names = make_files(share / "d", 2000)
    share.settle()
    mount = share.mount("actimeo=3")
    run("ls", "-l", mount / "d")
    cold = link.counts().total + 1  # the root's attributes came with the mount
    os.truncate(share / "d" / names[1000], 12345)
    time.sleep(3.1)
    with link.counting() as calls:
        assert " 12345 " in run("ls", "-l", mount / "d").stdout
    assert calls.total <= cold


@pytest.mark.reads_ahead
def test_a_run_of_lookups_turns_into_a_listing(share, link):
    names = make_files(share / "d", 2000)
    mount = share.mount(PATIENT)
    for name in random.Random(1).sample(names, 500):
        os.stat(mount / "d" / name)
    assert link.counts().total <= 50


def test_a_few_lookups_do_not(share, link):
    names = make_files(share / "d", 2000)
    mount = share.mount(PATIENT)
    for name in names[:3]:
        os.stat(mount / "d" / name)
    assert link.counts()["listing"] == 0


def test_rm_costs_about_one_call_a_file_and_keeps_many_in_flight(share, link):
    make_files(share / "d", 3000)
    mount = share.mount()
    link.set_round_trip(ms=10)
    run("rm", "-rf", mount / "d")
    assert listing(share) == []
    assert link.counts()["removal"] in (3001, 3002)  # the RMDIR may have come too soon
    assert link.counts().total <= 3050
    assert link.most_in_flight("removal") >= 30


@pytest.mark.reads_ahead
def test_removals_overlap_across_a_tree_of_small_directories(share, link):
    make_tree(share / "top", depth=2, branching=10, files=3)
    mount = share.mount()
    link.set_round_trip(ms=60)
    run("rm", "-rf", mount / "top")
    assert listing(share) == []
    assert 411 <= link.counts()["removal"] <= 411 + 111  # so may the last RMDIRs
    assert link.counts().total <= 411 + 3 * 111
    assert link.most_in_flight("removal") >= 10


DELETERS = {
    "rm *": "cd d && rm *",
    "xargs rm": "find d -type f -print0 | xargs -0 rm",
    "find -delete": "find d -delete",
    "rsync --delete": "rsync -r --delete empty/ d/",
    "shutil.rmtree": f"{sys.executable} -c 'import shutil; shutil.rmtree(\"d\")'",
}


@pytest.mark.parametrize("deleter", DELETERS)
def test_other_deleters_are_pipelined_too(share, link, deleter):
    make_files(share / "d", 600)
    (share / "empty").mkdir()
    mount = share.mount()
    link.set_round_trip(ms=10)
    run("sh", "-c", f"({DELETERS[deleter]}) && sync .", cwd=mount)
    assert list(share.path.glob("d/*")) == []
    assert link.counts().total <= 660
    assert link.most_in_flight("removal") >= 10


@pytest.mark.parametrize("walker", ["du", "find", "ls -lR"])
@pytest.mark.reads_ahead
def test_a_walk_is_read_ahead(share, link, walker):
    make_tree(share / "top", depth=2, branching=12, files=3)
    mount = share.mount(PATIENT)
    link.set_round_trip(ms=60)
    assert "d11/d11" in run(*walker.split(), mount / "top").stdout
    directories = 1 + 12 + 144
    assert link.counts()["listing"] <= directories * 1.1
    assert link.counts().total <= directories * 2.5  # a listing and the caller's rights
    assert link.most_in_flight("listing") >= 10


@pytest.mark.reads_ahead
@pytest.mark.parametrize("walker", ["ls -R", "ls -Rr"])
def test_a_walk_that_sorts_its_directories_is_read_ahead_too(share, link, walker):
    make_tree(share / "top", depth=2, branching=12, files=1)
    mount = share.mount(PATIENT)
    run(*walker.split(), mount / "top")
    # Only a directory that was not read ahead has its name checked.
    assert link.counts()["lookup"] <= (1 + 12 + 144) // 3


@pytest.mark.reads_ahead
def test_max_inflight_limits_read_ahead(share, link):
    make_tree(share / "top", depth=2, branching=8, files=1)
    mount = share.mount("max_inflight=3")
    link.set_round_trip(ms=5)
    run("du", mount / "top")
    assert link.most_in_flight("listing") <= 3 + 1  # and the one that du is waiting for


def test_a_plain_ls_reads_nothing_ahead(share, link):
    make_tree(share / "top", depth=2, branching=10, files=1)
    mount = share.mount()
    run("ls", "-l", mount / "top")
    assert mount.unmount() == 0
    assert link.counts()["listing"] == 1


def test_a_walk_that_stops_early_wastes_little(share, link):
    make_tree(share / "top", depth=3, branching=10, files=1)
    mount = share.mount()
    run("find", mount / "top", "-type", "f", "-quit")
    time.sleep(0.5)
    assert link.counts()["listing"] <= 111  # a tenth of the tree


def test_the_page_cache_is_kept_while_a_file_is_unchanged(share, link):
    (share / "f").write_bytes(b"a" * 300_000)
    share.settle()
    mount = share.mount()
    assert (mount / "f").read_bytes() == b"a" * 300_000
    with link.counting() as calls:
        assert (mount / "f").read_bytes() == b"a" * 300_000
    assert calls["read"] == 0
    (share / "f").write_bytes(b"b" * 300_000)
    assert (mount / "f").read_bytes() == b"b" * 300_000


def test_a_small_file_takes_two_calls_in_a_listed_directory(share, link):
    mount = share.mount(PATIENT)
    listing(mount)
    (mount / "first").write_bytes(bytes(4096))
    with link.counting() as calls:
        for number in range(20):
            fd = os.open(mount / str(number), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
            os.write(fd, bytes(4096))
            os.close(fd)
    # Nobody waits for NFSv4's CLOSE.
    # NFSv4.0 confirms each new open owner, and needs another only while all are busy closing.
    assert calls["OPEN_CONFIRM"] < 10
    others = calls["write"] + calls["close"] + calls["OPEN_CONFIRM"]
    assert calls["creation"] == calls.total - others == 20
    assert calls["write"] == 20


@pytest.mark.parametrize("command", ["ls -lR", "rm -r"])
@pytest.mark.parametrize("target", ["/copy", ""], ids=["the copy", "both"])
def test_a_linked_tree_costs_no_more_calls_than_plain_files(share, command, target):
    numbers = itertools.count()

    def calls(copy):
        top = f"top{next(numbers)}"
        make_tree(share / top / "original", depth=2, branching=3, files=15)
        run("cp", copy, share / top / "original", share / top / "copy")
        mount = share.second_mount()
        run(*command.split(), f"{mount}/{top}{target}")
        assert mount.unmount() == 0
        return mount.link.counts().total

    # A busy machine makes a walker pause, which costs calls. So a miss is measured again.
    plain, linked = [], []
    while not linked or (min(linked) > 1.1 * min(plain) and len(linked) < 5):
        plain.append(calls("-a"))
        linked.append(calls("-al"))
    assert min(linked) <= 1.1 * min(plain)


def test_an_idle_mount_sends_nothing(share, mount, link):
    listing(mount)
    with link.counting() as calls:
        time.sleep(1)
    assert calls.total == 0


@pytest.mark.backends("local")
def test_a_listing_of_names_does_not_stat_every_entry(lab, share):
    make_files(share / "d", 5000)
    mount = share.mount()

    def stats_during(*command):
        trace = lab.directory() / "trace"
        strace = ["strace", "-f", "-e", "trace=%%stat", "-o", trace, "-p", str(mount.pid)]
        with subprocess.Popen(strace, stderr=subprocess.PIPE, text=True) as tracer:
            assert "attached" in tracer.stderr.readline()
            assert run(*command).stdout.count("\n") > 5000
            tracer.send_signal(signal.SIGINT)
            tracer.communicate()
        return trace.read_text().count("\n")

    assert stats_during("ls", "-f", mount / "d") < 500
    assert stats_during("ls", "-fl", mount / "d") > 4500


@pytest.mark.backends("local")
@pytest.mark.parametrize("is_still", [True, False])
@pytest.mark.reads_ahead
def test_a_deleter_that_peeks_first_does_not_look_up_every_file(lab, share, is_still):
    """As rm of coreutils 9.1 does. That of 9.7 does not peek."""
    make_files(share / "d", 5000)
    if is_still:
        share.settle()
    mount = share.mount(PATIENT)
    with Directory(mount / "d") as directory:
        directory.batch()
    for name in os.listdir(mount / "d"):
        os.unlink(mount / "d" / name)
    os.rmdir(mount / "d")
    assert listing(share) == []
    assert status(lab, mount)["requests"]["lookup"]["count"] < 50
