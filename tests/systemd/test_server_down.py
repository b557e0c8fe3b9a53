"""One boot with the server down, which ends with it down again. The tests run in this order."""

import re

import pytest

from lab import listing, make_files, wait_until


@pytest.fixture(scope="module")
def fstab(share, link):
    link.refuse()
    patient = "x-systemd.mount-timeout=10min,retry=10"  # however slow the boot is
    return [
        f"server:{share.served_as} /mnt/share briskfs _netdev,nofail,shutdown_timeout=5,{patient}",
        f"server:{share.served_as} /mnt/later briskfs _netdev,nofail,bg 0 0",
    ]


def test_nofail_does_not_hold_up_the_boot(system):
    assert system("systemctl is-active multi-user.target remote-fs.target") == "active\nactive"
    assert system("systemctl show -P ActiveState mnt-share.mount") == "activating"
    assert "briskfs" not in system("cat /proc/mounts")


def test_the_mounts_appear_when_the_server_does(system, link):
    link.accept()
    states = "systemctl is-active mnt-share.mount mnt-later.mount || true"
    wait_until(lambda: system(states) == "active\nactive", "both mounts", timeout=90)


def test_an_installation_from_a_clone_takes_over(system, share):
    (share / "f").write_text("from a clone")
    system("dpkg --purge briskfs; test ! -e /sbin/mount.briskfs; test ! -e /usr/bin/briskctl")
    system("tar -C /opt/from-clone -c . | tar -C / -x --keep-directory-symlink")
    environment = "PATH=/usr/local/sbin:/usr/local/bin:$PATH"
    text = system(
        f"""{environment}; systemctl stop /mnt/later
        mount -t briskfs -o _netdev server:{share.served_as} /mnt/later
        cat /mnt/later/f; briskctl sync; umount /mnt/later; briskctl status >/dev/null"""
    )
    assert text == "from a clone"


def test_a_dead_server_does_not_hold_up_power_off_for_ever(system, share, link):
    names = make_files(share / "bulk", 40)
    link.drop_call("removal", name=names[-1], count=None)
    system("rm /mnt/share/bulk/*")
    wait_until(lambda: listing(share / "bulk") == names[-1:], "the other removals")
    link.stall()
    system.begin_power_off()
    console = system.wait()
    assert "Power down" in console
    assert re.findall(r"(Failed unmounting|Unmounted) mnt-share", console) == ["Unmounted"]
