"""A day's work: each job as an ordinary user on a new mount, and beside Linux's client."""

import os
import shlex
import shutil

from lab import ALICE, run

from .day_jobs import JOBS, TREE
from .rig import OUTPUT
from .row import Comparison, Unavailable, faster, row
from .rows_guest import LINUX, guest_row

SECTION = "A day's work"
VERSIONS = ("3", "4.2")
SCRATCH = "/run/scratch"
ENVIRONMENT = {
    "PATH": "/usr/bin:/bin:/usr/local/bin",
    "LC_ALL": "C.UTF-8",
    "HOME": SCRATCH,
    "SCRATCH": SCRATCH,
    "TREE": TREE,
    "EMAIL": "user@example.org",
    "GIT_AUTHOR_NAME": "user",
    "GIT_COMMITTER_NAME": "user",
}


def as_user(text):
    identity = [f"--reuid={ALICE.uid}", f"--regid={ALICE.gid}", "--clear-groups"]
    variables = [f"{name}={value}" for name, value in ENVIRONMENT.items()]
    return ["setpriv", *identity, "env", "-i", *variables, "sh", "-ec", text]


def tree_entries():
    return 1 + sum(len(directories + files) for _, directories, files in os.walk(TREE))


def prepare(trial, job):
    if "npm " in job.command and not shutil.which("npm", path=ENVIRONMENT["PATH"]):
        raise Unavailable("npm is not installed")
    place = trial.flat(0)
    os.chown(place.path, ALICE.uid, ALICE.gid)
    run(*as_user(job.files), cwd=place.path)
    trial.note_change()
    return place


def perform(job, mounted, place):
    """The job's seconds and its RPCs."""

    def in_place(text):
        return f"cd {place.name} && {shlex.join(as_user(text))} >{OUTPUT}"

    with mounted as client:
        client.time(f"rm -rf {SCRATCH} && install -d -o {ALICE.uid} {SCRATCH}")
        client.time(f"cd {SCRATCH} && {shlex.join(as_user(job.inputs))}")
        if job.warm:
            client.time(in_place(job.warm))
        seconds, calls = client.time(in_place(job.command))
        run(*as_user(job.check), cwd=place.path, input=client.read(OUTPUT))
    return seconds, calls


def record(trial, job, label, seconds, calls):
    if job.on_tree:
        entries = tree_entries()
        round_trips = seconds * 1000 / trial.round_trip_ms / entries
        trial.record(label, round_trips, "round trips an entry", calls)
        trial.record(f"{label}, calls", calls.total() / entries, "calls an entry")
    else:
        trial.record(label, seconds, "s", calls)
        trial.record(f"{label}, calls", calls.total(), "calls")


def target(what, bound):
    if what in VERSIONS or what == "seconds":
        label = "v3" if what == "seconds" else f"v{what}"
        return Comparison(label, lambda figures: figures[label], at_most=bound)
    procedures = [] if what == "calls" else [what]
    return Comparison(
        f"{what}, v3", lambda figures: figures.calls("v3", *procedures), at_most=bound
    )


def add_job_alone(name, job):
    @row(f"day-{name}", SECTION, job.title, *(target(*t) for t in job.at_most.items()), repeats=1)
    def alone(trial):
        places = {version: prepare(trial, job) for version in VERSIONS}
        yield
        for version, place in places.items():
            mounted = trial.briskfs(job.options, version)
            record(trial, job, f"v{version}", *perform(job, mounted, place))


def add_job_beside_linux(name, job):
    @guest_row(f"day-{name}", job.title, faster("briskfs", LINUX))
    def beside_linux(trial):
        clients = {"briskfs": trial.briskfs_in_guest, LINUX: trial.linux_in_guest}
        places = {label: prepare(trial, job) for label in clients}
        yield
        for label, mount in clients.items():
            record(trial, job, label, *perform(job, mount(job.options), places[label]))


# The guest is stopped for every row that does not need it, so its rows come together.
for add in (add_job_beside_linux, add_job_alone):
    for key, each in JOBS.items():
        add(key, each)
