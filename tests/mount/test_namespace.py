"""Every operation on names and attributes, checked through the mount and on the server."""

import ctypes
import errno
import os
import socket
import stat

import pytest

from lab import Directory, listing, make_files, make_tree, run, snapshot
from lab.files import error_of
from lab.namespaces import checked, libc

NOREPLACE, EXCHANGE, WHITEOUT = 1, 2, 4
AT_FDCWD = -100


def rename2(old, new, flags):
    old, new = os.fsencode(old), os.fsencode(new)
    checked(libc.renameat2(AT_FDCWD, old, AT_FDCWD, new, ctypes.c_uint(flags)))


def test_attributes_are_the_servers(share):
    (share / "f").write_bytes(b"x" * 5000)
    os.chown(share / "f", 1234, 5678)
    os.chmod(share / "f", 0o640)
    os.utime(share / "f", ns=(1_000_000_123, 2_000_000_456))
    os.link(share / "f", share / "g")
    seen, real = os.stat(share.mount() / "f"), os.stat(share / "f")
    for field in "mode uid gid size nlink blocks atime_ns mtime_ns ctime_ns".split():
        assert getattr(seen, f"st_{field}") == getattr(real, f"st_{field}"), field


def test_the_usual_errors(share):
    make_files(share / "full", 1)
    (share / "empty").mkdir()
    (share / "file").touch()
    before = snapshot(share)
    mount = share.mount()
    assert error_of(os.stat, mount / "missing") == errno.ENOENT
    assert error_of(os.unlink, mount / "missing") == errno.ENOENT
    assert error_of(os.rmdir, mount / "missing") == errno.ENOENT
    assert error_of(os.rename, mount / "missing", mount / "other") == errno.ENOENT
    assert error_of(os.stat, mount / "file/below") == errno.ENOTDIR
    assert error_of(os.rmdir, mount / "file") == errno.ENOTDIR
    assert error_of(os.unlink, mount / "empty") == errno.EISDIR
    assert error_of(os.mkdir, mount / "file") == errno.EEXIST
    assert error_of(os.symlink, "x", mount / "file") == errno.EEXIST
    assert error_of(os.rmdir, mount / "full") == errno.ENOTEMPTY
    assert error_of(os.rename, mount / "empty", mount / "full") == errno.ENOTEMPTY
    assert error_of(os.rename, mount / "full", mount / "full/inside") == errno.EINVAL
    assert error_of(os.mkdir, mount / ("n" * 256)) == errno.ENAMETOOLONG
    assert error_of(os.stat, mount / ("n" * 256)) == errno.ENAMETOOLONG
    assert snapshot(share) == snapshot(mount) == before


def test_create_honours_mode_and_umask(share, mount):
    previous = os.umask(0o027)
    try:
        os.close(os.open(mount / "f", os.O_CREAT | os.O_WRONLY, 0o666))
        os.close(os.open(mount / "x", os.O_CREAT | os.O_WRONLY | os.O_EXCL, 0o755))
        os.mkdir(mount / "d", 0o777)
    finally:
        os.umask(previous)
    for top in (share, mount):
        assert [stat.S_IMODE(os.stat(top / name).st_mode) for name in "fxd"] == [
            0o640,
            0o750,
            0o750,
        ]


def test_an_exclusively_created_file_has_real_times(share, mount):
    os.close(os.open(mount / "f", os.O_CREAT | os.O_WRONLY | os.O_EXCL))
    for real in (os.stat(share / "f"), os.stat(mount / "f")):
        assert abs(real.st_mtime - real.st_ctime) < 60 and abs(real.st_atime - real.st_ctime) < 60


def test_creating_asks_the_server_even_if_the_name_was_missing(share, mount):
    assert listing(mount) == []
    for name in "abc":
        assert not (mount / name).exists()
        (share / name).write_text("theirs")
    assert error_of(os.open, mount / "a", os.O_CREAT | os.O_EXCL | os.O_WRONLY) == errno.EEXIST
    assert error_of(os.mkdir, mount / "b") == errno.EEXIST
    with open(mount / "c", "a") as file:
        file.write(", ours")
    assert snapshot(share) == {"a": b"theirs", "b": b"theirs", "c": b"theirs, ours"}


def test_a_directorys_link_count_is_right_or_one(mount):
    (mount / "d").mkdir()
    for step, subdirectories in [
        (lambda: (mount / "d/a").mkdir(), 1),
        (lambda: (mount / "d/b").mkdir(), 2),
        (lambda: (mount / "d/b").rename(mount / "b"), 1),
        (lambda: (mount / "b").rename(mount / "d/a"), 1),
        (lambda: (mount / "d/a").rmdir(), 0),
    ]:
        step()
        assert os.stat(mount / "d").st_nlink in (1, 2 + subdirectories)


def test_hard_links_are_one_file(share, mount):
    (mount / "d").mkdir()
    (mount / "a").write_text("one")
    os.link(mount / "a", mount / "d/b")
    assert os.path.samefile(mount / "a", mount / "d/b")
    assert os.path.samefile(share / "a", share / "d/b")
    assert os.stat(mount / "a").st_nlink == 2
    (mount / "d/b").write_text("changed")
    assert (mount / "a").read_text() == "changed"
    (mount / "a").unlink()
    assert os.stat(mount / "d/b").st_nlink == 1
    assert (mount / "d/b").read_text() == "changed"


def test_renaming_a_link_onto_its_twin_changes_nothing(share):
    (share / "a").touch()
    os.link(share / "a", share / "b")
    mount = share.mount()
    os.rename(mount / "a", mount / "b")
    assert listing(mount) == listing(share) == ["a", "b"]


@pytest.mark.parametrize("target", ["f", "/no/such/place", "../é \n", "x/" * 500], ids=len)
def test_symbolic_links(share, mount, target):
    os.symlink(target, mount / "ours")
    os.symlink(target, share / "theirs")
    assert os.readlink(share / "ours") == os.readlink(mount / "ours") == target
    assert os.readlink(mount / "theirs") == target
    assert os.lstat(mount / "ours").st_size == len(os.fsencode(target))


def test_special_files(share, mount):
    os.mkfifo(mount / "fifo", 0o640)
    os.mknod(mount / "plain", stat.S_IFREG | 0o600)
    os.mknod(mount / "char", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    os.mknod(mount / "block", stat.S_IFBLK | 0o600, os.makedev(259, 70000))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(mount / "socket"))
    for top in (share, mount, share.second_mount()):
        assert os.stat(top / "fifo").st_mode == stat.S_IFIFO | 0o640
        assert os.stat(top / "plain").st_mode == stat.S_IFREG | 0o600
        assert stat.S_ISSOCK(os.stat(top / "socket").st_mode)
        assert (top / "char").is_char_device() and (top / "block").is_block_device()
        assert os.stat(top / "char").st_rdev == os.makedev(1, 3)
        assert os.stat(top / "block").st_rdev == os.makedev(259, 70000)


@pytest.mark.parametrize("make", [os.mknod, os.mkdir], ids=["file", "directory"])
def test_chmod_chown_and_utimens(share, mount, make):
    make(mount / "x")
    os.chown(mount / "x", 1234, -1)
    os.chown(mount / "x", -1, 5678)
    os.chmod(mount / "x", 0o1751)
    os.utime(mount / "x", ns=(1_500_000_000_123_456_789, 1_600_000_000_987_654_321))
    for top in (mount, share):
        seen = os.stat(top / "x")
        assert (seen.st_uid, seen.st_gid, stat.S_IMODE(seen.st_mode)) == (1234, 5678, 0o1751)
        assert seen.st_atime_ns == 1_500_000_000_123_456_789
        assert seen.st_mtime_ns == 1_600_000_000_987_654_321
    run("touch", "-m", mount / "x")
    for top in (mount, share):
        seen = os.stat(top / "x")
        assert seen.st_atime_ns == 1_500_000_000_123_456_789
        assert abs(seen.st_mtime - seen.st_ctime) < 60


def test_changing_a_symbolic_link_leaves_its_target_alone(share, mount):
    (mount / "f").touch()
    os.symlink("f", mount / "link")
    before = os.stat(share / "f")
    os.lchown(mount / "link", 1234, 5678)
    assert os.lstat(share / "link").st_uid == os.lstat(mount / "link").st_uid == 1234
    assert os.stat(share / "f") == before


def test_access(mount):
    (mount / "f").touch()
    assert os.access(mount / "f", os.R_OK | os.W_OK) and not os.access(mount / "f", os.X_OK)
    os.chmod(mount / "f", 0o755)
    assert os.access(mount / "f", os.X_OK)
    assert not os.access(mount / "missing", os.F_OK)


@pytest.mark.export("small")
def test_statfs(share, mount):
    (share / "f").write_bytes(bytes(1 << 20))
    seen, real = os.statvfs(mount), os.statvfs(share)
    assert seen.f_blocks * seen.f_frsize == real.f_blocks * real.f_frsize
    assert seen.f_bavail * seen.f_frsize == real.f_bavail * real.f_frsize
    assert seen.f_namemax == 255


def test_rename_within_between_and_over(share, mount):
    make_tree(mount / "tree", depth=1, branching=2, files=2)
    (mount / "empty").mkdir()
    (mount / "a").write_text("a")
    (mount / "b").write_text("b")
    os.rename(mount / "a", mount / "c")
    os.rename(mount / "c", mount / "b")
    os.rename(mount / "b", mount / "tree/d0/f0000000")
    os.rename(mount / "tree/d0", mount / "empty")
    assert listing(mount) == ["empty", "tree"]
    assert (mount / "empty/f0000000").read_text() == "a"
    assert snapshot(mount) == snapshot(share)


def test_a_moved_directory_stays_usable_and_knows_its_parent(share, mount):
    (mount / "old/d").mkdir(parents=True)
    (mount / "new").mkdir()
    os.chdir(mount / "old/d")
    os.rename(mount / "old/d", mount / "new/e")
    os.mkdir("made")
    assert (share / "new/e/made").is_dir()
    with Directory(".") as directory:
        inodes = {entry.name: entry.inode for entry in directory.entries()}
    assert inodes[".."] == os.stat("..").st_ino == os.stat(mount / "new").st_ino


def test_a_rename_flag_is_honoured_or_refused(share, mount):
    (mount / "a").write_text("a")
    (mount / "b").write_text("b")
    assert error_of(rename2, mount / "a", mount / "b", NOREPLACE) == errno.EEXIST
    outcomes = [
        error_of(rename2, mount / "a", mount / "b", EXCHANGE),
        error_of(rename2, mount / "a", mount / "c", NOREPLACE),
    ]
    if share.is_nfs or share.is_on_kernel_nfs():
        assert outcomes == [errno.EINVAL, errno.EINVAL]
        expected = {"a": b"a", "b": b"b"}
    else:
        assert outcomes == [None, None]
        expected = {"c": b"b", "b": b"a"}
    assert error_of(rename2, mount / "b", mount / "w", WHITEOUT) == errno.EINVAL
    assert snapshot(mount) == snapshot(share) == expected


def test_noreplace_spares_a_name_that_the_cache_does_not_know(share, mount):
    (mount / "a").write_text("ours")
    assert not (mount / "b").exists()
    (share / "b").write_text("theirs")
    assert error_of(rename2, mount / "a", mount / "b", NOREPLACE) in (errno.EEXIST, errno.EINVAL)
    assert (share / "b").read_text() == "theirs"


def test_inode_numbers_survive_renames_and_a_new_mount(share):
    make_tree(share.path, depth=1, branching=2, files=3)

    def inodes(top):
        return {path: os.lstat(top / path).st_ino for path in snapshot(top)}

    mount = share.mount()
    first = inodes(mount)
    assert len(set(first.values())) == len(first)
    assert all(entry.inode() == first[f"d0/{entry.name}"] for entry in os.scandir(mount / "d0"))
    os.rename(mount / "d0", mount / "d1/moved")
    assert os.stat(mount / "d1/moved/f0000001").st_ino == first["d0/f0000001"]
    os.rename(mount / "d1/moved", mount / "d0")
    assert mount.unmount() == 0
    assert inodes(share.mount()) == first


@pytest.mark.backends("local", "nfs4")  # NFSv3 does not cross into another export
@pytest.mark.export("nested")
def test_inode_numbers_are_unique_across_nested_file_systems(share):
    make_files(share / "outer", 50)
    make_files(share / "inner", 50)
    mount = share.mount()
    paths = [".", *snapshot(mount)]
    assert len({os.stat(mount / path).st_ino for path in paths}) == len(paths) == 103


def test_names_are_bytes(share, mount):
    names = [b"a\nb", b"\x1b[2J", b" ", b"-rf", b"...", b"a\\b", b"n" * 255, "é".encode(), b"\xff"]
    names = sorted(map(os.fsdecode, names))
    for name in names:
        (mount / name).write_bytes(os.fsencode(name))
    assert listing(share) == names
    assert snapshot(share.second_mount()) == snapshot(share)
    for name in names:
        (mount / name).unlink()
    assert listing(share) == []


def test_a_tree_deeper_than_path_max(share, mount):
    os.chdir(mount)
    for _ in range(100):
        os.mkdir("d" * 100)
        os.chdir("d" * 100)
    os.mknod("f")
    os.chdir("/")
    other = share.second_mount()
    assert run("find", other, "-name", "f", "-printf", "%d").stdout == "101"
    run("rm", "-r", other / ("d" * 100))
    assert listing(share) == []


def test_git_and_cp_work(share, mount):
    make_tree(mount / "work", depth=1, branching=3, files=3)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-C"]
    for command in ("init -q", "add .", "commit -qm first", "mv d0 moved", "commit -qm second"):
        run(*git, mount / "work", *command.split())
    run("cp", "-a", mount / "work", mount / "copy")
    run(*git, share / "copy", "fsck", "--strict")
    assert run(*git, mount / "copy", "status", "--porcelain").stdout == ""
    assert snapshot(mount) == snapshot(share)
