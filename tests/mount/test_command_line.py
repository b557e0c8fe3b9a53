"""The briskfs command: sources, options and mount points, good and bad."""

import errno
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from mounted import assert_refused, daemons, directory_of, mount_table_entry, unmount_and_wait

from lab import ALICE, BOB, MountError, make_files, namespaces, run, run_as, wait_until


def briskfs(lab, *arguments, **how):
    return run(lab.briskfs, *arguments, check=False, **how)


def status_of(lab, path):
    return json.loads(run(lab.briskctl, "status", "--json", path).stdout)["mounts"][0]


def test_help_and_version(lab):
    assert run(lab.briskfs, "--help").stdout.startswith("Usage: briskfs SOURCE MOUNTPOINT")
    name, version = run(lab.briskfs, "--version").stdout.split()
    assert name == "briskfs" and version[0].isdigit()


@pytest.mark.parametrize(
    "arguments, words",
    [
        ([], "one source and one mount point"),
        (["/a", "/b", "/c"], "one source and one mount point"),
        (["/a", "/b", "-x"], "unknown flag '-x'"),
        (["/a", "/b", "--colour"], "unknown flag '--colour'"),
        (["/a", "/b", "-o"], "no options follow"),
        (["filer:srv", "/b"], "host:/export"),
        (["::1:/srv", "/b"], "brackets"),
        (["/a", "/b", "-o", "ro", "-o", "new\nline"], r"unknown option 'new\x0aline'"),
        (["/a", "/b", "-o", "cache_size=lots"], "such as 512M"),
        (["filer:/", "/b", "-o", "sec=lkey"], "use sec=sys"),
        (["filer:/", "/b", "-o", "tls,iam"], "give that directory as the source"),
    ],
)
def test_bad_words_are_refused(lab, arguments, words):
    assert_refused(briskfs(lab, *arguments), 2, words)


def test_bad_directories_are_refused(lab):
    good, missing, file = lab.directory(), lab.directory() / "missing", lab.directory() / "file"
    file.touch()
    assert_refused(briskfs(lab, good, missing), 1, "mount point", str(missing), "create it")
    assert_refused(briskfs(lab, good, file), 1, "mount point", "name a directory")
    assert_refused(briskfs(lab, missing, good), 1, "source", str(missing), "create it")
    assert_refused(briskfs(lab, file, good), 1, str(file), "directory")


@pytest.mark.backends("nfs")
def test_a_missing_export_or_server_is_refused(lab, share):
    at = lab.directory()
    assert_refused(briskfs(lab, f"{share.source}/missing", at, "-o", share.options), 1, "missing")
    share.link.refuse()
    assert_refused(briskfs(lab, share.source, at, "-o", share.options), 1, share.link.address)
    assert not daemons()


def test_it_is_usable_on_return_and_holds_nothing_of_its_caller(lab, share):
    (share / "file").write_text("data")
    at = lab.directory() / "a b,c"
    at.mkdir()
    reader, writer = os.pipe()
    limit = ["prlimit", "--nofile=256:1024"]
    command = [*limit, lab.briskfs, f"{share.source}/", f"{at.name}/", "-o", share.options]
    run(*command, cwd=at.parent, pass_fds=[writer])
    assert (at / "file").read_text() == "data"
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == ""

    entry = mount_table_entry(at)
    assert (entry["source"].rstrip("/"), entry["fstype"]) == (share.source, "fuse.briskfs")
    assert {"nosuid", "nodev", "allow_other", "default_permissions"} <= entry["options"]
    assert share.source in run("df", at).stdout

    (pid,) = daemons()
    assert os.readlink(f"/proc/{pid}/cwd") == "/" and os.getsid(pid) == pid
    assert run("prlimit", f"-p{pid}", "-n", "-oSOFT", "--noheadings").stdout.strip() == "1024"
    may_protect = run("choom", "-n", "-1000", "true", check=False).returncode == 0
    assert (Path(f"/proc/{pid}/oom_score_adj").read_text() == "-1000\n") == may_protect
    unmount_and_wait(at)


@pytest.mark.backends("nfs3")
def test_urls_and_ipv6(lab, share):
    (share / "my share").mkdir()
    (share / "my share/file").touch()
    share.new_link(address="::1")
    for source in (
        f"[::1]:{share.served_as}/my share/",
        f"nfs://[::1]{share.served_as}/my%20share",
        f"nfs://{share.link.address}:2049{share.served_as}/my%20share",
    ):
        assert os.listdir(lab.mount(source, "vers=3")) == ["file"]


@pytest.mark.backends("local")
def test_a_second_mount_on_the_same_point_is_refused(lab, mount):
    result = briskfs(lab, lab.directory(), mount)
    assert result.returncode == 1 and "already mounted" in result.stderr
    assert namespaces.fuse_mounts() == [mount.path]


def test_sources_that_overlap_their_mount_point(lab):
    top = lab.directory()
    for name in ("d", "e/sub", "abc", "abcdef"):
        (top / name).mkdir(parents=True)
        (top / name / "file").write_text(name)
    assert (lab.mount(top / "d", at=top / "d") / "file").read_text() == "d"
    assert (lab.mount(top / "abcdef", at=top / "abc") / "file").read_text() == "abcdef"

    inside = lab.mount(top / "e", at=top / "e/sub")
    assert os.listdir(inside) == ["sub"]
    assert "sub/sub/sub" not in run("find", inside, "-ls", check=False).stdout


def test_an_ordinary_user_mounts_for_themselves(lab, share):
    os.chown(share, ALICE.uid, ALICE.gid)
    at = directory_of(lab, ALICE)
    run(lab.briskfs, share.source, at, "-o", f"{share.options},noexec,relatime", user=ALICE)
    run_as(ALICE, (at / "file").write_text, "data")
    assert (share / "file").read_text() == "data" and (share / "file").stat().st_uid == ALICE.uid
    with pytest.raises(PermissionError):
        run_as(BOB, os.listdir, at)

    entry = mount_table_entry(at)
    assert entry["source"] == share.source and {"noexec", "nosuid"} <= entry["options"]
    run("fusermount3", "-u", at, user=ALICE)
    wait_until(lambda: not daemons(), "the daemon to exit")


def test_what_an_ordinary_user_may_not_do(lab):
    source, own = lab.directory(), directory_of(lab, ALICE)
    assert_refused(briskfs(lab, source, lab.directory(), user=ALICE), 1, "directory of your own")
    assert_refused(briskfs(lab, source, own, "-o", "suid", user=ALICE), 1, "only root")


@pytest.mark.backends("nfs")
@pytest.mark.export("privileged")
def test_an_ordinary_user_is_told_about_privileged_ports(lab, share):
    result = briskfs(lab, share.source, directory_of(lab, ALICE), "-o", share.options, user=ALICE)
    assert_refused(result, 1, "privileged port", "insecure")


@pytest.mark.backends("nfs4.0")
@pytest.mark.parametrize(
    "options",
    [
        "nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport,_netdev",
        "vers=4,minorversion=1,_netdev,nofail,sec=sys",
    ],
)
def test_published_options_for_4_1(lab, share, options):
    assert status_of(lab, lab.mount(share.source, options))["server"]["protocol"] == "nfs4.1"


@pytest.mark.backends("nfs4.0")
def test_published_options_for_the_best_minor_version(lab, share):
    mount = lab.mount(share.source, "noatime,nfsvers=4")
    assert status_of(lab, mount)["server"]["protocol"] == "nfs4.2"
    assert "noatime" in mount_table_entry(mount)["options"]


@pytest.mark.backends("nfs3")
def test_published_options_for_a_database_wait_in_the_background(lab, share):
    options = "rw,bg,hard,nointr,rsize=32768,wsize=32768,tcp,actimeo=0,vers=3,timeo=600"
    make_files(share / "d", 50)
    at = lab.directory()
    share.link.refuse()
    assert "in the background" in run(lab.briskfs, share.source, at, "-o", options).stderr
    assert not namespaces.fuse_mounts()

    share.link.accept()
    wait_until((at / "d").exists, "the mount")
    run("rm", "-r", at / "d")
    deletes = status_of(lab, at)["deletes"]
    assert (deletes["total"], deletes["early"]) == (51, 0)
    unmount_and_wait(at)


@pytest.mark.backends("nfs3")
def test_published_options_with_a_short_timeout_send_each_delete_once(lab, share):
    options = "_netdev,noauto,x-systemd.automount,x-systemd.mount-timeout=10,timeo=14"
    make_files(share / "d", 200)
    mount = share.mount(options + ",x-systemd.idle-timeout=1min")
    with share.link.hold_reply("removal", skip=20, count=None) as held:
        remover = subprocess.Popen(["rm", "-r", mount / "d"])
        held.wait(2)
        with pytest.raises(subprocess.TimeoutExpired):
            remover.wait(timeout=2)
    assert remover.wait() == 0
    assert share.link.counts()["REMOVE"] == 200


@pytest.mark.backends("nfs3")
def test_retry_keeps_trying_until_the_caller_gives_up(lab, share):
    share.link.refuse()
    command = [lab.briskfs, share.source, lab.directory(), "-o", "vers=3,retry=5"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as caller:
        assert "still trying" in caller.stderr.readline()
        caller.kill()
        assert "nothing was mounted" in caller.stderr.read()
    wait_until(lambda: not daemons(), "the daemon to exit")


@pytest.mark.backends("local")
def test_read_only(share):
    mount = share.mount("ro")
    with pytest.raises(OSError) as raised:
        (mount / "file").touch()
    assert raised.value.errno == errno.EROFS


def test_the_journal_gets_priorities(lab):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        stream = os.fstat(theirs.fileno())
        environment = {**os.environ, "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"}
        subprocess.run([lab.briskfs, "/a", "/b", "-o", "udp"], stderr=theirs, env=environment)
        assert ours.recv(1000).startswith(b"<3>option 'udp'")


@pytest.mark.backends("local")
def test_debug_logs_requests_as_plain_text(share):
    mount = share.mount("debug")
    assert not (mount / "missing").exists()
    assert "LOOKUP" in mount.log()
    assert mount.kill(signal.SIGINT) == 0


def test_a_missing_device_is_named(lab):
    hide_device = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev && exec "$@"', "-"]
    with pytest.raises(MountError, match="modprobe fuse"):
        lab.mount(lab.directory(), prefix=hide_device)
