"""Under permissions=server the kernel checks nothing, and the backend's verdict holds (P8)."""

import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

from lab import ALICE, ANONYMOUS, BOB, listing, namespaces, run, run_as, snapshot
from lab.control import briskctl
from lab.files import error_of
from lab.rights import denial, make_directory, make_file, owner_of, set_acl

under_server = pytest.mark.every_mode(permissions="server")
nfs_only = pytest.mark.backends("nfs")
REFUSALS = (errno.EPERM, errno.EACCES)  # servers differ
REMEDY = "permissions=server"


def rights(user, path):
    """What access(2) says, as ls would show it."""
    bits = {"r": os.R_OK, "w": os.W_OK, "x": os.X_OK}
    return run_as(user, lambda: "".join(c if os.access(path, b) else "-" for c, b in bits.items()))


def work_in(directory):
    (directory / "new").write_text((directory / "f").read_text())
    (directory / "f").unlink()
    return listing(directory)


@under_server
def test_an_acl_that_grants_more_than_the_mode_bits_works(share, acls):
    make_file(make_directory(share / "d", 0o700) / "f", 0o600)
    set_acl(share / "d", ALICE, "rwx")
    set_acl(share / "d/f", ALICE, "r--")
    assert denial(ALICE, work_in, share.mount("permissions=kernel") / "d") == errno.EACCES
    mount = share.mount()
    assert (rights(ALICE, mount / "d"), rights(ALICE, mount / "d/f")) == ("rwx", "r--")
    assert denial(ALICE, os.chdir, mount / "d") is None
    assert denial(ALICE, open, mount / "d/f", "a") == errno.EACCES
    assert denial(BOB, open, mount / "d/f") == errno.EACCES
    assert run_as(ALICE, work_in, mount / "d") == ["new"]
    assert snapshot(share / "d") == {"new": b"secret"}


@pytest.mark.backends("nfs3")
def test_whatever_the_server_grants_beyond_the_mode_bits_works(lab, backend, scripted):
    """This server grants everything, as an ACL that the client cannot see might."""
    scripted.add("d/f", b"data").mode = 0o600
    scripted.find("d").mode = 0o700
    strict = lab.mount(scripted.source, "vers=3,permissions=kernel")
    assert denial(ALICE, work_in, strict / "d") == errno.EACCES
    mount = lab.mount(scripted.source, "vers=3,permissions=server")
    assert rights(ALICE, mount / "d") == "rwx"
    assert run_as(ALICE, work_in, mount / "d") == ["new"]


@under_server
def test_access_and_chdir_give_the_backends_verdict(share):
    for bits in range(8):
        make_file(share / f"f{bits}", 0o700 | bits)
    for bits in (0, 1, 4, 5, 7):
        make_directory(share / f"d{bits}", 0o700 | bits)
    make_file(share / "d0/inside", 0o666)
    mount = share.mount()
    run("ls", "-lR", mount)
    for name in listing(share):
        expected = stat.filemode((share / name).stat().st_mode)[-3:]
        assert rights(BOB, mount / name) == expected, name
        if name.startswith("d"):
            assert denial(BOB, os.chdir, mount / name) == (
                None if "x" in expected else errno.EACCES
            )
    assert rights(BOB, mount / "d0/inside") == "---"


@under_server
def test_access_and_chdir_heed_an_acl_that_refuses(share, acls):
    set_acl(make_directory(share / "d", 0o777), BOB, "r--")
    set_acl(make_file(share / "f", 0o777), BOB, "r--")
    mount = share.mount()
    assert rights(ALICE, mount / "d") == rights(ALICE, mount / "f") == "rwx"
    assert rights(BOB, mount / "d") == rights(BOB, mount / "f") == "r--"
    assert denial(BOB, os.chdir, mount / "d") == errno.EACCES


@nfs_only
@under_server
@pytest.mark.export("root_squash")
def test_access_and_chdir_refuse_a_squashed_root(share):
    make_directory(share / "home", 0o700, ALICE.uid)
    make_file(share / "f", 0o644, ALICE.uid)
    mount = share.mount()
    assert (rights(ALICE, mount / "home"), rights(ALICE, mount / "f")) == ("rwx", "rw-")
    assert (rights(None, mount / "home"), rights(None, mount / "f")) == ("---", "r--")
    assert denial(None, os.chdir, mount / "home") == errno.EACCES


@under_server
def test_running_a_program_needs_the_right_to_execute_it(share):
    shutil.copy(shutil.which("true"), share / "true")
    os.chown(share / "true", ALICE.uid, ALICE.gid)
    (share / "true").chmod(0o744)
    mount = share.mount()
    assert denial(ALICE, run, mount / "true") is None
    assert denial(BOB, (mount / "true").read_bytes) is None
    assert denial(BOB, run, mount / "true") == errno.EACCES


@under_server
def test_an_owner_cannot_truncate_a_read_only_file_except_through_its_descriptor(share):
    """A server lets the owner, since it cannot tell the two apart."""
    share.path.chmod(0o777)
    make_file(share / "f", 0o444, ALICE.uid, ALICE.gid)
    mount = share.mount()
    assert denial(ALICE, os.truncate, mount / "f", 0) == errno.EACCES
    for flags in (os.O_WRONLY, os.O_WRONLY | os.O_TRUNC, os.O_RDONLY | os.O_TRUNC):
        assert denial(ALICE, os.open, mount / "f", flags) == errno.EACCES

    def create_read_only():
        fd = os.open(mount / "new", os.O_WRONLY | os.O_CREAT, 0o444)
        os.write(fd, b"data")
        os.ftruncate(fd, 2)
        os.close(fd)

    run_as(ALICE, create_read_only)
    assert snapshot(share) == {"f": b"secret", "new": b"da"}


@under_server
def test_protected_hardlinks_holds(share):
    if Path("/proc/sys/fs/protected_hardlinks").read_text() != "1\n":
        pytest.skip("fs.protected_hardlinks is off on this machine")
    share.path.chmod(0o777)
    refused = {"readable": 0o644, "writable": 0o622, "setuid": 0o4666, "setgid": 0o2676}
    for name, mode in {**refused, "shared": 0o666}.items():
        make_file(share / name, mode, ALICE.uid, ALICE.gid)
    make_file(share / "own", 0o000, BOB.uid, BOB.gid)
    os.mkfifo(share / "fifo")
    (share / "fifo").chmod(0o666)
    mount = share.mount()
    for name in listing(share):
        error = denial(BOB, os.link, mount / name, mount / f"{name}.link")
        assert error == (None if name in ("shared", "own") else errno.EPERM), name
    assert sorted(path.name for path in share.path.glob("*.link")) == ["own.link", "shared.link"]


@under_server
def test_the_sticky_bit_holds(share):
    make_directory(share / "tmp", 0o1777)
    make_file(share / "tmp/hers", 0o666, ALICE.uid)
    make_directory(share / "tmp/her directory", 0o777, ALICE.uid)
    make_file(share / "tmp/his", 0o666, BOB.uid)
    before = snapshot(share)
    top = share.mount() / "tmp"
    attempts = [
        (os.unlink, top / "hers"),
        (os.rmdir, top / "her directory"),
        (os.rename, top / "hers", top / "taken"),
        (os.rename, top / "his", top / "hers"),
    ]
    for attempt in attempts:
        assert denial(BOB, *attempt) in REFUSALS, attempt
    with open(top / "hers"):  # which would now get a stand-in name
        for attempt in attempts:
            assert denial(BOB, *attempt) in REFUSALS, attempt
    assert snapshot(share) == before
    assert top.stat().st_mode & stat.S_ISVTX
    run_as(BOB, os.unlink, top / "his")


@under_server
@pytest.mark.parametrize("options", ["", "actimeo=0"])
def test_a_refused_user_does_not_detach_a_mount_below(share, options):
    make_file(make_directory(make_directory(share / "private", 0o700) / "d", 0o777) / "f", 0o666)
    (share / "private/d/point").mkdir()
    top = share.mount(options) / "private/d"
    namespaces.mount_tmpfs(top / "point")
    try:
        (top / "point/kept").touch()
        for attempt in [(os.listdir, top), (open, top / "f"), (os.mkdir, top / "new")]:
            assert denial(BOB, *attempt) == errno.EACCES, attempt
        # The kernel looks these names up again even if they have not expired.
        for path in (top, top / "point"):
            assert denial(BOB, os.mkdir, path) in (errno.EACCES, errno.EEXIST)
        assert listing(top / "point") == ["kept"]
    finally:
        error_of(namespaces.unmount, top / "point")


@under_server
def test_a_cached_file_below_a_private_directory_is_hidden_from_others(share):
    private = make_directory(share / "private", 0o700, ALICE.uid, ALICE.gid)
    make_file(private / "f", 0o644)
    make_file(make_directory(private / "deep", 0o755) / "f", 0o644)
    (private / "s").symlink_to("secret")
    top = share.mount() / "private"
    run_as(ALICE, (top / "made").touch)
    for look in (["stat", top / "f", top / "deep/f", top / "s"], ["ls", "-lR", top]):
        for name in ("made", "f", "deep/f", "s"):
            run(*look, user=ALICE)
            assert denial(BOB, os.lstat, top / name) == errno.EACCES, (look, name)
        assert denial(BOB, os.readlink, top / "s") == errno.EACCES


@under_server
def test_closing_a_directory_guards_what_was_cached_below_it(share):
    make_file(make_directory(make_directory(share / "d", 0o755) / "deep", 0o777) / "f", 0o666)
    mount = share.mount()
    path = mount / "d/deep/f"
    assert run_as(BOB, path.read_text) == "secret"
    (mount / "d").chmod(0o700)
    for attempt in [
        (open, path),
        (os.truncate, path, 0),
        (os.unlink, path),
        (listing, path.parent),
    ]:
        assert denial(BOB, *attempt) == errno.EACCES, attempt


@nfs_only
@pytest.mark.export("all_squash")
@pytest.mark.parametrize(
    "arguments", [{}, {"user": ALICE}, {"contained": True}], ids=["root's", "own", "contained"]
)
def test_with_no_option_a_user_can_work_on_an_export_that_squashes_everybody(share, arguments):
    os.chown(share, ANONYMOUS.uid, ANONYMOUS.gid)
    mount = share.mount(**arguments)
    script = """
        mkdir d; touch d/f; chmod 600 d/f; echo data >>d/f; touch -d @5 d/f
        chmod 700 d; ln d/f d/g; mv d/g d/h; cp -r d e; cat e/h; rm -r e
        """
    assert run("sh", "-ec", f"cd {mount}; {script}", user=ALICE).stdout == "data\n"
    status = (share / "d/f").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_mtime, status.st_nlink) == (0o600, 5, 2)
    assert owner_of(share / "d/f") == (ANONYMOUS.uid, ANONYMOUS.gid)
    assert listing(share) == ["d"]


@nfs_only
@pytest.mark.parametrize("export", ["all_squash", "root_squash"])
def test_where_the_mount_cannot_tell_the_first_squashed_file_names_the_remedy(lab, backend, export):
    share = lab.share(backend, export)
    share.path.chmod(0o777)
    mount = share.mount()

    def reports():
        return [REMEDY in briskctl(lab, "status", mount, check=False).stdout, REMEDY in mount.log()]

    (mount / "roots").touch()  # it is usual for root to be squashed
    assert reports() == [False, False]
    for name in "fg":
        run_as(ALICE, (mount / name).touch)
    assert reports() == [export == "all_squash"] * 2
    assert mount.log().count(REMEDY) <= 1


@nfs_only
@under_server
def test_a_private_directory_still_counts_when_one_below_it_has_gone(share):
    private = make_directory(share / "private", 0o700)
    inner = make_directory(make_directory(private / "gone", 0o755) / "inner", 0o777)
    make_file(inner / "f", 0o644)
    top = share.mount() / "private/gone/inner"
    (top / "f").stat()
    os.rename(inner, private / "inner")
    os.rmdir(private / "gone")
    assert denial(BOB, (top / "f").read_text) == denial(BOB, (top / "new").touch) == errno.EACCES
    assert listing(private / "inner") == ["f"]


@pytest.mark.backends("local")
@pytest.mark.parametrize("mode", ["kernel", "server"])
def test_root_without_its_capabilities_is_refused_as_in_the_source(share, mode):
    make_directory(share / "private", 0o700, ALICE.uid, ALICE.gid)
    make_file(share / "private/f", 0o600, ALICE.uid, ALICE.gid)
    make_file(share / "f", 0o600, ALICE.uid, ALICE.gid)
    mount = share.mount(f"permissions={mode}")

    for name in ("private/f", "f"):
        assert (mount / name).read_text() == "secret"
        for command in (["cat"], ["truncate", "-s0"], ["chmod", "666"], ["chown", "0"]):
            bare = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", *command]
            assert run(*bare, share / name, check=False).returncode == 1
            assert run(*bare, mount / name, check=False).returncode == 1
        assert (mount / name).read_text() == "secret"
