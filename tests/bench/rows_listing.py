"""Rows that list, and what the cache costs in memory."""

import os
import time

from lab import Background, Directory, run

from . import work
from .rig import NULL_FS, OUTPUT, by_procedure
from .row import (
    EVERY_ROUND_TRIP_MS,
    USUAL_ROUND_TRIP_MS,
    Comparison,
    WrongResult,
    expect,
    ratio,
    row,
)
from .trees import expect_same_names, file_names

SECTION = "Listing"
FILES = 200_000
BARE = "bare client"
LISTING_CALLS = ("READDIR", "READDIRPLUS")
ATTRIBUTE_SECONDS = 10
BYTES_AN_ENTRY = 300


def listing_calls(top, bottom):
    return Comparison(
        f"listing calls of {top} ÷ {bottom}",
        lambda f: f.calls(top, *LISTING_CALLS) / f.calls(bottom, *LISTING_CALLS),
        at_most=1.1,
    )


@row(
    "ls-cold",
    SECTION,
    "cold `ls -fl`, 200,000 entries",
    Comparison(
        "speed of briskfs ÷ the two floors added",
        lambda f: (f[BARE] + f[NULL_FS]) / f["briskfs"],
        at_least=1,
        peer="the two floors added",
    ),
    Comparison("RPCs", lambda f: f.calls("briskfs"), at_most=60),
    round_trips=EVERY_ROUND_TRIP_MS,
)
def list_cold(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    work.list_cold(trial, "briskfs", trial.briskfs(), tree)
    bare = trial.bare_list(tree)
    trial.record(BARE, bare.seconds, "s", bare.calls)
    work.list_on_null_fs(trial, NULL_FS, FILES)


def pages_before_first_name(trial, tree):
    """Holds back every listing reply after the first few, and sees whether a name comes."""
    for pages in (1, 2, 4, 8):
        with trial.briskfs() as client:
            with client.link.hold_reply("listing", skip=pages, count=None):
                reader = Background(lambda: next(os.scandir(client.path / tree.name)).name)
                came = reader.done(within=10)
            reader.result()
        if came:
            return pages
    raise WrongResult("no name came from the first eight pages")


@row(
    "ls-first",
    SECTION,
    "the first name of a cold listing of 200,000 entries",
    Comparison("pages before the first name", lambda f: f["pages needed"], at_most=1),
)
def first_name(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    with trial.briskfs() as client:
        trial.record("briskfs", 1000 * client.probe("first_name", client.path / tree.name)[0], "ms")
    trial.record(f"{BARE}'s first page", 1000 * trial.bare_list(tree).first_reply, "ms")
    trial.record("pages needed", pages_before_first_name(trial, tree), "pages")


@row(
    "ls-ten",
    SECTION,
    "ten cold `ls -fl` of 200,000 entries at once",
    ratio(f"time of ten ÷ the {NULL_FS}'s ten", "ten", f"ten on the {NULL_FS}", at_most=1.3),
    listing_calls("ten", "one"),
    repeats=2,
)
def ten_at_once(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    work.list_cold(trial, "one", trial.briskfs(), tree)
    work.list_cold(trial, "ten", trial.briskfs(), tree, readers=10)
    work.list_on_null_fs(trial, f"ten on the {NULL_FS}", FILES, readers=10)


def read_late(path, number):
    """Buffers run from 1 KiB to 512 KiB, and the starts are 70 ms apart."""
    time.sleep(0.07 * number)
    with Directory(path, buffer_size=1024 << number) as directory:
        expect_same_names("the listing", directory.rest(), file_names(FILES))


@row(
    "ls-ten-unlike",
    SECTION,
    "ten readers of 200,000 entries, with differing buffer sizes and start times",
    listing_calls("ten", "one"),
    repeats=1,
)
def ten_unlike(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    for label, count in (("one", 1), ("ten", 10)):
        with trial.briskfs() as client:
            start = time.perf_counter()
            for reader in [Background(read_late, client.path / tree.name, n) for n in range(count)]:
                reader.result()
            seconds = time.perf_counter() - start
            trial.record(label, seconds, "s", by_procedure(client.link.counts()))


@row(
    "ls-again",
    SECTION,
    "a second `ls` of 200,000 unchanged entries",
    Comparison("listing calls", lambda f: f.calls("second", *LISTING_CALLS), at_most=0),
)
def list_again(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    with trial.briskfs() as client:
        for label in ("first", "second"):
            seconds, calls = client.time(f"ls {tree.name} >{OUTPUT}")
            expect_same_names("the listing", client.read(OUTPUT).split(), file_names(FILES))
            trial.record(label, seconds, "s", calls)


@row(
    "ls-expired",
    SECTION,
    f"`ls -l` of 200,000 entries again, after `actimeo={ATTRIBUTE_SECONDS}` has run out",
    Comparison("RPCs again ÷ cold", lambda f: f.calls("again") / f.calls("cold"), at_most=1),
    repeats=1,
)
def list_expired(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    with trial.briskfs(f"actimeo={ATTRIBUTE_SECONDS}") as client:
        for label, pause in (("cold", 0), ("again", ATTRIBUTE_SECONDS + 0.5)):
            time.sleep(pause)
            seconds, calls = work.list_long(client, tree.name, FILES, flags="-l")
            trial.record(label, seconds, "s", calls)


def in_round_trips(label, **bound):
    return Comparison(
        f"time of {label} in units of {USUAL_ROUND_TRIP_MS} ms",
        lambda f: f[label] * 1000 / USUAL_ROUND_TRIP_MS,
        **bound,
    )


@row(
    "du",
    SECTION,
    "cold `du` of a tree of 1,111 directories and 10,000 files",
    in_round_trips("briskfs", at_most=150),
    round_trips=EVERY_ROUND_TRIP_MS,
)
def disk_usage(trial):
    tree = trial.branching(10_000)
    yield
    work.disk_usage(trial, "briskfs", trial.briskfs(), tree)


@row(
    "git-status",
    SECTION,
    "cold `git status` of that tree",
    Comparison("RPCs a directory", lambda f: f.calls("briskfs") / 1111),
    repeats=2,
)
def git_status(trial):
    tree = trial.branching(10_000)
    git = ["git", "-C", tree.path, "-c", "user.name=bench", "-c", "user.email=bench@localhost"]
    run(*git, "init", "--quiet", "--template=")
    run(*git, "config", "core.checkStat", "minimal")  # the index is not made through the mount
    (tree.path / "d9/d9/untracked").touch()
    yield
    # Only now, since git reads every file that is as new as its index.
    run(*git, "add", "--", ".", ":!d9/d9/untracked")
    run(*git, "commit", "--quiet", "--message=Add the tree")
    with trial.briskfs() as client:
        seconds, calls = client.time(f"git -C {tree.name} status --porcelain >{OUTPUT}")
        expect("the status", client.read(OUTPUT), "?? d9/d9/untracked\n")
    trial.record("briskfs", seconds, "s", calls)


def list_and_weigh(trial, size, tree):
    with trial.briskfs() as client:
        before = client.daemon.resident_bytes()
        seconds, calls = work.list_long(client, tree.name, tree.files)
        growth = client.daemon.resident_bytes() - before
    trial.record(f"speed at {size}", tree.files / seconds, "entries/s", calls)
    trial.record(f"memory at {size}", growth / tree.files, "bytes an entry")


@row(
    "memory",
    SECTION,
    "growth of the daemon's resident memory over `ls -fl` of 200,000 eight-byte names",
    Comparison("bytes an entry", lambda f: f["memory at 200,000"], at_most=BYTES_AN_ENTRY),
    repeats=1,
)
def memory(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    list_and_weigh(trial, "200,000", tree)


WALK_ORDERS = ("breadth", "depth")


@row(
    "walk-threads",
    SECTION,
    "cold walk of that tree by four threads, breadth first and depth first",
    *(in_round_trips(order, at_most=150) for order in WALK_ORDERS),
)
def walk_with_threads(trial):
    trees = {order: trial.branching(10_000) for order in WALK_ORDERS}
    yield
    for order, tree in trees.items():
        with trial.briskfs() as client:
            (seconds, names), calls = client.probe("walk", client.path / tree.name, order)
        expect("names that the walk saw", names, tree.entries - 1)
        trial.record(order, seconds, "s", calls)
