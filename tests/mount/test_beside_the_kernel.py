"""What only Linux's server shows: locks shared with the kernel's client, and its own copies."""

import os

import pytest

from lab.locks import open_file

BRISKFS = "/usr/local/bin/briskfs"

COUNT = """
import fcntl, os, sys
for path in sys.argv[1:]:
    if os.fork() == 0:
        fd = os.open(path, os.O_RDWR)
        for _ in range(30):
            fcntl.lockf(fd, fcntl.LOCK_EX)
            os.pwrite(fd, b"%8d" % (int(os.pread(fd, 8, 0)) + 1), 0)
            fcntl.lockf(fd, fcntl.LOCK_UN)
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in sys.argv[1:]]))
"""


@pytest.fixture
def server(share):
    if not hasattr(share.server, "guest"):
        pytest.skip("it needs Linux's server; see tools/test-linux")
    return share.server


@pytest.fixture
def guest(lab, share, server):
    """A machine with a running rpc.statd, the kernel's mount at /run/k, and ours at a and b."""
    source = f"{server.address}:{share.served_as}"
    server.guest.run(
        f"""
        mkdir -p /run/rpcbind /run/k /run/a /run/b /var/lib/nfs/sm /var/lib/nfs/sm.bak
        pidof rpc.statd | grep -qw "$(cat /run/rpc.statd.pid || echo none)" ||
            {{ rpcbind; rpc.statd --no-notify; }}
        cp {lab.briskfs} {BRISKFS}
        mount -i -t nfs -o vers=3,proto=tcp,mountproto=tcp,addr={server.address} {source} /run/k
        for each in a b; do {BRISKFS} {source} /run/$each -o vers=3; done
        """
    )
    yield server.guest
    server.guest.run("umount -l /run/k /run/a /run/b")


@pytest.mark.backends("nfs3")
def test_the_kernel_and_briskfs_count_under_locks_without_losing_an_update(share, guest):
    (share / "counter").write_text("       0")
    guest.run(["python3", "-SI", "-c", COUNT, *(f"/run/{each}/counter" for each in "kkaab")])
    assert int((share / "counter").read_text()) == 150


@pytest.mark.backends("nfs3")
def test_freeing_a_dead_daemons_locks_spares_the_other_mounts_of_the_machine(share, server, guest):
    """The server knows all three by one address."""
    for each in "kab":
        (share / each).touch()
    said = guest.run(
        f"""
        exec 3<>/run/k/k 4<>/run/a/a 5<>/run/b/b
        for held in 3 4 5; do flock $held; done
        held() {{ for name in k a b; do flock -n /run/$1/$name true || printf $name; done; echo; }}
        held k
        held b
        kill -9 $(pgrep -f '^{BRISKFS} .* /run/a ')
        until ! stat /run/a/. >/dev/null 2>&1; do sleep 0.1; done
        held k
        {BRISKFS} {server.address}:{share.served_as} /run/a -o vers=3 2>/dev/null 3>&- 4>&- 5>&-
        held k
        held a
        """
    )
    assert said.stdout.split() == ["kab", "kab", "kab", "kb", "kb"]


@pytest.mark.backends("nfs4.2")
@pytest.mark.parametrize("operation", ["COPY", "CLONE"])
def test_the_server_copies(lab, share, server, link, operation):
    source = share.source if operation == "COPY" else f"{link.address}:{server.export_xfs()}"
    mount, data = lab.mount(source, "vers=4.2"), os.urandom(1 << 20)
    (mount / "from").write_bytes(data)
    with open_file(mount / "from") as old, open_file(mount / "to", "wb") as new:
        with link.counting() as calls:
            assert os.copy_file_range(old.fileno(), new.fileno(), len(data)) == len(data)
        # No file system shares a part of a block.
        assert os.copy_file_range(old.fileno(), new.fileno(), 10, 1) == 10
    assert (calls["CLONE"], calls["COPY"]) == (1, operation == "COPY")
    assert calls["read"] == calls["write"] == 0
    assert (lab.mount(source, "vers=4.2") / "to").read_bytes() == data + data[1:11]
