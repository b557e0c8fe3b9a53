"""Fixtures, markers and options of the mount tests; docs/testing.md describes them.

pytest starts itself again in private namespaces, and with -n each worker has its own.
"""

import contextlib
import errno
import fcntl
import importlib
import os
import shlex
import signal
import struct
import sys
import zlib
from pathlib import Path

import pytest

from lab import BACKENDS, BOB, Ganesha, Lab, namespaces, run
from lab.files import error_of
from lab.forger import Forger
from lab.lab import MODES, Mode
from lab.locks import FLOCK, open_file, set_lock
from lab.rights import make_file, set_acl
from lab.tap import Tap

TIMEOUT, SLOW_TIMEOUT = 60, 300
CHECKOUT = Path(__file__).resolve().parents[2]


def pytest_addoption(parser):
    group = parser.getgroup("briskfs")
    group.addoption("--build", default=CHECKOUT / "build", help="meson's build directory")
    group.addoption("--backends", help=f"some of {','.join(BACKENDS)} (default: all)")
    group.addoption(
        "--server",
        default="lab.ganesha:Ganesha",
        help="the NFS server, as MODULE:CLASS of a lab.Server",
    )
    group.addoption("--local-root", help="make local shares in this directory, not on a tmpfs")
    group.addoption("--mount-options", default="", help="give every mount these, before its own")
    group.addoption(
        "--all-combinations",
        action="store_true",
        help="run the tests marked every_mode in every mode on every backend",
    )
    group.addoption(
        "--spread", action="store_true", help="run each test on one backend, which its name picks"
    )
    group.addoption(
        "--twins",
        choices=("one", "other"),
        help="leave out one of NFSv4.1 and 4.2, and under Kerberos all versions but one; "
        "or run only those left out",
    )
    group.addoption("--patience", type=float, default=1, help="multiply every timeout by this")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    workers = getattr(config.option, "numprocesses", None)
    if not (namespaces.inside() or workers or config.option.help or config.option.collectonly):
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        namespaces.enter()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    for spec in specs:
        spec.python = shlex.join(namespaces.command_prefix() + [sys.executable])


def pytest_configure(config):
    config.option.build = config.invocation_params.dir / config.option.build
    if not (config.option.help or (config.option.build / "build.ninja").exists()):
        raise pytest.UsageError(f"{config.option.build} is not built; see --build, or tools/test")
    config.option.build = str(config.option.build)
    if unknown := set((config.option.backends or "local").split(",")) - set(BACKENDS):
        raise pytest.UsageError(f"no backend {unknown.pop()}; choose from {','.join(BACKENDS)}")


def _chosen_backends(config):
    chosen = config.option.backends
    return chosen.split(",") if chosen else BACKENDS


def _combinations(metafunc, backends, permissions):
    """Every backend in the first mode, and one backend, which the test's name picks, in all."""
    modes = [name for name, mode in MODES.items() if permissions in (None, mode.permissions)]
    choices = [name for name in backends if name in _chosen_backends(metafunc.config)] or backends
    thorough = choices[zlib.crc32(metafunc.function.__name__.encode()) % len(choices)]
    return [
        pytest.param(backend, MODES[mode], id=f"{backend}-{mode}")
        for backend in backends
        for mode in modes
        if metafunc.config.option.all_combinations or backend == thorough or mode == modes[0]
    ]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("backends")
        names = [name for name in BACKENDS if not marker or name.startswith(marker.args)]
        if metafunc.definition.get_closest_marker("kerberos"):
            names = [name for name in names if name != "local"]
        if marker := metafunc.definition.get_closest_marker("every_mode"):
            permissions = marker.kwargs.get("permissions")
            metafunc.parametrize("backend, share_mode", _combinations(metafunc, names, permissions))
        else:
            metafunc.parametrize("backend", names)


def pytest_collection_modifyitems(config, items):
    chosen = [None, *_chosen_backends(config)]

    def backend_of(item):
        return item.callspec.params.get("backend") if hasattr(item, "callspec") else None

    items[:] = [item for item in items if backend_of(item) in chosen]
    variants = {}
    for item in items:
        variants.setdefault(item.nodeid.replace(backend_of(item) or "", ""), []).append(item)
    if config.option.twins:
        others = set()
        for name, each in variants.items():
            twins = [item for item in each if backend_of(item) in ("nfs4.1", "nfs4.2")]
            if each[0].get_closest_marker("kerberos"):
                others.update(set(each) - {each[zlib.crc32(name.encode()) % len(each)]})
            elif len(twins) == 2:
                others.add(twins[zlib.crc32(name.encode()) % 2])
        items[:] = [item for item in items if (item in others) == (config.option.twins == "other")]
    elif config.option.spread:
        items[:] = [
            each[zlib.crc32(f"{Path(config.option.build).name} {name}".encode()) % len(each)]
            for name, each in variants.items()
        ]
    left = set(items)
    for name, each in variants.items():
        each = [item for item in each if item in left and item.get_closest_marker("one_is_enough")]
        for number, item in enumerate(each):
            if number != zlib.crc32(name.encode()) // 2 % len(each):
                item.add_marker(pytest.mark.slow)
    for marker in ("huge", "guest"):
        if marker not in config.option.markexpr:
            items[:] = [item for item in items if not item.get_closest_marker(marker)]
    if "prefetch=off" in config.option.mount_options.split(","):
        for item in items:
            if item.get_closest_marker("reads_ahead"):
                item.add_marker(pytest.mark.skip("it asserts reading ahead, and prefetch is off"))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.failed and "lab" in (item.funcargs or {}):
        for mount in item.funcargs["lab"].mounts:
            report.sections.append((f"log of {mount.source}", mount.log()[-4000:]))
            if mount.link and mount.link.process.poll() is None:
                report.sections.append((f"calls to {mount.source}", repr(mount.link.counts())))


@pytest.fixture(scope="session")
def session_lab(pytestconfig):
    module, name = pytestconfig.option.server.split(":")
    server_class = getattr(importlib.import_module(module), name)
    with Lab(pytestconfig.option.build, server_class, pytestconfig.option.local_root) as lab:
        lab.mount_options = pytestconfig.option.mount_options
        yield lab


@pytest.fixture(autouse=True)
def lab(session_lab, request):
    """The Lab, under a deadline. A crash, sanitizer report or left-over mount fails the test."""
    marker = request.node.get_closest_marker("timeout")
    seconds = SLOW_TIMEOUT if request.node.get_closest_marker("slow") else TIMEOUT
    seconds = (marker.args[0] if marker else seconds) * request.config.option.patience

    def time_out(*_):
        stacks = (namespaces.root() / "stacks").read_text(errors="replace")
        pytest.fail(f"timed out after {seconds:g} s\n{stacks}")

    signal.signal(signal.SIGALRM, time_out)
    directory = os.getcwd()
    namespaces.set_deadline(seconds)
    yield session_lab
    namespaces.set_deadline(seconds + TIMEOUT)
    try:
        problems = session_lab.clean_up()
    finally:
        namespaces.set_deadline(None)
        os.chdir(directory)
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)


@pytest.fixture
def share_mode():
    """The Mode in which `share` is mounted. The marker every_mode varies it."""
    return Mode()


def _server_for(test, lab):
    own = test.get_closest_marker("own_server")
    if test.get_closest_marker("kerberos"):
        return lab.own_server(kerberos=lab.realm, **own.kwargs) if own else lab.kerberos_server
    return lab.own_server(**own.kwargs) if own else lab.server


@pytest.fixture
def realm(lab):
    """The Kerberos realm, in which nobody has a ticket yet."""
    return lab.realm


@pytest.fixture
def share(lab, backend, share_mode, request):
    """An empty Share on each backend in turn, not yet mounted."""
    export = request.node.get_closest_marker("export")
    server = None if backend == "local" else _server_for(request.node, lab)
    share = lab.share(backend, export.args[0] if export else "plain", server)
    share.mode = share_mode
    return share


@pytest.fixture
def mount(share):
    """That share, mounted with the default options."""
    return share.mount()


@pytest.fixture
def link(share):
    """That share's Link; None on the local backend."""
    return share.link


@pytest.fixture
def acls(share):
    """Skips the test if another client shows that the server ignores its files' ACLs."""
    make_file(share / "probe", 0o644)
    if error_of(os.getxattr, share / "probe", "system.posix_acl_access") == errno.EOPNOTSUPP:
        pytest.skip("POSIX ACLs cannot be set in this share's directory")
    set_acl(share / "probe", BOB, "---")
    if share.is_nfs:
        url = f"nfs://{share.link.address}{share.served_as}/probe"
        if run("nfs-cat", url, user=BOB, check=False).stdout == "secret":
            pytest.skip("this server goes by mode bits alone")
    (share / "probe").unlink()


@pytest.fixture
def fresh_listings(share):
    """Skips the test if another client shows that the server lists attributes from a cache."""
    if share.backend != "nfs3":
        return
    for size in (1234567, 7654321):
        with open(share / "probe", "wb") as probe:
            probe.truncate(size)
        if str(size) not in run("nfs-ls", f"nfs://{share.link.address}{share.served_as}").stdout:
            pytest.skip("this server's NFSv3 listings carry old attributes")
    (share / "probe").unlink()


@pytest.fixture
def tests_see_shared_locks(share):
    """Skips the test if the server denies a lock and yet says that nothing is in its way."""
    if share.backend != "nfs3":
        return
    (share / "probe").touch()
    holder, rival = share.second_mount(), share.second_mount()
    with open_file(holder / "probe") as held, open_file(rival / "probe") as tried:
        fcntl.lockf(held, fcntl.LOCK_SH)
        assert not set_lock(tried, fcntl.F_WRLCK, 0, 0)
        found = fcntl.fcntl(tried, fcntl.F_GETLK, struct.pack(FLOCK, fcntl.F_WRLCK, 0, 0, 0, 0))
    (share / "probe").unlink()
    if struct.unpack(FLOCK, found)[0] == fcntl.F_UNLCK and not isinstance(share.server, Ganesha):
        pytest.skip("this server's NLM TEST overlooks shared locks")


@pytest.fixture
def scripted(lab):
    """A ScriptedServer, not yet mounted."""
    return lab.scripted_server()


def _outliving_the_mounts(lab, forger):
    with contextlib.closing(forger):
        yield forger
        for mount in lab.mounts:
            if mount.is_mounted():
                assert mount.unmount() == 0


@pytest.fixture
def forger(lab, share):
    """A Forger in front of the share's link."""
    yield from _outliving_the_mounts(lab, Forger(share.link.address))


@pytest.fixture
def tap(lab, share):
    """A Tap in front of the share's link. Mount with tap.mount()."""
    yield from _outliving_the_mounts(lab, Tap(share))


@pytest.fixture
def forged(lab, share, forger):
    """The share, mounted through the forger."""
    return lab.mount(share.source_through(forger), share.options)


@pytest.fixture
def helper(lab):
    """Puts the helper into /sbin, in the lab's mount namespace."""
    program = lab.build / "src/cli/mount.briskfs"
    sbin, original, replacement = Path("/sbin").resolve(), lab.directory(), lab.directory()
    namespaces.mount(sbin, original, flags=namespaces.MS_BIND)
    run("mount", "--make-private", original)  # or the replacement would cover this copy too
    for name in os.listdir(original):
        if "briskfs" not in name:
            (replacement / name).symlink_to(original / name)
    for name in ("mount.briskfs", "mount.fuse.briskfs"):
        (replacement / name).symlink_to(program)
    namespaces.mount(replacement, sbin, flags=namespaces.MS_BIND)
    yield program
    namespaces.unmount(sbin, namespaces.MNT_DETACH)


@pytest.fixture
def fstab(lab):
    """fstab(source, mount point, options, type) makes that the only line of /etc/fstab."""
    path = lab.directory() / "fstab"
    path.touch()
    namespaces.mount(path, "/etc/fstab", flags=namespaces.MS_BIND)

    def write(source, at, options, kind="briskfs"):
        fields = [str(field).replace(" ", r"\040") for field in (source, at, kind, options)]
        path.write_text(" ".join(fields) + " 0 0\n")

    yield write
    namespaces.unmount("/etc/fstab", namespaces.MNT_DETACH)


@pytest.fixture
def open_share(share):
    """That share, in which everybody may make files."""
    share.path.chmod(0o777)
    return share
