"""Rows on a local source, which is a tmpfs unless the row makes a disk image."""

from lab import run

from . import work
from .rig import NULL_FS
from .row import faster, ratio, row
from .rows_data import WORST, churn_beside_dd

SECTION = "A local source"
FILES = 20_000
DIRECT = "no mount"


def local_row(name, title, *comparisons, **details):
    return row(name, SECTION, title, *comparisons, round_trips=None, **details)


def clients(trial):
    return {"briskfs": trial.briskfs, "bindfs": trial.bindfs, DIRECT: trial.direct}


@local_row(
    "local-ls",
    "cold `ls -l`, 20,000 entries",
    faster("briskfs", "bindfs", at_least=3),
    faster("briskfs", DIRECT),
)
def list_cold(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    for label, mount in clients(trial).items():
        work.list_cold(trial, label, mount(), tree, flags="-l")


def remove_with(trial, command):
    trees = {label: trial.flat(FILES) for label in clients(trial)}
    yield
    for label, mount in clients(trial).items():
        work.remove(trial, label, mount(), trees[label], command)


@local_row(
    "local-rm",
    "`rm -rf`, 20,000 files",
    faster("briskfs", "bindfs", at_least=1),
    ratio(f"speed of {NULL_FS} ÷ bindfs", NULL_FS, "bindfs"),
    faster("briskfs", DIRECT),
    repeats=5,
)
def remove(trial):
    yield from remove_with(trial, "rm -rf {}")
    work.remove_on_null_fs(trial, NULL_FS, FILES)


@local_row(
    "local-find",
    "`find -delete`, 20,000 files",
    faster("briskfs", "bindfs", at_least=1),
    faster("briskfs", DIRECT),
    repeats=5,
)
def remove_without_peeking(trial):
    """Like Debian 13's `rm`, it does not peek first, so the kernel has to look up each name."""
    yield from remove_with(trial, "find {} -delete")


@local_row(
    "local-data",
    "sequential write and read of 256 MiB",
    faster("briskfs write", "bindfs write", at_least=1),
    faster("briskfs read", "bindfs read", at_least=1),
)
def sequential(trial):
    tree = trial.flat(0)
    yield
    for label, mount in clients(trial).items():
        work.copy_in_and_out(trial, mount, tree, mebibytes=256, prefix=f"{label} ")


@local_row(
    "local-xattr",
    "cold `ls -l` of 20,000 entries, with and without the `xattr` option",
    ratio("time with ÷ without", "with", "without"),
)
def cost_of_xattr(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    for label, options in (("without", ""), ("with", "xattr")):
        work.list_cold(trial, label, trial.briskfs(options), tree, flags="-l")


@local_row(
    "xfs-churn",
    "create, close, unlink on an XFS image while `dd` writes 2 GiB to it",
    ratio(f"{WORST}, briskfs ÷ {DIRECT}", f"{WORST}, briskfs", f"{WORST}, {DIRECT}"),
    repeats=2,
)
def churn_on_xfs(trial):
    trial.use_image("xfs")
    small, big = trial.flat(0), trial.flat(0)
    yield
    for label, mounted in (("briskfs", trial.briskfs()), (DIRECT, trial.direct())):
        churn_beside_dd(trial, mounted, small, big, mebibytes=2048, suffix=f", {label}")


def make_synchronous(trial):
    run("mount", "-o", "remount,sync", trial.home)
    run("sync", "--file-system", trial.home)


@local_row(
    "ext4-sync",
    "`xargs rm` of 10,000 files out of 42,881, then `sync DIR`, on a `sync`-mounted ext4 image",
    faster("briskfs", f"{DIRECT} (a sample)"),
    repeats=1,
)
def remove_on_sync_ext4(trial):
    trial.use_image("ext4")
    ours, theirs = trial.flat(work.PARTIAL_FILES), trial.flat(work.PARTIAL_FILES)
    make_synchronous(trial)
    yield
    work.remove_some(trial, "briskfs", trial.briskfs(), ours)
    work.remove_some(trial, f"{DIRECT} (a sample)", trial.direct(), theirs, count=1000)


@local_row(
    "ext4-sync-tree",
    "`rm -rf`, a tree of 10,000 files, on a `sync`-mounted ext4 image",
    faster("briskfs", DIRECT),
    repeats=1,
)
def remove_tree_on_sync_ext4(trial):
    trial.use_image("ext4")
    ours, theirs = trial.branching(10_000), trial.branching(10_000)
    make_synchronous(trial)
    yield
    work.remove(trial, "briskfs", trial.briskfs(), ours)
    work.remove(trial, DIRECT, trial.direct(), theirs)
