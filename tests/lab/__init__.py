"""A private NFS server, a slow link and real mounts, for the tests, tools/try and the benchmark.

    namespaces.enter()                       # runs this program again, isolated
    with Lab("build") as lab:
        share = lab.share("nfs3")
        make_files(share.path / "big", 1000)
        share.link.set_round_trip(ms=10)
        mount = share.mount("delete=sync")
        run("rm", "-r", mount.path / "big")
        print(share.link.counts())
"""

from . import namespaces
from .files import Directory, listing, make_files, make_tree, snapshot
from .ganesha import Ganesha
from .lab import BACKENDS, Lab, Share
from .link import Link
from .mount import Mount, MountError
from .processes import ALICE, ANONYMOUS, BOB, Background, User, run, run_as, wait_until
from .processes import at_once, repeating, within_a_second
from .server import Export, Server

__all__ = [
    "ALICE",
    "ANONYMOUS",
    "BACKENDS",
    "BOB",
    "Background",
    "Directory",
    "Export",
    "Ganesha",
    "Lab",
    "Link",
    "Mount",
    "MountError",
    "Server",
    "Share",
    "User",
    "at_once",
    "listing",
    "make_files",
    "make_tree",
    "namespaces",
    "repeating",
    "run",
    "run_as",
    "snapshot",
    "wait_until",
    "within_a_second",
]
