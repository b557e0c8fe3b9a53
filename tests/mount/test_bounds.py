"""Memory, descriptors and work stay bounded, however large the tree or the crowd."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from lab import Directory, listing, make_files, make_tree, namespaces, run, snapshot, wait_until

MIB = 1 << 20


def cache_of(lab, mount):
    (status,) = json.loads(run(lab.briskctl, "status", "--json", mount).stdout)["mounts"]
    return status["cache"]


def wait_until_within_limit(lab, mount):
    def within():
        cache = cache_of(lab, mount)
        return cache["bytes"] <= cache["limit_bytes"] and cache

    return wait_until(within, "the cache to shrink to its limit")


def sizes(top):
    return sorted(run("find", top, "-type", "f", "-printf", r"%P %s\n").stdout.splitlines())


@pytest.fixture
def unsanitized(lab):
    if lab.sanitizer != "none":
        pytest.skip("a sanitizer's own memory would be measured")


def test_a_walk_over_far_more_than_fits_gives_the_kernels_inodes_back(lab, share):
    make_tree(share.path, depth=1, branching=80, files=500)
    mount = share.mount("cache_size=1M")
    assert sizes(mount) == sizes(share)
    cache = wait_until_within_limit(lab, mount)
    assert cache["limit_bytes"] == MIB
    assert cache["nodes"] < 40_000 / 4 and cache["entries"] < 40_000 / 4
    assert listing(mount / "d0") == listing(share / "d0")


def test_what_is_in_use_survives_eviction(lab, share):
    names = make_files(share / "read", 8000)
    make_tree(share / "other", depth=1, branching=16, files=500)
    (share / "home/work").mkdir(parents=True)
    mount = share.mount("cache_size=1M")
    os.chdir(mount / "home/work")
    inode = os.stat(mount / "other/d0/f0000000").st_ino
    with Directory(mount / "read", 1024) as directory, open("f", "wb") as file:
        seen = directory.batch()
        assert sizes(mount / "other") == sizes(share / "other")
        assert sorted(seen + directory.rest()) == names
        file.write(b"data")
    wait_until_within_limit(lab, mount)
    assert os.getcwd() == str(mount / "home/work")
    assert snapshot(".") == snapshot(share / "home/work") == {"f": b"data"}
    assert os.stat(mount / "other/d0/f0000000").st_ino == inode


def test_rm_r_of_more_than_fits(share):
    make_tree(share / "top", depth=1, branching=4, files=1500)
    run("rm", "-r", share.mount("cache_size=1M") / "top")
    assert listing(share) == []


@pytest.mark.slow
def test_resident_memory_levels_off_in_a_long_walk(unsanitized, share):
    make_tree(share.path, depth=2, branching=10, files=1500)
    mount = share.mount("cache_size=4M")
    resident = []
    for number in range(10):
        assert len(sizes(mount / f"d{number}")) == 15_000
        resident.append(mount.resident_bytes())
    # Keeping the last 90,000 entries would take four times this.
    assert resident[-1] - resident[3] < 6 * MIB, resident


@pytest.mark.slow
def test_resident_memory_levels_off_over_rounds_of_create_list_delete(unsanitized, lab, mount):
    resident = []
    for _ in range(10):
        make_tree(mount / "top", depth=2, branching=4, files=40)
        run("ls", "-lR", mount / "top")
        run("rm", "-r", mount / "top")
        resident.append(mount.resident_bytes())
    assert resident[-1] - resident[3] < MIB, resident
    wait_until(lambda: cache_of(lab, mount)["nodes"] == 1, "every node but the root to be freed")
    assert cache_of(lab, mount)["entries"] <= 1  # that "top" is gone


def test_it_runs_with_256_descriptors(share):
    make_tree(share / "top", depth=2, branching=18, files=1)
    mount = share.mount(prefix=["prlimit", "--nofile=256:256"])
    assert snapshot(mount) == snapshot(share)
    directories = [Directory(path) for path in (mount / "top").glob("*/*")]
    assert all(len(directory.rest()) == 1 for directory in directories)
    for directory in directories:
        os.close(directory.fd)
    run("rm", "-r", mount / "top")
    assert listing(share) == []


def cost_of_listing(share, directory, count):
    """The daemon's processor seconds and resident bytes for a cold pass with attributes."""
    mount = share.second_mount("cache_size=4G")
    before = mount.resident_bytes()
    listed = run("sh", "-c", 'find "$0" -type f -size -1 -printf . | wc -c', mount / directory)
    assert int(listed.stdout) == count
    cost = mount.processor_seconds(), mount.resident_bytes() - before
    assert mount.unmount() == 0
    return cost


@pytest.mark.slow
@pytest.mark.backends("local", "nfs3")
def test_names_that_collide_under_common_hashes_cost_no_more(share):
    """Either block of a pair adds the same to a hash with multiplier 31, or 33."""
    count = 1 << 15
    for directory, blocks in {"plain": "ab cd", "31": "Aa BB", "33": "Ab BA"}.items():
        (share / directory).mkdir()
        for parts in itertools.product(blocks.split(), repeat=15):
            os.mknod(share / directory / "".join(parts))
    plain, _ = cost_of_listing(share, "plain", count)
    for directory in ("31", "33"):
        # One chain of them all would take 500 million comparisons.
        assert cost_of_listing(share, directory, count)[0] < 4 * plain + 0.5


@pytest.mark.huge
@pytest.mark.timeout(900)
@pytest.mark.backends("local", "nfs3")
def test_cost_is_linear_up_to_two_million_entries(unsanitized, share):
    make_files(share / "small", 100_000)
    make_files(share / "large", 2_000_000)
    small_seconds, small_bytes = cost_of_listing(share, "small", 100_000)
    large_seconds, large_bytes = cost_of_listing(share, "large", 2_000_000)
    print(f"{small_seconds=:.2f} {large_seconds=:.2f} {small_bytes=:,} {large_bytes=:,}")
    # Linear is 20 times as much, and quadratic 400.
    assert large_seconds < 80 * small_seconds
    assert large_bytes < 30 * small_bytes


@pytest.mark.backends("nfs")
def test_a_thousand_blocked_callers_do_not_stop_answers_from_the_cache(lab, share, link):
    blocked = make_files(share / "blocked", 1000)
    cached = make_files(share / "cached", 500)
    share.settle()  # or the pass below would fetch again, and need the link for a second page
    mount = share.mount("actimeo=600")
    run("ls", "-l", mount / "blocked", mount / "cached")
    connections = lab.directory()
    namespaces.mount("none", connections, "fusectl")
    waiting = Path(connections, str(os.minor(os.stat(mount).st_dev)), "waiting")

    with ThreadPoolExecutor(len(blocked)) as pool, Directory(mount / "cached", 512) as directory:
        seen = directory.batch()
        with link.stalled():
            callers = [pool.submit(os.chmod, mount / "blocked" / name, 0o600) for name in blocked]
            wait_until(lambda: int(waiting.read_text()) >= 1000, "every caller to block")
            assert sorted(seen + directory.rest()) == cached
            assert all(os.stat(mount / "cached" / name).st_size == 0 for name in cached)
            assert not any(caller.done() for caller in callers)
    assert [caller.result() for caller in callers] == [None] * 1000
