"""Rows that move file data, and what that or a bulk delete does to small operations."""

import contextlib
import json
import math
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from lab import wait_until

from . import work
from .rig import GUEST_SILENCE_LIMIT, PROBE, by_procedure
from .row import EVERY_ROUND_TRIP_MS, Comparison, WrongResult, expect, ratio, row
from .trees import file_names

SECTION = "File data and small operations"
IDLE_SECONDS = 1
IDLE, MEDIAN, WORST = "idle median", "busy median", "busy 99th percentile"
CREATED_FILES = 40
DATA_MEGABITS = 400


@contextlib.contextmanager
def churning(client, tree):
    """Creates, closes and unlinks for as long as the block runs. Fills in each round's ms."""
    times = []
    command = [*PROBE, "churn", client.path / tree.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as loop:
        yield times
        output = loop.communicate()[0]
    expect("the loop's exit status", loop.returncode, 0)
    times += sorted(1000 * seconds for seconds in json.loads(output))
    if not times:
        raise WrongResult("the loop did not get to run")
    tree.expect_names([])


def churn_beside(trial, client, tree, command, suffix=""):
    """Records the loop's times when idle and beside the command. Returns the command's seconds."""
    with churning(client, tree) as idle:
        time.sleep(IDLE_SECONDS)
    with churning(client, tree) as busy:
        seconds, _ = client.time(command)
    trial.record(IDLE + suffix, statistics.median(idle), "ms")
    trial.record(MEDIAN + suffix, statistics.median(busy), "ms")
    trial.record(WORST + suffix, busy[math.ceil(0.99 * len(busy)) - 1], "ms")
    trial.record("busy rounds" + suffix, len(busy), "rounds")
    return seconds


def churn_beside_dd(trial, mounted, small, big, mebibytes, suffix=""):
    command = f"dd if=/dev/zero of={big.name}/data bs=1M count={mebibytes} conv=fsync status=none"
    with mounted as client:
        seconds = churn_beside(trial, client, small, command, suffix)
        expect("what dd wrote", (big.path / "data").stat().st_size, mebibytes << 20)
    os.unlink(big.path / "data")
    trial.record("dd" + suffix, work.megabits(mebibytes) / seconds, "Mbit/s")


@row(
    "churn-dd",
    SECTION,
    "create, close, unlink in a loop while `dd` fills a 100 Mbit/s link",
    ratio(f"{WORST} ÷ {IDLE}", WORST, IDLE, at_most=3),
    repeats=2,
)
def churn_under_dd(trial):
    small, big = trial.flat(0), trial.flat(0)
    trial.megabits = 100
    yield
    churn_beside_dd(trial, trial.briskfs(), small, big, mebibytes=72)


@row(
    "churn-rm",
    SECTION,
    "the same loop while that user runs `rm -rf` on 40,000 files elsewhere",
    ratio(f"{MEDIAN} ÷ {IDLE}", MEDIAN, IDLE, at_most=3),
    repeats=2,
)
def churn_under_rm(trial):
    small, victim = trial.flat(0), trial.flat(40_000)
    yield
    with trial.briskfs() as client:
        seconds = churn_beside(trial, client, small, f"rm -rf {victim.name}")
        victim.expect_gone()
    trial.record("rm", victim.entries / seconds, "entries/s")


def share_of_link(label):
    return Comparison(f"{label}, % of the link", lambda f: 100 * f[label] / DATA_MEGABITS, 90)


@row(
    "data",
    SECTION,
    "sequential write and cold read of 160 MiB on a 400 Mbit/s link",
    share_of_link("write"),
    share_of_link("read"),
    round_trips=(10, 50),
    repeats=2,
)
def sequential(trial):
    tree = trial.flat(0)
    trial.megabits = DATA_MEGABITS
    yield
    work.copy_in_and_out(trial, trial.briskfs, tree, mebibytes=160)


def create_small(trial, label, mounted, tree):
    names = [f"new{number:05}" for number in range(CREATED_FILES + 1)]
    with mounted as client:
        # One process lists and creates, since a listing answers for missing names for a second
        # only. The first file pays for what happens once, so counting begins with its WRITE.
        with ThreadPoolExecutor() as thread, client.link.hold_reply("write") as held:
            probe = thread.submit(client.probe, "create", client.path / tree.name, *names)
            wait_until(lambda: held.caught or probe.done(), "the first WRITE", GUEST_SILENCE_LIMIT)
            before = client.link.counts()
        times, calls = probe.result()[0][1:], by_procedure(client.link.counts() - before)
        tree.expect_names(file_names(tree.files) + names)
        for name in names:
            expect(name, (tree.path / name).read_text(), name * 512)
    trial.record(label, 1000 * statistics.median(times), "ms", calls)


def calls_a_file(label, **bound):
    """To one decimal place, since a stray call may fall among them."""
    return Comparison(
        f"RPCs a file, {label}", lambda f: round(f.calls(label) / CREATED_FILES, 1), **bound
    )


@row(
    "create",
    SECTION,
    f"create, write 4 KiB and close in a listed directory, {CREATED_FILES} times",
    calls_a_file("briskfs", at_most=2),
    round_trips=EVERY_ROUND_TRIP_MS,
    repeats=2,
)
def create(trial):
    tree = trial.flat(100)
    yield
    create_small(trial, "briskfs", trial.briskfs(), tree)
