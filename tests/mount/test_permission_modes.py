"""Which permissions mode a mount takes, and how it shows it."""

import os
import signal
import subprocess
import time

import pytest
from mounted import assert_refused, mount_table_entry

from lab import ALICE, ANONYMOUS, BOB, make_files, namespaces, run, run_as
from lab.control import briskctl, status

STRANGER = 60999  # the id that the daemon tries first
PATIENCE_OF_THE_PROBE = 3  # seconds


def mode_of(lab, mount):
    """By the mount table, which the status must agree with."""
    mode = "kernel" if "default_permissions" in mount_table_entry(mount)["options"] else "server"
    assert status(lab, mount)["permissions"] == {"mode": mode}
    assert f" permissions={mode}\n" in briskctl(lab, "status", mount).stdout
    return mode


def add(path, mode, uid=0, gid=0, make=lambda path: path.touch()):
    make(path)
    os.chown(path, uid, gid)
    os.chmod(path, mode)


EACH_ORDINARY_EXPORT = [
    pytest.param(name, marks=pytest.mark.export(name))
    for name in ("plain", "root_squash", "read_only")
]


@pytest.mark.backends("nfs")
@pytest.mark.parametrize("export", EACH_ORDINARY_EXPORT)
@pytest.mark.parametrize("options", ["", "nordirplus"])
def test_an_ordinary_export_takes_kernel(lab, share, export, options):
    add(share / "run-only", 0o711)
    add(share / "nobodys", 0o600, 65534, 65534)
    add(share / "strangers", 0o660, STRANGER, STRANGER + 1)
    add(share / "search-only", 0o711, make=os.mkdir)
    add(share / "drop-box", 0o1733, make=os.mkdir)
    add(share / "private", 0o700, ALICE.uid, ALICE.gid, make=os.mkdir)
    add(share / "fifo", 0o600, make=os.mkfifo)
    (share / "link").symlink_to("private")
    assert mode_of(lab, share.mount(options)) == "kernel"


@pytest.mark.backends("nfs")
@pytest.mark.export("all_squash")
def test_a_squashed_export_is_told_by_its_root(lab, share):
    os.chown(share, ANONYMOUS.uid, ANONYMOUS.gid)
    os.chmod(share, 0o755)
    mount = share.mount()
    assert mode_of(lab, mount) == "server"
    run_as(ALICE, (mount / "d").mkdir)
    run_as(ALICE, (mount / "d/file").write_text, "data")
    assert (share / "d/file").read_text() == "data"


@pytest.mark.backends("nfs")
@pytest.mark.export("all_squash")
@pytest.mark.parametrize("root_mode", [0o777, 0o755], ids=oct)
@pytest.mark.parametrize("options", ["", "nordirplus"])
def test_a_squashed_export_is_told_by_an_entry(lab, share, root_mode, options):
    add(share / "telling", 0o644, ANONYMOUS.uid, ANONYMOUS.gid)
    os.chmod(share, root_mode)
    make_files(share, 5 if options else 40)
    assert mode_of(lab, share.mount(options)) == "server"


@pytest.mark.backends("nfs3")
@pytest.mark.parametrize("granted, mode", [("first stranger", "kernel"), ("all", "server")])
def test_an_acl_for_the_known_stranger_does_not_choose(lab, backend, scripted, granted, mode):
    scripted.root.mode = 0o1777
    bobs = scripted.add("bobs")
    bobs.mode, bobs.uid, bobs.gid = 0o660, BOB.uid, BOB.gid

    def access(call):
        if call.arguments.handle == bobs.handle and granted != "all" and call.uid != STRANGER:
            call.arguments.wanted = 0

    scripted.script("ACCESS", access)
    assert mode_of(lab, lab.mount(scripted.source, "vers=3")) == mode


@pytest.mark.backends("nfs")
@pytest.mark.export("all_squash")
def test_an_empty_open_export_tells_nothing(lab, share):
    os.chmod(share, 0o777)
    assert mode_of(lab, share.mount()) == "kernel"


@pytest.mark.backends("nfs3")
@pytest.mark.export("all_squash")
@pytest.mark.parametrize("option", ["dev", "default_permissions", "permissions=kernel"])
def test_an_option_takes_kernel_on_a_squashed_export(lab, share, option):
    os.chown(share, ANONYMOUS.uid, ANONYMOUS.gid)
    os.chmod(share, 0o755)
    assert mode_of(lab, share.mount(option)) == "kernel"


@pytest.mark.parametrize("options", ["", "permissions=kernel", "permissions=server"])
@pytest.mark.backends("local", "nfs3")
def test_a_users_mount(lab, share, options):
    mount = share.mount(options, user=ALICE)
    by_default = "server" if share.is_nfs else "kernel"
    assert mode_of(lab, mount) == (options.partition("=")[2] or by_default)
    with pytest.raises(PermissionError):
        run_as(BOB, os.listdir, mount)


@pytest.mark.backends("nfs3")
def test_a_users_mount_that_others_may_enter_takes_kernel(lab, share):
    settings = lab.directory() / "fuse.conf"
    settings.write_text("user_allow_other\n")
    namespaces.mount(settings, "/etc/fuse.conf", flags=namespaces.MS_BIND)
    try:
        assert mode_of(lab, share.mount("allow_other", user=ALICE)) == "kernel"
    finally:
        namespaces.unmount("/etc/fuse.conf")


@pytest.mark.backends("local")
@pytest.mark.parametrize(
    "options, mode",
    [("", "kernel"), ("permissions=server", "server"), ("permissions=server,xattr", "server")],
)
def test_a_local_source(lab, share, options, mode):
    mount = share.mount(options)
    os.listdir(mount)  # so that the kernel has taken in the daemon's wishes
    assert mode_of(lab, mount) == mode


@pytest.mark.parametrize("option", ["dev", "default_permissions"])
def test_what_needs_the_kernels_checks_is_refused_with_server(lab, option):
    command = [lab.briskfs, lab.directory(), lab.directory(), "-o", f"{option},permissions=server"]
    assert_refused(run(*command, check=False), 2, f"'{option}'", "permissions=kernel")


def test_a_user_may_not_share_a_local_source_that_nobody_would_guard(lab):
    command = [
        lab.briskfs,
        lab.directory(),
        lab.directory(),
        "-o",
        "allow_other,permissions=server",
    ]
    result = run(*command, user=ALICE, check=False)
    assert_refused(result, 2, "'allow_other'", "permissions=kernel")


@pytest.mark.backends("nfs3")
def test_asking_takes_a_few_calls_however_full_the_root_is(lab, share, link):
    for number, name in enumerate(make_files(share, 50)):
        os.chown(share / name, 2000 + number, 0)
    with link.counting() as asking:
        lab.mount(share.source, share.options)
    with link.counting() as told:
        lab.mount(share.source, f"{share.options},permissions=kernel")
    assert (asking["access"], asking["listing"], asking.total - told.total) == (9, 1, 10)


@pytest.mark.backends("nfs3", "nfs4.0")
@pytest.mark.export("all_squash")
@pytest.mark.parametrize("late", [True, False], ids=["late", "never"])
def test_a_server_that_does_not_answer_gives_kernel(lab, share, link, late):
    add(share / "telling", 0o644, ANONYMOUS.uid, ANONYMOUS.gid)
    held = link.hold_reply("listing")
    mount = lab.mount(share.source, share.options)
    assert mode_of(lab, mount) == "kernel" and "permissions=server" in mount.log()
    if late:
        held.release()
        assert os.listdir(mount) == ["telling"]
    assert mount.unmount() == 0


@pytest.mark.backends("nfs3", "nfs4.0")
def test_a_signal_ends_the_asking(lab, share, link):
    held = link.hold_reply("listing")
    command = [lab.briskfs, share.source, lab.directory(), "-f", "-o", share.options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        held.wait()
        daemon.send_signal(signal.SIGTERM)
        started = time.monotonic()
        log = daemon.stderr.read()
    assert time.monotonic() - started < PATIENCE_OF_THE_PROBE - 1
    assert "nothing was mounted" in log and "too slow" not in log
    assert daemon.returncode == 1 and not namespaces.fuse_mounts()
