"""POSIX ACLs on NFSv3, call by call, against the scripted server."""

import errno
import os
import stat

import pytest

from lab import ALICE, BOB, Background, listing, run, run_as
from lab.control import status
from lab.files import error_of
from lab.rights import denial
from lab.scripted import NFSACL, SILENCE
from lab.scripted_acls import OWNER, acl, as_xattr
from lab.scripted_files import ACCES, DIRECTORY, NOTSUPP, SYMLINK, words

pytestmark = [pytest.mark.backends("nfs3"), pytest.mark.usefixtures("backend")]
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
SHARED = acl(0o770, {ALICE.uid: 7})


@pytest.fixture
def server(scripted):
    scripted.programs.add((NFSACL, 3))
    return scripted


@pytest.fixture
def mount(lab, server):
    """Mounts it when it is called. Nothing expires while a loaded machine runs a test."""
    return lambda options="xattr": lab.mount(server.source, f"vers=3,actimeo=600,{options}")


def getfacl(path):
    return run("getfacl", "-ncpE", path).stdout.split()


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def acl_calls(server):
    return [call.procedure for call in server.calls if call.program == NFSACL]


def make_one_of_each(directory):
    (directory / "f").write_text("")
    (directory / "x").touch(exist_ok=False)
    (directory / "d").mkdir()
    (directory / "d/f").write_text("")
    os.mkfifo(directory / "p")
    return {name: mode_of(directory / name) for name in ("f", "x", "d", "d/f", "p")}


@pytest.mark.parametrize("options", ["xattr,permissions=kernel", "acl,permissions=server"])
def test_set_get_list_and_remove(server, mount, options):
    node = server.add("f")
    file = mount(options) / "f"
    assert os.listxattr(file) == [] and error_of(os.getxattr, file, ACCESS) == errno.ENODATA
    run("setfacl", "-m", f"u:{BOB.uid}:r,u:{ALICE.uid}:rw", file)
    named = [f"user:{ALICE.uid}:rw-", f"user:{BOB.uid}:r--"]
    assert getfacl(file) == ["user::rw-", *named, "group::r--", "mask::rw-", "other::r--"]
    assert mode_of(file) == 0o664 and os.listxattr(file) == [ACCESS]
    file.chmod(0o640)
    assert "mask::r--" in getfacl(file)
    os.removexattr(file, ACCESS)
    assert (node.acl, node.mode, os.listxattr(file)) == ({}, 0o640, [])


def test_the_wire_has_the_owner_and_a_mask_as_solaris_wants(server, mount):
    server.add("f").set({"uid": 7, "gid": 8})
    run("setfacl", "--set", "u::rw,g::r,o::-", mount() / "f")
    (call,) = server.seen("SETACL")
    assert call.arguments.access == [(1, 7, 6), (4, 8, 4), (16, 0, 4), (32, 0, 0)]


def test_setting_one_acl_of_a_directory_keeps_the_other_as_the_server_has_it(server, mount):
    node = server.add("d", kind=DIRECTORY)
    directory = mount() / "d"
    assert os.listxattr(directory) == []
    node.default_acl = SHARED
    os.setxattr(directory, ACCESS, as_xattr(acl(0o750, {BOB.uid: 5})))
    assert os.getxattr(directory, DEFAULT) == as_xattr(SHARED)
    assert os.listxattr(directory) == [ACCESS, DEFAULT]
    node.set({"mode": 0o710})
    run("setfacl", "-k", directory)
    assert node.default_acl == {} and f"user:{BOB.uid}:r-x" in getfacl(directory)


def test_a_second_copy_does_not_undo_what_came_after_the_first(server, mount):
    node = server.add("d", kind=DIRECTORY)

    def lose_reply(call):
        call.answer()
        node.default_acl = SHARED
        call.hang_up()
        return SILENCE

    server.script("SETACL", lose_reply, times=1)
    os.setxattr(mount() / "d", ACCESS, as_xattr(acl(0o750, {BOB.uid: 5})))
    assert node.default_acl == SHARED and len(server.seen("SETACL")) == 2


def test_names_that_nfsv3_cannot_carry_cost_no_call(server, mount):
    with open(mount() / "f", "wb", buffering=0) as file:
        server.calls.clear()
        for name in ("user.a", "trusted.a", "security.a", "system.nfs4_acl"):
            file.write(b"data")
            assert error_of(os.getxattr, file.fileno(), name) == errno.EOPNOTSUPP
            assert error_of(os.removexattr, file.fileno(), name) == errno.EOPNOTSUPP
        assert not acl_calls(server)


@pytest.mark.parametrize("lack", ["noacl", "no program", "no answer", "not on this volume"])
def test_without_nfsacl_programs_go_by_the_mode(lab, server, mount, lack):
    if lack == "no program":
        server.programs.remove((NFSACL, 3))
    if lack == "no answer":
        server.script("ACL_NULL", lambda call: call.hang_up() or SILENCE)
    for procedure in ("GETACL", "SETACL"):
        server.script(procedure, lambda call: call.fail(NOTSUPP))
    top = mount("xattr,noacl" if lack == "noacl" else "xattr")
    assert set(make_one_of_each(top).values()) == {0o644, 0o755}
    assert len(server.seen("GETACL")) == (lack == "not on this volume")
    original = lab.directory() / "copy"
    original.touch(0o640)
    run("cp", "-a", original, top)
    assert getfacl(top / "copy") == ["user::rw-", "group::r--", "other::---"]
    assert os.listxattr(top / "copy") == []
    assert "not supported" in run("setfacl", "-m", "u:1:r", top / "f", check=False).stderr
    assert bool(acl_calls(server)) == (lack != "noacl")
    assert ("going without ACLs" in top.log()) == (lack == "no answer")


@pytest.mark.parametrize(
    "entries",
    [
        words(5, 4) + words(1, 0, 6, 4, 0, 4, 16, 0, 4, 32, 0, 4),
        words(4, 4) + words(1, 0, 6, 4, 0, 4, 64, 0, 4, 32, 0, 4),
        words(4, 4) + words(1, 0, 6, 4, 0, 4, 2, 9, 4, 32, 0, 4),
        words(4, 4) + words(1, 0, 6),
        words(2000, 2000) + words(2, 9, 4) * 2000,
    ],
    ids=["two counts", "unknown tag", "no mask", "cut short", "too long"],
)
def test_a_reply_that_is_no_acl_is_an_error_and_is_not_kept(server, mount, entries):
    server.add("f")
    server.script("GETACL", lambda call: words(0, 0, 15) + entries + words(0, 0), times=1)
    file = mount() / "f"
    assert error_of(os.getxattr, file, ACCESS) == errno.EIO
    assert error_of(os.getxattr, file, ACCESS) == errno.ENODATA


def test_a_server_may_send_no_entries_at_all(server, mount):
    """As nfs-ganesha does, for a file system without ACLs."""
    server.script("GETACL", lambda call: words(0, 0, 15, 0, 0, 0, 0))
    top = mount()
    assert set(make_one_of_each(top).values()) == {0o644, 0o755} and os.listxattr(top / "d") == []
    (top / "d").chmod(0o751)
    os.setxattr(top / "d", DEFAULT, as_xattr(SHARED))
    assert (server.find("d").mode, server.find("d").default_acl) == (0o751, SHARED)


def test_each_user_gets_the_servers_answer_to_them(server, mount):
    server.set_acl(server.add("f"), SHARED)
    server.script("GETACL", lambda call: call.fail(ACCES) if call.uid == BOB.uid else None)
    file = mount() / "f"
    for _ in range(2):
        assert run_as(ALICE, os.getxattr, file, ACCESS) == as_xattr(SHARED)
        assert denial(BOB, os.getxattr, file, ACCESS) == errno.EACCES
    assert [call.uid for call in server.seen("GETACL")] == [ALICE.uid, BOB.uid]


@pytest.mark.reads_ahead
@pytest.mark.parametrize("command", ["ls -lR", "getfacl -R", "cp -a", "rsync -aAX"])
def test_programs_find_the_acls_read_ahead(lab, server, mount, command):
    for number in range(200):
        server.set_acl(server.add(f"top/d{number % 4}/f{number}"), SHARED)
    server.add("top/link", b"d0", SYMLINK)
    top, copy = mount() / "top", [lab.directory()] * (command.split()[0] in ("cp", "rsync"))
    output = run(*command.split(), top, *copy).stdout
    if copy:
        assert os.getxattr(copy[0] / "top/d3/f199", ACCESS) == as_xattr(SHARED)
    else:
        assert output.count("rwxrwx---+") + output.count("mask::rwx") == 200
    calls = server.seen("GETACL")
    # What nobody waits for has a connection of its own.
    waited_for = [call for call in calls if call.port == calls[0].port]
    assert len(calls) <= 205 and len(waited_for) <= 30


@pytest.mark.reads_ahead
def test_ls_keeps_many_calls_in_flight_and_then_needs_none(lab, server):
    for number in range(300):
        server.add(f"d/f{number}")
    server.network_namespace = "/proc/self/ns/net"
    link = lab.link(server, ports=[server.port])
    options = f"vers=3,xattr,nolock,actimeo=600,port={server.port},mountport={server.port}"
    top = lab.mount(f"{link.address}:/export", options)
    with link.hold_call("GETACL", skip=1, count=None) as held:
        lister = Background(run, "ls", "-l", top / "d")
        held.wait(16)
    lister.result()
    run("ls", "-l", top / "d")
    assert link.counts()["GETACL"] <= 301


def test_without_prefetch_only_what_is_asked_for_is_read(server, mount):
    for number in range(20):
        server.add(f"d/f{number}")
    top = mount("xattr,prefetch=off")
    for name in listing(top / "d")[:5] * 2:
        os.listxattr(top / "d" / name)
    os.statvfs(top)  # a round trip, for whatever was about to be sent
    assert len(server.seen("GETACL")) == 5


@pytest.mark.parametrize("options", ["noxattr", "xattr"])
def test_a_default_acl_takes_the_place_of_the_umask_for_one_call(server, mount, options):
    server.add("shared", kind=DIRECTORY).default_acl = SHARED
    server.add("plain", kind=DIRECTORY)
    top = mount(options)
    modes = make_one_of_each(top / "shared")
    assert modes.pop("d") == 0o770 and set(modes.values()) == {0o660}
    assert set(make_one_of_each(top / "plain").values()) == {0o644, 0o755}
    assert acl_calls(server) == ["ACL_NULL", "GETACL", "GETACL"]


def test_a_new_file_is_never_more_open_than_in_the_end(server, mount):
    """An exclusive CREATE is followed by a SETATTR, which the default ACL does not limit."""
    server.root.default_acl = {**acl(0o750), (OWNER, 0): 6}
    umask = os.umask(0)
    try:
        (mount("noxattr") / "x").touch(exist_ok=False)
    finally:
        os.umask(umask)
    assert [call.arguments.settings["mode"] for call in server.seen("SETATTR")] == [0o640]


def test_a_default_acl_that_is_set_or_removed_here_counts_at_once(mount):
    top = mount()
    for name, change, mode in [("a", "-k", 0o644), ("b", "-md:g::rwx", 0o664), ("c", "-k", 0o644)]:
        run("setfacl", change, top)
        (top / name).touch()
        assert mode_of(top / name) == mode


@pytest.mark.parametrize("oddity", [None, "terse", "ignores_case"])
def test_tar_asks_once(lab, server, mount, oddity):
    tree = lab.directory()
    for number in range(24):
        (tree / f"top/{number % 3}/{number % 8}").mkdir(parents=True, exist_ok=True)
        (tree / f"top/{number % 3}/{number % 8}/f").write_text("data")
    run("tar", "cf", tree / "top.tar", "-C", tree, "top")
    if oddity:
        setattr(server, oddity, True)
    run("tar", "xf", tree / "top.tar", "-C", mount("noxattr"))
    assert acl_calls(server) == ["ACL_NULL", "GETACL"]


def test_a_default_acl_that_is_gone_does_not_hide_behind_our_own_change(server, mount):
    directory = server.add("d", kind=DIRECTORY)
    directory.default_acl = acl(0o777)
    top = mount("noxattr")
    (top / "d/first").write_text("")
    directory.default_acl = {}
    os.utime(top / "d")
    (top / "d/second").write_text("")
    assert (mode_of(top / "d/first"), mode_of(top / "d/second")) == (0o666, 0o644)


@pytest.mark.parametrize("reply", [words(5, 0), words(0, 0, 3, 0, 0)], ids=["error", "nonsense"])
def test_a_faulty_getacl_does_not_stop_creates(server, mount, reply):
    server.script("GETACL", lambda call: reply)
    top = mount("noxattr")
    (top / "f").write_text("")
    (top / "d").mkdir()
    assert (mode_of(top / "f"), mode_of(top / "d")) == (0o644, 0o755)
    assert top.log().count("mount with noacl") == 1


def test_a_server_that_is_away_is_not_taken_to_have_no_default_acl(server, mount):
    top = mount("soft,timeo=3,retrans=1")
    for procedure in ("GETACL", "NULL"):
        server.script(procedure, lambda call: SILENCE)
    assert error_of(os.mkdir, top / "d") == errno.EIO
    assert "MKDIR" not in [call.procedure for call in server.calls]
    assert "mount with noacl" not in top.log()


def test_one_broken_connection_does_not_turn_acls_off(server, mount):
    server.script("ACL_NULL", lambda call: call.hang_up() or SILENCE, times=1)
    server.set_acl(server.add("f"), SHARED)
    assert os.listxattr(mount() / "f") == [ACCESS]


def test_a_hidden_default_acl_leaves_the_umask(server, mount):
    server.root.default_acl = SHARED
    server.script("GETACL", lambda call: call.fail(ACCES))
    top = mount("noxattr")
    (top / "f").write_text("")
    assert mode_of(top / "f") == 0o640


@pytest.mark.usefixtures("helper")
@pytest.mark.parametrize(
    "given, shown, refused",
    [
        ("rw", {"noxattr"}, ["xattr", "acl", "noacl"]),
        ("acl", {"xattr", "acl"}, ["noxattr", "noacl"]),
        ("xattr", {"xattr", "acl"}, ["noacl"]),
        ("noacl", {"noxattr", "noacl"}, ["acl"]),
    ],
)
def test_status_shows_the_options_and_a_remount_accepts_them(lab, mount, given, shown, refused):
    top = mount(given)
    options = set(status(lab, top)["options"].split(","))
    assert options & {"xattr", "noxattr", "acl", "noacl"} == shown
    run("mount", "-o", f"remount,{','.join(shown)}", top)
    for option in refused:
        assert "cannot change" in run("mount", "-o", f"remount,{option}", top, check=False).stderr
