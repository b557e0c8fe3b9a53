"""One boot with the server up, from fstab to power-off. The last test ends it."""

import json
import re
import time

import pytest

from lab import listing, make_files, wait_until

EXAMPLES = "/usr/share/doc/briskfs/examples"
AS_ALICE = "setpriv --reuid=1000 --regid=1000 --clear-groups"


@pytest.fixture(scope="module")
def fstab(share):
    return [
        f"server:{share.served_as} /mnt/home briskfs _netdev,hard,timeo=600 0 0",
        f"server:{share.served_as} /mnt/auto briskfs _netdev,x-systemd.automount 0 0",
        f"server:{share.served_as} /srv/own briskfs _netdev,noauto,user 0 0",
        "tmpfs /srv/data tmpfs noauto 0 0",
    ]


@pytest.fixture(scope="module")
def examples(system, share):
    system(
        f"""cd /etc/systemd/system; cp {EXAMPLES}/*.* .
        sed -i 's|/export/share|{share.served_as}|' mnt-share.mount; systemctl daemon-reload"""
    )


def status(system, path):
    return json.loads(system.run(f"briskctl status --json {path}", check=False).stdout)["mounts"][0]


def kill_daemon(system, path):
    pid = status(system, path)["daemon"]["pid"]
    system(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.1; done")


def test_the_fstab_line_is_mounted_after_the_network(system, share):
    source = f"server:{share.served_as}"
    assert system("findmnt -nro SOURCE,FSTYPE /mnt/home") == f"{source} fuse.briskfs"
    assert system("df --output=source /mnt/home").split()[1] == source
    started = system("systemctl show -P InactiveExitTimestampMonotonic mnt-home.mount")
    online = system("systemctl show -P ActiveEnterTimestampMonotonic link.service")
    assert int(started) > int(online) > 0
    assert system("systemctl --failed --no-legend") == ""


def test_an_ordinary_user_works_on_it(system, share):
    system(f"{AS_ALICE} sh -ec 'mkdir /mnt/home/alice; echo hello >/mnt/home/alice/f'")
    assert (share / "alice/f").read_text() == "hello\n"
    assert (share / "alice/f").stat().st_uid == 1000
    assert ": ok\n" in system.run(f"{AS_ALICE} briskctl status /mnt/home").stdout


def test_an_ordinary_user_mounts_and_unmounts_a_user_line(system):
    system(f"install -d -o 1000 /srv/own; {AS_ALICE} mount /srv/own")
    assert system(f"{AS_ALICE} briskctl status /srv/own").split("\n")[0].endswith(": ok")
    system(f"{AS_ALICE} umount /srv/own")
    assert "/srv/own" not in system("cat /proc/mounts")


def test_a_late_failure_reaches_the_journal_with_its_priority(system, share):
    make_files(share / "late", 40)
    share.make_undeletable("late/f0000039")
    assert "f0000039" in system("rm /mnt/home/late/*; ! briskctl sync /mnt/home/late")
    query = "journalctl --sync; journalctl -q -u mnt-home.mount -t briskfs -p"
    wait_until(lambda: "late/f0000039" in system(f"{query} warning"), "the journal")
    assert system(f"{query} crit") == ""


def test_the_daemon_is_spared_by_the_oom_killer(system):
    pid = status(system, "/mnt/home")["daemon"]["pid"]
    assert int(system(f"cat /proc/{pid}/oom_score_adj")) < 0


def test_an_upgrade_leaves_the_mount_running(system, share):
    (share / "kept").write_text("kept")
    pid = status(system, "/mnt/home")["daemon"]["pid"]
    assert system("exec 3</mnt/home/kept; dpkg -i /opt/briskfs.deb >/dev/null; cat <&3") == "kept"
    assert system(f"readlink /proc/{pid}/exe").endswith("(deleted)")
    after = status(system, "/mnt/home")
    assert after["healthy"] and after["daemon"]["pid"] == pid


def test_a_busy_mount_moves_to_the_new_version(system, share):
    (share / "shared").write_text("old, ")
    printed = system(
        """exec 3>>/mnt/home/shared
        umount -l /mnt/home && systemctl start /mnt/home
        briskctl status --json; printf late >&3"""
    )
    found = json.loads(printed)
    (old,) = found["unmounted"]
    assert (old["daemon"]["mountpoint"], old["files"]["open"]) == ("/mnt/home", 1)
    system(f"while [ -e /proc/{old['daemon']['pid']} ]; do sleep 0.1; done")
    assert system("cat /mnt/home/shared") == "old, late"
    pid = status(system, "/mnt/home")["daemon"]["pid"]
    assert not system(f"readlink /proc/{pid}/exe").endswith("(deleted)")


@pytest.mark.parametrize("path", ["/mnt/home", "/mnt/auto"])
def test_one_command_recovers_from_a_crash(system, path):
    system(f"echo closed >{path}/saved; cd {path}; sleep 200 </dev/null >/dev/null 2>&1 &")
    kill_daemon(system, path)
    assert "not connected" in system(f"! ls {path}/")
    assert status(system, path)["state"] == "dead"
    assert system(f"systemctl restart {path}; cat {path}/saved") == "closed"
    assert status(system, path)["healthy"]


def test_a_container_sees_the_mount_again_after_a_restart(system, share):
    (share / "seen").write_text("inside")
    system(
        """mkfifo /mnt/go /mnt/said
        systemd-run --quiet systemd-nspawn --quiet --register=no --keep-unit --console=pipe \
            --directory=/ --volatile=yes --bind=/mnt \
            sh -c 'for round in 1 2; do cat /mnt/go; cat /mnt/home/seen >/mnt/said 2>&1; done'"""
    )
    assert system(": >/mnt/go; cat /mnt/said") == "inside"
    kill_daemon(system, "/mnt/home")
    assert system("systemctl restart /mnt/home; : >/mnt/go; cat /mnt/said") == "inside"


def test_the_example_units_mount_nfs_on_demand(system, share, examples):
    (share / "wanted").write_text("on demand")
    system("systemctl start mnt-share.automount; ! briskctl status /mnt/share/wanted")
    assert system("cat /mnt/share/wanted") == "on demand"
    assert "network-online.target" in system("systemctl show -P After mnt-share.mount")
    pid = status(system, "/mnt/share")["daemon"]["pid"]
    system(f"systemctl stop mnt-share.mount mnt-share.automount; test ! -e /proc/{pid}/fd/0")


def test_the_example_units_follow_a_local_source(system, examples):
    system("systemctl start mnt-data.automount; echo local >/mnt/data/f")
    assert system("findmnt -no FSTYPE --mountpoint /srv/data; cat /srv/data/f") == "tmpfs\nlocal"
    system("systemctl stop mnt-data.automount; systemctl start mnt-data.mount")
    system("systemctl stop srv-data.mount")
    assert "/data" not in system("cat /proc/mounts")


def test_an_idle_automount_of_a_local_source_ends(system):
    system(
        """mkdir /run/idle; echo local >/run/idle/f
        systemd-mount -q -t briskfs --automount=yes --timeout-idle-sec=1 /run/idle /mnt/idle"""
    )
    assert system("cat /mnt/idle/f") == "local"
    wait_until(lambda: "/mnt/idle fuse" not in system("cat /proc/mounts"), "the expiry", timeout=30)


def test_autofs_mounts_on_first_use_and_unmounts_when_idle(system, share):
    (share / "mapped").write_text("remote\n")
    (share / "wild").mkdir()
    (share / "wild/mapped").write_text("wild\n")
    system(
        f"""mkdir /run/source; echo local >/run/source/mapped
        echo '/run/auto file:/run/map --timeout=1' >/run/master
        echo 'remote -fstype=briskfs,vers=3,intr server:{share.served_as}' >/run/map
        echo 'local -fstype=briskfs :/run/source' >>/run/map
        echo 'replicated -fstype=briskfs server,other:{share.served_as}' >>/run/map
        echo '* -fstype=briskfs server:{share.served_as}/&' >>/run/map
        systemd-run --quiet --unit=maps --service-type=forking automount -v /run/master"""
    )
    for _ in range(2):
        read = system("cd /run/auto; cat remote/mapped local/mapped wild/mapped")
        assert read.split() == ["remote", "local", "wild"]
        wait_until(lambda: "/run/auto/" not in system("cat /proc/mounts"), "the expiry", timeout=30)
    for key in ("unknown", "replicated"):
        assert "No such file" in system(f"! ls /run/auto/{key} 2>&1")
    wait_until(lambda: "must be one host" in system("journalctl -t automount"), "the reason")
    system("systemctl stop maps")


def test_the_end_of_a_login_session_finishes_the_backlog(system, share, link):
    """A session is a scope like this one, which gets SIGTERM and SIGHUP together."""
    names = make_files(share / "session", 40)
    held = link.hold_call("removal", name=names[-1])
    system(
        f"""mkdir /mnt/session
        systemd-run --quiet --scope --unit=login -p SendSIGHUP=yes \
            briskfs server:{share.served_as} /mnt/session -o vers=3
        rm /mnt/session/session/*; systemctl stop --no-block login.scope"""
    )
    wait_until(lambda: "/mnt/session" not in system("cat /proc/mounts"), "the unmount")
    assert system("sleep 1; systemctl show -P ActiveState login.scope") == "deactivating"
    held.release()
    wait_until(lambda: listing(share / "session") == [], "the last removal")


def test_the_example_timer_writes_metrics(system, examples):
    directory = "/var/lib/prometheus/node-exporter"
    system(f"mkdir -p {directory}; systemctl start briskfs-metrics.timer")
    text = wait_until(lambda: system(f"cat {directory}/briskfs.prom 2>/dev/null || true"))
    assert re.search(r'^briskfs_up\{mountpoint="/mnt/home",.*\} 1$', text, re.MULTILINE)


def test_the_example_fstab_orders_network_lines_after_the_network(system):
    units = system(
        f"""cd "$(mktemp -d)"
        SYSTEMD_FSTAB={EXAMPLES}/fstab /lib/systemd/system-generators/systemd-fstab-generator $PWD
        ls -d *.target.*/mnt-*"""
    )
    assert sorted(units.split()) == [
        "local-fs.target.requires/mnt-data.mount",
        "remote-fs.target.requires/mnt-archive.automount",
        "remote-fs.target.requires/mnt-fast.mount",
        "remote-fs.target.requires/mnt-secure.mount",
        "remote-fs.target.requires/mnt-share.mount",
        "remote-fs.target.wants/mnt-scratch.mount",
        r"remote-fs.target.wants/mnt-team\x20a.mount",
    ]


def test_bash_completes_commands_and_mount_points(system):
    def complete(program, *words):
        script = f"""source /usr/share/bash-completion/completions/{program}
            COMP_WORDS=("$0" "$@") COMP_CWORD=$# COMP_LINE="$0 $*"
            COMP_POINT=${{#COMP_LINE}}; _{program}; echo "${{COMPREPLY[*]}}" """
        return system.run(["bash", "-c", script, program, *words]).stdout.split()

    assert complete("briskctl", "s") == ["status", "sync"]
    assert complete("briskctl", "t") + complete("briskctl", "top", "--i") == ["top", "--interval"]
    assert "/mnt/home" in complete("briskctl", "sync", "")
    assert complete("briskfs", "-o", "hard,nol") == ["hard,nolock"]
    assert complete("briskfs", "-o", "hard,delete=s") == ["sync"]


def test_power_off_finishes_the_backlog(system, share, link):
    """The last removals are lost until the shutdown has begun, so they need the network then."""
    names = make_files(share / "bulk", 1000)
    lost = link.drop_call("removal", skip=len(names) - 5, count=None)
    system("rm /mnt/home/bulk/*")
    system.begin_power_off()
    wait_until(lambda: re.search(r"Unmounting .*mnt.home", system.output()), timeout=120)
    time.sleep(3)  # for the network to go down, if nothing held it up
    assert len(listing(share / "bulk")) == 5
    lost.release()
    link.cut()
    assert "Power down" in system.wait()
    assert listing(share / "bulk") == []
