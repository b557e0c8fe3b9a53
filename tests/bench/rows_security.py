"""A secured mount beside a plain one.

nfs-ganesha has no TLS, so a front ends it, on the same cores. The target therefore compares with
plain calls through that front. The comparison with no front at all is an upper bound.
"""

import contextlib

from lab import Share
from lab.tls import Front

from . import work
from .rig import Client
from .row import Comparison, expect, row
from .rows_listing import FILES
from .rows_nfs4 import list_sorted
from .rows_removal import FLAT_FILES

VERSIONS = ("3", "4.2")
MOST_TIME = 1.5

WORK = {
    "rm": ("`rm -rf`, 20,000 files", lambda trial: trial.flat(FLAT_FILES), work.remove),
    "ls": ("cold `ls -l`, 200,000 entries", lambda t: t.flat(FILES, keep=True), list_sorted),
}


def mounted_with(options):
    return lambda trial, version: trial.briskfs(options, version)


def through_front(options):
    @contextlib.contextmanager
    def mounted(trial, version):
        share = Share(trial.lab, f"nfs{version}", trial.home, trial.home, trial.lab.server)
        with contextlib.closing(Front(share)) as front:
            mount = front.mount(options)
            share.link.set_round_trip(trial.round_trip_ms)
            front.round_trip_ms = trial.round_trip_ms
            yield Client(mount.path, share.link, mount)
            expect(f"briskfs's exit status ({mount.log()})", mount.unmount(), 0)
            expect("calls in the clear", bool(front.in_the_clear), not options)

    return mounted


# Each has its clients by label: the secured one, the one that sets its target, and any others.
VARIANTS = {
    "krb5p": {"krb5p": mounted_with("sec=krb5p"), "plain": mounted_with("sec=sys")},
    "tls": {
        "TLS": through_front("xprtsec=tls"),
        "plain through the front": through_front(""),
        "plain": mounted_with(""),
    },
}


def time_ratio(ours, peer, **bound):
    def value(figures):
        ratio = figures[ours] / figures[peer]
        return ratio if figures.unit(ours) == "s" else 1 / ratio

    return Comparison(f"time of {ours} ÷ {peer}", value, **bound)


def add_row(name, clients, title, make, measure):
    secured, target, *others = clients
    comparisons = [
        time_ratio(f"v{version} {secured}", f"v{version} {peer}", at_most=bound)
        for version in VERSIONS
        for peer, bound in [(target, MOST_TIME), *((other, None) for other in others)]
    ]

    @row(name, "Security", f"{title}, under {secured}", *comparisons)
    def compare(trial):
        if secured == "krb5p":
            trial.use_kerberos()
        trees = {(version, label): make(trial) for version in VERSIONS for label in clients}
        yield
        for (version, label), tree in trees.items():
            measure(trial, f"v{version} {label}", clients[label](trial, version), tree)


for variant, its_clients in VARIANTS.items():
    for job, details in WORK.items():
        add_row(f"{variant}-{job}", its_clients, *details)
