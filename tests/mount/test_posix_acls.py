"""POSIX ACLs on NFSv3, against a real server that has NFSACL."""

import errno
import os
import stat

import pytest

from lab import ALICE, BOB, Background, make_files, run, run_as
from lab.rights import denial, make_directory, make_file, set_acl

pytestmark = [pytest.mark.backends("nfs3"), pytest.mark.usefixtures("nfsacl")]
ACCESS = "system.posix_acl_access"


@pytest.fixture
def nfsacl(share):
    if not hasattr(share.server, "guest"):
        pytest.skip("it needs Linux's server; see tools/test-linux")


def acls_below(top):
    """Each file's owner, flags and ACLs, in an order that does not depend on the file system."""
    return sorted(run("getfacl", "-Rn", ".", cwd=top).stdout.split("\n\n"))


@pytest.mark.parametrize("permissions", ["kernel", "server"])
def test_an_acl_moves_the_mode_and_the_rights_at_once(share, permissions):
    make_file(make_directory(share / "d", 0o755) / "f", 0o644)
    mount = share.mount(f"acl,actimeo=600,nocto,permissions={permissions}")
    file = mount / "d/f"
    for path in (file, mount / "d"):
        assert denial(BOB, file.read_text) is None
        set_acl(path, BOB, "---")
        assert denial(BOB, file.read_text) == errno.EACCES
        os.removexattr(path, ACCESS)
    set_acl(file, ALICE, "rw-")
    assert stat.S_IMODE(file.stat().st_mode) == 0o664
    assert acls_below(mount) == acls_below(share)
    assert denial(ALICE, file.write_text, "hers") == {"kernel": errno.EACCES}.get(permissions)
    assert denial(ALICE, os.removexattr, file, ACCESS) == errno.EPERM


@pytest.mark.parametrize("copy", [("cp", "-a"), ("rsync", "-aAX")], ids=lambda words: words[0])
def test_copies_in_and_out_keep_them(lab, share, copy):
    original, back, mount = lab.directory() / "d", lab.directory(), share.mount("xattr")
    make_directory(original, 0o2750)
    for name in ("plain", "shared"):
        make_file(original / name, 0o640, ALICE.uid, BOB.gid)
    os.symlink("plain", original / "link")
    set_acl(original / "shared", BOB, "rw-")
    run("setfacl", "-m", f"u:{BOB.uid}:r-x,d:g:{ALICE.gid}:rwx", original)
    run(*copy, original, mount)
    run(*copy, mount / "d", back)
    for top in (share, mount, back):
        assert acls_below(top / "d") == acls_below(original)


def make_one_of_each(top):
    (top / "d").mkdir()
    (top / "d/f").write_text("")
    os.mkfifo(top / "pipe")
    # The first exclusive creates go another way than later ones.
    for number in range(4):
        (top / str(number)).touch(exist_ok=False)


@pytest.mark.parametrize("default", ["d:g::rwx,d:o::-", f"d:u:{BOB.uid}:rwx", None])
def test_new_files_get_what_they_would_on_the_server_itself(lab, share, link, default):
    direct = lab.directory()
    for top in (direct, share):
        make_directory(top / "top", 0o2775, ALICE.uid, BOB.gid)
        if default:
            run("setfacl", "-m", default, top / "top")
    for top in (direct, share.mount("actimeo=600")):
        run_as(ALICE, make_one_of_each, top / "top")
    assert acls_below(share / "top") == acls_below(direct / "top")
    assert (link.counts()["GETACL"], link.counts()["SETACL"]) == (1, 0)


def test_a_default_acl_that_hides_behind_our_own_change_is_noticed(share, link):
    mount, other = share.mount("actimeo=600"), share.second_mount("acl")
    (mount / "first").write_text("")
    with link.hold_call("creation") as held:
        creator = Background((mount / "second").write_text, "")
        held.wait()
        run("setfacl", "-m", "d:g::rwx", other)
    creator.result()
    (mount / "third").write_text("")
    assert (share / "third").stat().st_mode & stat.S_IWGRP


@pytest.mark.reads_ahead
def test_ls_shows_them_without_waiting_for_each(share, link):
    names = make_files(share / "d", 100)
    set_acl(share / "d" / names[70], ALICE, "r--")
    mount = share.mount("xattr,actimeo=600")
    link.set_round_trip(ms=20)
    for _ in range(2):
        lines = run("ls", "-l", mount / "d").stdout.splitlines()
        assert [line.split()[-1] for line in lines if "+ " in line] == [names[70]]
    assert link.counts()["GETACL"] <= 101 and link.most_in_flight("GETACL") >= 16


@pytest.mark.kerberos
@pytest.mark.export("krb5p_only")
def test_they_are_read_and_set_with_the_callers_ticket(share, realm):
    make_directory(share / "d", 0o755, ALICE.uid, ALICE.gid)
    realm.kinit(ALICE)
    top = share.mount("sec=krb5p,acl") / "d"
    run("setfacl", "-m", f"d:u:{BOB.uid}:rw-", top, user=ALICE)
    run_as(ALICE, (top / "f").write_text, "hers")
    assert acls_below(top) == acls_below(share / "d")
    assert run_as(ALICE, os.getxattr, top / "f", ACCESS) == os.getxattr(share / "d/f", ACCESS)
    assert denial(BOB, os.getxattr, top / "f", ACCESS) == errno.EACCES

    realm.kinit(BOB)
    assert denial(BOB, (top / "f").write_text, "his") is None
    assert denial(BOB, os.removexattr, top / "f", ACCESS) == errno.EPERM
