"""Locks on NFSv3: the lock service, restarts, and what a dead daemon leaves."""

import contextlib
import errno
import fcntl
import multiprocessing
import os
import signal
from fcntl import LOCK_EX, LOCK_SH

import pytest

from lab import ALICE, Background, make_files, wait_until
from lab.files import error_of, fails_with
from lab.locks import assert_lock_is_lost, is_free, lock_byte_as_another_process
from lab.locks import open_file, wait_for_boot_number
from lab.scripted import NLM, SILENCE
from lab.scripted_files import opaque, words
from lab.server import MOUNT_PORT, NFS_PORT, PORTMAP_PORT

pytestmark = [pytest.mark.backends("nfs3"), pytest.mark.usefixtures("backend")]
GRANTED, DENIED, NO_LOCKS, GRACE, FAILED = 0, 1, 2, 4, 9


def journals(lab):
    return sorted(lab.state.glob("briskfs*/locks-*"))


def over_nfs4(lab, share):
    top = share.server.path_of("plain")
    path = f"{share.server.remote_path_of('plain', 4)}/{share.path.relative_to(top)}"
    return lab.mount(f"{share.link.address}:{path}", "vers=4")


@contextlib.contextmanager
def descriptor_of(path):
    """One that may outlive its daemon."""
    descriptor = os.open(path, os.O_RDWR)
    try:
        yield descriptor
    finally:
        with contextlib.suppress(OSError):
            os.close(descriptor)


def die_holding_locks(mount, names):
    with contextlib.ExitStack() as stack:
        for name in names:
            fcntl.lockf(stack.enter_context(descriptor_of(mount / name)), LOCK_EX)
        mount.kill()


@pytest.mark.parametrize("take", [fcntl.lockf, fcntl.flock])
def test_nfs4_clients_and_nfs3_clients_see_each_others_locks(lab, share, mount, take):
    (share / "f").touch()
    other = over_nfs4(lab, share)
    for holder, rival in [(mount, other), (other, mount)]:
        with open_file(holder / "f") as file:
            take(file, LOCK_EX)
            assert not is_free(rival / "f", take)
            take(file, fcntl.LOCK_UN)
        assert is_free(rival / "f", take)


def test_a_lock_and_an_unlock_are_one_call_each(mount, link):
    with open_file(mount / "f", "wb") as file, link.counting() as calls:
        for _ in range(10):
            fcntl.lockf(file, LOCK_EX)
            fcntl.lockf(file, fcntl.LOCK_UN)
    assert calls["LOCK"] == calls["LOCKU"] == 10 and calls.total == 20, calls


@pytest.mark.parametrize("take", [fcntl.lockf, fcntl.flock])
@pytest.mark.parametrize("why", ["not registered", "behind a firewall"])
def test_without_a_lock_service_a_lock_is_refused_with_the_remedy(lab, share, scripted, take, why):
    if why == "not registered":
        mount = lab.mount(scripted.source, "vers=3")
    else:
        mount = share.mount(link=share.new_link(ports=[PORTMAP_PORT, MOUNT_PORT, NFS_PORT]))
    with open_file(mount / "f", "wb") as file:
        for _ in range(2):
            assert error_of(take, file, LOCK_EX) == errno.ENOLCK
        take(file, fcntl.LOCK_UN)
        file.write(b"still usable")
    assert mount.log().count("lock service") == 1 and "nolock" in mount.log()


@pytest.mark.parametrize("again", ["nfs3", "nfs4"])
def test_the_next_mount_frees_a_killed_daemons_locks_and_no_others(lab, share, mount, again):
    names = make_files(share, 30)
    living = share.mount()
    with open_file(living / "kept", "wb") as kept:
        fcntl.lockf(kept, LOCK_EX)
        die_holding_locks(mount, names)
        assert not is_free(living / names[0])
        assert len(journals(lab)) == 2

        successor = share.mount() if again == "nfs3" else over_nfs4(lab, share)
        assert len(journals(lab)) == 1
        assert all(is_free(successor / name) for name in names)
        assert not is_free(successor / "kept")


def test_an_ordinary_users_daemon_leaves_no_lock_either(lab, share):
    (share / "f").touch()
    os.chown(share / "f", ALICE.uid, ALICE.gid)
    mount, watcher = share.mount(user=ALICE), share.second_mount()

    def hold():
        with descriptor_of(mount / "f") as descriptor:
            fcntl.lockf(descriptor, LOCK_EX)
            signal.pause()

    holder = Background(hold, user=ALICE)
    wait_until(lambda: share.link.calls("LOCK") and not is_free(watcher / "f"))
    mount.kill()
    holder.kill()
    assert not is_free(watcher / "f")
    share.mount(user=ALICE)
    assert is_free(watcher / "f")


def test_a_lock_is_on_record_before_it_is_asked_for(lab, share, mount, link):
    """The daemon dies without ever hearing that it has the lock."""
    (share / "f").touch()
    watcher = share.second_mount()
    with link.hold_reply("LOCK") as held:
        locker = Background(lambda: error_of(fcntl.lockf, os.open(mount / "f", os.O_RDWR), LOCK_EX))
        held.wait()
        mount.kill()
    assert locker.result() and not is_free(watcher / "f")
    share.mount()
    assert is_free(watcher / "f")


def test_the_journal_stays_small_and_goes_with_a_clean_end(lab, share, mount):
    names = make_files(share, 1100)
    with open_file(mount / "held", "wb") as held:
        fcntl.lockf(held, LOCK_EX)
        for name in names:
            with open_file(mount / name) as file:
                fcntl.lockf(file, LOCK_EX)
        (journal,) = journals(lab)
        assert journal.stat().st_size <= 1024 + 256 * 1030
    assert mount.unmount() == 0
    assert journals(lab) == []


def test_locks_work_where_no_journal_can_be_kept(lab, share):
    (lab.state / "briskfs").mkdir()
    os.chown(lab.state / "briskfs", ALICE.uid, ALICE.gid)
    mount = share.mount()
    with open_file(mount / "f", "wb") as file:
        fcntl.lockf(file, LOCK_EX)
        assert not is_free(share.second_mount() / "f")
    assert "cannot keep a record of locks" in mount.log() and journals(lab) == []


@pytest.mark.slow
@pytest.mark.own_server()
def test_a_shared_lock_is_not_mistaken_for_anothers_after_a_reboot(share, mount, link):
    if not hasattr(share.server, "reboot"):
        pytest.skip("this server shares its machine with others")
    (share / "f").write_text("mine")
    with open_file(mount / "f") as file, link.counting() as calls:
        fcntl.lockf(file, LOCK_SH)
        wait_for_boot_number(link)
        link.refuse()
        link.cut()
        share.server.reboot()
        with open_file(share.second_mount() / "f") as theirs:
            fcntl.lockf(theirs, LOCK_SH)
            link.accept()
            assert_lock_is_lost(mount, file)
    assert calls["LOCK"] == 1


@pytest.fixture
def server(scripted):
    """Its lock service grants everything, unless it is scripted."""
    scripted.programs.add((NLM, 4))
    scripted.add("f", b"mine")
    return scripted


def answer(*status):
    return lambda call: opaque(b"") + words(*status)


granted, grace, denial = answer(GRANTED), answer(GRACE), answer(DENIED, 1, 0, 0, 0, 0, 0, 0)


def first_journal(server, slots, version=1):
    """Written as docs/locks.md describes version 1, which every later release must read."""
    header = b"briskfs lock journal" + words(version) + opaque(b"old name")
    header += opaque(server.address.encode()) + opaque(b"our old name")
    return header.ljust(1024, b"\0") + b"".join(slot.ljust(256, b"\0") for slot in slots)


def leave_journal(lab, contents):
    (lab.state / "briskfs").mkdir(mode=0o700, exist_ok=True)
    (lab.state / "briskfs/locks-abcdef").write_bytes(contents)


SLOT = opaque(b"a handle") + words(0x40000005, 1000, 100, 2, 7, 8)


def test_a_journal_of_version_1_is_understood(lab, server):
    torn = words(0xFFFFFFFF)
    leave_journal(lab, first_journal(server, [b"", SLOT, torn]) + b"a tail")
    lab.mount(server.source, "vers=3")
    (unlock,) = [call for call in server.calls if call.program == NLM]
    assert (unlock.procedure, unlock.uid, unlock.gid, unlock.groups) == (
        "UNLOCK",
        1000,
        100,
        (7, 8),
    )
    assert unlock.arguments.handle == b"a handle" and unlock.arguments.svid == 0x40000005
    assert (unlock.arguments.offset, unlock.arguments.length) == (0, 0)
    assert unlock.arguments.caller == b"our old name"
    assert journals(lab) == []


@pytest.mark.parametrize("kind", ["later version", "other server", "rubbish", "empty", "refused"])
def test_a_journal_that_cannot_be_settled_stays(lab, server, kind):
    contents = {
        "later version": first_journal(server, [SLOT], version=2),
        "other server": first_journal(server, [SLOT]).replace(b"127.2", b"127.3"),
        "rubbish": os.urandom(3000),
        "empty": b"",
        "refused": first_journal(server, [SLOT]),
    }[kind]
    server.script("UNLOCK", answer(GRACE))
    leave_journal(lab, contents)
    mount = lab.mount(server.source, "vers=3")
    assert len(server.seen("UNLOCK")) == (kind == "refused")
    assert [journal.read_bytes() for journal in journals(lab)] == [contents]
    assert ("locks-abcdef" in mount.log()) == (kind in ("later version", "refused"))


def test_no_two_owners_on_this_machine_share_a_number(lab, server):
    with contextlib.ExitStack() as stack:
        for contained in (False, True, True):
            mount = lab.mount(server.source, "vers=3", contained=contained)
            for name in "ffg":  # two handles may be one file's
                fcntl.flock(stack.enter_context(open_file(mount / name, "a+b")), LOCK_SH)
    numbers = {call.arguments.svid for call in server.seen("LOCK")}
    assert len(numbers) == 9 and min(numbers) >= 1 << 30
    assert {call.arguments.state for call in server.seen("LOCK")} == {0}


@pytest.mark.parametrize("reply", [answer(NO_LOCKS), answer(FAILED), answer(), answer(77)])
def test_a_lock_that_the_server_fails_is_not_granted(lab, server, reply):
    mount = lab.mount(server.source, "vers=3")
    server.script("LOCK", reply, times=1)
    with open_file(mount / "f") as file:
        assert error_of(fcntl.lockf, file, LOCK_EX) == errno.ENOLCK
        fcntl.lockf(file, LOCK_EX)
    assert "refused a lock call" in mount.log()


def test_a_signal_ends_a_wait_for_the_grace_period(lab, server):
    def interrupted():
        signal.signal(signal.SIGUSR1, signal.default_int_handler)
        with open_file(mount / "f") as file, contextlib.suppress(KeyboardInterrupt):
            fcntl.lockf(file, LOCK_EX)
            return False
        return True

    mount = lab.mount(server.source, "vers=3")
    server.script("LOCK", answer(GRACE))
    waiter = Background(interrupted)
    wait_until(lambda: len(server.seen("LOCK")) > 2)
    os.kill(waiter.pid, signal.SIGUSR1)
    assert waiter.result()


def test_a_new_connection_carries_no_write_until_the_lock_service_has_answered(lab, server):
    """It may lead to a restarted server, while the old one to the lock service looks alive."""
    mount = lab.mount(server.source, "vers=3,soft,timeo=5,retrans=0")
    with open_file(mount / "f") as file:
        fcntl.lockf(file, LOCK_EX)
        server.script("TEST", lambda call: SILENCE)
        with fails_with(errno.EIO):
            file.write(b"late")
            os.fsync(file.fileno())
        assert server.seen("WRITE") == []
        svid = server.seen("LOCK")[0].arguments.svid
        server.stop_script("TEST")
        server.script("TEST", lambda call: None if call.arguments.svid == svid else denial(call))
        wait_until(lambda: len(server.seen("LOCK")) > 1, "the check of the lock")
        file.write(b"more")
    assert "lost" not in mount.log()


def test_a_reclaim_that_is_refused_loses_that_owners_lock_alone(lab, server):
    mount = lab.mount(server.source, "vers=3")
    with open_file(mount / "f") as loser, open_file(mount / "f") as keeper:
        for start, file in enumerate([loser, keeper]):
            lock_byte_as_another_process(file, start)
        server.script("TEST", answer(GRACE))
        server.script("LOCK", lambda call: answer(1 - call.arguments.offset)(call))
        server.close()
        server.start()
        mount.wait_for_log("lock.*lost")
        keeper.write(b"kept")
        os.fsync(keeper.fileno())
        assert [call.arguments.reclaim for call in server.seen("LOCK")] == [0, 0, 1, 1]
        assert_lock_is_lost(mount, loser)
        with contextlib.suppress(OSError):
            keeper.close()
    assert server.find("f").data == b"kept"


def test_a_rival_that_lets_go_during_the_check_is_not_taken_for_us(lab, server):
    mount = lab.mount(server.source, "vers=3")
    with open_file(mount / "f") as file:
        fcntl.lockf(file, LOCK_EX)
        svid = server.seen("LOCK")[0].arguments.svid
        rival = iter([denial])
        server.script(
            "TEST", lambda call: None if call.arguments.svid == svid else next(rival, granted)(call)
        )
        server.close()
        server.start()
        mount.wait_for_log("lock.*lost")
        assert_lock_is_lost(mount, file)
    assert len(server.seen("LOCK")) == 1 and server.find("f").data == b"mine"


def test_a_grace_period_is_noticed_although_no_connection_breaks(lab, server):
    def reclaims():
        return [call for call in server.seen("LOCK") if call.arguments.reclaim]

    mount = lab.mount(server.source, "vers=3")
    with open_file(mount / "f") as file:
        fcntl.lockf(file, LOCK_EX)
        server.script("TEST", answer(GRACE))
        wait_until(reclaims, "the reclaim")
        file.write(b"more")
    assert len(reclaims()) == 1 and "lost" not in mount.log()


@pytest.mark.slow
def test_a_silent_lock_service_is_dialled_again_within_a_grace_period(lab, server):
    mount = lab.mount(server.source, "vers=3")
    with open_file(mount / "f") as file:
        fcntl.lockf(file, LOCK_EX)
        server.go_deaf()
        server.script("TEST", grace)
        wait_until(lambda: len(server.seen("LOCK")) == 2, "the reclaim", timeout=45)
    assert "lost" not in mount.log()


def test_a_downgrade_whose_reply_is_lost_keeps_the_lock(share, mount, link):
    def downgrade():
        with open_file(mount / "f") as file:
            fcntl.lockf(file, LOCK_EX)
            wait_until(boot_is_known.is_set)
            fcntl.lockf(file, LOCK_SH)
            return file.read()

    (share / "f").write_text("mine")
    boot_is_known = multiprocessing.Event()
    with open_file(share.second_mount() / "f") as theirs:
        with link.hold_reply("LOCK", skip=1) as held:
            worker = Background(downgrade)
            wait_for_boot_number(link)
            boot_is_known.set()
            held.wait()
            fcntl.lockf(theirs, LOCK_SH | fcntl.LOCK_NB)
            link.cut()
        assert worker.result() == b"mine"


def test_a_downgrade_that_is_refused_leaves_the_exclusive_lock(lab, server):
    mount = lab.mount(server.source, "vers=3")
    with open_file(mount / "f") as file:
        fcntl.lockf(file, LOCK_EX)
        server.script("LOCK", answer(NO_LOCKS), times=1)
        assert error_of(fcntl.lockf, file, LOCK_SH) == errno.ENOLCK
        server.script("TEST", grace)
        server.close()
        server.start()
        wait_until(lambda: len(server.seen("LOCK")) == 3, "the reclaim")
        file.write(b"more")
    assert server.seen("LOCK")[2].arguments.exclusive and "lost" not in mount.log()


def test_a_lock_that_outlasts_a_grace_period_survives_a_late_reclaim(lab, server):
    def test(call):
        if len(server.seen("LOCK")) == 1:
            return grace(call)
        return None if call.arguments.svid == svid else denial(call)

    mount = lab.mount(server.source, "vers=3")
    with open_file(mount / "f") as file:
        fcntl.lockf(file, LOCK_EX)
        svid = server.seen("LOCK")[0].arguments.svid
        server.script("LOCK", grace, times=1)
        server.script("TEST", test)
        wait_until(lambda: len(server.seen("LOCK")) == 3, "the check of the lock")
        file.write(b"more")
    assert "lost" not in mount.log()
