"""Installing and removing each package. That needs no boot, so it runs in a copy of the root."""

import shutil

import pytest

from lab import namespaces, run

INSTALL = {"deb": "dpkg --install /opt/briskfs.deb", "rpm": "rpm -U --nodeps /opt/briskfs.rpm"}
REMOVE = {"deb": "dpkg --remove briskfs", "rpm": "rpm --erase --nodeps briskfs"}


class Root:
    def __init__(self, path):
        self.path = path

    def __call__(self, command):
        if command.startswith("rpm "):
            return run(*command.replace("/opt", f"{self.path}/opt").split(), "--root", self.path)
        return run("chroot", self.path, "sh", "-ec", command).stdout

    def indexes_the_mount(self):
        self("updatedb --database-root /mnt --output /run/index")
        found = self("plocate --database /run/index /mnt").split()
        assert "/mnt/beside" in found
        return "/mnt/share/f" in found


@pytest.fixture
def root(lab, prepared):
    """It has plocate, and a briskfs mount that holds one file."""
    path, source = lab.directory() / "root", lab.directory()
    run("cp", "-a", prepared / "root", path)
    shutil.copy(next(prepared.glob("deb/briskfs_*.deb")), path / "opt/briskfs.deb")
    shutil.copy(next(prepared.glob("rpm/briskfs-[0-9]*.rpm")), path / "opt/briskfs.rpm")
    shutil.copy(next(prepared.glob("deb/plocate_*.deb")), path / "opt/plocate.deb")
    for directory in (path / "mnt/share", path / "mnt/beside"):
        directory.mkdir()
    (source / "f").touch()
    (path / "etc/mtab").unlink(missing_ok=True)
    (path / "etc/mtab").symlink_to("/proc/self/mounts")
    namespaces.mount("/proc", path / "proc", flags=namespaces.MS_BIND)
    mount = lab.mount(source, at=path / "mnt/share")
    yield Root(path)
    assert mount.unmount() == 0
    namespaces.unmount(path / "proc")
    shutil.rmtree(path)


@pytest.mark.parametrize("kind", INSTALL)
def test_a_package_keeps_updatedb_out_until_it_is_removed(root, kind):
    before = root("cat /etc/updatedb.conf")
    assert root.indexes_the_mount()
    root(INSTALL[kind])
    assert not root.indexes_the_mount()
    version = root("briskfs --version").split()[1]
    assert root("briskctl --version; /sbin/mount.fuse.briskfs -V").split()[1::2] == [version] * 2
    root(REMOVE[kind])
    assert root("cat /etc/updatedb.conf") == before


def test_a_locate_that_is_installed_later_is_kept_out_too(root):
    root("dpkg --purge plocate")
    root(INSTALL["deb"])
    root("dpkg --install /opt/plocate.deb")
    assert not root.indexes_the_mount()


def test_the_packages_carry_the_programs_version(lab, prepared):
    version = run(lab.briskctl, "--version").stdout.split()[1]
    assert list(prepared.glob(f"deb/briskfs_{version}_*.deb"))
    assert list(prepared.glob(f"rpm/briskfs-{version}-*.rpm"))
