"""Cuts, stalls, lost replies and restarts, on every NFS version, against a real server."""

import contextlib
import errno
import os
import signal
import socket
import stat
import subprocess
import time

import pytest

from lab import ALICE, Background, MountError, listing, make_files, run, wait_until

pytestmark = pytest.mark.backends("nfs")
DATA = os.urandom(600_000)
DOWN, UP = "is not responding", "is responding again"


def outcome(function, *arguments):
    """0, or the errno."""
    try:
        function(*arguments)
    except OSError as error:
        return error.errno
    return 0


def create(path, flags=0, mode=0o644):
    descriptor = os.open(path, os.O_CREAT | os.O_WRONLY | flags, mode)
    os.write(descriptor, b"ours")
    os.close(descriptor)


def replace(path, contents):
    path.with_name("replacement").write_bytes(contents)
    path.with_name("replacement").rename(path)


def interrupted(link, selector, ran, meanwhile, function, *arguments, **which):
    """Cuts the link at one call, before or after it `ran`, and lets a second client act."""
    with (link.hold_reply if ran else link.hold_call)(selector, **which) as held:
        caller = Background(outcome, function, *arguments)
        held.wait()
        meanwhile()
        link.cut()
    return caller.result()


def nothing():
    pass


either_side = pytest.mark.parametrize("ran", [False, True], ids=["call lost", "reply lost"])


@either_side
def test_each_change_succeeds_once_across_a_cut(share, mount, link, ran):
    def cut_at(selector, function, *arguments):
        assert interrupted(link, selector, ran, nothing, function, *arguments) == 0, selector

    (share / "d").mkdir()
    cut_at("creation", create, mount / "plain")
    cut_at("creation", create, mount / "exclusive", os.O_EXCL, 0o640)
    cut_at("link", os.link, mount / "plain", mount / "linked")
    cut_at("rename", os.rename, mount / "linked", mount / "renamed")
    cut_at("removal", os.unlink, mount / "plain")
    cut_at("removal", os.rmdir, mount / "d")
    cut_at("setattr", os.truncate, mount / "renamed", 2)
    assert sorted(os.listdir(share)) == sorted(os.listdir(mount)) == ["exclusive", "renamed"]
    assert (share / "renamed").read_bytes() == b"ou"
    made = os.stat(share / "exclusive")
    assert stat.S_IMODE(made.st_mode) == 0o640 and abs(made.st_atime - time.time()) < 3600


def test_a_read_only_file_can_be_created_and_written_across_a_cut(share, link):
    share.path.chmod(0o777)
    mount = share.mount()
    lost = link.drop_reply("creation", cut=True)
    Background(create, mount / "f", 0, 0o444, user=ALICE).result()
    assert lost.caught == 1 and (share / "f").read_bytes() == b"ours"


@either_side
def test_a_resent_removal_spares_a_new_file(share, mount, link, ran):
    (share / "f").write_bytes(b"old")
    interrupted(link, "removal", ran, lambda: replace(share / "f", b"new"), os.unlink, mount / "f")
    assert (share / "f").read_bytes() == b"new"
    assert os.listdir(mount) == ["f"]


def test_a_resent_rmdir_spares_a_new_directory(share, mount, link):
    (share / "d").mkdir()
    interrupted(link, "removal", True, (share / "d").mkdir, os.rmdir, mount / "d")
    assert (share / "d").is_dir()


def test_a_resent_rename_moves_no_second_file(share, mount, link):
    (share / "a").write_bytes(b"first")
    again = lambda: replace(share / "a", b"second")  # noqa: E731
    assert interrupted(link, "rename", True, again, os.rename, mount / "a", mount / "b") == 0
    assert ((share / "a").read_bytes(), (share / "b").read_bytes()) == (b"second", b"first")


def test_a_resent_rename_of_an_unidentified_file_moves_no_second_one(share, link):
    mount = share.mount("nordirplus,actimeo=60")
    (share / "a").touch()
    os.stat(mount / "a")
    replace(share / "a", b"first")
    # A listing without handles shows that `a` is another file, once the kernel has looked it up.
    with link.hold_reply("rename") as renamed:
        with link.hold_reply("listing") as page:
            lister = Background(os.listdir, mount)
            page.wait()
            lister.kill()
            with link.hold_call("lookup", name="b") as target:
                caller = Background(os.rename, mount / "a", mount / "b")
                target.wait()
                page.release()
                wait_until(lambda: link.calls("listing")[0].answered, "the listing")
                os.statvfs(mount)
        renamed.wait()
        replace(share / "a", b"second")
        link.cut()
    caller.result()
    assert ((share / "a").read_bytes(), (share / "b").read_bytes()) == (b"second", b"first")


def test_a_rename_that_another_client_won_fails(share, mount, link):
    def claim():
        os.rename(share / "job", share / "theirs")

    (share / "job").touch()
    error = interrupted(link, "rename", False, claim, os.rename, mount / "job", mount / "ours")
    assert error == errno.ENOENT and os.listdir(share) == ["theirs"]


@pytest.mark.parametrize(
    "lock",
    [os.mkdir, os.mkfifo, lambda path: os.symlink("x", path), lambda path: create(path, os.O_EXCL)],
    ids=["mkdir", "mknod", "symlink", "exclusive"],
)
def test_a_lock_never_has_two_owners(share, mount, link, lock):
    error = interrupted(link, "creation", False, lambda: lock(share / "l"), lock, mount / "l")
    assert error == errno.EEXIST


def test_a_resent_link_does_not_claim_another_file(share, mount, link):
    (share / "a").touch()
    error = interrupted(link, "link", False, (share / "b").touch, os.link, mount / "a", mount / "b")
    assert error == errno.EEXIST


def test_a_resent_truncation_spares_what_was_written_since(share, mount, link):
    def append():
        with open(share / "log", "ab") as log:
            log.write(b"new line")

    (share / "log").write_bytes(b"old")
    interrupted(link, "setattr", True, append, os.truncate, mount / "log", 0)
    assert (share / "log").read_bytes() == b"new line"


@pytest.mark.parametrize("fault", ["drop_call", "drop_reply"])
def test_a_call_lost_on_a_live_connection_is_sent_again(share, link, fault):
    (share / "f").touch()
    mount = share.mount("timeo=2")
    lost = getattr(link, fault)("removal")
    os.unlink(mount / "f")
    assert lost.caught == 1 and os.listdir(share) == []


@either_side
def test_a_listing_survives_a_cut(share, mount, link, ran):
    names = make_files(share / "d", 4000, prefix="n" * 240)  # more than one reply holds
    cut = (link.drop_reply if ran else link.drop_call)("listing", cut=True, skip=1)
    assert sorted(listing(mount / "d")) == names
    assert cut.caught == 1


def test_one_lost_reply_in_a_bulk_delete_is_made_up_for(share, link):
    make_files(share / "d", 300)
    mount = share.mount("timeo=3")
    lost = link.drop_reply("removal", skip=50)
    run("rm", "-r", mount / "d")
    assert lost.caught == 1 and os.listdir(share) == []


def test_a_bulk_delete_survives_cuts(share, mount, link):
    make_files(share / "d", 600)
    link.set_round_trip(ms=2)
    cuts = [link.drop_reply("removal", cut=True, skip=skip) for skip in (5, 100, 300)]
    run("rm", "-r", mount / "d")
    assert os.listdir(share) == [] and all(cut.caught for cut in cuts)


@pytest.mark.parametrize("selector", ["write", "commit", "read"])
def test_file_data_survives_a_cut(share, link, selector):
    (share / "old").write_bytes(DATA)
    mount = share.mount("rsize=65536,wsize=65536")
    cut = link.drop_reply(selector, cut=True, skip=0 if selector == "commit" else 3)
    (mount / "new").write_bytes((mount / "old").read_bytes())
    assert cut.caught == 1 and (share / "new").read_bytes() == DATA


def copy_list_and_delete(top, names):
    assert sorted(listing(top / "d")) == names
    (top / "new").write_bytes(DATA)
    run("rm", "-r", top / "d")


@pytest.mark.own_server
@pytest.mark.parametrize("selector", ["listing", "commit", "removal"])
def test_work_resumes_after_a_restart(share, mount, link, selector):
    names = make_files(share / "d", 100)
    with link.hold_call(selector, skip=40 if selector == "removal" else 0) as held:
        worker = Background(copy_list_and_delete, mount.path, names)
        held.wait()
        share.server.restart()
        link.cut()
    worker.result()
    assert os.listdir(share) == ["new"] and (share / "new").read_bytes() == DATA


def test_an_outage_is_logged_once_each_way(share, mount, link):
    names = make_files(share / "d", 50)
    link.refuse()
    link.cut()
    workers = [Background(copy_list_and_delete, mount.path, names), Background(os.statvfs, mount)]
    mount.wait_for_log(DOWN)
    assert not workers[0].done(within=0.3)
    link.accept()
    for worker in workers:
        worker.result()
    assert (mount.log().count(DOWN), mount.log().count(UP)) == (1, 1)


def test_reconnects_back_off(share, mount, link):
    cuts = link.drop_call("creation", cut=True, count=None)
    began = time.monotonic()
    caller = Background(os.mkdir, mount / "d")
    cuts.wait(6)
    # Load can only make this longer.
    assert time.monotonic() - began > 0.5
    cuts.release()
    caller.result()


def test_a_stall_is_logged_and_waited_out_without_second_copies(share, link):
    (share / "f").touch()
    mount = share.mount("timeo=7,retrans=600")
    os.stat(mount / "f")
    connections = link.traffic().connections
    with link.stalled():
        caller = Background(os.unlink, mount / "f")
        mount.wait_for_log(DOWN)
    caller.result()
    assert link.counts()["removal"] == 1 and link.traffic().connections == connections
    assert (mount.log().count(DOWN), mount.log().count(UP)) == (1, 1)


def test_a_connection_that_stays_silent_is_replaced(share, link):
    mount = share.mount("timeo=1,retrans=1")
    (share / "f").touch()
    os.stat(mount / "f")
    connections = link.traffic().connections
    with link.stalled():
        caller = Background(os.unlink, mount / "f")
        wait_until(lambda: link.traffic().connections > connections + 1, "a new connection")
    caller.result()
    assert os.listdir(share) == []


@pytest.mark.slow
def test_a_short_timeo_resends_no_deletes_while_replies_flow(share, link):
    names = make_files(share / "d", 200)
    mount = share.mount("timeo=14")
    assert sorted(listing(mount / "d")) == names
    link.set_round_trip(ms=10)
    link.set_bandwidth(mbit=0.1)
    run("rm", "-r", mount / "d")
    # The RMDIR may have come too soon, and is then sent again.
    assert sorted(call.name for call in link.calls("removal") if call.name != "d") == names


def test_a_dropped_idle_connection_is_no_trouble(share, mount, link):
    (mount / "before").mkdir()
    link.cut()
    # The daemon answers this after it has seen its connections end.
    run(share.lab.briskctl, "status", mount.path)
    (mount / "after").mkdir()
    assert (share / "after").is_dir() and DOWN not in mount.log()


@pytest.mark.parametrize("option, error", [("soft", errno.EIO), ("softerr", errno.ETIMEDOUT)])
@pytest.mark.parametrize("fault", ["stall", "refuse", "ignore"])
def test_a_soft_mount_gives_up_and_recovers(share, link, option, error, fault):
    mount = share.mount(f"{option},timeo=3,retrans=1")
    if fault == "ignore":
        link.drop_call("creation", count=None)
    elif fault == "stall":
        link.stall()
    else:
        link.refuse()
        link.cut()
    assert outcome(os.mkdir, mount / "during") == error
    link.heal()
    wait_until(lambda: mount.log().count(UP) == mount.log().count(DOWN), "the server to be back")
    assert os.statvfs(mount).f_blocks > 0


def test_a_soft_removal_ends_although_its_checks_are_answered(share, link):
    (share / "f").touch()
    mount = share.mount("soft,timeo=3,retrans=1")
    with link.drop_call("removal", count=None):
        assert outcome(os.unlink, mount / "f") == errno.EIO
    assert os.listdir(share) == ["f"]


def test_a_soft_mount_reports_the_data_that_it_could_not_write(share, link):
    mount = share.mount("soft,timeo=3,retrans=1")
    descriptor = os.open(mount / "f", os.O_CREAT | os.O_WRONLY)
    with link.drop_call("write", count=None):
        os.write(descriptor, b"data")
        assert outcome(os.close, descriptor) == errno.EIO


@pytest.mark.parametrize(
    "selector, command",
    [
        ("listing", "ls d"),
        ("lookup", "stat d/f"),
        ("removal", "rm d/f"),
        ("creation", "mkdir new"),
        ("read", "cat d/f"),
        ("write", "cp /etc/passwd new"),
    ],
)
def test_a_command_that_waits_for_the_server_can_be_killed(share, mount, link, selector, command):
    (share / "d").mkdir()
    (share / "d/f").write_bytes(b"contents")
    with link.hold_call(selector, count=None) as held:
        process = subprocess.Popen(command.split(), cwd=mount, stdout=subprocess.DEVNULL)
        held.wait()
        process.kill()
        wait_until(lambda: process.poll() is not None, "the command to die")
    assert process.returncode == -signal.SIGKILL


def test_small_calls_share_no_connection_with_listings_or_data(share, mount, link):
    make_files(share / "d", 3)
    os.listdir(mount / "d")
    (mount / "f").write_bytes(DATA)
    used = {kind: {c.connection for c in link.calls(kind)} for kind in ("listing", "write")}
    small = {call.connection for call in link.calls("lookup") + link.calls("creation")}
    assert used["listing"] and used["write"] and small
    assert not small & (used["listing"] | used["write"])


def test_a_server_is_reached_over_ipv6(share):
    (share / "f").touch()
    assert os.listdir(share.mount(link=share.new_link(address="::1"))) == ["f"]


def complaint_of(mount, *arguments, **keywords):
    with pytest.raises(MountError) as failure:
        mount(*arguments, **keywords)
    assert failure.value.status != 0 and failure.value.log.count("\n") == 1
    return failure.value.log


def test_an_unreachable_server_is_named(share, link):
    link.refuse()
    complaint = complaint_of(share.mount, "retry=0")
    assert link.address in complaint and "Connection refused; check" in complaint


def test_an_unknown_host_is_named(lab, share):
    complaint = complaint_of(lab.mount, "no-such-host.invalid:/x", f"{share.options},retry=0")
    assert "cannot resolve host no-such-host.invalid" in complaint


def test_a_missing_export_is_named(lab, share, link):
    assert "/not/exported" in complaint_of(
        lab.mount, f"{link.address}:/not/exported", share.options
    )


def test_resvport_needs_privilege(share):
    assert "mount as root" in complaint_of(share.mount, "resvport", user=ALICE)


@pytest.mark.export("privileged")
def test_an_ordinary_user_is_told_that_the_export_demands_a_privileged_port(share):
    complaint = complaint_of(share.mount, user=ALICE)
    assert "privileged port" in complaint and "insecure" in complaint
    assert os.listdir(share.mount()) == []


@pytest.mark.export("privileged")
def test_a_mount_from_a_privileged_port_waits_for_another(share, mount):
    def write():
        for each in taken:
            each.close()  # this process's copies
        create(mount / "f")

    with contextlib.ExitStack() as stack:
        taken = []
        for port in range(512, 1024):
            with contextlib.suppress(OSError):
                taken.append(stack.enter_context(socket.create_server(("", port))))
        writer = Background(write)  # file data opens a connection of its own
        wait_until(lambda: writer.done() or DOWN in mount.log(), "the outcome")
    writer.result()
    assert (share / "f").read_bytes() == b"ours" and "noresvport" in mount.log()
