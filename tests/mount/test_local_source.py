"""A local source and the mounts in and around it."""

import errno
import os
import subprocess
from pathlib import Path

import pytest

from lab import ALICE, BOB, Background, User, listing, make_files, namespaces, run, run_as
from lab import snapshot, wait_until
from lab.control import status
from lab.files import error_of

pytestmark = pytest.mark.backends("local")


def test_a_directory_mounted_on_itself(lab, share):
    names = make_files(share / "d", 30)
    mount = lab.mount(share.path, at=share.path)
    assert listing(mount / "d") == names
    run("rm", "-r", mount / "d")
    (mount / "new").write_text("data")
    assert mount.unmount() == 0
    assert snapshot(share) == {"new": b"data"}


@pytest.mark.parametrize("user", [None, ALICE], ids=["root", "user"])
def test_a_mount_point_inside_the_source_shows_what_it_covers(lab, share, user):
    make_files(share / "a/sub", 1, "covered")
    os.chown(share / "a/sub", ALICE.uid, ALICE.gid)
    before = snapshot(share)
    mount = lab.mount(share.path, at=share / "a/sub", user=user)
    for walker in [Background(snapshot, mount, user=user) for _ in range(20)]:
        assert walker.result() == before
    run_as(user, (mount / "a/sub/new").touch)
    assert mount.unmount() == 0
    assert listing(share / "a/sub") == ["covered0000000", "new"]


def test_a_copy_of_the_mount_inside_the_source_is_refused(share, mount):
    (share / "copy").mkdir()
    namespaces.mount(mount.path, share / "copy", flags=namespaces.MS_BIND)
    try:
        assert listing(mount) == ["copy"]
        assert error_of(os.listdir, mount / "copy") == errno.ELOOP
    finally:
        namespaces.unmount(share / "copy")


def test_a_mount_point_whose_name_begins_the_sources(lab, share):
    names = make_files(share / "abcdef", 3)
    (share / "abc").mkdir()
    assert listing(lab.mount(share / "abcdef", at=share / "abc")) == names


def test_a_mount_inside_the_source_comes_and_goes(share, mount):
    (share / "inner").mkdir()
    namespaces.mount_tmpfs(share / "inner")
    names = make_files(mount / "inner/d", 3)
    assert listing(share / "inner/d") == names
    assert error_of(os.rename, mount / "inner/d", mount / "d") == errno.EXDEV
    run("ls", "-lR", mount)
    namespaces.unmount(share / "inner", namespaces.MNT_DETACH)
    assert run("ls", mount / "inner").stdout == ""


@pytest.mark.backends("nfs3")
@pytest.mark.export("root_squash")
def test_a_source_on_which_root_is_squashed(lab, share):
    (share / "home/work").mkdir(parents=True)
    (share / "home/work").chmod(0o777)
    os.chown(share / "home", ALICE.uid, ALICE.gid)
    (share / "home").chmod(0o700)
    mount = lab.mount(share.mount().path)

    def work_as_a_guest():
        """Neither this user nor the daemon may search what lies above."""
        os.seteuid(ALICE.uid)
        os.chdir(mount / "home/work")
        os.seteuid(0)
        os.setuid(BOB.uid)
        make_files("d", 2, content=b"data")
        return snapshot("d")

    assert run_as(None, work_as_a_guest) == snapshot(share / "home/work/d") != {}
    assert (share / "home/work/d/f0000000").stat().st_uid == BOB.uid
    assert error_of(os.listdir, mount / "home") == errno.EACCES


def test_too_many_open_files_are_refused_and_the_rest_goes_on(share):
    names = make_files(share / "d", 256)
    mount = share.mount(prefix=["prlimit", "--nofile=256"])

    def open_all():
        errors = [error_of(os.open, mount / "d" / name, os.O_RDONLY) for name in names]
        os.mkdir(mount / "new")
        return errors, listing(mount / "d")

    errors, listed = run_as(None, open_all)
    assert set(errors[:150]) == {None} and errors[-1] == errno.ENFILE and listed == names
    assert mount.log().count("limit on open files") == 1


def test_an_unknown_file_systems_error_on_close_reaches_the_writer(lab):
    """ramfs stands for one that stores a file when it is closed, and strace makes that fail."""
    source = lab.directory()
    namespaces.mount("ramfs", source, "ramfs")
    mount = lab.mount(source)
    written = os.open(mount / "f", os.O_CREAT | os.O_WRONLY)
    os.write(written, b"data")
    strace = ["strace", "-f", "-o", os.devnull, "-P", source / "f", "-p", str(mount.pid)]
    strace += ["-e", "trace=close", "-e", "inject=close:error=EDQUOT"]
    with subprocess.Popen(strace, stderr=subprocess.PIPE, text=True) as tracer:
        assert "attached" in tracer.stderr.readline()
        error = error_of(os.close, written)
        tracer.terminate()
    assert error == errno.EDQUOT
    assert mount.unmount() == 0
    namespaces.unmount(source)


def test_the_daemon_does_not_hold_the_directory_that_it_covers(mount):
    """An automounter would take its own mount there for busy, and never let it expire."""
    held = [os.readlink(link) for link in Path(f"/proc/{mount.pid}/fd").iterdir()]
    assert "/dev/fuse" in held and str(mount.path) not in held


def test_a_source_that_has_died_makes_the_mount_unhealthy(lab, share):
    source = share.mount()
    mount = lab.mount(source.path)
    assert listing(mount) == [] and status(lab, mount)["healthy"]
    source.kill()
    assert error_of(os.listdir, mount) == errno.ENOTCONN
    assert status(lab, mount)["state"] == "server-down"


@pytest.mark.parametrize("user", [ALICE, User(ALICE.uid, 0, ())], ids=["user", "group-root"])
def test_roots_private_fuse_mount_inside_the_source_stays_private(lab, share, mount, user):
    hidden, private = lab.directory(), share / "private"
    (hidden / "f").write_text("root's")
    private.mkdir()
    with subprocess.Popen(["bindfs", "-f", "--no-allow-other", hidden, private]):
        try:
            wait_until(lambda: os.path.ismount(private), "bindfs")
            for top in (share, mount, mount):
                assert run_as(user, error_of, (top / "private/f").read_text) == errno.EACCES
                assert (top / "private/f").read_text() == "root's"
        finally:
            namespaces.unmount(private, namespaces.MNT_DETACH)
