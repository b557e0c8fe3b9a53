"""tools/try, as a new user runs it."""

import os
import re
from pathlib import Path

import pytest

from lab import listing, make_tree, namespaces, run, snapshot

TRY = Path(__file__).resolve().parents[2] / "tools/try"


def check_demonstration(run_try):
    before = namespaces.mounts()
    output = run_try().stdout
    listings = dict(re.findall(r"^(.+?) +[\d.]+ s +[\d,]+ +(\d+)$", output, re.MULTILINE))
    assert len(listings) == 5, output
    assert listings["ten of those at once, cold"] == listings["ls -l of 20,000 files, cold"]
    assert listings["ls -l again"] == "0"
    assert "with delete=sync" in output
    assert namespaces.mounts() == before


def check_own_share(run_try, share, point):
    def changes():
        return {path: os.lstat(share / path).st_ctime_ns for path in [".", *snapshot(share)]}

    make_tree(share.path, depth=1, branching=2, files=2)
    before = changes()
    assert f"umount {point}" in run_try(share.source, point).stdout
    assert snapshot(point) == snapshot(share)
    run("umount", point)
    assert changes() == before and listing(point) == []


def check_bad_source(run_try, point):
    result = run_try("/no/such/source", point, check=False)
    assert result.returncode != 0 and "/no/such/source" in result.stderr
    assert "Mounted" not in result.stdout and namespaces.fuse_mounts() == []


@pytest.mark.slow
@pytest.mark.backends("nfs3")
def test_try(lab, share):
    """One test, because it starts by building in a directory of its own."""
    environment = {**os.environ, "BRISKFS_BUILD": str(lab.directory()), "CFLAGS": "-O0 -g0"}

    def run_try(*arguments, check=True):
        return run(TRY, *arguments, env=environment, check=check)

    check_demonstration(run_try)
    check_own_share(run_try, share, lab.directory())
    check_bad_source(run_try, lab.directory())
