"""A libnfs that calls its own functions directly, as one that was linked with -Bsymbolic does."""

import os
import re
import struct
from pathlib import Path

import pytest

from lab import MountError, listing, make_files, run

pytestmark = pytest.mark.backends("nfs")
DT_NULL, DT_SYMBOLIC = 0, 16
FIRST_SONAME_OF_VERSION_6 = 15


def make_symbolic(library, directory):
    """Copies it, with DT_SYMBOLIC in a spare entry of its dynamic section. Returns the soname."""
    dynamic = run("readelf", "-d", library, env={**os.environ, "LC_ALL": "C"}).stdout
    start, count = re.search(r"offset (\w+) contains (\d+)", dynamic).groups()
    soname = re.search(r"soname: \[(.*)\]", dynamic)[1]
    entry = struct.Struct("lL")
    last = int(start, 16) + (int(count) - 1) * entry.size
    image = bytearray(library.read_bytes())
    if entry.unpack_from(image, last + entry.size) != (DT_NULL, 0):
        pytest.skip("this libnfs has no spare dynamic entry")
    entry.pack_into(image, last, DT_SYMBOLIC, 0)
    (directory / soname).write_bytes(image)
    return soname


def test_it_either_works_or_is_refused_with_the_remedy(lab, share, mount):
    maps = Path(f"/proc/{mount.pid}/maps").read_text()
    library, directory = Path(re.search(r"/.*/libnfs\.so.*", maps)[0]), lab.directory()
    soname = make_symbolic(library, directory)
    environment = {"LD_LIBRARY_PATH": f"{directory}:{library.parent}"}
    assert "Bsymbolic" not in mount.log()

    if int(soname.split(".")[2]) >= FIRST_SONAME_OF_VERSION_6:
        with pytest.raises(MountError) as refusal:
            share.second_mount(env=environment)
        assert "without -Bsymbolic" in refusal.value.log and refusal.value.log.count("\n") == 1
        return
    if lab.sanitizer != "none":
        pytest.skip("libnfs's own decoders misalign their results")
    symbolic, data = share.second_mount(env=environment), os.urandom(300_001)
    assert "Bsymbolic" in symbolic.log()
    names = make_files(share / "d", 7000)
    (share / "old").write_bytes(data)
    (symbolic / "new").write_bytes((symbolic / "old").read_bytes())
    assert (share / "new").read_bytes() == data
    assert sorted(listing(symbolic / "d")) == names
