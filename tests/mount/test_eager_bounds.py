"""create=eager: memory is bounded, and past the bound callers wait."""

import multiprocessing
import os
from pathlib import Path

import pytest
from eager import creations, holding_changes, new_tree

from lab import listing, make_files, wait_until
from lab.files import holds

MOST_BYTES, MOST_CREATIONS = 64 << 20, 4096


def write_files(count, content, progress):
    for number in range(count):
        Path(f"f{number}").write_bytes(b"%d" % number + content)
        progress.value += 1


@pytest.mark.parametrize(
    "count, size",
    [(80, 1 << 20), pytest.param(MOST_CREATIONS + 300, 0, marks=pytest.mark.slow)],
    ids=["bytes", "names"],
)
@pytest.mark.backends("nfs3")
def test_a_caller_waits_at_the_bound_and_then_goes_on(lab, share, link, count, size):
    content, progress = os.urandom(size), multiprocessing.RawValue("i")
    tree = new_tree(share)
    with holding_changes(link):
        writer = tree.start(write_files, count, content, progress)
        tree.skip_if_stalled()
        wait_until(lambda: progress.value > count // 4 or writer.done(), "early answers")
        wait_until(lambda: writer.done() or writer.is_waiting(), "the writer to wait")
        assert not writer.done(within=0.2)
        assert progress.value <= MOST_CREATIONS and progress.value * size <= MOST_BYTES
        assert creations(lab, tree.mount)["pending_bytes"] <= MOST_BYTES + size
    writer.result()
    assert tree.sync().stderr == ""
    assert all(holds(tree.real / f"f{n}", b"%d" % n + content) for n in range(count))
    assert holds(tree / "f0", b"0" + content)


@pytest.mark.backends("nfs4.1")
@pytest.mark.slow
def test_what_has_been_sent_does_not_pile_up(lab, share):
    content = os.urandom(256 << 10)
    tree = new_tree(share)
    before = tree.mount.resident_bytes()
    names = make_files(tree.path, 1200, content=content)
    # A sanitizer keeps what is freed.
    assert lab.sanitizer != "none" or tree.mount.resident_bytes() - before < 2.5 * MOST_BYTES
    assert listing(tree) == names and holds(tree / names[0], content)
    assert tree.sync().stderr == ""
    assert all(holds(tree.real / name, content) for name in names)


@pytest.mark.backends("nfs4.2")
@pytest.mark.slow
def test_a_small_cache_evicts_nothing_that_is_unsent(share):
    tree = new_tree(share, "cache_size=1M")
    names = {f"d{n}": make_files(tree / f"d{n}", 1000, content=b"data") for n in range(5)}
    assert {name: listing(tree / name) for name in listing(tree)} == names
    assert tree.sync().stderr == ""
    assert all(holds(tree.real / d / name, b"data") for d in names for name in names[d])
