"""Every operation runs as its caller, and the cache gives nobody a right that they lack (P8).

A contained daemon cannot look at its callers, so it takes them to have no supplementary groups.
"""

import errno
import os
import shutil
import stat
import threading

import pytest

from lab import ALICE, BOB, Background, User, listing, make_files, run, run_as
from lab.files import error_of
from lab.rights import denial, make_directory, make_file, owner_of, set_acl

TEAM = 62000
NOBODY = (65534, 2**32 - 2)

pytestmark = pytest.mark.every_mode


def member(user, *groups):
    return User(user.uid, user.gid, groups)


def deny(path, user, rights="---"):
    set_acl(path, user, rights)


def test_whatever_a_user_makes_is_theirs(share):
    share.path.chmod(0o777)
    mount = share.mount()

    def make():
        (mount / "file").write_text("data")
        os.mkdir(mount / "directory")
        os.symlink("file", mount / "link")
        os.mkfifo(mount / "fifo")

    run_as(ALICE, make)
    for name in ("file", "directory", "link", "fifo"):
        assert owner_of(share / name) == owner_of(mount / name) == (ALICE.uid, ALICE.gid)


def test_users_working_at_once_are_not_confused(share):
    share.path.chmod(0o777)
    mount = share.mount()
    users = [User(63000 + number, 63100 + number) for number in range(4)]
    workers = [Background(make_files, mount / str(u.uid), 40, "f", b"x", user=u) for u in users]
    for user, worker in zip(users, workers):
        owners = {owner_of(share / str(user.uid) / name) for name in worker.result()}
        assert owners == {(user.uid, user.gid)}


@pytest.mark.export("root_squash")
@pytest.mark.parametrize("other_groups", [0, 40])
def test_a_secondary_group_opens_a_directory_to_its_members_only(share, other_groups):
    make_file(make_directory(share / "team", 0o770, gid=TEAM) / "old", 0o660, gid=TEAM)
    mount = share.mount()
    others = range(TEAM - other_groups, TEAM)

    def work():
        (mount / "team/new").write_text("mine")
        with open(mount / "team/old", "a") as file:
            file.write("!")
        os.rename(mount / "team/new", mount / "team/newer")
        return listing(mount / "team"), (mount / "team/old").read_text()

    insider = member(ALICE, *others, TEAM)
    if share.mode.contained:
        assert denial(insider, work) == errno.EACCES
        assert listing(share / "team") == ["old"]
        insider = User(ALICE.uid, TEAM)
    assert run_as(insider, work) == (["newer", "old"], "secret!")
    assert owner_of(share / "team/newer") == (insider.uid, insider.gid)
    for outsider in (member(BOB, *others), member(ALICE, *others)):
        assert denial(outsider, os.listdir, mount / "team") == errno.EACCES
        assert denial(outsider, open, mount / "team/old") == errno.EACCES


def test_a_file_can_be_given_to_the_last_of_many_groups(share):
    make_file(share / "f", 0o644, ALICE.uid, ALICE.gid)
    mount = share.mount()
    error = denial(member(ALICE, *range(TEAM - 40, TEAM + 1)), os.chown, mount / "f", -1, TEAM)
    assert error == (errno.EPERM if share.mode.contained else None)
    assert owner_of(share / "f") == (ALICE.uid, ALICE.gid if share.mode.contained else TEAM)
    assert denial(ALICE, os.chown, mount / "f", BOB.uid, -1) == errno.EPERM


def test_a_process_that_drops_privileges_keeps_its_open_files_and_nothing_else(share):
    make_file(share / "f", 0o600)
    make_directory(share / "tmp", 0o1777)
    mount = share.mount()

    def serve():
        with open(mount / "f", "r+b", buffering=0) as file:
            os.setgroups([])
            os.setresgid(ALICE.gid, ALICE.gid, ALICE.gid)
            os.setresuid(ALICE.uid, ALICE.uid, ALICE.uid)
            assert file.read() == b"secret"
            file.write(b" and more")
            file.truncate(10)
            os.fsync(file.fileno())
        (mount / "tmp/after").touch()
        return error_of(open, mount / "f")

    assert run_as(None, serve) == errno.EACCES
    assert (share / "f").read_text() == "secret and"
    assert owner_of(share / "tmp/after") == (ALICE.uid, ALICE.gid)


def test_a_process_that_drops_a_group_loses_what_it_gave(share, acls):
    make_file(share / "f", 0o644)
    run("setfacl", "-m", f"g:{TEAM}:---", share / "f")
    mount = share.mount()

    def read_with(groups):
        os.setgroups(groups)
        os.seteuid(ALICE.uid)
        error = error_of((mount / "f").read_text)
        os.seteuid(0)
        return error

    def change_groups():
        os.setresgid(ALICE.gid, ALICE.gid, ALICE.gid)
        return [read_with(groups) for groups in ([], [TEAM], [])]

    assert run_as(None, change_groups) == [
        None,
        None if share.mode.contained else errno.EACCES,
        None,
    ]


def test_a_working_directory_below_a_closed_one_stays_usable_where_the_kernel_judges(share):
    make_directory(make_directory(share / "closed", 0o700) / "work", 0o777)
    mount = share.mount()
    os.chdir(mount / "closed/work")

    def work():
        with open("f", "w") as file:
            file.write("data")
        with open("f") as file:
            return os.listdir(), file.read()

    if share.mode.contained or share.mode.permissions == "server":
        assert denial(ALICE, work) == denial(ALICE, os.listdir) == errno.EACCES
        assert listing(share / "closed/work") == []
    else:
        assert run_as(ALICE, work) == (["f"], "data")
    assert denial(ALICE, open, mount / "closed/work/f") == errno.EACCES


def test_an_acl_on_a_file_holds_although_its_data_is_cached(share, acls):
    make_file(share / "f", 0o666)
    deny(share / "f", BOB)
    mount = share.mount()
    assert run_as(ALICE, (mount / "f").read_text) == "secret"
    assert denial(BOB, open, mount / "f") == errno.EACCES
    assert denial(BOB, open, mount / "f", "w") == errno.EACCES
    assert denial(BOB, os.truncate, mount / "f", 0) == errno.EACCES
    assert (share / "f").read_text() == "secret"


def test_an_acl_on_a_directory_guards_all_that_is_cached_below_it(share, acls):
    private = make_directory(share / "private", 0o777)
    make_file(private / "f", 0o666)
    make_file(make_directory(private / "deep", 0o777) / "g", 0o666)
    deny(private, BOB)
    share.path.chmod(0o777)
    mount = share.mount()
    top = mount / "private"
    attempts = [
        (os.listdir, top),
        (os.listdir, top / "deep"),
        (open, top / "f"),
        (open, top / "deep/g"),
        (open, top / "deep/new", "w"),
        (os.mkdir, top / "deep/new"),
        (os.truncate, top / "deep/g", 0),
        (os.unlink, top / "deep/g"),
        (os.link, top / "deep/g", mount / "taken"),
        (os.rename, top / "deep/g", mount / "taken"),
    ]
    for attempt in attempts:
        run("grep", "-r", "secret", top, user=ALICE)
        assert denial(BOB, *attempt) == errno.EACCES, attempt
    assert listing(private / "deep") == ["g"] and (private / "deep/g").read_text() == "secret"


def test_a_bulk_delete_that_an_acl_forbids_fails_at_once(share, acls):
    mine = make_files(make_directory(share / "mine", 0o777), 30)
    theirs = make_files(make_directory(share / "theirs", 0o777), 5)
    deny(share / "theirs", BOB, "r-x")
    mount = share.mount()
    paths = [mount / "mine" / name for name in mine] + [mount / "theirs" / name for name in theirs]

    def delete():
        listing(mount / "mine"), listing(mount / "theirs")
        return [error_of(os.unlink, path) for path in paths]

    assert run_as(BOB, delete) == [None] * 30 + [errno.EACCES] * 5
    assert listing(share / "theirs") == theirs


def test_closing_a_directory_takes_effect_on_its_cached_listing(share):
    make_files(make_directory(share / "d", 0o755, ALICE.uid), 3)
    mount = share.mount()
    assert len(run_as(BOB, listing, mount / "d")) == 3
    run_as(ALICE, os.chmod, mount / "d", 0o711)
    assert denial(BOB, os.listdir, mount / "d") == errno.EACCES


def test_reading_and_searching_a_directory_are_separate_rights(share):
    for name, mode in [("readable", 0o744), ("searchable", 0o711)]:
        make_file(make_directory(share / name, mode) / "f", 0o644)
    mount = share.mount()
    for _ in ("cold", "cached"):
        assert denial(BOB, os.stat, mount / "readable/f") == errno.EACCES
        assert denial(BOB, os.listdir, mount / "searchable") == errno.EACCES
        assert run_as(BOB, (mount / "searchable/f").read_text) == "secret"
        run("ls", "-lR", mount)
    if share.backend.startswith("nfs4") and not share.server.lists_without_search_on_v4:
        assert denial(BOB, os.listdir, mount / "readable") == errno.EACCES
    else:
        assert run_as(BOB, listing, mount / "readable") == ["f"]


@pytest.mark.backends("nfs")
@pytest.mark.export("root_squash")
def test_squashed_root_gains_nothing_from_a_users_cache(share):
    make_file(make_directory(share / "home", 0o700, ALICE.uid) / "f", 0o644, ALICE.uid)
    make_directory(share / "tmp", 0o1777)
    mount = share.mount()
    run("grep", "-r", "secret", mount / "home", user=ALICE)
    assert error_of(os.listdir, mount / "home") == errno.EACCES
    assert error_of(open, mount / "home/f") == errno.EACCES
    assert error_of(os.unlink, mount / "home/f") == errno.EACCES
    (mount / "tmp/f").write_text("data")
    assert (share / "tmp/f").stat().st_uid in NOBODY


@pytest.mark.backends("local")
def test_a_change_of_groups_holds_for_the_very_next_removal(share, acls):
    names = make_files(make_directory(share / "d", 0o777), 400)
    run("setfacl", "-m", f"g:{TEAM}:r-x", share / "d")
    mount = share.mount()

    def unlink_with(groups, name):
        os.seteuid(0)
        os.setgroups(groups)
        os.seteuid(ALICE.uid)
        return error_of(os.unlink, mount / "d" / name)

    def take_turns():
        os.setegid(ALICE.gid)
        run("ls", "-l", mount / "d")
        return [unlink_with([TEAM] * (number % 2), name) for number, name in enumerate(names)]

    assert run_as(None, take_turns) == [None, None if share.mode.contained else errno.EACCES] * 200
    assert listing(share / "d") == ([] if share.mode.contained else names[1::2])


def test_the_sticky_bit_holds_in_a_bulk_delete(share):
    names = make_files(make_directory(share / "tmp", 0o1777), 40)
    for name in names:
        os.chown(share / "tmp" / name, ALICE.uid if name == names[30] else BOB.uid, 0)
    mount = share.mount()
    result = run("rm", "-f", *(mount / "tmp" / name for name in names), user=BOB, check=False)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and names[30] in result.stderr
    assert denial(BOB, os.rename, mount / "tmp" / names[30], mount / "tmp/x") == errno.EPERM
    run("sync", mount / "tmp")
    assert listing(share / "tmp") == [names[30]]


def test_a_setgid_directory_passes_on_its_group(share):
    make_directory(share / "team", 0o2770, gid=TEAM)
    mount = share.mount()
    if share.mode.contained:
        assert denial(member(ALICE, TEAM), os.mkdir, mount / "team/sub") == errno.EACCES
        (mount / "team").chmod(0o2777)
    run_as(member(ALICE, TEAM), make_files, mount / "team/sub", 1)
    for top in (mount, share):
        assert (top / "team/sub").stat().st_mode & stat.S_ISGID
        assert owner_of(top / "team/sub") == owner_of(top / "team/sub/f0000000")
        assert owner_of(top / "team/sub") == (ALICE.uid, TEAM)


@pytest.mark.export("read_only")
def test_a_read_only_export_refuses_every_change(share):
    names = make_files(share / "d", 40, content=b"data")
    mount = share.mount()
    file = mount / "d" / names[0]
    assert file.read_bytes() == b"data"
    changes = [
        (open, file, "a"),
        (open, mount / "new", "w"),
        (os.mkdir, mount / "new"),
        (os.chmod, file, 0o600),
        (os.truncate, file, 0),
        (os.rename, file, mount / "new"),
        *((os.unlink, mount / "d" / name) for name in listing(mount / "d")),
    ]
    for change in changes:
        # NFSv3 has no open, and its ACCESS does not say why a right is missing.
        asks = change is changes[0] or (
            change[0] is os.truncate and share.mode.permissions == "server"
        )
        allowed = (errno.EROFS, errno.EACCES) if asks else (errno.EROFS,)
        assert error_of(*change) in allowed, change
    assert listing(mount / "d") == listing(share / "d") == names


def append_to(path):
    with open(path, "a") as file:
        file.write("more")


@pytest.mark.parametrize("writer", [ALICE, BOB], ids=["owner", "other"])
def test_changing_a_file_clears_its_setuid_and_setgid_bits(share, writer):
    changes = {
        "append": append_to,
        "replace": lambda path: path.write_text("new"),
        "truncate": lambda path: os.truncate(path, 1),
    }
    for name in changes:
        make_file(share / name, 0o6777, ALICE.uid, ALICE.gid)
    mount = share.mount()
    for name, change in changes.items():
        run_as(writer, change, mount / name)
        assert (share / name).read_text() != "secret"
        mode = (share / name).stat().st_mode
        assert (mount / name).stat().st_mode == mode, name
        # It is the server that clears them, and not every one does for a truncation.
        has_server = share.is_nfs or share.is_on_kernel_nfs()
        assert stat.S_IMODE(mode) == 0o777 or (has_server and name == "truncate"), name


def test_a_setuid_bit_that_is_set_after_the_open_is_cleared_too(share):
    make_file(share / "f", 0o777, ALICE.uid)
    mount = share.mount()

    def write_late():
        os.seteuid(BOB.uid)
        with open(mount / "f", "r+b", buffering=0) as file:
            os.seteuid(0)
            os.chmod(mount / "f", 0o4777)
            os.seteuid(BOB.uid)
            file.write(b"S")

    run_as(None, write_late)
    assert (share / "f").read_text() == "Secret"
    assert stat.S_IMODE((share / "f").stat().st_mode) == 0o777


def test_only_the_owner_may_clear_a_setuid_bit_without_writing(share):
    make_file(share / "f", 0o4777, ALICE.uid)
    mount = share.mount()
    assert denial(BOB, os.chmod, mount / "f", 0o777) == errno.EPERM
    assert (share / "f").stat().st_mode & stat.S_ISUID


def test_a_writer_who_is_not_the_owner_may_touch_but_not_backdate(share):
    make_file(share / "f", 0o666, ALICE.uid)
    os.utime(share / "f", (1000, 1000))
    mount = share.mount()
    assert denial(BOB, os.utime, mount / "f", (5, 5)) == errno.EPERM
    run_as(BOB, os.utime, mount / "f")
    assert (share / "f").stat().st_mtime > 1000


def test_setuid_programs_and_devices_do_not_work_by_default(share):
    shutil.copy(shutil.which("id"), share / "id")
    (share / "id").chmod(0o4755)
    os.mknod(share / "null", stat.S_IFCHR | 0o644, os.stat("/dev/null").st_rdev)
    mount = share.mount()
    assert run(mount / "id", "-u", user=ALICE).stdout == f"{ALICE.uid}\n"
    assert error_of(open, mount / "null") == errno.EACCES


def test_a_program_can_be_run_without_the_right_to_read_it(share):
    shutil.copy(shutil.which("echo"), share / "echo")
    (share / "echo").chmod(0o711)
    mount = share.mount()
    assert run(mount / "echo", "hello", user=ALICE).stdout == "hello\n"
    assert denial(ALICE, open, mount / "echo") == errno.EACCES


def test_an_ordinary_users_mount_is_theirs_alone(share):
    os.chown(share, ALICE.uid, ALICE.gid)
    make_file(share / "roots", 0o600)
    mount = share.mount(user=ALICE)
    run_as(ALICE, make_files, mount / "d", 30, "f", b"data")
    assert owner_of(share / "d/f0000000") == (ALICE.uid, ALICE.gid)
    assert denial(ALICE, open, mount / "roots") == errno.EACCES
    assert denial(BOB, os.listdir, mount) == errno.EACCES
    run("rm", "-r", mount / "d", user=ALICE)
    assert listing(share) == ["roots"]


def test_an_odd_name_stays_plain_text_in_the_log(share):
    odd = os.fsdecode(b"z\nforged line \x1b[31m\xff")
    names = make_files(share / "d", 40) + [odd]
    (share / "d" / odd).touch()
    share.make_undeletable(f"d/{odd}")
    mount = share.mount()
    assert listing(mount / "d") == names
    remover = run("rm", "-f", *(mount / "d" / name for name in names), check=False)
    syncer = run("sync", mount / "d", check=False)
    assert listing(mount / "d") == [odd] and "\x1b" not in mount.log()
    if share.mode.contained:  # no answer is early, so no failure is late
        assert (remover.returncode, syncer.returncode) == (1, 0)
    else:
        assert syncer.returncode != 0 and r"z\x0aforged line \x1b[31m\xff" in mount.log()


@pytest.mark.backends("local")
def test_swapping_a_directory_for_a_symlink_leads_nowhere(lab, share):
    outside = lab.directory()
    make_file(make_directory(outside / "sub", 0o755) / "f", 0o600)
    (share / "d/sub").mkdir(parents=True)
    (share / "d/sub/f").write_text("inside")
    mount = share.mount()
    os.chdir(mount / "d/sub")
    os.stat("f")
    stop = threading.Event()

    def swap():
        while not stop.is_set():
            os.rename(share / "d", share / "real")
            os.symlink(outside, share / "d")
            stop.wait(0.001)
            os.unlink(share / "d")
            os.rename(share / "real", share / "d")
            stop.wait(0.001)

    def read():
        with open("f") as file:
            assert file.read() == "inside"

    swapper = threading.Thread(target=swap)
    swapper.start()
    try:
        for number in range(150):
            for action in [(read,), (os.chmod, "f", 0o666), (os.mkdir, f"new{number}")]:
                assert error_of(*action) in (None, errno.ESTALE, errno.ENOENT)
    finally:
        stop.set()
        swapper.join()
    assert listing(outside / "sub") == ["f"]
    assert stat.S_IMODE((outside / "sub/f").stat().st_mode) == 0o600
