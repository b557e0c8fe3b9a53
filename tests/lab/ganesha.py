"""nfs-ganesha with its rpcbind and rpc.statd, in a network namespace of their own."""

import itertools
import os
import re
import struct
import subprocess
import time
from pathlib import Path

from . import namespaces
from .kerberos import SERVER_NAME
from .processes import ANONYMOUS, User, run, wait_until
from .server import LOCK_PORT, MOUNT_PORT, NFS_PORT, STATUS_PORT, Server
from .server import make_export_directories, mount_ext4, mount_tmpfs

_epochs = itertools.count(int(time.time()))

CONFIGURATION = """
NFS_CORE_PARAM {{
    NFS_Port = {nfs_port}; MNT_Port = {mount_port}; Protocols = 3, 4;
    Enable_NLM = true; NLM_Port = {lock_port}; Enable_RQUOTA = false; Enable_UDP = false;
    # Version 4 ignores these. Version 6 would not start in a container, and lists 32 KiB a call.
    Allow_Set_Io_Flusher_Fail = true; Readdir_Res_Size = 1048576;
}}
NFSV4 {{
    Graceless = {graceless}; Grace_Period = {grace}; Lease_Lifetime = {lease};
    RecoveryRoot = "{directory}/recovery"; {owners} {id_mapping}
}}
NFS_KRB5 {{ {kerberos} }}
MDCACHE {{ {cache} }}
"""

EXPORT = """
EXPORT {{
    Export_Id = {number}; Path = "{path}"; Pseudo = "{path}"; Filesystem_Id = {number}.1;
    SecType = {security}; Protocols = {versions}; Transports = TCP; Access_Type = {access};
    Squash = {squash}; Anonymous_Uid = {anonymous.uid}; Anonymous_Gid = {anonymous.gid};
    PrivilegedPort = {privileged}; Attr_Expiration_Time = {attribute_lifetime};
    FSAL {{ Name = VFS; }}
}}
"""


def _major_version():
    return int(re.search(r"Release = V(\d+)", run("ganesha.nfsd", "-v").stdout)[1])


def _squash(export):
    if export.all_squash:
        return "All_Squash"
    return "Root_Squash" if export.root_squash else "No_Root_Squash"


def _kerberos_settings(realm):
    if not realm:
        return "Active_krb5 = false;"
    return (
        f'Active_krb5 = true; PrincipalName = "nfs@{SERVER_NAME}";'
        f' KeytabPath = "{realm.server_keytab}"; CCacheDir = "/run";'
    )


def _isolate():
    """Gives rpcbind its own ports and its own /run, so that several servers can run at once."""
    namespaces.checked(namespaces.libc.unshare(namespaces.CLONE_NEWNET | namespaces.CLONE_NEWNS))
    namespaces.mount("none", "/", flags=namespaces.MS_REC | namespaces.MS_SLAVE)
    namespaces.mount_tmpfs("/run")
    os.mkdir("/run/rpcbind")
    namespaces.mount_tmpfs("/var/lib/nfs")
    for name in ("sm", "sm.bak"):
        os.mkdir(f"/var/lib/nfs/{name}")
    namespaces.bring_up_loopback()


class Ganesha(Server):
    """With `cache`, it is as fast as it can be, but misses direct changes to what it has served.

    With `domain`, NFSv4 owners travel as name@domain. `extra` is added to the configuration.
    """

    def __init__(
        self, directory, lease=60, grace=0, cache=False, domain=None, extra="", kerberos=None
    ):
        super().__init__(directory, kerberos)
        self.process = self._rpcbind = self._statd = None
        self._boots = itertools.count(3, 2)
        version = _major_version()
        self.lists_without_search_on_v4 = version < 6
        # A tmpfs is the quickest, but later versions of the server do not export one.
        mount = mount_tmpfs if version <= 4 else mount_ext4
        make_export_directories(self.directory / "exports", mount, self.exports)
        (self.directory / "recovery").mkdir()
        text = CONFIGURATION.format(
            nfs_port=NFS_PORT,
            mount_port=MOUNT_PORT,
            lock_port=LOCK_PORT,
            graceless=str(not grace).lower(),
            grace=grace or lease,
            lease=lease,
            directory=self.directory,
            owners=f'DomainName = "{domain}"; UseGetpwnam = true;'
            if domain
            else "Only_Numeric_Owners = true;",
            kerberos=_kerberos_settings(kerberos),
            id_mapping=f'IdmapConf = "{kerberos.id_mapping}";' if kerberos else "",
            cache="Entries_HWMark = 2000000; Chunks_HWMark = 100000;"
            if cache
            else "Dir_Chunk = 0;",
        )
        for number, (name, export) in enumerate(self.exports.items(), 1):
            text += EXPORT.format(
                number=number,
                path=self.path_of(name),
                versions=", ".join(map(str, export.versions)),
                security=", ".join(export.security),
                access="RO" if export.read_only else "RW",
                squash=_squash(export),
                anonymous=ANONYMOUS if export.all_squash else User(65534, 65534),
                privileged=str(export.privileged_ports_only).lower(),
                attribute_lifetime=60 if cache else 0,
            )
        (self.directory / "ganesha.conf").write_text(text + extra)

    def _spawn(self, command, **arguments):
        with open(self.directory / "log", "ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **arguments,
            )

    def _start_rpcbind(self):
        self._rpcbind = self._spawn(["rpcbind", "-f"], preexec_fn=_isolate)
        process = Path(f"/proc/{self._rpcbind.pid}")
        self.network_namespace = str(process / "ns/net")
        wait_until((process / "root/run/rpcbind.sock").exists, "rpcbind")
        self._inside = ["nsenter", f"--target={self._rpcbind.pid}", "--net", "--mount"]

    def _start_statd(self):
        process = Path(f"/proc/{self._rpcbind.pid}")
        (process / "root/var/lib/nfs/state").write_bytes(struct.pack("i", next(self._boots)))
        self._statd = self._spawn(
            [*self._inside, "rpc.statd", "--foreground", "--no-notify", f"--port={STATUS_PORT}"]
        )
        listener = f":{STATUS_PORT:04X} 00000000:0000 0A"
        wait_until(lambda: listener in (process / "net/tcp").read_text(), "statd")

    def reboot(self):
        """A restart after which rpc.statd, too, says that the machine is a new one."""
        self.stop()
        self._statd.terminate()
        self._statd.wait()
        self._start_statd()
        self.start()

    def start(self):
        if not self._rpcbind:
            self._start_rpcbind()
            self._start_statd()
        (self.directory / "log").write_bytes(b"")
        inside = self._inside
        # Version 3 examines every mount that it sees, and its own clients would wait for it.
        run(*inside, "umount", "--all", "--types=fuse.briskfs", "--lazy", "-i", "-c", "-n")
        self.process = self._spawn(
            [*inside, "ganesha.nfsd", "-F"]
            + ["-f", self.directory / "ganesha.conf", "-L", self.directory / "log"]
            + ["-p", self.directory / "pid"]
            # By default it is the time, and two lives in one second would give out the same ids.
            + ["-E", str(next(_epochs))],
            env={**os.environ, **(self.realm.server_environment if self.realm else {})},
        )

        def serving():
            assert self.process.poll() is None, f"nfs-ganesha did not start:\n{self.log()}"
            return "SERVER INITIALIZED" in self.log()

        wait_until(serving, "nfs-ganesha", timeout=60)
        assert "Could not create export" not in self.log(), self.log()

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def close(self):
        self.stop()
        for helper in filter(None, [self._statd, self._rpcbind]):
            helper.kill()
            helper.wait()

    def log(self):
        return (self.directory / "log").read_text(errors="replace")
