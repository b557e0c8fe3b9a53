"""The ways in which people clean up, other than one `rm -rf` of one directory.

Each is measured on NFSv3 and on the default version, with default options and with `delete=eager`.
"""

from dataclasses import dataclass
from typing import Callable

from . import trees
from .rig import OUTPUT
from .row import Comparison, row
from .rows_removal import NODE_RM, TREE_FILES

SECTION = "Cleaning up"
VERSIONS = ("3", "4.2")
MODES = {"default": "", "eager": "delete=eager"}
LISTED_FILES = 100_000


@dataclass
class Cleanup:
    """`command` empties its working directory. NOTHING in it stands for an empty directory."""

    title: str
    command: str
    make: Callable  # gives the tree, from a trial and the share of the full size
    unit: str  # what the round trips are divided by, or None for entries a second
    default: float
    eager: float
    starts_processes: bool = False  # one for each file, whose cost is taken off

    def count(self, tree):
        return {"file": tree.files, "directory": tree.directories - 1}.get(self.unit, tree.entries)


def directories(count, files):
    return lambda trial, share=1: trial.shallow(round(count * share), files)


def flat(files):
    return lambda trial, share=1: trial.flat(round(files * share))


def branching(trial, share=1):
    return trial.branching(round(TREE_FILES * share))


CLEANUPS = {
    "jobs": Cleanup(
        "`rm -rf job*`, 300 directories of 5 files",
        "rm -rf job*",
        directories(300, 5),
        "directory",
        default=1.6,
        eager=0.3,
    ),
    "xargs": Cleanup(
        "`xargs -P4 -n20 rm`, 3,000 files",
        "find . -type f -print0 | xargs -0 -P4 -n20 rm",
        flat(3_000),
        "file",
        default=0.15,
        eager=0.08,
    ),
    "tmpfiles": Cleanup(
        "`systemd-tmpfiles --clean`, 40 directories of 25 files",
        f'echo "e $PWD - - - 1s" >{OUTPUT} && systemd-tmpfiles --clean {OUTPUT}',
        directories(40, 25),
        "directory",
        default=6,
        eager=4,
    ),
    "rsync": Cleanup(
        "`rsync --delete`, a tree of 10,000 files",
        "rsync -a --delete NOTHING/ .",
        branching,
        None,
        default=600,
        eager=3_000,
    ),
    "node": Cleanup(
        "Node's `fs.rm`, a tree of 10,000 files",
        f"node -e 'for (const name of fs.readdirSync(\".\")) {NODE_RM % 'name'}'",
        branching,
        None,
        default=600,
        eager=3_000,
    ),
    "rmdir": Cleanup(
        "`rmdir *`, 500 empty directories",
        "rmdir *",
        directories(500, 0),
        "directory",
        default=1.1,
        eager=0.15,
    ),
    "exec": Cleanup(
        r"`find -exec rm {} \;`, 1,000 files, less the time to start `rm`",
        r"find . -type f -exec rm {} \;",
        flat(1_000),
        "file",
        default=1.1,
        eager=0.1,
        starts_processes=True,
    ),
}


def label_of(version, mode):
    return f"v{version}, {mode}"


def run_cleanup(trial, cleanup, mounted, tree):
    """Its seconds until all is gone on the server, and its RPCs."""
    command = cleanup.command.replace("NOTHING", str(trial.lab.directory()))
    with mounted as client:
        seconds, calls = client.time(f"cd {tree.name} && {command} && sync .")
        tree.expect_names([])
    return seconds, calls


def record(trial, cleanup, label, tree, seconds, calls):
    if cleanup.unit:
        round_trips = seconds * 1000 / trial.round_trip_ms / cleanup.count(tree)
        trial.record(label, round_trips, f"round trips a {cleanup.unit}", calls)
    else:
        trial.record(label, tree.entries / seconds, "entries/s", calls)


def add_cleanup(name, cleanup):
    def target(version, mode):
        label, bound = label_of(version, mode), "at_most" if cleanup.unit else "at_least"
        return Comparison(label, lambda figures: figures[label], **{bound: getattr(cleanup, mode)})

    variants = [(version, mode) for mode in MODES for version in VERSIONS]

    @row(f"clean-{name}", SECTION, cleanup.title, *(target(*each) for each in variants), repeats=2)
    def clean(trial):
        victims = {variant: cleanup.make(trial) for variant in variants}
        unmounted = cleanup.starts_processes and cleanup.make(trial)
        yield
        start_up = run_cleanup(trial, cleanup, trial.direct(), unmounted)[0] if unmounted else 0
        for (version, mode), tree in victims.items():
            seconds, calls = run_cleanup(trial, cleanup, trial.briskfs(MODES[mode], version), tree)
            record(trial, cleanup, label_of(version, mode), tree, seconds - start_up, calls)


for key, each in CLEANUPS.items():
    add_cleanup(key, each)


def calls_of(label, **bound):
    return Comparison(f"RPCs, {label}", lambda figures: figures.calls(label), **bound)


@row(
    "clean-one",
    SECTION,
    "remove one file of 100,000, and list again",
    *(calls_of(label_of(version, "nocto"), at_most=3) for version in VERSIONS),
    repeats=1,
)
def remove_one_and_list(trial):
    """This server's stamps are not atomic, so only `nocto` lets the listing stay."""
    variants = {label_of(version, "nocto"): ("nocto", version) for version in VERSIONS}
    variants[label_of("4.2", "default")] = ("", "4.2")
    victims = {label: trial.flat(LISTED_FILES) for label in variants}
    gone, *names = trees.file_names(LISTED_FILES)
    yield
    for label, tree in victims.items():
        with trial.briskfs(*variants[label]) as client:
            client.time(f"ls -f {tree.name} >{OUTPUT}")
            seconds, calls = client.time(f"rm {tree.name}/{gone} && ls -f {tree.name} >{OUTPUT}")
            trees.expect_same_names("the listing", client.read(OUTPUT).split(), [".", ".."] + names)
        tree.expect_names(names)
        trial.record(label, seconds, "s", calls)
