"""The xattr option passes extended attributes and ACLs through to a local source."""

import errno
import os
import stat

import pytest

from lab import ALICE, BOB, run, run_as
from lab.files import error_of

pytestmark = pytest.mark.backends("local")


@pytest.fixture
def mount(share):
    for name in ("user.probe", "trusted.probe", "system.posix_acl_access"):
        if error_of(os.getxattr, share, name) == errno.EOPNOTSUPP:
            pytest.skip(f"the source's file system has no {name.split('.')[0]} attributes")
    return share.mount("xattr")


def acl_of(path):
    return run("getfacl", "--numeric", "--omit-header", "--absolute-names", path).stdout


def xattrs_of(path):
    return {name: os.getxattr(path, name) for name in os.listxattr(path)}


def test_they_are_off_by_default(share):
    (share / "f").touch()
    mount = share.mount()
    assert error_of(os.setxattr, mount / "f", "user.a", b"1") == errno.EOPNOTSUPP
    assert error_of(os.getxattr, mount / "f", "user.a") == errno.EOPNOTSUPP


def test_set_get_list_and_remove(share, mount):
    file = mount / "f"
    file.touch()
    values = {"user.empty": b"", "user.bytes": bytes(range(256)) * 8}
    for name, value in values.items():
        os.setxattr(file, name, value)
    assert xattrs_of(file) == xattrs_of(share / "f") == values
    assert error_of(os.setxattr, file, "user.empty", b"", os.XATTR_CREATE) == errno.EEXIST
    assert error_of(os.setxattr, file, "user.no", b"", os.XATTR_REPLACE) == errno.ENODATA
    os.removexattr(file, "user.bytes")
    assert error_of(os.getxattr, file, "user.bytes") == errno.ENODATA
    assert os.listxattr(share / "f") == ["user.empty"]


def test_a_symlinks_are_its_own(share, mount):
    (mount / "f").touch()
    os.symlink("f", mount / "link")
    os.setxattr(mount / "link", "trusted.a", b"1", follow_symlinks=False)
    assert os.listxattr(share / "link", follow_symlinks=False) == ["trusted.a"]
    assert os.listxattr(share / "f") == []


def test_an_unlinked_file_keeps_them(mount):
    with open(mount / "f", "w") as file:
        os.unlink(mount / "f")
        os.setxattr(file.fileno(), "user.a", b"1")
        assert xattrs_of(file.fileno()) == {"user.a": b"1"}


def test_they_are_read_with_the_callers_rights(mount):
    (mount / "f").touch()
    os.setxattr(mount / "f", "trusted.a", b"1")
    os.setxattr(mount / "f", "user.a", b"1")
    assert run_as(ALICE, os.listxattr, mount / "f") == ["user.a"]
    assert run_as(ALICE, error_of, os.setxattr, mount / "f", "user.a", b"2") == errno.EACCES


@pytest.mark.parametrize("copy", [("cp", "-a"), ("rsync", "-aAX")], ids=lambda words: words[0])
def test_copies_in_and_out_keep_them(lab, share, mount, copy):
    original, back = lab.directory(), lab.directory()
    (original / "d").mkdir()
    (original / "d/f").write_text("data")
    os.setxattr(original / "d/f", "user.colour", b"green")
    run("setfacl", "-m", f"u:{ALICE.uid}:rw-", original / "d/f")
    run("setfacl", "-m", f"d:g:{BOB.gid}:r-x", original / "d")
    run(*copy, original / "d", mount)
    run(*copy, mount / "d", back)
    for top in (share, mount, back):
        for name in ("d", "d/f"):
            assert xattrs_of(top / name) == xattrs_of(original / name)
            assert acl_of(top / name) == acl_of(original / name)


def test_an_acl_grants_and_denies_and_moves_the_mode(mount):
    file = mount / "f"
    file.write_text("data")
    file.chmod(0o604)
    run("setfacl", "-m", f"u:{ALICE.uid}:rw-,u:{BOB.uid}:---", file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o664
    run_as(ALICE, file.write_text, "by alice")
    assert run_as(BOB, error_of, file.read_text) == errno.EACCES
    file.chmod(0o644)
    assert "mask::r--" in acl_of(file)
    assert run_as(ALICE, error_of, file.write_text, "again") == errno.EACCES


def test_an_acl_moves_the_mode_that_the_kernel_does_not_know_of(share, acls):
    file = share.mount("xattr,permissions=server") / "f"
    file.touch()
    assert run("stat", "-c", "%a", file).stdout == "644\n"
    run("setfacl", "-m", f"u:{ALICE.uid}:rw-", file)
    assert run("stat", "-c", "%a", file).stdout == "664\n"


@pytest.mark.parametrize("options", ["xattr", "noxattr"])
def test_a_default_acl_takes_the_place_of_the_umask(share, acls, options):
    (share / "d").mkdir()
    run("setfacl", "-m", f"d:u:{ALICE.uid}:rwx", share / "d")
    mount = share.mount(options)
    for top, name in [(mount, "through"), (share, "direct")]:
        (top / "d" / f"{name}.file").touch()
        (top / "d" / f"{name}.directory").mkdir()
    for kind in ("file", "directory"):
        assert acl_of(share / f"d/through.{kind}") == acl_of(share / f"d/direct.{kind}")
    (mount / "plain").touch()
    assert stat.S_IMODE((share / "plain").stat().st_mode) == 0o644
