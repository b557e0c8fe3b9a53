"""Debian's kernels for the guest, and the initramfs that it starts from.

Packages are downloaded and unpacked into a cache directory, never installed. A directory there
is either complete or absent. Only `unpacked` uses the network, so call `kernel()` once before
entering a network namespace.
"""

import lzma
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

KERNEL_PACKAGE = "linux-image-6.12-amd64"
# Debian 11's 5.10. Debian 12's 6.1 has been given FUSE's expire-only invalidation.
OLD_KERNEL_PACKAGE = "linux-image-amd64/bullseye"
BUSYBOX_PACKAGE = "busybox-static"

# What every init does before the caller's part.
PROLOGUE = """#!/bin/busybox sh
/bin/busybox --install -s /bin
set -e
mkdir -p /proc /sys /dev /root
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*.ko; do insmod "$module"; done
"""


def cache_directory():
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "briskfs" / "guest"


def _output(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(command)}: {done.stderr.strip()}; try `apt-get update`")
    return done.stdout


def _options_for(suite, scratch):
    """Makes apt see another release of Debian, without touching this system's lists."""
    Path(scratch, "lists", "partial").mkdir(parents=True)
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    line = f"deb [signed-by={keyring}] http://deb.debian.org/debian {suite} main\n"
    Path(scratch, "sources.list").write_text(line)
    settings = {
        "Etc::SourceList": f"{scratch}/sources.list",
        "Etc::SourceParts": "-",
        "State::Lists": f"{scratch}/lists",
        "State::status": "/dev/null",
        "Cache": scratch,
    }
    options = [f"-oDir::{name}={value}" for name, value in settings.items()]
    _output("apt-get", *options, "update")
    return options


def unpacked(package, real_names=lambda name, options: [name]):
    """The directory that holds the files of a Debian package: NAME, or NAME/SUITE."""
    name, _, suite = package.partition("/")
    target = cache_directory() / package.replace("/", "-")
    if target.is_dir():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        options = _options_for(suite, scratch) if suite else []
        _output("apt-get", *options, "download", *real_names(name, options), cwd=scratch)
        for archive in Path(scratch).glob("*.deb"):
            _output("dpkg-deb", "-x", archive.name, "files", cwd=scratch)
        try:
            Path(scratch, "files").rename(target)
        except OSError:
            if not target.is_dir():  # otherwise another run got there first
                raise
    return target


def _image_behind(metapackage, options):
    needs = _output("apt-cache", *options, "depends", metapackage)
    return [re.search(r"Depends: (linux-image-\S+)", needs)[1]]


def with_libraries(names, options):
    """For unpacked("NAME+NAME/SUITE"): those packages, and every library that they need there."""
    names = names.split("+")
    plan = _output("apt-get", *options, "--simulate", "--no-install-recommends", "install", *names)
    return names + re.findall(r"(?m)^Inst (z?lib\S+)", plan)


def _module_name(path):
    return Path(path).name.split(".")[0].replace("-", "_")


@dataclass(frozen=True)
class Kernel:
    image: Path
    module_files: dict
    built_in: set
    busybox: Path

    def _load_order(self, names, ordered):
        """Adds each module's contents to `ordered`, after those of the modules that it needs."""
        for name in map(_module_name, names):
            if name in ordered or name in self.built_in:
                continue
            if name not in self.module_files:
                raise LookupError(f"{self.image.name} has no module {name}")
            contents = self.module_files[name].read_bytes()
            if self.module_files[name].suffix == ".xz":
                contents = lzma.decompress(contents)
            needs = re.search(rb"\0depends=([^\0]*)", contents)[1].decode()
            self._load_order(filter(None, needs.split(",")), ordered)
            ordered[name] = contents
        return ordered

    def write_modules(self, directory, names):
        """Those modules and the ones that they need, as files that sort in the order of loading."""
        for position, (name, contents) in enumerate(self._load_order(names, {}).items()):
            Path(directory, f"{position:03}-{name}.ko").write_bytes(contents)

    def write_initramfs(self, path, modules, script):
        """Its init mounts /proc, /sys and /dev, loads `modules`, then runs `script` in busybox.

        The first command that fails ends the guest. /root is an empty directory.
        """
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            (root / "bin").mkdir()
            (root / "modules").mkdir()
            shutil.copy(self.busybox, root / "bin" / "busybox")
            self.write_modules(root / "modules", modules)
            (root / "init").write_text(PROLOGUE + script)
            (root / "init").chmod(0o755)
            names = "".join(f"{entry.relative_to(root)}\n" for entry in sorted(root.rglob("*")))
            with open(path, "wb") as archive:
                subprocess.run(
                    [self.busybox, "cpio", "-o", "-H", "newc"],
                    input=names.encode(),
                    stdout=archive,
                    stderr=subprocess.PIPE,
                    cwd=root,
                    check=True,
                    timeout=120,
                )
        return Path(path)


def kernel(package=KERNEL_PACKAGE):
    root = unpacked(package, _image_behind)
    (image,) = root.glob("boot/vmlinuz-*")
    files = {_module_name(path): path for path in root.rglob("*.ko*")}
    built_in = set(map(_module_name, next(root.rglob("modules.builtin")).read_text().split()))
    return Kernel(image, files, built_in, next(unpacked(BUSYBOX_PACKAGE).rglob("bin/busybox")))


if __name__ == "__main__":
    print(kernel().image)
