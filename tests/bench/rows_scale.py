"""Whether the cost of an entry stays the same at the largest sizes."""

from . import work
from .rig import ONE_AT_A_TIME
from .row import faster, ratio, row
from .rows_listing import FILES, list_and_weigh
from .rows_removal import FLAT_FILES, LINEAR, TREE_FILES

SECTION = "Scale"


def growth(small, large):
    return ratio(f"cost of an entry at {large} ÷ at {small}", small, large, at_most=LINEAR)


@row(
    "scale-tree",
    SECTION,
    "`rm -rf` of trees of branching 10",
    faster("1,000,000 files", ONE_AT_A_TIME, at_least=40),
    growth("10,000 files", "1,000,000 files"),
    repeats=1,
)
def remove_trees(trial):
    trees = [trial.branching(files) for files in (TREE_FILES, 100_000, 1_000_000)]
    baseline = work.one_at_a_time(trial)
    yield
    for tree in trees:
        work.remove(trial, f"{tree.files:,} files", trial.briskfs(), tree)
    baseline()


@row(
    "scale-ls",
    SECTION,
    "cold `ls -fl` of one directory",
    *(
        ratio(f"{what} of an entry at 2,000,000 ÷ at 200,000", top, bottom, at_most=LINEAR)
        for what, top, bottom in (
            ("time", "speed at 200,000", "speed at 2,000,000"),
            ("memory", "memory at 2,000,000", "memory at 200,000"),
        )
    ),
    repeats=1,
)
def list_huge(trial):
    trees = [trial.flat(FILES, keep=True), trial.flat(2_000_000)]
    yield
    for tree in trees:
        list_and_weigh(trial, f"{tree.files:,}", tree)


@row(
    "scale-rm",
    SECTION,
    "`rm -rf` of one directory",
    growth("20,000 files", "2,000,000 files"),
    repeats=1,
    by_default=False,
)
def remove_huge(trial):
    trees = [trial.flat(files) for files in (FLAT_FILES, 2_000_000)]
    yield
    for tree in trees:
        work.remove(trial, f"{tree.files:,} files", trial.briskfs(), tree)
