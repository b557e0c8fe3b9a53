"""Boots a clean Debian root with the package in it. tools/test-systemd prepares what this needs."""

import os
import shutil
from pathlib import Path

import pytest

from lab import Lab, guest, guest_kernel, namespaces, run

BOOT_LIFETIME = 900  # seconds; emulation on a busy machine is slow
MODULES = ["virtio_blk", "virtio_net", "ext4", "crc32c_generic", "autofs4"]
UNITS = Path(__file__).with_name("units")

# Before systemd starts, so that the first boot already has the package and its fstab lines.
SETUP = """
mount -t ext4 /dev/vda /root
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
chroot /root dpkg --install /opt/briskfs.deb
echo '{address} server' >>/root/etc/hosts
echo 'alice:x:1000:1000::/:/bin/sh' >>/root/etc/passwd
cat >/root/etc/fstab <<'END'
{fstab}
END
exec switch_root /root /sbin/init
"""


class System(guest.Guest):
    """A guest whose first process is systemd. Its disk is thrown away when it ends."""

    def __init__(self, directory, image, fstab):
        script = SETUP.format(address=guest.HOST_ADDRESS, fstab="\n".join(fstab))
        guest.Machine.__init__(
            self,
            guest_kernel.kernel().write_initramfs(directory / "initramfs", MODULES, script),
            directory / "console",
            timeout=BOOT_LIFETIME,
            append="net.ifnames=0 systemd.show_status=1 systemd.log_color=0 "
            "systemd.mask=getty.target systemd.mask=timers.target systemd.mask=autofs.service",
            qemu=["-drive", f"file={image},format=raw,if=virtio,snapshot=on"],
        )

    def __call__(self, command):
        """What shell text prints. It must succeed."""
        return self.run(command).stdout.strip()

    def begin_power_off(self):
        self("systemd-run --quiet --on-active=0.2 --timer-property=AccuracySec=1ms poweroff")


@pytest.fixture(scope="session")
def prepared():
    if not (namespaces.inside() and "BRISKFS_PREPARED" in os.environ):
        pytest.exit("run these tests with tools/test-systemd", 2)
    return Path(os.environ["BRISKFS_PREPARED"])


@pytest.fixture(scope="session")
def lab(prepared):
    with Lab(prepared / "clone/build") as lab:
        yield lab


@pytest.fixture(scope="session")
def image(prepared):
    root, path = namespaces.root() / "root", namespaces.root() / "image"
    run("cp", "-a", prepared / "root", root)
    shutil.copy(next(prepared.glob("deb/briskfs_*.deb")), root / "opt/briskfs.deb")
    run("cp", "-a", prepared / "installed", root / "opt/from-clone")
    shutil.copytree(UNITS, root / "etc/systemd/system", dirs_exist_ok=True)
    run("chroot", root, "systemctl", "enable", "shell.socket", "link.service", "booted.service")
    run("mkfs.ext4", "-q", "-d", root, path, "600M")
    shutil.rmtree(root)
    return path


@pytest.fixture(scope="session")
def link(lab):
    """What the guest knows as `server`."""
    guest.add_tap()
    return lab.link(lab.server, address=guest.HOST_ADDRESS)


@pytest.fixture(scope="module")
def share(lab, link):
    share = lab.share("nfs3")
    share.path.chmod(0o777)
    yield share
    link.heal()


@pytest.fixture(scope="module")
def system(lab, image, fstab):
    """One boot for each file of tests, with the lines of its `fstab` fixture."""
    with System(lab.directory(), image, fstab) as system:
        system.wait_for("the boot is complete")
        yield system
