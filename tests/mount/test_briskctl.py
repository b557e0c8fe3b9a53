"""briskctl's status, sync, refresh and metrics, on real mounts."""

import errno
import json
import os
import pty
import re
import signal
import subprocess

import pytest

from lab import ALICE, Background, listing, make_files, namespaces, run, wait_until
from lab.control import briskctl, fail_late, leave_backlog, parse_metrics, status

ODD_NAME = os.fsdecode(b'a\n\x1b[2J"\\ \xff\xc2\x9b\xc3\xa9\xf0\x9f\x98\x80')


def test_status_shows_what_the_mount_has_done(lab, share):
    make_files(share / "d", 40)
    mount = share.mount()
    run("ls", "-l", mount / "d")
    assert status(lab, mount)["cache"]["entries"] >= 40
    run("rm", "-r", mount / "d")

    found = status(lab, mount)
    assert (found["mountpoint"], found["source"]) == (str(mount), mount.source)
    assert (found["state"], found["healthy"], found["daemon"]["pid"]) == ("ok", True, mount.pid)
    assert found["server"]["protocol"] == share.backend
    assert found["server"]["round_trip_seconds"] > 0
    assert found["listings"]["fetches"] >= 1 and found["cache"]["hits"] > 0
    assert (found["deletes"]["total"], found["deletes"]["backlog"]) == (41, 0)
    text = briskctl(lab, "status", mount).stdout
    assert text.startswith(f"{mount} from {mount.source}: ok\n") and "41 in all" in text


def test_status_shows_the_options_in_effect_as_a_mount_would_take_them(lab, share):
    asked = "softerr,timeo=70,rsize=70000,acregmax=0,nolock,cache_size=2048K,permissions=server"
    mount = share.mount(asked)
    shown = status(lab, mount)["options"]
    expected = {"acregmin=0", "acdirmax=60", "prefetch=off", "delete=sync", "local_lock=all"}
    expected |= {"cache_size=2M", "permissions=server", "max_inflight=1024"}
    if share.backend == "local":
        assert "vers=" not in shown and "timeo=" not in shown
    else:
        expected |= {f"vers={share.backend[3:]}", "softerr", "timeo=70", "rsize=69632"}
    assert expected <= set(shown.split(","))
    assert f"  options   {shown}\n" in briskctl(lab, "status", mount).stdout
    assert status(lab, share.second_mount(shown))["options"] == shown


@pytest.mark.backends("nfs3")
def test_status_shows_no_round_trip_until_it_has_one(lab, mount):
    assert "round trip" not in briskctl(lab, "status", mount).stdout
    assert not (mount / "missing").exists()
    assert "round trip" in briskctl(lab, "status", mount).stdout


def unmounted(lab, **settings):
    printed = briskctl(lab, "status", "--json", **settings).stdout
    return json.loads(printed).get("unmounted", [])


@pytest.mark.backends("nfs3")
def test_a_daemon_is_listed_until_it_has_finished_its_deletes(lab, share, mount):
    with leave_backlog(share, mount):
        assert unmounted(lab) == []
        namespaces.unmount(mount.path)
        mount.wait_for_log("finishing the work")
        # The new mount usually gets the old one's device number.
        again = share.mount(at=mount.path)
        (found,) = unmounted(lab)
        text = briskctl(lab, "status").stdout
        assert status(lab, again)["daemon"]["pid"] == again.pid
        assert unmounted(lab, user=ALICE, check=False) == []
    assert (found["daemon"]["pid"], found["deletes"]["backlog"]) == (mount.pid, 1)
    assert f"{mount} from {mount.source}: not mounted here" in text and "1 deletes pending" in text
    assert mount.wait() == 0 and unmounted(lab) == [] and listing(share / "d") == []


@pytest.mark.backends("local", "nfs4.2")
def test_a_daemon_is_listed_while_it_serves_a_file_after_a_lazy_unmount(lab, share, mount):
    with open(mount / "f", "w") as file:
        namespaces.unmount(mount.path, namespaces.MNT_DETACH)
        (found,) = unmounted(lab)
        file.write("late")
    assert (found["daemon"]["mountpoint"], found["files"]["open"]) == (str(mount), 1)
    assert mount.wait() == 0 and (share / "f").read_text() == "late"


@pytest.mark.backends("local")
def test_it_finds_the_mount_from_any_path(lab, share):
    (share / "a/b").mkdir(parents=True)
    mount, other, outside = share.mount(), share.second_mount(), lab.directory()
    (outside / "link").symlink_to(mount / "a")
    (outside / "bound").mkdir()
    namespaces.mount(mount / "a", outside / "bound", flags=namespaces.MS_BIND)
    for path in (f"{mount}//a/./b/", f"{other}/../{mount.path.name}", "link/b", "bound/b"):
        assert status(lab, path, cwd=outside)["daemon"]["pid"] == mount.pid
    assert status(lab, ".", cwd=mount / "a/b")["daemon"]["pid"] == mount.pid
    everything = json.loads(briskctl(lab, "status", "--json").stdout)["mounts"]
    assert [each["daemon"]["pid"] for each in everything] == [mount.pid, other.pid]
    namespaces.unmount(outside / "bound")


@pytest.mark.backends("local")
def test_a_covered_mount_is_not_the_one_that_holds_a_path(lab, share):
    parent = lab.directory()
    (parent / "m").mkdir()
    mount = share.mount(at=parent / "m")
    namespaces.mount_tmpfs(parent)
    (parent / "m").mkdir()
    result = briskctl(lab, "status", mount, check=False)
    namespaces.unmount(parent)
    assert result.returncode == 2 and "not in a briskfs mount" in result.stderr


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ([], "give a command"),
        (["stats"], "unknown command 'stats'"),
        (["status", "/", "/"], "at most one path"),
        (["status", "--yaml"], "unknown option '--yaml'"),
        (["sync", "--timeout"], "missing value"),
        (["sync", "--timeout=nan"], "bad timeout"),
        (["sync", "--timeout=1m"], "bad timeout"),
        (["sync", "--serving"], "only with status"),
        (["status", "-n1"], "only with top"),
        (["top", "-i0"], "bad interval"),
        (["top", "--count=-1"], "bad count"),
        (["top"], "no briskfs mounts"),
        (["status", "/"], "not in a briskfs mount"),
        (["refresh", ""], "No such file"),
        (["sync", "/no\nwhere"], "/no\\x0awhere: No such file"),
    ],
)
def test_bad_usage_gets_one_line(lab, arguments, complaint):
    result = briskctl(lab, *arguments, check=False)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert complaint in result.stderr


def test_no_mounts_is_not_an_error(lab):
    assert json.loads(briskctl(lab, "status", "--json").stdout) == {"mounts": []}
    assert briskctl(lab, "sync").stderr == ""
    assert parse_metrics(briskctl(lab, "metrics").stdout) == {}


@pytest.mark.backends("nfs")
@pytest.mark.parametrize("hangs", [True, False])
def test_it_answers_while_the_server_does_not(lab, share, link, hangs):
    mount = share.mount("timeo=5")
    if hangs:
        link.stall()
    else:
        link.refuse()
        link.cut()
    with subprocess.Popen(["stat", mount / "uncached"], stderr=subprocess.DEVNULL):
        try:
            path = mount / "also/uncached"
            wait_until(lambda: status(lab, path)["state"] == "server-down", "the verdict")
            result = briskctl(lab, "status", path, check=False)
            serving = briskctl(lab, "status", "--serving", "--json", path, check=False)
            samples = parse_metrics(briskctl(lab, "metrics", path).stdout)
            # The kernel holds no name here, so nothing waits for the stat's lock.
            briskctl(lab, "refresh", mount)
        finally:
            link.heal()
    assert result.returncode == 1 and "NOT ANSWERING" in result.stdout
    assert serving.returncode == 1 and not json.loads(serving.stdout)["mounts"][0]["serving"]
    assert samples["briskfs_server_up", str(mount)] == 0
    wait_until(lambda: status(lab, mount)["healthy"], "the mount to recover")


@pytest.mark.backends("nfs")
@pytest.mark.parametrize("hangs", [True, False])
def test_an_idle_mount_is_unhealthy_at_the_first_asking(lab, mount, link, hangs):
    briskctl(lab, "status", mount)
    link.reset()
    if hangs:
        link.stall()
    else:
        link.refuse()
        link.cut()
    assert [status(lab, mount)["state"] for _ in range(3)] == ["server-down"] * 3
    assert link.counts()["getattr"] <= 1
    link.heal()
    wait_until(lambda: status(lab, mount)["healthy"], "the mount to recover")


@pytest.mark.backends("nfs")
def test_a_short_timeout_does_not_take_a_slow_server_for_a_dead_daemon(lab, mount, link):
    with link.hold_reply("getattr") as held:
        result = briskctl(lab, "status", "--json", "--timeout=2", mount)
        assert held.caught == 1 and json.loads(result.stdout)["mounts"][0]["state"] == "ok"
        assert mount.unmount() == 0


@pytest.mark.backends("nfs")
def test_a_mount_whose_directory_is_gone_from_the_server_is_unhealthy(lab, share):
    (share / "d").mkdir()
    mount = lab.mount(f"{share.source}/d", share.options)
    assert status(lab, mount)["healthy"]
    os.rmdir(share.mount() / "d")
    assert status(lab, mount)["state"] == "server-down"


def test_a_mount_whose_local_source_is_gone_is_unhealthy(lab):
    source = lab.directory() / "d"
    source.mkdir()
    mount = lab.mount(source)
    assert status(lab, mount)["healthy"]
    source.rmdir()
    assert status(lab, mount)["state"] == "server-down"


@pytest.mark.slow
@pytest.mark.backends("nfs3")
def test_a_lookup_that_hangs_widens_the_sync(lab, mount, link):
    with link.stalled():
        result = briskctl(lab, "sync", mount / "uncached/path")
    assert f"taking all of {mount}" in result.stderr


@pytest.mark.backends("local")
def test_a_stopped_or_dead_daemon_is_unhealthy(lab, share):
    mount, other = share.mount(), share.second_mount()
    briskctl(lab, "status")
    os.kill(mount.pid, signal.SIGSTOP)
    try:
        stopped = briskctl(lab, "status", "--json", "--timeout=0.3", mount / "x", check=False)
    finally:
        mount.kill()
    assert stopped.returncode == 1
    assert json.loads(stopped.stdout)["mounts"][0]["state"] == "unresponsive"

    dead = briskctl(lab, "status", "--json", check=False)
    assert dead.returncode == 1
    assert [each["state"] for each in json.loads(dead.stdout)["mounts"]] == ["dead", "ok"]
    assert [each["serving"] for each in json.loads(dead.stdout)["mounts"]] == [False, True]
    assert briskctl(lab, "status", "--serving", check=False).returncode == 1
    assert briskctl(lab, "sync", mount / "x", check=False).returncode == 1
    samples = parse_metrics(briskctl(lab, "metrics").stdout)
    assert [samples["briskfs_up", str(m), m.source] for m in (mount, other)] == [0, 1]


@pytest.mark.backends("nfs")
def test_sync_waits_for_the_backlog_and_shows_progress(lab, share, mount):
    held = leave_backlog(share, mount)
    assert status(lab, mount)["deletes"]["backlog"] == 1
    assert briskctl(lab, "sync", "--timeout=0.1", mount / "d", check=False).returncode == 3

    terminal, its_end = pty.openpty()
    with subprocess.Popen([lab.briskctl, "sync", mount / "d"], stderr=its_end) as sync:
        os.close(its_end)
        shown = os.read(terminal, 1000)
        waiting = sync.poll() is None
        held.release()
    os.close(terminal)
    assert shown.startswith(b"1 deletes pending") and waiting
    assert (sync.returncode, listing(share / "d")) == (0, [])


@pytest.mark.backends("nfs3")
def test_sync_waits_only_below_its_path_however_that_is_reached(lab, share, mount):
    (mount / "other").mkdir()
    (mount / "link").symlink_to("d")
    bound = lab.directory()
    with leave_backlog(share, mount):
        namespaces.mount(mount / "d", bound, flags=namespaces.MS_BIND)
        briskctl(lab, "sync", mount / "other")
        for path in (mount / "link", bound, mount / "d/gone"):
            assert briskctl(lab, "sync", "--timeout=0.1", path, check=False).returncode == 3
        namespaces.unmount(bound)


def test_a_late_failure_is_shown_until_sync_has_named_it(lab, share, mount):
    fail_late(lab, share, mount, "stuck")
    shown = briskctl(lab, "status", mount, check=False)
    assert shown.returncode == 1 and ": failed-deletes\n" in shown.stdout
    assert f"{mount}/d/stuck: Operation not permitted" in shown.stdout
    (found,) = json.loads(briskctl(lab, "status", "--serving", "--json").stdout)["mounts"]
    assert (found["state"], found["healthy"], found["serving"]) == ("failed-deletes", False, True)

    result = briskctl(lab, "sync", mount / "d", check=False)
    assert result.returncode == 1
    assert f"could not remove {mount}/d/stuck: Operation not permitted" in result.stderr
    briskctl(lab, "sync", mount)
    after = status(lab, mount)
    assert after["healthy"] and after["deletes"]["late_failures"] == 1
    assert [(each["path"], each["reported"]) for each in after["recent_failures"]] == [
        ("d/stuck", True)
    ]


@pytest.mark.backends("nfs3")
def test_a_sync_that_gave_up_swallows_no_failure(lab, share, mount):
    with leave_backlog(share, mount):
        share.make_undeletable("d/last")
        assert briskctl(lab, "sync", "--timeout=0.1", mount, check=False).returncode == 3
        status(lab, mount)  # by now the daemon has seen it hang up
    wait_until(lambda: status(lab, mount)["deletes"]["late_failures"], "the failure")
    assert "d/last" in briskctl(lab, "sync", mount, check=False).stderr


@pytest.mark.backends("local")
def test_names_stay_data(lab, share):
    point = lab.directory() / ODD_NAME
    point.mkdir()
    mount = share.mount(at=point)
    fail_late(lab, share, mount, ODD_NAME)
    printed = [briskctl(lab, *words, check=False) for words in (["status"], ["status", "--json"])]
    metrics = briskctl(lab, "metrics").stdout
    printed.append(briskctl(lab, "sync", "--json", mount / "d", check=False))

    for result in printed:
        assert re.fullmatch(r"[ -~\n]+", result.stdout + result.stderr)
    escaped = r'a\x0a\x1b[2J"\\ \xff\xc2\x9b\xc3\xa9\xf0\x9f\x98\x80'
    assert f"{point.parent}/{escaped}/d/{escaped}: " in printed[0].stdout
    assert parse_metrics(metrics)["briskfs_late_failures_total", f"{point.parent}/{escaped}"] == 1

    (found,), (synced,) = (json.loads(result.stdout)["mounts"] for result in printed[1:])
    assert bytes.fromhex(found["mountpoint_hex"]) == os.fsencode(point)
    assert "source_hex" not in found
    for (failure,) in (found["recent_failures"], synced["failures"]):
        assert bytes.fromhex(failure["path_hex"]) == os.fsencode(f"d/{ODD_NAME}")
        assert failure["path"] == os.fsencode(f"d/{ODD_NAME}").decode(errors="replace")
        assert failure["errno"] == errno.EPERM


def test_refresh_forgets_only_what_is_below_its_path(lab, share):
    inside, beside = f"{ODD_NAME}/deep/f", "beside"
    (share / inside).parent.mkdir(parents=True)
    for name in (inside, beside):
        (share / name).write_text("old")
    mount = share.mount("actimeo=600,nocto")

    def sizes():
        return [(mount / name).stat().st_size for name in (inside, beside)]

    assert (mount / inside).read_text() == "old" and sizes() == [3, 3]
    assert not (mount / ODD_NAME / "new").exists()
    for name in (inside, beside, f"{ODD_NAME}/new"):
        (share / name).write_text("longer")
    assert sizes() == [3, 3]

    briskctl(lab, "refresh", mount / ODD_NAME)
    assert sizes() == [6, 3]
    assert (mount / inside).read_text() == (mount / ODD_NAME / "new").read_text() == "longer"


def rewrite_keeping_times(path, text):
    times = path.stat()
    path.write_text(text)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def test_refresh_drops_the_kernels_pages_and_names(lab, share):
    for name in ("f", "gone"):
        (share / name).write_text("old")
    mount = share.mount("actimeo=600,nocto")
    assert (mount / "f").read_text() == (mount / "gone").read_text() == "old"
    rewrite_keeping_times(share / "f", "new")
    (share / "gone").unlink()
    assert (mount / "gone").exists()

    briskctl(lab, "refresh", mount)
    assert (mount / "f").read_text() == "new" and not (mount / "gone").exists()


@pytest.mark.backends("nfs3")
def test_refresh_does_not_succeed_while_the_kernel_still_believes_a_name(lab, share):
    """The kernel takes no news of a directory's names while a change there waits for the server."""
    (share / "old").touch()
    mount = share.mount("actimeo=600")
    assert (mount / "old").exists()
    held = share.link.hold_reply("creation")
    holds_the_directory = Background(os.mkdir, mount / "d")
    held.wait()
    (share / "old").rename(share / "new")

    result = briskctl(lab, "refresh", "--timeout", "0.5", mount, check=False)
    held.release()
    holds_the_directory.result()
    assert result.returncode == 3 and "carries on" in result.stderr
    wait_until(lambda: not (mount / "old").exists(), "the refresh to end")


@pytest.mark.backends("nfs3")
def test_a_held_directory_does_not_keep_refresh_from_pages(lab, share):
    names = make_files(share / "d", 20)
    (share / "f").write_text("old")
    mount = share.mount("actimeo=600,nocto")
    assert all((mount / "d" / name).exists() for name in names)
    with open(mount / "f", "rb") as file:
        assert os.pread(file.fileno(), 3, 0) == b"old"
        rewrite_keeping_times(share / "f", "new")
        with share.link.hold_reply("creation") as held:
            holds_the_directory = Background(os.mkdir, mount / "d/new")
            held.wait()
            refresh = Background(briskctl, lab, "refresh", mount)
            wait_until(lambda: os.pread(file.fileno(), 3, 0) == b"new", "the pages to go")
    holds_the_directory.result()
    refresh.result()


@pytest.mark.backends("local", "nfs3")
def test_metrics_count_operations(lab, mount):
    for number in range(7):
        (mount / f"d{number}").mkdir()
    (mount / "d0/f").touch()
    with pytest.raises(OSError):
        (mount / "d0").rmdir()

    samples = parse_metrics(briskctl(lab, "metrics").stdout)
    for family in ("briskfs_request", "briskfs_backend_operation"):
        key = (f"{family}_duration_seconds_bucket", str(mount), "mkdir")
        buckets = {float(each[3]): value for each, value in samples.items() if each[:3] == key}
        assert list(buckets) == sorted(buckets) and len(buckets) == 12
        assert list(buckets.values()) == sorted(buckets.values())
        assert buckets[float("inf")] == max(buckets.values()) == 7
        assert samples[f"{family}_duration_seconds_count", str(mount), "mkdir"] == 7
        assert samples[f"{family}_duration_seconds_sum", str(mount), "mkdir"] > 0
    assert samples["briskfs_request_errors_total", str(mount), "rmdir"] == 1
    assert samples["briskfs_late_failures_total", str(mount)] == 0
