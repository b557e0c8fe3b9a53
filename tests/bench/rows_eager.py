"""Filling a new directory with `create=eager`, against `create=sync`, up to the end of a `sync`."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from lab import run
from lab.control import status

from . import work
from .day_jobs import COMMIT, COPY_TREE, SAME_TREE, Job, lines
from .rig import OUTPUT
from .row import Comparison, expect, faster, ratio, row
from .rows_data import DATA_MEGABITS
from .rows_day import VERSIONS, perform, prepare
from .trees import expect_same_names, file_names

SECTION = "Eager creation"
MODES = ("eager", "sync")
FILL_SIZES = (10_000, 100_000)
FILES_A_DIRECTORY = 1000
SAME_RATE = 1.1  # the most by which the cost of a file may grow with their number
MEMORY_MIB = 128  # twice what new files may hold, and a third of the larger fill's data
LARGE_MIB = 160
NO_SLOWER = 0.95  # leaves room for the noise between two equal runs

NPM = "npm --offline --no-audit --no-fund --no-update-notifier"
# Installing them once fills the cache. The tarballs then go, so that the cache must serve.
NODE_PROJECT = rf"""
mkdir project
for p in $(seq 40); do
    mkdir -p parts/p$p/lib
    echo "{{\"name\": \"p$p\", \"version\": \"1.0.0\"}}" >parts/p$p/package.json
    for n in $(seq 24); do seq -f "exports.p${{p}}_${{n}}_%g = 1" 100 >parts/p$p/lib/$n.js; done
    tar czf p$p.tgz -C parts p$p
done
(cd project && echo {{}} >package.json && {NPM} install ../*.tgz)
rm *.tgz
"""


def same_tree_and_attributes(copy):
    describe = "find {} -printf '%P %y %m %Ts\\n' | sort"
    ours, theirs = describe.format(copy), describe.format("$TREE")
    return f'{SAME_TREE.format(copy)} && test "$({ours})" = "$({theirs})"'


# Each makes the directory `new`. The number is how many times as fast `eager` must be.
JOBS = {
    "tar-x": (
        15,
        Job(
            "`tar x`",
            "mkdir new && tar xf $SCRATCH/tree.tar -C new",
            same_tree_and_attributes("new/tree"),
            inputs="cp -a $TREE tree && tar cf tree.tar tree",
        ),
    ),
    "cp-a": (15, Job("`cp -a`", "cp -a $TREE new", same_tree_and_attributes("new"))),
    "git-clone": (
        8,
        Job(
            "`git clone`",
            "git clone -q file://$SCRATCH/tree new",
            f"{SAME_TREE.format('-x .git new')} && cd new && git fsck && "
            'test -z "$(git status --porcelain)"',
            inputs=f"{COPY_TREE} && cd tree && {COMMIT}",
        ),
    ),
    "venv": (
        5,
        Job(
            "`python -m venv`",
            "/usr/bin/python3 -m venv new",
            "diff -r -x '*.pyc' -x RECORD $SCRATCH/env/lib new/lib && "
            "test $(find new | wc -l) = $(find $SCRATCH/env | wc -l) && "
            "new/bin/python -m pip --version",
            inputs="/usr/bin/python3 -m venv env",
        ),
    ),
    "npm-ci": (
        5,
        Job(
            "`npm ci` of 40 packages with 1,000 files",
            f"mkdir new && cp $SCRATCH/project/*.json new && (cd new && {NPM} ci)",
            "diff -r -x .package-lock.json $SCRATCH/parts new/node_modules && "
            f"ls new/node_modules | {lines(40)}",
            inputs=NODE_PROJECT,
        ),
    ),
}


def label_of(version, mode):
    return f"v{version} {mode}"


def add_job(name, times, job):
    synced = replace(job, command=f"{job.command} && sync new")
    targets = [faster(*(label_of(v, mode) for mode in MODES), at_least=times) for v in VERSIONS]

    @row(f"eager-{name}", SECTION, job.title, *targets, repeats=1)
    def in_both_modes(trial):
        places = {(version, mode): prepare(trial, job) for version in VERSIONS for mode in MODES}
        yield
        for (version, mode), place in places.items():
            seconds, calls = perform(synced, trial.briskfs(f"create={mode}", version), place)
            trial.record(label_of(version, mode), seconds, "s", calls)


for key, each in JOBS.items():
    add_job(key, *each)


def peak_resident_bytes(daemon):
    facts = Path(f"/proc/{daemon.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", facts)[1])


def expect_filled(top, files):
    """As the probe `fill` leaves it."""
    directories = file_names(files // FILES_A_DIRECTORY)
    expect_same_names("the directories", os.listdir(top), directories)
    names = file_names(FILES_A_DIRECTORY)
    for directory in directories:
        expect_same_names(f"the files in {directory}", os.listdir(top / directory), names)
        for name in names:
            expect(name, (top / directory / name).read_text(), (directory + name) * 256)


def fill(trial, version, files, place):
    with trial.briskfs("create=eager", version) as client:
        before = client.daemon.resident_bytes()
        top = client.path / place.name / "new"
        seconds, calls = client.probe("fill", top, files // FILES_A_DIRECTORY, FILES_A_DIRECTORY)
        growth = peak_resident_bytes(client.daemon) - before
        cached = status(trial.lab, client.path)["cache"]["bytes"]
        expect_filled(place.path / "new", files)
    shutil.rmtree(place.path / "new")
    trial.record(speed_at(version, files), files / seconds, "files/s", calls)
    trial.record(memory_at(version, files), (growth - cached) / 2**20, "MiB")
    trial.record(f"v{version} cache at {files:,}", cached / 2**20, "MiB")


def speed_at(version, files):
    return f"v{version} speed at {files:,}"


def memory_at(version, files):
    return f"v{version} memory beside the cache at {files:,}"


def fill_targets(version):
    few, many = FILL_SIZES
    text = f"v{version} cost of a file at {many:,} ÷ at {few:,}"
    memory = memory_at(version, many)
    return [
        ratio(text, speed_at(version, few), speed_at(version, many), at_most=SAME_RATE),
        Comparison(f"{memory}, MiB", lambda figures: figures[memory], at_most=MEMORY_MIB),
    ]


@row(
    "eager-scale",
    SECTION,
    "10,000 and 100,000 files of 4 KiB",
    *(target for version in VERSIONS for target in fill_targets(version)),
    repeats=3,
)
def many_files(trial):
    places = {(version, files): trial.flat(0) for version in VERSIONS for files in FILL_SIZES}
    yield
    for (version, files), place in places.items():
        fill(trial, version, files, place)


@row(
    "eager-large",
    SECTION,
    f"one file of {LARGE_MIB} MiB on a {DATA_MEGABITS} Mbit/s link",
    *(faster(*(label_of(v, mode) for mode in MODES), at_least=NO_SLOWER) for v in VERSIONS),
)
def large_file(trial):
    places = {(version, mode): trial.flat(0) for version in VERSIONS for mode in MODES}
    trial.megabits = DATA_MEGABITS
    yield
    copy = f"mkdir new && dd if={OUTPUT} of=new/data bs=1M status=none && sync new"
    for (version, mode), place in places.items():
        with trial.briskfs(f"create={mode}", version) as client:
            client.time(f"head -c {LARGE_MIB}M /dev/urandom >{OUTPUT}")
            seconds, calls = client.time(f"cd {place.name} && {copy}")
            run("cmp", OUTPUT, place.path / "new/data")
        os.unlink(place.path / "new/data")
        os.unlink(OUTPUT)
        trial.record(label_of(version, mode), work.megabits(LARGE_MIB) / seconds, "Mbit/s", calls)
