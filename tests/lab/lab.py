"""Hands out shares, links and mounts, and checks that they all ended well."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import time
from collections import namedtuple
from pathlib import Path

from . import kerberos, namespaces
from .ganesha import Ganesha
from .link import Link
from .mount import Mount
from .processes import ALICE, BOB, Background, run, wait_until
from .scripted import ScriptedServer
from .server import EXPORTS, make_export_directories

BACKENDS = ("local", "nfs3", "nfs4.0", "nfs4.1", "nfs4.2")
STILL = 2.1  # seconds after which briskfs trusts a directory's change stamp

# Who judges access, if not the default, and whether the daemon has a PID namespace of its own.
Mode = namedtuple("Mode", "permissions contained", defaults=(None, False))
MODES = {
    "kernel": Mode("kernel"),
    "server": Mode("server"),
    "kernel-contained": Mode("kernel", True),
    "server-contained": Mode("server", True),
}


def sanitizer_of(build):
    """The value of meson's b_sanitize, which is "none" by default."""
    options = json.loads(Path(build, "meson-info/intro-buildoptions.json").read_text())
    return next(option["value"] for option in options if option["name"] == "b_sanitize")


class Share:
    """An empty directory, served by one backend.

    `path` is the real directory. Fill it, look into it, or change it as a second client would.
    `link` is the one that mount() uses unless it is given another; None for a local share.
    mount() follows `mode`, unless its own options and arguments say otherwise.
    """

    def __init__(self, lab, backend, path, served_as, server=None):
        self.lab, self.backend, self.path, self.server = lab, backend, path, server
        self.served_as = str(served_as)
        self.is_nfs = server is not None
        self.options = f"vers={backend[3:]}" if self.is_nfs else ""
        self.mode = Mode()
        self.link = self.new_link()
        self.source = self.source_through(self.link)

    def __truediv__(self, name):
        return self.path / name

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def new_link(self, **arguments):
        return self.lab.link(self.server, **arguments) if self.is_nfs else None

    def source_through(self, link):
        if not link:
            return self.served_as
        return (
            f"[{link.address}]:{self.served_as}"
            if ":" in link.address
            else f"{link.address}:{self.served_as}"
        )

    def mount(self, options="", link=None, **arguments):
        """Mounts it, with the arguments of Lab.mount(). The link then counts from zero."""
        link = link or self.link
        permissions = self.mode.permissions and f"permissions={self.mode.permissions}"
        options = ",".join(filter(None, [self.options, permissions, options]))
        arguments.setdefault("contained", self.mode.contained)
        mount = self.lab.mount(self.source_through(link), options, **arguments)
        mount.link = link
        if link:
            link.reset()
        return mount

    def second_mount(self, options="", **arguments):
        """Another client, on a link of its own."""
        return self.mount(options, link=self.new_link(), **arguments)

    def is_on_kernel_nfs(self):
        return run("stat", "-f", "-c", "%T", self.path).stdout == "nfs\n"

    def settle(self):
        """Waits until every directory has been still for two seconds."""
        changed = max(os.stat(directory).st_ctime for directory, _, _ in os.walk(self.path))
        time.sleep(max(0, changed + STILL - time.time()))

    def make_undeletable(self, name):
        """The server refuses to remove this file, although its directory's modes allow it."""
        run("chattr", "+i", self.path / name)


class Lab:
    """One for each set of namespaces. Whatever it hands out lasts until clean_up()."""

    def __init__(self, build, server_class=Ganesha, local_root=None, trace=True, **settings):
        assert namespaces.inside(), "call namespaces.enter() first"
        self.root = namespaces.root()
        self.mounts = []
        self.mount_options = ""  # for every mount, before its own
        self._server_class, self._settings, self._trace = server_class, settings, trace
        self._local_root = local_root and Path(local_root).resolve()
        self._server = self._kerberos_server = self._realm = None
        self._links = []
        self._numbers = itertools.count(1)
        self._undo = contextlib.ExitStack()
        os.umask(0o022)

        # Bound here, so that other users can run the programs wherever the checkout is.
        self.build = self.root / "build"
        self.build.mkdir()
        namespaces.mount(Path(build).resolve(), self.build, flags=namespaces.MS_BIND)
        self.briskfs = self.build / "src/cli/briskfs"
        self.briskctl = self.build / "src/control/briskctl"
        self.sanitizer = sanitizer_of(build)
        os.environ["PATH"] += ":/usr/sbin:/sbin"
        make_export_directories(self.root / "local")
        # Where daemons keep their journals of locks.
        self.state = self.root / "state"
        self.state.mkdir()
        self.state.chmod(0o1777)
        os.environ["BRISKFS_STATE_DIR"] = str(self.state)
        os.environ.update(kerberos.environment(self.root / "realm"))
        for name in ("KRB5CCNAME", "KRB5_CLIENT_KTNAME"):
            os.environ.pop(name, None)
        self._add_users()
        self._collect_sanitizer_reports()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        problems = self.clean_up()
        self.close()
        assert failure or not problems, "\n".join(problems)

    def _add_users(self):
        """fusermount3 serves only users who have a name."""
        users = {"alice": ALICE, "bob": BOB}
        lines = {"passwd": "{0}:x:{1.uid}:{1.gid}::/:/bin/sh\n", "group": "{0}:x:{1.gid}:\n"}
        for name, line in lines.items():
            added = "".join(line.format(*user) for user in users.items())
            (self.root / name).write_text(added + Path("/etc", name).read_text())
            namespaces.mount(self.root / name, Path("/etc", name), flags=namespaces.MS_BIND)

    def _collect_sanitizer_reports(self):
        """Into files, so that those of a daemon in the background are seen too."""
        self._reports = self.root / "reports"
        self._reports.mkdir()
        self._reports.chmod(0o1777)
        for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"):
            ours = f"log_path={self._reports}/report"
            if name == "UBSAN_OPTIONS":
                ours += ":print_stacktrace=1:halt_on_error=1:abort_on_error=1"
            if name == "TSAN_OPTIONS":
                ours += ":atexit_sleep_ms=0"
            os.environ[name] = ":".join(filter(None, [os.environ.get(name), ours]))
        # From 3.17.3 to 3.18.2, libfuse leaks one copy of the path of a device that it is given.
        (self.root / "known-leaks").write_text("leak:fuse_session_mount\n")
        os.environ["LSAN_OPTIONS"] = f"suppressions={self.root}/known-leaks:print_suppressions=0"

    def directory(self, parent=None):
        """A new, empty directory, such as a mount point."""
        path = (parent or self.root) / f"t{next(self._numbers)}-{self.root.name[4:]}"
        path.mkdir()
        self._undo.callback(_remove, path)
        return path

    def _start_shared_server(self, name, **settings):
        (self.root / name).mkdir()
        server = self._server_class(self.root / name, **self._settings, **settings)
        server.start()
        return server

    @property
    def server(self):
        """The shared server, which starts on first use and is never restarted."""
        if not self._server:
            self._server = self._start_shared_server("server")
        return self._server

    @property
    def kerberos_server(self):
        """The same, in the realm."""
        realm = self.realm
        if not self._kerberos_server:
            self._kerberos_server = self._start_shared_server("kerberos-server", kerberos=realm)
        return self._kerberos_server

    @property
    def realm(self):
        """The Kerberos realm, which starts on first use. Its tickets last until clean_up()."""
        if not self._realm:
            self._realm = kerberos.Realm(self.root / "realm")
        if not self._realm.is_in_use:
            self._undo.callback(self._realm.clean_up)
            self._realm.begin_use()
        return self._realm

    def own_server(self, **settings):
        """A running server that may be stopped and restarted."""
        server = self._server_class(self.directory(), **{**self._settings, **settings})
        self._undo.callback(server.close)
        server.start()
        return server

    def scripted_server(self):
        """It outlives the mounts, whose last closes and unlocks nobody waits for."""
        server = ScriptedServer()
        self._undo.callback(server.close)
        return server

    def link(self, server, address=None, ports=None):
        """A link to the server, at a loopback address of its own unless one is given."""
        number = next(self._numbers)
        address = address or f"127.1.{number // 250 % 250}.{number % 250 + 1}"
        if getattr(server, "realm", None):
            self.realm.name_address(address)
        trace_file = self.directory() / "trace" if self._trace else ""
        link = Link(self.build / "tests/lab/slow-link", address, server, ports, trace_file)
        self._links.append(link)
        self._undo.callback(link.close)
        return link

    def share(self, backend, export="plain", server=None):
        """A share in one of the server's exports. That of "nested" holds a file system, `inner`."""
        if backend == "local":
            server = None
            top = self._local_root if export == "plain" else None
            top = top or self.root / "local" / export
        else:
            server = server or self.server
            top = server.path_of(export)

        if export == "nested":
            path = top
            self._undo.callback(_empty, top / "inner")
            self._undo.callback(_empty, top, keep="inner")
        else:
            path = self.directory(top)
        if export == "small":
            self._undo.callback(_free_space, path)

        served_as = path
        if server:
            served_as = Path(server.remote_path_of(export, int(backend[3])), path.relative_to(top))
        elif EXPORTS[export].read_only:
            served_as = self.directory()
            namespaces.mount(path, served_as, flags=namespaces.MS_BIND)
            flags = namespaces.MS_REMOUNT | namespaces.MS_BIND | namespaces.MS_RDONLY
            namespaces.mount("none", served_as, flags=flags)
        return Share(self, backend, path, served_as, server)

    def mount(self, source, options="", at=None, user=None, wait=True, **arguments):
        """Runs briskfs on any source, or raises MountError. `user` mounts through fusermount3."""
        if not at:
            at = self.directory()
            if user:
                os.chown(at, user.uid, user.gid)
        log_file = self.directory() / "log"
        options = ",".join(filter(None, [self.mount_options, options]))
        if self._realm and self._realm.is_in_use:  # or it would look for tickets in the host's
            arguments.setdefault("tmp", self._realm.tmp)
        mount = Mount(self.briskfs, source, at, log_file, options, user, **arguments)
        self.mounts.append(mount)
        if wait:
            mount.wait_until_mounted()
        return mount

    def clean_up(self):
        """Takes back everything but the shared server, and returns what had gone wrong."""
        problems = []
        os.chdir("/")
        for link in self._links:
            if link.process.poll() is None:
                link.heal()
            elif link.process.returncode != -signal.SIGKILL:
                problems.append(f"the relay exited {link.process.returncode}")
        self._links.clear()
        for process in list(Background.unfinished):
            process.kill()
        while self.mounts:
            problems += self.mounts.pop().close()
        problems += [f"{point} was left mounted" for point in namespaces.fuse_mounts()]
        try:
            wait_until(lambda: problems or not namespaces.fuse_daemons(), "a daemon to exit")
        except TimeoutError as error:
            problems.append(str(error))
        if problems:
            namespaces.destroy_fuse_mounts()
        self._undo.close()
        _empty(self.state)
        for report in self._reports.iterdir():
            problems.append(report.read_text(errors="replace"))
            report.unlink()
        return problems

    def close(self):
        for each in filter(None, [self._server, self._kerberos_server, self._realm]):
            each.close()


def _remove(path):
    for point, _ in reversed(namespaces.mounts()):
        if point == path or str(point).startswith(f"{path}/"):
            namespaces.unmount(point, namespaces.MNT_DETACH)
    try:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(True)
    except (OSError, RecursionError):
        run("chattr", "-R", "-f", "-i", "-a", path, check=False)
        run("rm", "-rf", path)


def _free_space(directory):
    """A server keeps files open, so removing them would leave the next test less room."""
    for path in directory.rglob("*"):
        if path.is_file() and not path.is_symlink():
            with contextlib.suppress(PermissionError):  # it is immutable
                os.truncate(path, 0)


def _empty(directory, keep=None):
    for path in directory.iterdir():
        if path.name != keep:
            _remove(path)
