"""Extended attributes, ACLs and the umask on NFSv4. Most of it needs Linux's server."""

import ctypes
import errno
import os
import stat
from pathlib import Path

import pytest

from lab import ALICE, BOB, make_files, run, run_as
from lab.files import error_of
from lab.forger import cut_before, words
from lab.namespaces import libc
from lab.rights import denial, make_file

pytestmark = pytest.mark.backends("nfs4")
ACL = "system.nfs4_acl"
CREATE, OPEN, ATTRNOTSUPP, MODE_UMASK = 6, 18, 10032, 81


@pytest.fixture
def mount(share):
    return share.mount("xattr")


@pytest.fixture
def file(share, mount):
    if not hasattr(share.server, "guest"):
        pytest.skip("it needs Linux's server; see tools/test-linux")
    make_file(share / "f", 0o644)
    return mount / "f"


def user_xattrs(path):
    return {name: os.getxattr(path, name) for name in os.listxattr(path) if name != ACL}


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def test_names_that_nfs_cannot_carry_cost_no_call(mount, link):
    with open(mount / "f", "wb", buffering=0) as file, link.counting() as calls:
        file.write(b"data")
        for name in ("trusted.a", "security.a", "system.posix_acl_access") * 10:
            assert error_of(os.getxattr, file.fileno(), name) == errno.EOPNOTSUPP
    assert calls["GETXATTR"] == 0 and calls.total < 10


@pytest.mark.backends("nfs4.0", "nfs4.1")
def test_user_attributes_need_version_4_2(mount):
    assert error_of(os.setxattr, mount, "user.a", b"1") == errno.EOPNOTSUPP
    assert set(os.listxattr(mount)) <= {ACL}


@pytest.mark.backends("nfs4.2")
def test_set_get_list_and_remove(share, file):
    values = {"user.empty": b"", os.fsdecode(b"user.\xff\n"): bytes(range(256)) * 80 + b"odd"}
    for name, value in values.items():
        os.setxattr(file, name, value)
    assert user_xattrs(file) == values and set(os.listxattr(share / "f")) == set(values)
    assert error_of(os.setxattr, file, "user.empty", b"", os.XATTR_CREATE) == errno.EEXIST
    assert error_of(os.setxattr, file, "user.no", b"", os.XATTR_REPLACE) == errno.ENODATA
    assert denial(ALICE, os.setxattr, file, "user.empty", b"1") == errno.EACCES
    assert libc.listxattr(os.fsencode(file), ctypes.create_string_buffer(20), 20) == -1
    assert ctypes.get_errno() == errno.ERANGE
    os.removexattr(file, "user.empty")
    for call in (os.getxattr, os.removexattr):
        assert error_of(call, file, "user.empty") == errno.ENODATA


@pytest.mark.backends("nfs4.2")
def test_a_long_list_comes_in_pages(share, file):
    names = {f"user.{number:0200}" for number in range(50)}
    for name in names:
        os.setxattr(file, name, b"")
    other = share.second_mount("xattr,rsize=4096")
    assert set(os.listxattr(other / "f")) == names | {ACL}
    assert other.link.counts()["LISTXATTRS"] >= 3


@pytest.mark.backends("nfs4.2")
def test_a_lost_reply_fails_nothing(share, file, link):
    for operation, call in [
        ("SETXATTR", lambda: os.setxattr(file, "user.a", b"1", os.XATTR_CREATE)),
        ("REMOVEXATTR", lambda: os.removexattr(file, "user.a")),
    ]:
        with link.drop_reply(operation, cut=True) as lost:
            call()
            assert lost.caught == 1
    assert os.listxattr(share / "f") == []


@pytest.mark.backends("nfs4.2")
@pytest.mark.parametrize("copy", [("cp", "-a"), ("rsync", "-aX")], ids=lambda words: words[0])
def test_copies_in_and_out_keep_them(lab, share, mount, file, copy):
    original, back = lab.directory() / "g", lab.directory()
    original.write_text("data")
    if error_of(os.setxattr, original, "user.colour", b"green"):
        pytest.skip("this machine's tmpfs has no user attributes")
    run(*copy, original, mount)
    run(*copy, mount / "g", back)
    for top in (share, back):
        assert user_xattrs(top / "g") == {"user.colour": b"green"}
        assert (top / "g").read_text() == "data"


def test_an_acl_grants_and_denies_and_moves_the_mode(share, file):
    file = share.second_mount("xattr,permissions=server") / "f"
    assert file.read_text() == "secret" and denial(ALICE, file.write_text, "no") == errno.EACCES
    run("nfs4_setfacl", "-a", f"A::{ALICE.uid}:RW", file)
    assert run("stat", "-c", "%a", file).stdout == "664\n"
    assert f"A::{ALICE.uid}:rw" in run("nfs4_getfacl", file).stdout
    assert f"user:{ALICE.uid}:rw-" in run("getfacl", "-n", share / "f").stdout
    assert denial(ALICE, file.write_text, "hers") is None
    run("nfs4_setfacl", "-a", f"D::{BOB.uid}:r", file)
    assert denial(BOB, file.read_text) == errno.EACCES

    before = os.getxattr(file, ACL)
    assert denial(ALICE, os.setxattr, file, ACL, before) == errno.EPERM
    for nonsense in (b"", b"odd", b"\0\0\0\7"):
        assert error_of(os.setxattr, file, ACL, nonsense)
    assert error_of(os.removexattr, file, ACL) == errno.EINVAL
    assert os.getxattr(file, ACL) == before


@pytest.mark.backends("nfs4.2")
def test_a_default_acl_takes_the_place_of_the_umask(share, file):
    for name in ("plain", "shared"):
        (share / name).mkdir()
    run("setfacl", "-m", "d:g::rwx", share / "shared")
    mount = share.second_mount()
    for name, group_write in [("plain", 0), ("shared", 0o020)]:
        (mount / name / "d").mkdir()
        os.mkfifo(mount / name / "pipe")
        (mount / name / "f").write_text("")
        # The first exclusive creates go another way than later ones.
        for number in range(4):
            (mount / name / str(number)).touch(exist_ok=False)
        modes = {path.name: mode_of(path) for path in (share / name).iterdir()}
        assert modes.pop("d") == 0o755 | group_write
        assert set(modes.values()) == {0o644 | group_write}, modes


@pytest.mark.backends("nfs4.2")
def test_a_volume_without_mode_umask_gets_the_mode_alone(share, file, forger, forged):
    umask = words(3, 0, 0, 1 << MODE_UMASK - 64)
    for operation, make, mode in [(CREATE, os.mkdir, 0o755), (OPEN, Path.touch, 0o644)]:
        refused = forger.fail(words(operation), ATTRNOTSUPP)
        make(forged / str(operation))
        assert [umask in call for call in refused.values()] == [True]
        assert (
            umask not in [call for call in forger.calls if cut_before(call, words(operation))][-1]
        )
        assert mode_of(share / str(operation)) == mode


@pytest.mark.backends("nfs4.2")
def test_a_cached_value_is_only_for_those_who_may_read_it(share, file):
    os.chown(share / "f", ALICE.uid, ALICE.gid)
    os.chmod(share / "f", 0o600)
    os.setxattr(share / "f", "user.a", b"1")
    mount = share.second_mount("acl,permissions=server,actimeo=600")
    for _ in range(2):
        assert run_as(ALICE, os.getxattr, mount / "f", "user.a") == b"1"
        assert denial(BOB, os.getxattr, mount / "f", "user.a") == errno.EACCES
    assert mount.link.counts()["GETXATTR"] == 2
    os.chmod(mount / "f", 0o644)
    assert run_as(BOB, os.getxattr, mount / "f", "user.a") == b"1"


@pytest.mark.backends("nfs4.2")
@pytest.mark.kerberos
@pytest.mark.export("krb5p_only")
def test_they_are_read_and_set_with_the_callers_ticket(share, file, realm):
    os.chown(share / "f", ALICE.uid, ALICE.gid)
    realm.kinit(ALICE)
    value = os.urandom(2001)
    run_as(ALICE, os.setxattr, file, "user.a", value)
    # Under Kerberos the server takes no numbers for users, and the lab's has no rpc.idmapd.
    run("nfs4_setfacl", "-a", "A::EVERYONE@:RW", file, user=ALICE)
    assert run_as(ALICE, user_xattrs, file) == {"user.a": value}
    assert os.getxattr(share / "f", "user.a") == value
    assert denial(BOB, os.getxattr, file, "user.a") == errno.EACCES

    realm.kinit(BOB)
    assert denial(BOB, file.write_text, "his") is None


@pytest.mark.backends("nfs4.2")
@pytest.mark.reads_ahead
def test_they_are_read_ahead_and_kept(share, file):
    for name in make_files(share / "d", 60):
        os.setxattr(share / "d" / name, "user.name", name.encode())
    mount = share.second_mount("xattr,actimeo=600")
    mount.link.set_round_trip(ms=20)
    for _ in range(2):
        assert run("getfattr", "-Rd", "-m-", mount / "d").stdout.count("user.name=") == 60
    for operation in ("LISTXATTRS", "GETXATTR"):
        assert mount.link.counts()[operation] <= 61 and mount.link.most_in_flight(operation) >= 8
    assert mount.link.counts().total <= 3 * 61 + 10
