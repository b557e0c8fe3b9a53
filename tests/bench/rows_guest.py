"""briskfs beside Linux's NFS client, both in the guest. Emulation inflates the CPU time of both."""

from . import work
from .row import EVERY_ROUND_TRIP_MS, faster, row
from .rows_cleanups import CLEANUPS, run_cleanup
from .rows_data import calls_a_file, create_small
from .rows_listing import FILES
from .rows_removal import FLAT_FILES, TREE_FILES

SECTION = "Beside Linux's client, in the guest"
LINUX = "Linux's client"
SAMPLE = f"{LINUX} (a sample)"
OVER_LINUX = f"briskfs over {LINUX}"


def guest_row(name, title, *comparisons, **details):
    return row(f"guest-{name}", SECTION, title, *comparisons, **{"repeats": 1, **details})


def clients(trial):
    return {"briskfs": trial.briskfs_in_guest(), LINUX: trial.linux_in_guest()}


@guest_row(
    "rm-flat",
    "`rm -rf`, 20,000 files in one directory",
    faster("briskfs", SAMPLE),
    round_trips=EVERY_ROUND_TRIP_MS,
)
def remove_flat(trial):
    ours = trial.flat(FLAT_FILES)
    sample = trial.flat(trial.sample_size(round_trips_each=2, seconds=5))
    yield
    work.remove(trial, "briskfs", trial.briskfs_in_guest(), ours)
    work.remove(trial, SAMPLE, trial.linux_in_guest(), sample)


@guest_row("rm-tree", "`rm -rf`, a tree of 10,000 files", faster("briskfs", SAMPLE))
def remove_tree(trial):
    ours, sample = trial.branching(TREE_FILES), trial.branching(TREE_FILES // 10)
    yield
    work.remove(trial, "briskfs", trial.briskfs_in_guest(), ours)
    work.remove(trial, SAMPLE, trial.linux_in_guest(), sample)


def add_cleanup(name, cleanup):
    """Only calls are counted, since starting a program takes far longer under emulation."""

    @guest_row(f"clean-{name}", f"a tenth of this: {cleanup.title}")
    def clean(trial):
        tree = cleanup.make(trial, 0.1)
        yield
        _, calls = run_cleanup(trial, cleanup, trial.linux_in_guest(), tree)
        unit = f"calls a {cleanup.unit}" if cleanup.unit else "calls an entry"
        trial.record(SAMPLE, calls.total() / cleanup.count(tree), unit, calls)


def add_source(name, title, make):
    @guest_row(
        f"source-{name}",
        f"`rm -rf` of {title}, with Linux's client as the source",
        faster(OVER_LINUX, LINUX),
    )
    def remove(trial):
        ours, theirs = make(trial), make(trial)
        yield
        work.remove(trial, OVER_LINUX, trial.briskfs_over_linux_in_guest(), ours)
        work.remove(trial, LINUX, trial.linux_in_guest(), theirs)


for key, each in CLEANUPS.items():
    add_cleanup(key, each)
add_source("flat", "500 files", lambda trial: trial.flat(500))
add_source("tree", "a tree of 1,000 files", lambda trial: trial.branching(1_000))


@guest_row("du", "cold `du` of 1,111 directories", faster("briskfs", LINUX), round_trips=(0, 10))
def disk_usage(trial):
    trees = {label: trial.branching(TREE_FILES) for label in clients(trial)}
    yield
    for label, mounted in clients(trial).items():
        work.disk_usage(trial, label, mounted, trees[label])


@guest_row("ls", "cold `ls -fl`, 200,000 entries", faster("briskfs", LINUX))
def list_cold(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    for label, mounted in clients(trial).items():
        work.list_cold(trial, label, mounted, tree)


@guest_row(
    "ls-ten",
    "ten cold `ls -fl` of 200,000 entries at once",
    faster("briskfs", LINUX),
    by_default=False,
)
def ten_at_once(trial):
    tree = trial.flat(FILES, keep=True)
    yield
    for label, mounted in clients(trial).items():
        work.list_cold(trial, label, mounted, tree, readers=10)


@guest_row(
    "create",
    "create, write 4 KiB and close in a listed directory",
    faster("briskfs", LINUX),
    calls_a_file("briskfs"),
    calls_a_file(LINUX),
    round_trips=(0, 10),
)
def create(trial):
    trees = {label: trial.flat(100) for label in clients(trial)}
    yield
    for label, mounted in clients(trial).items():
        create_small(trial, label, mounted, trees[label])


@guest_row(
    "data",
    "sequential write and cold read of 64 MiB on a 400 Mbit/s link",
    faster("briskfs write", f"{LINUX} write"),
    faster("briskfs read", f"{LINUX} read"),
)
def sequential(trial):
    trees = {"briskfs": trial.flat(0), LINUX: trial.flat(0)}
    trial.megabits = 400
    yield
    work.copy_in_and_out(trial, trial.briskfs_in_guest, trees["briskfs"], 64, "briskfs ")
    work.copy_in_and_out(trial, trial.linux_in_guest, trees[LINUX], 64, f"{LINUX} ")
