"""What needs a kernel other than the host's: one that cannot prune inodes, or expire names."""

import pytest

from lab.guest import HOST_ADDRESS, Guest
from lab.guest_kernel import OLD_KERNEL_PACKAGE

pytestmark = [pytest.mark.slow, pytest.mark.guest]


@pytest.fixture(scope="module")
def guest(session_lab):
    directory = session_lab.root / "in-guest"
    directory.mkdir()
    with Guest(directory, timeout=600, memory="512M", kernel=OLD_KERNEL_PACKAGE) as booted:
        booted.run(
            f"""
            cp {session_lab.briskfs} {session_lab.briskctl} /usr/local/bin
            """
        )
        yield booted


def test_giving_inodes_back_spares_working_directories_and_mounts(guest):
    script = """
        mkdir -p /run/tree/home/work /run/tree/disk/point /run/m
        for d in $(seq 30); do mkdir /run/tree/d$d; (cd /run/tree/d$d; touch $(seq 100)); done
        touch /run/tree/disk/file
        /usr/local/bin/briskfs /run/tree /run/m -o cache_size=64K
        mount -t tmpfs none /run/m/disk/point
        mount --bind /etc/passwd /run/m/disk/file
        cd /run/m/home/work
        ls -l /run/m/d[0-9]* >/dev/null
        nodes() { /usr/local/bin/briskctl status --json /run/m | grep -o '"nodes": *[0-9]*'; }
        until [ "$(nodes | tr -dc 0-9)" -lt 1000 ]; do sleep 0.1; done
        readlink /proc/self/cwd
        grep -c ' /run/m/disk/' /proc/mounts
        """
    assert guest.run(script).stdout.split() == ["/run/m/home/work", "2"]


def test_names_in_doubt_keep_their_working_directories_and_mounts(guest):
    """A refresh doubts them all."""
    script = """
        mkdir -p /run/doubt/home/work /run/doubt/disk/point /run/r
        touch /run/doubt/disk/file
        /usr/local/bin/briskfs /run/doubt /run/r
        mount -t tmpfs none /run/r/disk/point
        mount --bind /etc/passwd /run/r/disk/file
        cd /run/r/home/work
        /usr/local/bin/briskctl refresh /run/r
        readlink /proc/self/cwd
        grep -c ' /run/r/disk/' /proc/mounts
        """
    assert guest.run(script, check=False).stdout.split() == ["/run/r/home/work", "2"]


def test_counting_a_removed_link_spares_what_has_its_name_now(guest):
    script = """
        mkdir -p /run/links /run/l
        /usr/local/bin/briskfs /run/links /run/l
        cd /run/l
        touch kept
        ln kept name
        exec 3<kept
        unlink name
        mkdir name
        mount -t tmpfs none name
        stat -c %h kept
        sleep 1
        grep -c ' /run/l/name ' /proc/mounts
        """
    assert guest.run(script, check=False).stdout.split() == ["1", "1"]


@pytest.mark.parametrize("how", ["listing", "refresh"])
def test_a_replaced_directory_is_noticed(lab, guest, how):
    """A listing shows that its name is taken, and then even a working directory must give way."""
    share = lab.share("nfs3")
    for name in ("replaced", "new"):
        (share / name / f"in-{name}").mkdir(parents=True)
    source = share.source_through(share.new_link(address=HOST_ADDRESS))
    guest.run(
        f"""
        mkdir -p /run/{how}
        /usr/local/bin/briskfs {source} /run/{how} -o vers=3,actimeo=3000
        test -d /run/{how}/replaced/in-replaced
        """
    )
    (share / "replaced").rename(share / "old")
    (share / "new").rename(share / "replaced")
    notice = {"listing": "cd replaced; ls ..", "refresh": "/usr/local/bin/briskctl refresh ."}[how]
    guest.run(
        f"""
        cd /run/{how}
        {notice}
        until test -d /run/{how}/replaced/in-new; do sleep 0.1; done
        cd /
        umount /run/{how}
        """,
        timeout=30,
    )


def test_a_killed_daemon_ends_while_an_invalidation_waits_for_a_caller(lab, guest):
    """This kernel's wait for the directory's lock cannot be killed."""
    share = lab.share("nfs3")
    (share / "file").touch()
    link = share.new_link(address=HOST_ADDRESS)
    held = link.hold_reply("creation")
    guest.run(
        f"""
        mkdir -p /run/killed
        /usr/local/bin/briskfs {share.source_through(link)} /run/killed -o vers=3
        stat /run/killed/file
        mkdir /run/killed/d >/run/said 2>&1 &
        """
    )
    held.wait()
    said = guest.run(
        """
        status=$(/usr/local/bin/briskctl status --json /run/killed)
        pid=$(echo "$status" | grep -o '"pid": *[0-9]*' | tr -dc 0-9)
        /usr/local/bin/briskctl refresh /run/killed >/dev/null 2>&1 &
        until grep -q fuse_reverse_inval_entry /proc/$pid/task/*/stack; do sleep 0.1; done
        kill -9 $pid
        until grep -q abort /run/said; do sleep 0.1; done
        umount /run/killed
        cat /run/said
        """
    )
    assert "abort" in said.stdout
