"""Linux's NFS server with tlshd, in the guest.

Debian 12 has no tlshd, and its exportfs does not know xprtsec. So those programs and rpc.mountd
are Debian 13's, and run on its libraries. The link reads records and cannot carry TLS, so a client
goes straight to `address`.
"""

from . import guest_kernel
from .certificates import Authority, tlshd_conf
from .linux_server import LinuxServer

PACKAGES = "ktls-utils+nfs-kernel-server/trixie"
PROGRAMS = ("exportfs", "rpc.mountd", "tlshd")
MODULES = ("tls", "gcm", "ghash_generic")

WRAPPER = """#!/run/busybox sh
libraries={root}/usr/lib/x86_64-linux-gnu
exec $libraries/ld-linux-x86-64.so.2 --library-path $libraries {root}/usr/sbin/{name} "$@"
"""

# It is ready once its netlink socket has joined the group on which the kernel asks for handshakes.
# 16 is generic netlink, and libnl puts the process id in the low 22 bits of a socket's port.
START_TLSHD = """
cat >/run/tlshd.conf <<END
{config}
END
setsid tlshd --stderr --config /run/tlshd.conf >/run/tlshd.log 2>&1 &
echo $! >/run/tlshd.pid
listening='$2 == 16 && $3 % 4194304 == pid && $4 != "00000000"'
until awk -v pid=$! "$listening" /proc/net/netlink | grep -q .; do
    kill -0 $! || {{ cat /run/tlshd.log; exit 1; }}
    sleep 0.1
done
"""

STOP_TLSHD = """
if [ -e /run/tlshd.pid ]; then
    read -r pid </run/tlshd.pid
    rm /run/tlshd.pid
    kill -9 $pid
    while [ -e /proc/$pid/fd/0 ]; do sleep 0.1; done
fi
"""


def download():
    """Call it before entering namespaces."""
    return guest_kernel.unpacked(PACKAGES, guest_kernel.with_libraries)


class LinuxTlsServer(LinuxServer):
    """It trusts the clients that `authority` has signed. No tlshd runs until show() is called."""

    def __init__(self, directory, **settings):
        self._programs = directory / "programs"
        self._programs.mkdir()
        for name in PROGRAMS:
            (self._programs / name).write_text(WRAPPER.format(root=download(), name=name))
            (self._programs / name).chmod(0o755)
        super().__init__(directory, **settings)
        self.guest.load_modules(MODULES)
        self.authority = Authority(directory)

    def _run_inside(self, script):
        super()._run_inside(f"PATH={self._programs}:$PATH\n{script}")

    def demand(self, export, xprtsec):
        """From now on the export is refused to connections that are not of that kind."""
        options = f"rw,fsid=98,no_root_squash,no_subtree_check,xprtsec={xprtsec}"
        self._run_inside(f"exportfs -i -o {options} '*:/exports/{export}'")

    def show(self, identity):
        """Starts tlshd anew with that certificate. With None, it only ends."""
        script = STOP_TLSHD
        if identity:
            config = tlshd_conf(identity, "server", truststore=self.authority.certificate)
            script += START_TLSHD.format(config=config)
        self._run_inside(script)
