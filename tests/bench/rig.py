"""What a workload runs on: files, the link, and the clients that are compared.

Every measurement gets a mount of its own, so a client's cache is cold unless the row warms it.
"""

import contextlib
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, namedtuple
from pathlib import Path

from lab import Share, guest, namespaces, run, wait_until
from lab.lab import STILL
from lab.link import FRAMING, selects
from lab.server import MOUNT_PORT, NFS_PORT

from . import trees
from .row import Unavailable, expect

PROBE = [sys.executable, "-I", "-S", str(Path(__file__).with_name("probe.py"))]
OUTPUT = "/run/output"  # a tmpfs, on the host and in the guest
GUEST_LIFETIME = 3 * 3600
GUEST_SILENCE_LIMIT = 1200
IMAGE_BYTES = 8 << 30
SAMPLE_SECONDS = 1
NULL_FS = "do-nothing file system"
ONE_AT_A_TIME = "one REMOVE at a time"

Bare = namedtuple("Bare", "seconds first_reply calls")


def by_procedure(counts):
    calls = Counter()
    for signature, count in counts.signatures.items():
        if selects("any", signature):
            operations = signature.partition(":")[2].split(",")
            calls["+".join(name for name in operations if name not in FRAMING)] += count
    return calls


class Client:
    """A directory to work in. `execute` runs a command wherever that directory is."""

    def __init__(self, path, link=None, daemon=None, execute=run):
        self.path, self.link, self.daemon, self._execute = Path(path), link, daemon, execute

    def probe(self, *arguments):
        """The probe's result, and the RPCs that were sent meanwhile."""
        before = self.link and self.link.counts()
        output = self._execute(*PROBE, *arguments).stdout
        calls = self.link and by_procedure(self.link.counts() - before)
        return json.loads(output.splitlines()[-1]), calls

    def time(self, command):
        """The seconds that a shell command takes in this directory, and its RPCs."""
        return self.probe("command", f"cd {self.path} && {command}")

    def read(self, path):
        return self._execute("cat", path).stdout

    def digest(self, path):
        return self._execute("md5sum", path).stdout.split()[0]


class Rig:
    """What all rows share."""

    def __init__(self, lab, image_directory):
        self.lab, self.image_directory = lab, image_directory
        self.numbers = itertools.count()
        self.kept = {}
        self.last_change = 0
        self._guest = None

    @property
    def export(self):
        return self.lab.server.path_of("plain")

    @property
    def guest(self):
        if not self._guest:
            directory = tempfile.mkdtemp(dir=self.lab.root)
            self._guest = guest.Guest(directory, timeout=GUEST_LIFETIME, modules=["nfsv3"])
            self._guest.run(["mkdir", "/run/mount-point"])
            self._guest.run([self.lab.briskfs, "--version"])  # loads what later runs need
        return self._guest

    def stop_guest(self):
        if self._guest:
            self._guest.close()
            self._guest = None

    def settle(self):
        time.sleep(max(0, self.last_change + STILL - time.time()))


class Trial:
    """One repeat of one row. What it makes lasts until `undo` is closed."""

    def __init__(self, rig, row, figures, undo):
        self.rig, self.lab, self.undo = rig, rig.lab, undo
        self.record = figures.record
        self.round_trip_ms = row.round_trip_ms
        self.is_nfs = row.round_trip_ms is not None
        self.home = rig.export if self.is_nfs else self.lab.root / "local/plain"
        self.megabits = 0
        self.server = self.lab.server if self.is_nfs else None

    def use_kerberos(self):
        """From now on, files are made on a server that takes every flavour."""
        self.server = self.lab.kerberos_server
        self.home = self.server.path_of("plain")

    def note_change(self):
        """Nothing is measured until the files have been still for a while after this."""
        self.rig.last_change = time.time()

    def _make(self, make, files, keep):
        key = (self.home, make, files)
        if keep and key in self.rig.kept:
            return self.rig.kept[key]
        tree = make(self.home / f"tree{next(self.rig.numbers)}", files)
        self.note_change()
        if keep:
            self.rig.kept[key] = tree
        else:
            self.undo.callback(shutil.rmtree, tree.path, ignore_errors=True)
        if self.is_nfs and tree.directories == 1 and files:
            self.bare_list(tree, delayed=False)  # so that no client pays to fill the server's cache
        return tree

    def flat(self, files, keep=False):
        """With `keep`, later rows get the same directory, so it must not be changed."""
        return self._make(trees.make_flat, files, keep)

    def branching(self, files):
        return self._make(trees.make_branching, files, keep=False)

    def shallow(self, directories, files):
        return self._make(lambda path, n: trees.make_shallow(path, directories, n), files, False)

    def copied(self, files, linked):
        return self._make(trees.make_linked if linked else trees.make_copied, files, keep=False)

    def use_image(self, kind):
        """From now on, files are made in a new file system on a loop device."""
        directory = self.undo.enter_context(
            tempfile.TemporaryDirectory(dir=self.rig.image_directory)
        )
        image = Path(directory, "image")
        with open(image, "wb") as file:
            file.truncate(IMAGE_BYTES)
        run(f"mkfs.{kind}", "-q", image)
        self.home = self.lab.directory()
        mounted = run("mount", "-o", "loop", image, self.home, check=False)
        if mounted.returncode != 0:
            raise Unavailable(f"cannot mount an {kind} image: {mounted.stderr.strip()}")
        self.undo.callback(namespaces.unmount, self.home, namespaces.MNT_DETACH)

    def _slow_down(self, link):
        link.set_round_trip(self.round_trip_ms)
        link.set_bandwidth(self.megabits)

    @contextlib.contextmanager
    def _link(self, address=None):
        link = self.lab.link(self.server, address)
        self._slow_down(link)
        try:
            yield link
        finally:
            link.close()

    def _bare(self, tree, entries, *arguments, delayed=True, names=()):
        with self._link() as link:
            if not delayed:
                link.heal()
            program = self.lab.build / "tests/bench/bare-nfs"
            command = [program, link.address, NFS_PORT, MOUNT_PORT, tree.path, *arguments]
            output = run(*command, input="".join(f"{name}\n" for name in names)).stdout.split()
            expect("entries that the bare client handled", int(output[0]), entries)
            return Bare(float(output[1]), float(output[2]), by_procedure(link.counts()))

    def bare_list(self, tree, delayed=True):
        return self._bare(tree, tree.files, "list", delayed=delayed)

    def bare_remove(self, label, tree, in_flight):
        names = trees.file_names(tree.files)
        bare = self._bare(tree, tree.files, "remove", in_flight, names=names)
        tree.expect_names([])
        self.record(label, tree.files / bare.seconds, "entries/s", bare.calls)

    def sample_size(self, round_trips_each=1, seconds=SAMPLE_SECONDS):
        """How many files a client that works on one at a time gets through in about that time."""
        return round(seconds * 1000 / (max(self.round_trip_ms, 0.5) * round_trips_each))

    @contextlib.contextmanager
    def briskfs(self, options="", version="3"):
        share = Share(self.lab, f"nfs{version}", self.home, self.home, self.server)
        mount = share.mount(options)
        if share.link:
            self._slow_down(share.link)
        yield Client(mount.path, share.link, mount)
        expect(f"briskfs's exit status ({mount.log()})", mount.unmount(), 0)

    @contextlib.contextmanager
    def _other_daemon(self, *command):
        path = self.lab.directory()
        with subprocess.Popen([*map(str, command), path], stdin=subprocess.DEVNULL) as daemon:
            try:
                wait_until(lambda: path in namespaces.fuse_mounts(), f"{command[0]} to mount")
                yield Client(path)
                namespaces.unmount(path)
            except BaseException:
                daemon.kill()
                raise

    def bindfs(self):
        return self._other_daemon("bindfs", "-f", self.home)

    def null_fs(self, files):
        return self._other_daemon(self.lab.build / "tests/bench/null-fs", files)

    def direct(self):
        return contextlib.nullcontext(Client(self.home))

    @contextlib.contextmanager
    def _in_guest(self, program, options):
        machine, path = self.rig.guest, "/run/mount-point"

        def execute(*command):
            return machine.run(command, timeout=GUEST_SILENCE_LIMIT)

        try:
            with self._link(guest.HOST_ADDRESS) as link:
                execute(*program, f"{link.address}:{self.home}", path, "-o", options)
                yield Client(path, link, execute=execute)
                execute("umount", "-i", path)
        except BaseException:
            self.rig.stop_guest()
            raise

    def briskfs_in_guest(self, options=""):
        return self._in_guest([self.lab.briskfs], f"vers=3,{options}".strip(","))

    def linux_in_guest(self, options=""):
        options += f",vers=3,proto=tcp,noacl,nolock,addr={guest.HOST_ADDRESS},port={NFS_PORT}"
        options += f",mountport={MOUNT_PORT},mountproto=tcp"
        return self._in_guest(["mount", "-i", "-t", "nfs"], options.strip(","))

    @contextlib.contextmanager
    def briskfs_over_linux_in_guest(self):
        with self.linux_in_guest() as client:
            client.time(f"cd / && {self.lab.briskfs} {client.path} {client.path}")
            yield client
            # The daemon holds its source until it has ended, which only its own helper waits for.
            client.time(f"cd / && {self.lab.build}/mount-helpers/umount.fuse.briskfs {client.path}")
