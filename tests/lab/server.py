"""What the lab needs of an NFS server, so that one suite can run against several."""

from dataclasses import dataclass, replace
from pathlib import Path

from . import namespaces
from .processes import run

NFS_PORT, MOUNT_PORT, PORTMAP_PORT, LOCK_PORT, STATUS_PORT = 2049, 20048, 111, 4045, 4046


@dataclass(frozen=True)
class Export:
    root_squash: bool = False
    all_squash: bool = False  # to processes.ANONYMOUS
    read_only: bool = False
    privileged_ports_only: bool = False
    size: str = "75%"  # of its tmpfs
    versions: tuple = (3, 4)
    security: tuple = ("sys",)  # the most preferred first, though nfs-ganesha has its own order


EXPORTS = {
    "plain": Export(),
    "root_squash": Export(root_squash=True),
    "all_squash": Export(all_squash=True),
    "read_only": Export(read_only=True),
    "privileged": Export(privileged_ports_only=True),
    "small": Export(size="4m"),
    "v4_only": Export(versions=(4,)),
    "nested": Export(),
    "nested/inner": Export(),
}

# What a server with Kerberos serves instead.
KERBEROS_EXPORTS = {
    **{
        name: replace(export, security=("sys", "krb5", "krb5i", "krb5p"))
        for name, export in EXPORTS.items()
    },
    "sys_only": Export(),
    "krb5_only": Export(security=("krb5",)),
    "krb5p_only": Export(security=("krb5p",)),
    "krb5i_then_krb5": Export(security=("krb5i", "krb5")),
    "krb5p_then_sys": Export(security=("krb5p", "sys")),
}


def mount_tmpfs(directory, export):
    namespaces.mount_tmpfs(directory, f"size={export.size},nr_inodes=0")


def mount_ext4(directory, export):
    """On a sparse image, which the mount then hides."""
    size = ["16g", "-N", "2500000"] if export.size.endswith("%") else [export.size]
    options = "-q -m 0 -b 4096 -I 256 -O ^has_journal,^resize_inode,large_dir".split()
    run("mkfs.ext4", *options, directory / "image", *size)
    run("mount", "-o", "loop,noinit_itable", directory / "image", directory)
    (directory / "lost+found").rmdir()


def make_export_directories(parent, mount=mount_tmpfs, exports=EXPORTS):
    """Gives each export a file system of its own below `parent`."""
    for name, export in exports.items():
        (parent / name).mkdir(parents=True)
        mount(parent / name, export)


class Server:
    """Serves EXPORTS. A subclass is made as Class(directory, **settings), and then started.

    `directory` is empty and the server's own. The settings are `lease` and `grace`, in seconds;
    a grace of 0 means none. What is changed directly in path_of() must show to clients at once.
    With the setting `kerberos`, a Realm, it is kerberos.SERVER_NAME and serves KERBEROS_EXPORTS.
    """

    address = "127.0.0.1"
    network_namespace = ""  # the file of the one in which `address` is found, if not ours
    ports = (PORTMAP_PORT, MOUNT_PORT, NFS_PORT, LOCK_PORT, STATUS_PORT)
    lists_without_search_on_v4 = True  # a directory that the caller may read but not search
    has_atomic_changes = False  # as it says of NFSv4's change_info

    def __init__(self, directory, kerberos=None):
        self.directory = Path(directory)
        self.realm = kerberos
        self.exports = KERBEROS_EXPORTS if kerberos else EXPORTS

    def path_of(self, export):
        """The export's real directory."""
        return self.directory / "exports" / export

    def remote_path_of(self, export, version):
        """What a client of that NFS version (3 or 4) calls it."""
        return str(self.path_of(export))

    def start(self):
        """Returns once it serves."""
        raise NotImplementedError

    def stop(self):
        """As a crash would: clients get no notice, and the files stay."""
        raise NotImplementedError

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        """Stops it for good."""
        self.stop()

    def log(self):
        return ""
