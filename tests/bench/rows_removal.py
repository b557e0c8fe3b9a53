"""Rows that delete. The clock stops when the files are gone on the server."""

import sys

from lab import run

from . import work
from .rig import NULL_FS, ONE_AT_A_TIME
from .row import EVERY_ROUND_TRIP_MS, Comparison, faster, ratio, row

SECTION = "Deleting"
FLAT_FILES, TREE_FILES = 20_000, 10_000
# The deeper one is briskfs's own limit.
BARE = {in_flight: f"bare client, {in_flight:,} in flight" for in_flight in (256, 1024)}
BARE_LISTING = "bare client's listing"
LINEAR = 1.5  # the most by which the cost of an entry may grow with the size
WAITED_FOR = 16 + 1  # the removals before any may be early, and the last RMDIR


def floors_added(figures):
    """The seconds of FUSE, of the server, and of what P5 makes `rm` wait for, one after another."""
    removals = FLAT_FILES / figures[NULL_FS] + FLAT_FILES / figures[BARE[1024]]
    return removals + figures[BARE_LISTING] + WAITED_FOR / figures[ONE_AT_A_TIME]


@row(
    "rm-flat",
    SECTION,
    "`rm -rf`, 20,000 files in one directory",
    faster("briskfs", ONE_AT_A_TIME, at_least=30),
    faster("briskfs", BARE[256], at_least=0.6),
    faster("briskfs", BARE[1024], at_least={10: 0.8, 50: 0.55}),
    Comparison(
        "speed of briskfs ÷ the floors added", lambda f: floors_added(f) * f["briskfs"] / FLAT_FILES
    ),
    Comparison("RPCs a file", lambda f: f.calls("briskfs") / FLAT_FILES, at_most=1.05),
    round_trips=EVERY_ROUND_TRIP_MS,
    repeats=7,
)
def remove_flat(trial):
    ours = trial.flat(FLAT_FILES)
    theirs = {in_flight: trial.flat(FLAT_FILES) for in_flight in BARE}
    baseline = work.one_at_a_time(trial)
    yield
    work.remove(trial, "briskfs", trial.briskfs(), ours)
    trial.record(BARE_LISTING, trial.bare_list(theirs[1024]).seconds, "s")
    work.remove_on_null_fs(trial, NULL_FS, FLAT_FILES)
    for in_flight, tree in theirs.items():
        trial.bare_remove(BARE[in_flight], tree, in_flight)
    baseline()


@row(
    "rm-tree",
    SECTION,
    "`rm -rf`, a tree of branching 10 with 10,000 files",
    faster("briskfs", ONE_AT_A_TIME, at_least=40),
    round_trips=EVERY_ROUND_TRIP_MS,
)
def remove_tree(trial):
    tree, baseline = trial.branching(TREE_FILES), work.one_at_a_time(trial)
    yield
    work.remove(trial, "briskfs", trial.briskfs(), tree)
    baseline()


@row(
    "rm-some",
    SECTION,
    "`xargs rm` of 10,000 files out of 42,881, then `sync DIR`",
    faster("briskfs", ONE_AT_A_TIME, at_least=30),
)
def remove_some(trial):
    tree, baseline = trial.flat(work.PARTIAL_FILES), work.one_at_a_time(trial)
    yield
    work.remove_some(trial, "briskfs", trial.briskfs(), tree)
    baseline()


# Each empties its working directory. NOTHING is an empty directory, REPOSITORY an empty repository.
RMTREE = "import shutil, sys; shutil.rmtree(sys.argv[1])"
NODE_RM = "fs.rm(%s, {recursive: true}, error => {if (error) throw error})"
DELETERS = {
    "glob": ("`rm *`", "rm *"),
    "xargs": ("`xargs rm`", "find . -type f -print0 | xargs -0 rm"),
    "find": ("`find -delete`", "find . -mindepth 1 -delete"),
    "rsync": ("`rsync --delete`", "rsync -r --delete NOTHING/ ."),
    "git": ("`git clean`", "git --git-dir=REPOSITORY --work-tree=. clean -fdq"),
    "python": ("Python's `shutil.rmtree`", f"{sys.executable} -I -S -c '{RMTREE}' \"$PWD\""),
    "node": ("Node's `fs.rm`", f"node -e '{NODE_RM % 'process.argv[1]'}' \"$PWD\""),
}
FILES_ONLY = ("glob", "xargs")
REMOVES_THE_TOP = ("python", "node")
SMALL, LARGE, TREE = "5,000 files", "20,000 files", "a tree of 10,000 files"


def add_deleter(name, title, command):
    @row(
        f"deleter-{name}",
        "Other deleters",
        title if name in REMOVES_THE_TOP else f"{title}, then `sync DIR`",
        faster(LARGE, ONE_AT_A_TIME),
        ratio("cost of a file at 20,000 ÷ at 5,000", SMALL, LARGE, at_most=LINEAR),
        repeats=2,
    )
    def delete(trial):
        victims = {SMALL: trial.flat(5_000), LARGE: trial.flat(FLAT_FILES)}
        if name not in FILES_ONLY:
            victims[TREE] = trial.branching(TREE_FILES)
        baseline = work.one_at_a_time(trial)
        repository = trial.lab.directory()
        run("git", "init", "--quiet", "--bare", repository)
        text = command.replace("REPOSITORY", str(repository))
        text = text.replace("NOTHING", str(trial.lab.directory()))
        if name not in REMOVES_THE_TOP:
            text += " && sync ."
        yield
        for label, tree in victims.items():
            with trial.briskfs() as client:
                seconds, calls = client.time(f"cd {tree.name} && {text}")
                tree.expect_gone() if name in REMOVES_THE_TOP else tree.expect_names([])
            trial.record(label, tree.entries / seconds, "entries/s", calls)
        baseline()


for key, deleter in DELETERS.items():
    add_deleter(key, *deleter)
