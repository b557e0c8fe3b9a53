"""NFSv4 beside NFSv3. 4.2 is what a mount takes by default."""

import functools

from . import work
from .row import Comparison, row
from .rows_data import DATA_MEGABITS, share_of_link
from .rows_listing import FILES
from .rows_removal import FLAT_FILES, TREE_FILES


def add_row(version, name, title, make, measure):
    def time_ratio(figures):
        ratio = figures[f"v{version}"] / figures["v3"]
        return ratio if figures.unit("v3") == "s" else 1 / ratio

    @row(
        f"v{version}-{name}",
        "NFSv4",
        title,
        Comparison(
            f"time on v{version} ÷ on v3", time_ratio, at_most=1.25 if version == "4.2" else 1.5
        ),
        repeats=2,
    )
    def compare(trial):
        trees = {each: make(trial) for each in (version, "3")}
        yield
        for each, tree in trees.items():
            measure(trial, f"v{each}", trial.briskfs(version=each), tree)


def list_sorted(*arguments):
    work.list_cold(*arguments, flags="-l")


WORK = (
    ("rm-flat", "`rm -rf`, 20,000 files", lambda trial: trial.flat(FLAT_FILES), work.remove),
    ("rm-tree", "`rm -rf`, a tree of 10,000 files", lambda t: t.branching(TREE_FILES), work.remove),
    ("ls", "cold `ls -l`, 200,000 entries", lambda t: t.flat(FILES, keep=True), list_sorted),
)

for minor in ("4.0", "4.2"):
    for each in WORK:
        add_row(minor, *each)


@row(
    "v4.2-data",
    "NFSv4",
    "sequential write and cold read of 160 MiB on a 400 Mbit/s link, on v4.2",
    share_of_link("write"),
    share_of_link("read"),
    repeats=2,
)
def sequential(trial):
    tree = trial.flat(0)
    trial.megabits = DATA_MEGABITS
    yield
    work.copy_in_and_out(trial, lambda: trial.briskfs(version="4.2"), tree, mebibytes=160)


def most_calls(version):
    def count(figures):
        return max(figures.calls(f"v{version} {way}") for way in ("write", "read"))

    return Comparison(f"most RPCs either way, v{version}", count, at_most=99)


VERSIONS = ("3", "4.0", "4.1", "4.2")


@row("data-calls", "NFSv4", "write 32 MiB, and read it", *map(most_calls, VERSIONS), repeats=2)
def calls_for_data(trial):
    trees = {version: trial.flat(0) for version in VERSIONS}
    yield
    for version, tree in trees.items():
        mount = functools.partial(trial.briskfs, version=version)
        work.copy_in_and_out(trial, mount, tree, mebibytes=32, prefix=f"v{version} ")
