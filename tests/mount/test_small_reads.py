"""Links and small files: what is kept or fetched early, and that nothing stale or forbidden is."""

import errno
import fcntl
import mmap
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import ALICE, BOB, Background, listing, make_files, run, wait_until
from lab.files import error_of, replace
from lab.rights import denial, make_file
from lab.scripted_files import ACCES

pytestmark = pytest.mark.backends("nfs")
# Long enough that nothing expires while a loaded machine runs a test.
PATIENT = "actimeo=600"
NOCTO = f"{PATIENT},nocto"
LARGEST_READ_UNASKED = 64 << 10


def make_links(directory, count):
    directory.mkdir()
    for number in range(count):
        os.symlink(f"to{number}", directory / str(number))


def make_texts(directory, count):
    """Files that each hold their own name."""
    names = make_files(directory, count)
    for name in names:
        (directory / name).write_text(name)
    return names


def read_texts(directory, names):
    assert [(directory / name).read_text() for name in names] == list(names)


def calls_so_far(mount, link):
    os.statvfs(mount)  # a round trip, for whatever was about to be sent
    return link.counts()


def test_a_link_is_read_once(share, link):
    (share / "file").touch()
    os.symlink("file", share / "link")
    mount = share.mount(PATIENT)
    os.symlink("file", mount / "ours")
    for name in ["link", "ours"] * 100:
        os.stat(mount / name)
    assert link.counts()["READLINK"] == 1


def test_a_replaced_link_shows_when_its_attributes_expire(share):
    os.symlink("old", share / "link")
    mount = share.mount("actimeo=1")
    assert os.readlink(mount / "link") == "old"
    os.symlink("new", share / "next")
    os.rename(share / "next", share / "link")
    time.sleep(1.1)
    assert os.readlink(mount / "link") == "new"


def test_a_link_that_is_replaced_here_shows_at_once(mount):
    for text in ("one", "two", "three"):
        os.symlink(text, mount / "next")
        os.rename(mount / "next", mount / "link")
        assert os.readlink(mount / "link") == text


@pytest.mark.reads_ahead
def test_links_are_read_ahead_of_ls_and_then_kept(share, link):
    make_links(share / "d", 200)
    mount = share.mount(PATIENT)
    link.set_round_trip(ms=20)
    for _ in range(2):
        lines = run("ls", "-l", mount / "d").stdout.splitlines()[1:]
        assert sorted(line.split()[-3:] for line in lines) == sorted(
            [str(number), "->", f"to{number}"] for number in range(200)
        )
        assert link.counts()["READLINK"] == 200
    assert link.most_in_flight("READLINK") >= 10


def test_a_file_is_opened_again_for_nothing_with_nocto(share, link):
    (share / "f").write_text("text")
    share.settle()
    mount = share.mount(NOCTO)
    for _ in range(100):
        assert (mount / "f").read_text() == "text"
    assert link.counts().total <= 8


@pytest.mark.backends("nfs3")
def test_a_file_is_opened_again_in_one_call(share, link):
    (share / "f").write_text("text")
    share.settle()
    mount = share.mount(PATIENT)
    (mount / "f").read_text()
    with link.counting() as calls:
        for _ in range(20):
            assert (mount / "f").read_text() == "text"
    assert calls.total == 20


@pytest.mark.parametrize("options", [PATIENT, f"{PATIENT},permissions=server"])
def test_an_open_meets_a_right_that_was_just_taken_away(share, options):
    make_file(share / "f", 0o644)
    share.settle()
    mount = share.mount(options)
    for _ in range(2):
        assert denial(ALICE, (mount / "f").read_bytes) is None
    os.chmod(share / "f", 0o600)
    assert denial(ALICE, (mount / "f").read_bytes) == errno.EACCES


@pytest.mark.reads_ahead
def test_a_small_file_is_read_while_its_open_is_checked(share, link):
    first, second = make_texts(share / "d", 2)
    mount = share.mount(PATIENT)
    os.stat(mount / "d" / second)

    def read_both():
        read_texts(mount / "d", [first, second])

    with link.hold_reply("lookup", name=second), link.hold_reply("read", skip=1) as early:
        reader = Background(read_both)
        early.wait()
    reader.result()
    assert link.counts()["read"] == 2


@pytest.mark.reads_ahead
@pytest.mark.parametrize("order", ["listed", "shuffled"])
def test_with_nocto_files_are_read_ahead_in_any_order_and_once(share, link, order):
    make_texts(share / "d", 150)
    share.settle()
    mount = share.mount(NOCTO)
    names = os.listdir(mount / "d")
    if order == "shuffled":
        random.Random(1).shuffle(names)
    link.set_round_trip(ms=20)
    read_texts(mount / "d", names)
    assert link.most_in_flight("read") >= 10
    assert link.counts()["read"] <= 150 * 1.1  # a loaded machine lets a few grow old


@pytest.mark.parametrize("options, most", [("prefetch=off", 1), ("max_inflight=4", 4 + 1)])
def test_options_bound_the_reads_in_flight(share, link, options, most):
    names = make_texts(share / "d", 40)
    mount = share.mount(f"{NOCTO},{options}")
    assert listing(mount / "d") == names
    link.set_round_trip(ms=5)
    read_texts(mount / "d", names)
    assert link.most_in_flight("read") <= most


@pytest.mark.reads_ahead
def test_what_is_read_ahead_counts_against_the_cache(share, link):
    names = make_files(share / "d", 200, content=bytes(LARGEST_READ_UNASKED))
    mount = share.mount(f"{NOCTO},cache_size=4M")
    assert listing(mount / "d") == names
    for name in names[:30]:
        (mount / "d" / name).read_bytes()
    assert 30 < calls_so_far(mount, link)["read"] <= 50  # an eighth of the cache holds 7 of them


def test_a_short_run_earns_little(share, link):
    names = make_texts(share / "d", 300)
    mount = share.mount(NOCTO)
    assert listing(mount / "d") == names
    read_texts(mount / "d", names[:3])
    assert calls_so_far(mount, link)["read"] <= 8


def test_large_files_are_not_read_unasked(share, link):
    names = make_texts(share / "d", 30)
    make_files(share / "d", 30, prefix="large", content=bytes(LARGEST_READ_UNASKED + 1))
    mount = share.mount(NOCTO)
    before = link.traffic().bytes_to_client
    listing(mount / "d")
    read_texts(mount / "d", names)
    open(mount / "d/large0000000").close()
    calls_so_far(mount, link)
    assert link.traffic().bytes_to_client - before < LARGEST_READ_UNASKED


def test_a_walk_that_reads_nothing_fetches_nothing(share, link):
    make_texts(share / "d", 50)
    make_links(share / "d/links", 50)
    mount = share.mount(NOCTO)
    run("du", mount)
    run("find", mount, "-size", "+0")
    calls = calls_so_far(mount, link)
    assert calls["read"] == calls["READLINK"] == 0


def test_each_open_in_a_run_sees_what_another_client_has_closed(share):
    names = make_texts(share / "d", 40)
    mount = share.mount(PATIENT)
    assert listing(mount / "d") == names
    read_texts(mount / "d", names[:20])
    for name in names[20:30]:
        (share / "d" / name).write_text(name.upper())
        assert (mount / "d" / name).read_text() == name.upper()
    for name in names[30:]:
        replace(share / "d" / name, "longer than it was")
        assert (mount / "d" / name).read_text() == "longer than it was"


@pytest.mark.reads_ahead
@pytest.mark.parametrize("options", [PATIENT, NOCTO])
def test_a_lock_or_a_write_outdates_what_was_fetched_at_the_open(share, link, options):
    names = make_texts(share / "d", 3)
    mount = share.mount(options)
    read_texts(mount / "d", names[:1])
    with open(mount / "d" / names[1]) as file:
        wait_until(lambda: link.counts()["read"] >= 2, "the early read")
        os.statvfs(mount)
        (share / "d" / names[1]).write_text("F0000001")
        fcntl.lockf(file, fcntl.LOCK_SH)
        assert file.read() == "F0000001"
    with open(mount / "d" / names[2]) as file:
        (mount / "d" / names[2]).write_text("F0000002")
        assert file.read() == "F0000002"


@pytest.mark.reads_ahead
@pytest.mark.export("root_squash")
def test_files_are_fetched_as_their_reader_and_serve_nobody_else(share, link):
    names = make_texts(share / "d", 30)
    for name in names:
        os.chown(share / "d" / name, ALICE.uid, ALICE.gid)
        os.chmod(share / "d" / name, 0o600)
    mount = share.mount(f"{NOCTO},permissions=server")

    def read_some(start, end):
        read_texts(mount / "d", listing(mount / "d")[start:end])

    def errors():
        return {error_of((mount / "d" / name).read_text) for name in names}

    Background(read_some, 0, 15, user=ALICE).result()
    assert link.counts()["read"] > 15
    assert Background(errors, user=BOB).result() == {errno.EACCES}
    Background(read_some, 15, 30, user=ALICE).result()
    # The server would have refused the daemon's own reads, and Alice would have made them again.
    assert link.counts()["read"] < 40


@pytest.mark.reads_ahead
def test_a_late_reply_brings_no_old_bytes_to_a_later_open(share, mount, link):
    (share / "f").write_bytes(b"old!")
    os.stat(mount / "f")
    with link.hold_reply("read") as early:
        first = open(mount / "f", "rb")
        early.wait()
        time.sleep(0.02)  # so that the two writes do not share a timestamp
        (share / "f").write_bytes(b"new!")
        second = open(mount / "f", "rb")
    with first, second:
        first.read()
        assert second.read() == b"new!"


@pytest.mark.reads_ahead
def test_a_late_reply_does_not_take_back_the_size_of_a_write(share, link):
    (share / "f").write_bytes(b"old")
    mount = share.mount(PATIENT)
    os.stat(mount / "f")
    with ThreadPoolExecutor() as threads, link.hold_reply("read") as early:
        with link.hold_reply("access") as check:
            opening = threads.submit(open, mount / "f", "r+b", buffering=0)
            check.wait()
            reading = threads.submit(open, mount / "f", "rb")
            early.wait()
        with opening.result() as writer, reading.result():
            os.pwrite(writer.fileno(), b"+one", 3)
            early.release()
            os.statvfs(mount)
            writer.seek(0, os.SEEK_END)
            writer.write(b"+two")
    assert (share / "f").read_bytes() == b"old+one+two"


@pytest.mark.reads_ahead
def test_an_open_drops_what_was_fetched_for_an_earlier_one(share, mount, link):
    """A store through a mapping stands for a second write within one timestamp."""
    if hasattr(share.server, "guest"):
        pytest.skip("the files of a server in the guest cannot be mapped from here")
    (share / "f").write_bytes(b"....")
    with open(share / "f", "r+b") as theirs, mmap.mmap(theirs.fileno(), 4) as mapped:
        mapped[:] = b"old!"
        with link.hold_reply("read") as early:
            first = open(mount / "f", "rb")
            early.wait()
        mapped[:] = b"new!"
        with first, open(mount / "f", "r+b") as second:
            first.read()
            assert second.read() == b"new!"


@pytest.mark.reads_ahead
def test_o_direct_that_is_set_after_the_open_reads_from_the_server(share, mount, link):
    (share / "f").write_bytes(b"o" * mmap.PAGESIZE)
    with link.hold_reply("read") as early:
        file = open(mount / "f", "rb")
        early.wait()
    with file, mmap.mmap(-1, mmap.PAGESIZE) as aligned:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        (share / "f").write_bytes(b"n" * mmap.PAGESIZE)
        os.preadv(file.fileno(), [aligned], 0)
        assert aligned[:1] == b"n"


@pytest.mark.backends("nfs3")
@pytest.mark.parametrize("mode", [0o600, 0o644], ids=["chmod", "ACL"])
def test_a_right_that_goes_within_one_timestamp_is_gone(lab, scripted, backend, mode):
    mount = lab.mount(scripted.source, "vers=3,permissions=server")
    (mount / "f").write_bytes(b"secret")
    file = scripted.find("f")
    file.uid = ALICE.uid
    assert denial(BOB, (mount / "f").read_bytes) is None
    file.mode = mode  # the ctime stays, as on a server that counts whole seconds
    time.sleep(2.1)
    assert denial(ALICE, (mount / "f").read_bytes) is None
    scripted.script(
        "ACCESS",
        lambda call: call.fail(ACCES) if call.arguments.handle == file.handle else call.answer(),
    )
    assert denial(BOB, (mount / "f").read_bytes) == errno.EACCES
