"""tools/try, as a new user runs it."""

import os
import re
from pathlib import Path

import pytest

from lab import listing, make_tree, namespaces, run, snapshot

TRY = Path(__file__).resolve().parents[2] / "tools/try"
pytestmark = pytest.mark.slow


@pytest.fixture
def run_try(pytestconfig):
    environment = {**os.environ, "BRISKFS_BUILD": pytestconfig.option.build}
    return lambda *arguments, **more: run(TRY, *arguments, env=environment, **more)


def test_the_demonstration_runs_and_cleans_up(run_try):
    before = namespaces.mounts()
    output = run_try().stdout
    listing_calls = dict(re.findall(r"^(.+?) +[\d.]+ s +[\d,]+ +(\d+)$", output, re.MULTILINE))
    assert len(listing_calls) == 5, output
    assert (
        listing_calls["ten of those at once, cold"] == listing_calls["ls -l of 20,000 files, cold"]
    )
    assert listing_calls["ls -l again"] == "0"
    assert "with delete=sync" in output
    assert namespaces.mounts() == before


@pytest.mark.backends("local", "nfs3")
def test_it_mounts_the_users_share_and_changes_nothing(lab, share, run_try):
    make_tree(share.path, depth=1, branching=2, files=2)
    point = lab.directory()

    def state():
        return {path: os.lstat(share / path).st_ctime_ns for path in [".", *snapshot(share)]}

    before = state()
    assert f"umount {point}" in run_try(share.source, point).stdout
    assert snapshot(point) == snapshot(share)
    run("umount", point)
    assert state() == before and listing(point) == []


def test_a_bad_source_fails_and_mounts_nothing(lab, run_try):
    result = run_try("/no/such/source", lab.directory(), check=False)
    assert result.returncode != 0 and "/no/such/source" in result.stderr
    assert "Mounted" not in result.stdout and namespaces.fuse_mounts() == []
