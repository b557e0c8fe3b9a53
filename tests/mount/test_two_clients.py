"""Two mounts of one share create, replace, rename and delete under each other."""

import os
import random
import shutil

import pytest

from lab import Background, listing, make_files, run, snapshot
from lab.files import error_of


@pytest.fixture
def other(share):
    return share.second_mount()


def random_change(generator, top, real, step):
    """Makes one change through `top` that is valid in the real directory as it now stands."""
    present = sorted(snapshot(real))
    directories = ["."] + [path for path in present if (real / path).is_dir()]
    files = [path for path in present if path not in directories]
    free = f"{generator.choice(directories)}/{generator.choice('abcd')}"
    choice = generator.random()
    if not (real / free).exists() and choice < 0.25:
        (top / free).mkdir()
    elif (real / free).is_dir() and choice < 0.3:
        shutil.rmtree(top / free)
    elif (real / free).is_dir():
        os.rename(top / free, top / f"moved{step}")
    elif files and choice < 0.45:
        os.rename(top / generator.choice(files), top / free)
    elif files and choice < 0.65:
        (top / generator.choice(files)).unlink()
    else:
        (top / free).write_text(f"step {step}" * generator.randrange(3))


@pytest.mark.parametrize("seed", range(2))
def test_taking_turns_each_sees_all_that_the_other_did(share, mount, other, seed):
    generator = random.Random(seed)
    for step in range(60):
        top = generator.choice([mount, other])
        assert snapshot(top) == snapshot(share), f"before step {step}"
        random_change(generator, top, share.path, step)
    assert snapshot(mount) == snapshot(other) == snapshot(share)


def test_a_file_that_is_replaced_between_opens_is_always_found(share, mount, other):
    for version in range(40):
        (other / "next").write_text(str(version))
        os.rename(other / "next", other / "f")
        assert (mount / "f").read_text() == str(version)


def test_a_file_that_is_deleted_and_made_again_is_always_found(mount, other):
    (other / "f").touch()
    for version, use in enumerate([os.chmod, os.truncate, lambda path, _: os.utime(path)] * 3):
        os.stat(mount / "f")
        (other / "f").unlink()
        (other / "f").write_text(str(version))
        use(mount / "f", 0o600)
        assert (mount / "f").read_bytes() == (other / "f").read_bytes()


def test_a_file_that_is_being_replaced_can_always_be_opened(share, mount, other):
    (share / "f").write_text("version")

    def replace():
        for version in range(150):
            (other / "next").write_text("version")
            # A server forgets a file with no name, even while another client reads it.
            os.link(other / "f", other / f"kept{version}")
            os.rename(other / "next", other / "f")

    writer = Background(replace)
    while not writer.done():
        assert (mount / "f").read_text() == "version"
    writer.result()


def test_a_path_works_after_its_directories_were_replaced(mount, other):
    for version in range(5):
        make_files(other / "a/b", 1, content=b"%d" % version)
        assert (mount / "a/b/f0000000").read_text() == str(version)
        (mount / "a/b/ours").touch()
        run("rm", "-r", other / "a")


def test_a_working_directory_follows_a_rename_elsewhere(share, mount, other):
    names = make_files(mount / "a/d", 3)
    os.chdir(mount / "a/d")
    os.rename(other / "a/d", other / "moved")
    if not share.is_nfs:  # test_held_files.py does without this
        os.stat(mount / "moved")
    assert listing(".") == names
    os.mkdir("made")
    assert listing(share / "moved") == listing(mount / "moved") == [*names, "made"]


def test_directories_that_swapped_places_elsewhere(share, mount, other):
    make_files(mount / "outer/inner", 2)
    snapshot(mount)
    os.rename(other / "outer/inner", other / "inner")
    os.rename(other / "outer", other / "inner/outer")
    assert snapshot(mount) == snapshot(share)
    run("rm", "-r", mount / "inner")
    assert listing(share) == []


def test_working_at_once_in_one_directory(share, mount, other):
    kept = make_files(share.path, 200, prefix="kept")

    def work(top, prefix):
        for _ in range(4):
            names = make_files(top, 25, prefix, content=b"data")
            os.rename(top / names[0], top / names[1])
            seen = listing(top)
            assert [name for name in seen if name.startswith((prefix, "kept"))] == names[1:] + kept
            for name in names[1:]:
                assert (top / name).read_bytes() == b"data"
            for name in names[1:]:
                (top / name).unlink()
        run("sync", top)

    for worker in [Background(work, mount, "a"), Background(work, other, "b")]:
        worker.result()
    assert listing(mount) == listing(other) == listing(share) == kept


def test_a_lock_directory_or_file_has_one_owner(mount, other):
    def claim(top):
        won = []
        for number in range(100):
            try:
                if number % 2:
                    os.mkdir(top / str(number))
                else:
                    os.close(os.open(top / str(number), os.O_CREAT | os.O_EXCL | os.O_WRONLY))
                won.append(number)
            except FileExistsError:
                pass
        return won

    first, second = Background(claim, mount), Background(claim, other)
    assert sorted(first.result() + second.result()) == list(range(100))


def test_with_delete_sync_unlinking_claims_work_once(share):
    names = make_files(share.path, 200)

    def claim(top):
        return [name for name in names if error_of(os.unlink, top / name) is None]

    mounts = [share.second_mount("delete=sync") for _ in range(2)]
    first, second = [Background(claim, top) for top in mounts]
    assert sorted(first.result() + second.result()) == names
