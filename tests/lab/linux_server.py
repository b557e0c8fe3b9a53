"""Linux's own NFS server, in the guest: `pytest --server lab.linux_server:LinuxServer`.

All the servers of one process share one guest, each in namespaces of its own. The exports are in
the guest's memory, and path_of() reaches them through window.c, as root only.
"""

import functools
import itertools
import subprocess
import tempfile
from pathlib import Path

import pytest

from . import guest_kernel, namespaces
from .guest import GUEST_ADDRESS, Guest
from .kerberos import SERVER_NAME
from .processes import ANONYMOUS
from .server import LOCK_PORT, MOUNT_PORT, STATUS_PORT, Server

SERVER_PACKAGE = "nfs-kernel-server"
GUEST_LIFETIME = 4 * 3600  # each test has a far shorter limit of its own
SHORTEST_PERIOD = 10  # seconds, of a lease or of grace
MODULES = "nfsd nfsv3 nfsv4 veth loop crc32c_generic xfs cts rpcsec_gss_krb5".split()
NETWORK = "10.78"
WINDOW_PORT = 7001
STORE = Path("/srv/nfs")  # in the guest
WINDOW = Path("/run/guest")  # the same, seen from the host

PREPARE = f"""
mkdir -p {STORE} /var/lib/nfs
mount -t tmpfs -o mode=755 tmpfs {STORE}
touch /etc/exports /etc/nfs.conf
rm -rf /etc/exports.d /etc/nfs.conf.d
echo 1 >/proc/sys/net/ipv4/ip_forward
echo {SHORTEST_PERIOD} >/proc/sys/fs/nfs/nlm_grace_period  # NFSv4 locks wait for it too
echo {LOCK_PORT} >/proc/sys/fs/nfs/nlm_tcpport
mkfifo /run/window
setsid {{window}} serve {STORE} {WINDOW_PORT} >/run/window 2>/dev/console &
read -r ready </run/window
"""

# Busybox runs its own applets without loading a program, which emulation makes slow.
CREATE = """
mkdir {home}
cd {home}
{make_exports}
cat >exports.conf <<END
{exports}
END
printf '[general]\\npipefs-directory=/run/pipes\\n[exports]\\nrootdir={home}\\n' >nfs.conf
mkfifo ready
setsid unshare --net --mount sh -ec '
    mount -t tmpfs tmpfs /var/lib/nfs
    mount --bind exports.conf /etc/exports
    mount --bind nfs.conf /etc/nfs.conf
    mount -t nfsd nfsd /proc/fs/nfsd
    cp /run/busybox /var/lib/nfs
    mount -t tmpfs tmpfs /run
    mv /var/lib/nfs/busybox /run
    mkdir /run/rpcbind /run/pipes
    mount -t rpc_pipefs rpc_pipefs /run/pipes
    echo $$ >ready
    exec sleep inf' >log 2>&1 &
read -r holder <ready
/bin/ip -batch - <<END
link add server{number} type veth peer name eth0 netns $holder
address add {gateway}/24 dev server{number}
link set server{number} up
END
echo $holder
"""

START_HELPERS = f"""
ip link set lo up
ip address add {{address}}/24 dev eth0
ip link set eth0 up
ip route add default via {{gateway}}
touch /var/lib/nfs/etab /var/lib/nfs/rmtab
PATH=$PATH:{{programs}}
mkdir /var/lib/nfs/sm /var/lib/nfs/sm.bak
rpcbind
rpc.statd --no-notify --port {STATUS_PORT}
exportfs -r
rpc.mountd --port {MOUNT_PORT}
setsid nfsdcld --foreground --debug >/run/nfsdcld.log 2>&1 &
until grep -qs "event dispatch" /run/nfsdcld.log; do kill -0 $!; sleep 0.1; done
"""

# It is ready once it has opened the channel on which the kernel asks for contexts.
START_KERBEROS = f"""
touch /etc/idmapd.conf
mount --bind {{id_mapping}} /etc/idmapd.conf
env {{environment}} setsid rpc.svcgssd -f -p nfs/{SERVER_NAME} >/run/svcgssd.log 2>&1 &
until ls -l /proc/$!/fd | grep -q auth.rpcsec.init; do
    kill -0 $! || {{{{ cat /run/svcgssd.log; exit 1; }}}}
    sleep 0.1
done
"""

START = """
cd /proc/fs/nfsd
echo {lease} >nfsv4leasetime
echo {grace} >nfsv4gracetime
echo 1048576 >max_block_size  # the default depends on the memory
echo 8 >threads
"""

# The write is refused when there was nobody to wait for, and grace has ended by itself.
END_GRACE = """
echo Y >/proc/fs/lockd/nlm_end_grace
until grep -q Y v4_end_grace; do echo Y >v4_end_grace || true; done
"""

# They would outlive the threads, though not a crash.
FORGET_CONTEXTS = """
for cache in init context; do date +%s >/proc/net/rpc/auth.rpcsec.$cache/flush; done
"""

# Ends every process in the server's network namespace.
DESTROY = """
for process in /proc/[0-9]*; do
    if [ $process/ns/net -ef /proc/{holder}/ns/net ]; then
        members="$members ${{process#/proc/}}"
    fi
done
kill -9 $members
"""


def download():
    """Everything that needs the network; call it before entering namespaces."""
    guest_kernel.kernel()
    return guest_kernel.unpacked(SERVER_PACKAGE) / "usr/sbin"


@functools.cache
def shared_guest():
    """Boots on first use, and ends with the namespaces."""
    window = namespaces.root() / "build/tests/lab/window"
    directory = tempfile.mkdtemp(dir=namespaces.root())
    guest = Guest(directory, timeout=GUEST_LIFETIME, modules=MODULES, memory="3G")
    guest.run(PREPARE.format(window=window))
    route = ["ip", "route", "add", f"{NETWORK}.0.0/16", "via", GUEST_ADDRESS]
    subprocess.run(route, check=True, timeout=60)

    # Under this name of the device, the lab does not take it for a daemon that a test left behind.
    device = namespaces.root() / "fuse"
    WINDOW.mkdir()
    carrier = subprocess.Popen(
        [window, "mount", GUEST_ADDRESS, str(WINDOW_PORT), WINDOW, device],
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert carrier.stdout.readline() == b"ready\n", "the window onto the guest did not open"
    guest.window_carrier = carrier
    return guest


def _export_line(number, name, export):
    options = [
        f"fsid={number},no_subtree_check",
        f"sec={':'.join(export.security)}",  # first, since it governs the options after it
        "ro" if export.read_only else "rw",
        "root_squash" if export.root_squash else "no_root_squash",
        "secure" if export.privileged_ports_only else "insecure",
    ]
    if export.all_squash:
        options.append(f"all_squash,anonuid={ANONYMOUS.uid},anongid={ANONYMOUS.gid}")
    return f"/exports/{name} *({','.join(options)})"


class LinuxServer(Server):
    """A test that needs what this server cannot do is skipped, with the reason."""

    has_atomic_changes = True
    _numbers = itertools.count()

    def __init__(self, directory, lease=60, grace=0, kerberos=None, **others):
        super().__init__(directory, kerberos)
        if others:
            pytest.skip(f"Linux's server has no setting for {', '.join(others)}")
        self._lease, self._grace = max(lease, SHORTEST_PERIOD), grace
        self.guest = shared_guest()
        number = next(self._numbers)
        assert number < 256, "too many servers for one guest"
        self.address, gateway = f"{NETWORK}.{number}.2", f"{NETWORK}.{number}.1"
        self.home = STORE / str(number)

        make_exports = (
            f"mkdir -p exports/{name}\n"
            f"mount -t tmpfs -o mode=755,size={export.size},nr_inodes=0 tmpfs exports/{name}"
            for name, export in self.exports.items()
        )
        lines = (_export_line(n, *item) for n, item in enumerate(self.exports.items(), 1))
        script = CREATE.format(
            home=self.home,
            number=number,
            gateway=gateway,
            make_exports="\n".join(make_exports),
            exports="\n".join(lines),
        )
        self._holder = int(self._run(script))
        self._run_inside(
            START_HELPERS.format(address=self.address, gateway=gateway, programs=download())
        )
        if kerberos:
            self._start_kerberos()

    def _start_kerberos(self):
        environment = " ".join(map("=".join, self.realm.server_environment.items()))
        self._run_inside(
            START_KERBEROS.format(id_mapping=self.realm.id_mapping, environment=environment)
        )

    def _run(self, script, prefix=()):
        return self.guest.run([*prefix, "/run/busybox", "sh", "-ec", script]).stdout

    def _run_inside(self, script):
        self._run(script, ["/run/busybox", "nsenter", "-t", self._holder, "-n", "-m"])

    def path_of(self, export):
        if self.exports[export].versions != (3, 4):
            pytest.skip("Linux's server cannot limit one export to some NFS versions")
        return WINDOW / self.home.name / "exports" / export

    def remote_path_of(self, export, version):
        return f"/exports/{export}"

    def export_xfs(self):
        """Adds an export whose files can share blocks, and gives its path."""
        self._run_inside(
            f"""
            cd {self.home}
            mkdir exports/xfs
            truncate -s 300M xfs.image
            /sbin/mkfs.xfs -q xfs.image
            /bin/mount -o loop xfs.image exports/xfs
            {download()}/exportfs -i -o rw,fsid=99,no_root_squash,no_subtree_check *:/exports/xfs
            """
        )
        return "/exports/xfs"

    def start(self):
        script = START.format(lease=self._lease, grace=max(self._grace, SHORTEST_PERIOD))
        self._run_inside(script if self._grace else script + END_GRACE)

    def stop(self):
        self._run_inside("echo 0 >/proc/fs/nfsd/threads" + (FORGET_CONTEXTS if self.realm else ""))

    def close(self):
        self.stop()
        self._run(DESTROY.format(holder=self._holder))

    def log(self):
        return self.guest.output()
