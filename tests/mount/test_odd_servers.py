"""Servers that are unusual, busy or broken, played by the scripted NFSv3 server."""

import errno
import os
import stat

import pytest

from lab import MountError, User, listing, run, run_as
from lab.scripted import ACCEPTED, SILENCE, Raw, Unframed, succeeded
from lab.scripted_files import (
    BAD_COOKIE,
    DQUOT,
    GUARDED,
    INVAL,
    JUKEBOX,
    NOSPC,
    NOTSUPP,
    PERM,
    STALE,
    SYMLINK,
    hyper,
    opaque,
    words,
)

pytestmark = [pytest.mark.backends("nfs3"), pytest.mark.usefixtures("backend")]
DATA = bytes(range(251)) * 1500


@pytest.fixture
def server(scripted):
    return scripted


@pytest.fixture
def mount(lab, server):
    """Mounts the scripted server when it is called."""
    return lambda options="": lab.mount(server.source, f"vers=3,{options}".rstrip(","))


def fill(server, count):
    names = [f"f{number:05}" for number in range(count)]
    for name in names:
        server.add(f"d/{name}")
    return names


def errno_of(function, *arguments):
    with pytest.raises(OSError) as failure:
        function(*arguments)
    return failure.value.errno


def exercise(top):
    (top / "d").mkdir()
    (top / "d/f").write_bytes(DATA)
    os.close(os.open(top / "d/x", os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o640))
    os.symlink("f", top / "d/s")
    os.mkfifo(top / "d/p")
    os.truncate(top / "d/f", 1000)
    os.rename(top / "d/p", top / "d/q")
    assert sorted(listing(top / "d")) == ["f", "q", "s", "x"]
    assert (top / "d/s").read_bytes() == DATA[:1000]
    assert os.stat(top / "d/x").st_mode == stat.S_IFREG | 0o640
    assert stat.S_ISFIFO(os.stat(top / "d/q").st_mode)
    run("rm", "-r", top / "d")


def test_a_server_that_leaves_out_all_that_it_may(server, mount):
    server.terse = True
    exercise(mount())
    assert not server.root.entries


def test_jukebox_is_waited_out_on_every_call(server, mount):
    top = mount()
    busy = "GETATTR SETATTR LOOKUP ACCESS READLINK WRITE CREATE MKDIR SYMLINK MKNOD REMOVE RMDIR"
    for procedure in busy.split() + ["RENAME", "READ", "READDIRPLUS", "COMMIT"]:
        server.script(procedure, lambda call: call.fail(JUKEBOX), times=1)
    exercise(top)
    assert not server.root.entries
    assert len(server.seen("MKDIR")) == 2


def test_a_file_that_is_replaced_during_jukebox_survives(server, mount):
    def replace_and_delay(call):
        server.add("f", b"new")
        return call.fail(JUKEBOX)

    server.add("f", b"old")
    server.script("REMOVE", replace_and_delay, times=1)
    run("rm", "-f", mount() / "f", check=False)
    assert server.find("f").data == b"new"


@pytest.mark.parametrize("fault", ["rejected cookie", "from the top", "overlap"])
def test_a_disturbed_listing_gives_each_untouched_name_once(server, mount, fault):
    names = fill(server, 450)

    def disturb(call):
        server.delete(f"d/{names[0]}")
        server.add("d/new")
        if fault == "rejected cookie":
            return call.fail(BAD_COOKIE)
        call.arguments.cookie = 0 if fault == "from the top" else call.arguments.cookie - 60

    server.script("READDIRPLUS", disturb, skip=2, times=1)
    listed = listing(mount() / "d")
    assert sorted(name for name in listed if name not in (names[0], "new")) == names[1:]
    assert len(listed) == len(set(listed))


def test_entries_that_share_a_cookie_are_all_listed(server, mount):
    names = fill(server, 5)
    entries = [(name, 7, server.find(f"d/{name}")) for name in names]
    server.script("READDIRPLUS", lambda call: server.page(entries, end=True))
    assert sorted(listing(mount() / "d")) == names


@pytest.mark.parametrize("fault", ["same page", "empty page", "two cookies", "always rejected"])
def test_a_listing_that_never_advances_ends_in_an_error(server, mount, fault):
    node = server.add("d/f")

    def stuck(call):
        if fault == "always rejected" and call.arguments.cookie:
            return call.fail(BAD_COOKIE)
        cookie = 8 if fault == "two cookies" and call.arguments.cookie == 7 else 7
        return server.page([] if fault == "empty page" else [("f", cookie, node)], end=False)

    server.script("READDIRPLUS", stuck)
    top = mount()
    assert errno_of(os.listdir, top / "d") in (errno.EIO, errno.ELOOP)
    server.behave()
    assert os.listdir(top / "d") == ["f"]


@pytest.mark.parametrize(
    "refusal", [words(NOTSUPP, 0), Raw(ACCEPTED + words(3))], ids=["nfs", "rpc"]
)
def test_readdirplus_is_not_asked_for_again_once_refused(server, mount, refusal):
    names = fill(server, 250)
    server.script("READDIRPLUS", lambda call: refusal)
    top = mount()
    assert sorted(listing(top / "d")) == names
    run("rm", "-r", top / "d")
    assert not server.root.entries
    assert len(server.seen("READDIRPLUS")) == 1


def test_entries_without_attributes_are_listed_and_can_be_examined(server, mount):
    server.add("d/file", b"12345")
    server.add("d/sub/inner")
    server.terse = True
    found = run("find", mount() / "d", "-mindepth", 1, "-maxdepth", 1, "-printf", r"%P %y %s\n")
    assert sorted(found.stdout.splitlines()) == ["file f 5", "sub d 0"]


def test_listings_are_large_unless_the_server_refuses_that(server, mount):
    names = fill(server, 5)
    server.script("READDIRPLUS", lambda c: c.fail(INVAL) if c.arguments.count > 16384 else None)
    assert sorted(listing(mount() / "d")) == names
    assert [call.arguments.count for call in server.seen("READDIRPLUS")] == [1 << 20, 16384]


def test_a_reply_with_the_most_entries_that_fit_needs_little_stack(lab, server):
    node = server.add("d/f")
    names = [f"{number:04x}" for number in range(37000)]
    page = server.page([(name, n + 1, node) for n, name in enumerate(names)], end=True, plus=False)
    server.script("READDIR", lambda call: page)
    top = lab.mount(server.source, "vers=3,nordirplus", prefix=["prlimit", "--stack=524288"])
    assert sorted(os.listdir(top / "d")) == names


@pytest.mark.parametrize("name", [b"a/b", b"../x", b"", b"n" * 256, b"n" * 70000, b"a\0b"], ids=len)
def test_an_impossible_name_fails_the_listing(server, mount, name):
    node = server.add("d/f")
    server.script("READDIRPLUS", lambda c: server.page([("f", 1, node), (name, 2, node)], True))
    top = mount()
    assert errno_of(os.listdir, top / "d") == errno.EIO
    server.behave()
    assert os.listdir(top / "d") == ["f"]


@pytest.mark.parametrize("length", [0, 129, 264, 70000])
def test_an_impossible_handle_gives_an_error(server, mount, length):
    server.add("d/f").handle = b"h" * length
    top = mount()
    assert errno_of(os.stat, top / "d/f") == errno.EIO
    if length:
        assert errno_of(os.listdir, top / "d") == errno.EIO


LIES = {
    "negative length": ("LOOKUP", words(0, 0xFFFFFFF0, 0, 0)),
    "huge length": ("LOOKUP", words(0, 0x7FFFFFFF, 0, 0)),
    "cut short": ("LOOKUP", words(0) + opaque(b"handle") + words(1, 1)),
    "no result": ("LOOKUP", b""),
    "unknown status": ("LOOKUP", words(31337, 0)),
    "lying verifier": ("LOOKUP", Raw(words(0, 0, 0x80000010, 0, 0))),
    "system error": ("LOOKUP", Raw(ACCEPTED + words(5))),
    "giant record": ("LOOKUP", Unframed(words(0xFFFFFF00, 1, 1, 0))),
    "negative name": ("READDIRPLUS", words(0, 0, 0, 0, 1) + hyper(9) + words(0xFFFFFFFF, 0, 0)),
    "missing verifier": ("READDIRPLUS", words(0, 0)),
    "negative link": ("READLINK", words(0, 0, 0xFFFFFFFC)),
    "more than sent": ("READ", words(0, 0, 5, 1) + opaque(b"123")),
    "more than asked": ("READ", words(0, 0, 200000, 1) + opaque(bytes(200000))),
    "no progress": ("READ", words(0, 0, 0, 0, 0)),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_lying_reply_gives_an_error_and_the_mount_lives_on(server, mount, lie):
    def use():
        return (top / "d/s").read_bytes(), sorted(os.listdir(top / "d"))

    server.add("d/f", b"12345")
    server.add("d/s", b"f", SYMLINK)
    top = mount()
    procedure, result = LIES[lie]
    server.script(procedure, lambda call: result)
    assert errno_of(use) == errno.EIO
    server.behave()
    assert use() == (b"12345", ["f", "s"])


@pytest.mark.parametrize("size", [1, 7, 40, 100001])
def test_replies_in_any_number_of_fragments_are_understood(server, mount, size):
    def split(call):
        body = words(call.xid, 1) + succeeded(call.answer())
        pieces = [b""] + [body[at : at + size] for at in range(0, len(body), size)]
        return Unframed(b"".join(map(lambda p: words(len(p)) + p, pieces)) + words(0x80000000))

    server.add("f", DATA)
    top = mount()
    for procedure in ("LOOKUP", "READ", "READDIRPLUS"):
        server.script(procedure, split)
    assert (top / "f").read_bytes() == DATA
    assert os.listdir(top) == ["f"]


def test_short_reads_and_writes_are_completed(server, mount):
    def shorten(call):
        call.arguments.count = min(call.arguments.count, 10007)

    server.add("old", DATA)
    server.script("READ", shorten)
    server.script("WRITE", shorten)
    top = mount()
    (top / "new").write_bytes((top / "old").read_bytes())
    server.lose_uncommitted()
    assert server.find("new").data == DATA


@pytest.mark.parametrize("count", [0, 1 << 20])
def test_a_write_that_claims_an_impossible_count_fails(server, mount, count):
    server.script("WRITE", lambda call: words(0, 0, 0, count, 2) + hyper(1))
    assert errno_of((mount() / "f").write_bytes, b"data") == errno.EIO


@pytest.mark.parametrize("procedure", ["WRITE", "COMMIT"])
@pytest.mark.parametrize("status, error", [(NOSPC, errno.ENOSPC), (DQUOT, errno.EDQUOT)])
def test_a_full_server_is_reported_by_close(server, mount, procedure, status, error):
    server.script(procedure, lambda call: call.fail(status))
    server.script("WRITE", lambda call: call.fail(status) if call.arguments.stable else None)
    assert errno_of((mount() / "f").write_bytes, DATA) == error


def test_a_failed_read_keeps_its_errno_and_its_connection(server, mount):
    server.add("f", DATA)
    server.script("READ", lambda call: call.fail(STALE))
    top = mount()
    assert errno_of((top / "f").read_bytes) == errno.ESTALE
    assert len({call.port for call in server.seen("READ")}) == 1


def test_a_restart_on_new_ports_loses_no_uncommitted_data(server, mount):
    def crash(call):
        server.close()
        server.start()
        return SILENCE

    top, old_port = mount(), server.port
    server.script("COMMIT", crash, times=1)
    (top / "f").write_bytes(DATA)
    server.lose_uncommitted()
    assert server.find("f").data == DATA
    assert server.port != old_port


def test_a_service_that_is_not_back_yet_is_waited_for(server, mount):
    top = mount()
    server.script("MKDIR", lambda call: Raw(ACCEPTED + words(1)), times=3)
    (top / "d").mkdir()
    assert server.find("d")


def test_a_name_whose_handle_went_stale_is_looked_up_again(server, mount):
    server.add("d/f", b"old")
    top = mount()
    assert (top / "d/f").read_bytes() == b"old"
    server.delete("d/f")
    server.delete("d")
    server.add("d/f", b"newer")
    assert (top / "d/f").read_bytes() == b"newer"


def test_a_hidden_directory_can_be_entered(server, mount):
    server.add("d/.snapshot/hourly")
    server.hidden.add(".snapshot")
    top = mount()
    assert os.listdir(top / "d") == []
    assert os.listdir(top / "d/.snapshot") == ["hourly"]


def test_a_name_removed_in_another_case_is_no_longer_listed(server, mount):
    server.ignores_case = True
    server.add("d/foo")
    top = mount()
    assert os.listdir(top / "d") == ["foo"]
    os.unlink(top / "d/FOO")
    assert os.listdir(top / "d") == []


def test_an_exclusive_create_works_where_the_server_has_no_verifiers(server, mount):
    server.script("CREATE", lambda c: None if c.arguments.how[0] == GUARDED else c.fail(NOTSUPP))
    os.close(os.open(mount() / "f", os.O_CREAT | os.O_EXCL, 0o600))
    assert server.find("f").mode == 0o600


@pytest.mark.parametrize("refusals", [1, 2])
def test_an_exclusive_create_succeeds_where_attributes_cannot_be_set(server, mount, refusals):
    server.script("SETATTR", lambda call: call.fail(PERM), times=refusals)
    with open(mount() / "f", "xb") as file:
        file.write(b"data")
    assert server.find("f").data == b"data"
    assert ["mode" in call.arguments.settings for call in server.seen("SETATTR")] == [True, False]


def test_the_group_that_matters_is_among_the_sixteen(server, mount):
    server.add("d/f")
    server.find("d").set({"gid": 5039, "mode": 0o770})
    run_as(User(1234, 1234, tuple(range(5000, 5040))), os.mkdir, mount() / "d/new")
    (call,) = server.seen("MKDIR")
    assert (call.uid, call.gid, len(call.groups), call.groups[0]) == (1234, 1234, 16, 5039)


@pytest.mark.parametrize(
    "option, reserved", [("", True), ("resvport", True), ("noresvport", False)]
)
def test_the_source_port_is_as_asked(server, mount, option, reserved):
    (mount(option) / "f").write_bytes(DATA)
    assert {call.port < 1024 for call in server.calls if call.procedure != "GETPORT"} == {reserved}


def test_file_data_is_spread_over_its_own_connections(server, mount):
    server.add("f", DATA * 8)
    assert (mount("nconnect=3") / "f").read_bytes() == DATA * 8
    data_ports = {call.port for call in server.seen("READ")}
    assert len(data_ports) == 3
    assert not data_ports & {call.port for call in server.seen("LOOKUP")}


@pytest.mark.parametrize(
    "procedure, result, options, advice",
    [
        ("MNT", words(0) + opaque(b"h") + words(1, 390003), "sec=sys", "only with sec=krb5;"),
        ("MNT", words(0) + opaque(b"h" * 500) + words(0), "", "see the server's log"),
        ("MNT", words(0) + opaque(b"h") + words(0xFFFFFFFF), "", "no usable MOUNT reply"),
        ("FSINFO", words(PERM, 0), "noresvport", "privileged port; leave out noresvport"),
        ("GETPORT", words(0), "", "does not offer NFS version 3"),
    ],
    ids=["kerberos", "long handle", "garbage", "port", "unregistered"],
)
def test_a_failed_mount_says_why(server, mount, procedure, result, options, advice):
    server.script(procedure, lambda call: result)
    with pytest.raises(MountError) as failure:
        mount(options)
    assert advice in failure.value.log and failure.value.log.count("\n") == 1


@pytest.mark.slow
def test_mounting_gives_up_on_a_silent_server(server, mount):
    server.script("NULL", lambda call: SILENCE)
    with pytest.raises(MountError, match="does not answer"):
        mount("retry=0")


def test_without_vers_a_server_that_has_only_version_3_mounts(lab, server):
    server.add("f")
    assert os.listdir(lab.mount(server.source, f"port={server.port}")) == ["f"]


def test_a_stable_write_that_the_server_calls_unstable_is_committed(server, mount):
    server.script("WRITE", lambda call: setattr(call.arguments, "stable", 0))
    (mount() / "f").write_bytes(b"data")
    server.lose_uncommitted()
    assert server.find("f").data == b"data"


@pytest.mark.parametrize("fault, error", [("full", errno.ENOSPC), ("forgetful", errno.EIO)])
def test_data_that_can_be_made_stable_in_no_way_is_reported(server, mount, fault, error):
    def commit(call):
        server.write_verifier += 1
        return call.fail(NOSPC) if fault == "full" else None

    server.script("WRITE", lambda call: setattr(call.arguments, "stable", 0))
    server.script("COMMIT", commit)
    assert errno_of((mount() / "f").write_bytes, b"data") == error


@pytest.mark.parametrize("export_is_gone", [False, True])
def test_a_stale_directory_proves_a_removal_only_while_the_export_works(
    server, mount, export_is_gone
):
    def lose_the_call(call):
        server.script("LOOKUP", lambda call: call.fail(STALE))
        if export_is_gone:
            server.script("GETATTR", lambda call: call.fail(STALE))
        return SILENCE

    server.add("d/f")
    top = mount("timeo=2")
    server.script("REMOVE", lose_the_call, times=1)
    if export_is_gone:
        assert errno_of(os.unlink, top / "d/f") == errno.ESTALE
    else:
        os.unlink(top / "d/f")
