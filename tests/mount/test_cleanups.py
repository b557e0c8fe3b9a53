"""The common ways of cleaning up keep P5, with default options and with `delete=eager`."""

import os
import shutil
import time

import pytest

from lab import Background, Directory, listing, make_files, run, snapshot
from lab.files import error_of

nfs_only = pytest.mark.backends("nfs3", "nfs4.2")  # test_removal.py has the versions between
JOBS, FILES = 5, 25
JOB, FILE = "job3", "job3-0000012"  # each comes after a long run, from either end

NODE = """for (const name of fs.readdirSync('.'))
    fs.rm(name, {recursive: true}, e => e && (console.error(e), process.exitCode = 1))"""
# Each runs in the directory `top`, with an empty directory elsewhere as $1.
CLEANUPS = {
    "rm": "rm -rf job*",
    "xargs": "find . -type f -print0 | xargs -0 -P2 -n20 rm",
    "systemd-tmpfiles": 'echo "e $PWD - - - mM:1h" | systemd-tmpfiles --clean -',
    "rsync": 'rsync -r --delete "$1"/ .',
    "node": f'node -e "{NODE}"',
    "rmdir": "rmdir job*",
    "find": "find . -type f -exec rm {} ';'",
}
LEAVE_DIRECTORIES = ("xargs", "find")
# Their exit status says that a directory stays. The others may only print it, or ignore it.
REPORT_WHAT_STAYS = ("rm", "rmdir", "node")


class Cleanup:
    def __init__(self, share, name, options):
        self.share, self.name, self.options = share, name, options
        self.top = share / "top"
        self.target = JOB if name == "rmdir" else f"{JOB}/{FILE}"
        for number in range(1, JOBS + 1):
            job = self.top / f"job{number}"
            names = make_files(job, 0 if name == "rmdir" else FILES, prefix=f"{job.name}-")
            for path in [job / name for name in names] + [job]:
                os.utime(path, (0, time.time() - 86400))
        self.mount = share.mount(options)
        self.empty = share.lab.directory()

    def run(self):
        command = ["sh", "-c", CLEANUPS[self.name], "sh", self.empty]
        return run(*command, cwd=self.mount / "top", check=False)

    def sync(self):
        with Directory(self.mount) as handle:
            return error_of(os.fsync, handle.fd)

    def files_left(self):
        left = snapshot(self.top)
        assert snapshot(self.mount / "top") == left
        return {path: it for path, it in left.items() if isinstance(it, bytes)}

    def assert_failed(self, result):
        """The program has heard of it, or else the first sync does."""
        if self.name in REPORT_WHAT_STAYS and not self.options:
            assert result.returncode != 0
        assert self.sync() or JOB in result.stdout + result.stderr
        assert not self.sync()


@pytest.fixture(params=["", "delete=eager"], ids=["default", "eager"])
def options(request):
    return request.param


@pytest.fixture(params=CLEANUPS)
def cleanup(request, share, options):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    return Cleanup(share, request.param, options)


@pytest.mark.backends("local", "nfs3", "nfs4.2")
def test_a_file_that_the_server_refuses_stays_and_is_reported(share, cleanup):
    share.make_undeletable(f"top/{cleanup.target}")
    cleanup.assert_failed(cleanup.run())
    assert (cleanup.top / cleanup.target).exists()
    assert set(cleanup.files_left()) <= {cleanup.target}
    assert cleanup.name in LEAVE_DIRECTORIES or listing(cleanup.top) == [JOB]


@nfs_only
@pytest.mark.parametrize("lost", ["drop_call", "drop_reply"])
def test_a_cut_link_only_delays_it(share, cleanup, lost):
    cut = getattr(share.link, lost)("removal", name=os.path.basename(cleanup.target), cut=True)
    assert cleanup.run().returncode == 0
    if cleanup.name not in LEAVE_DIRECTORIES and not cleanup.options:
        assert listing(cleanup.top) == []
    assert not cleanup.sync()
    assert cut.caught == 1 and cleanup.files_left() == {}
    assert len(listing(cleanup.top)) == (JOBS if cleanup.name in LEAVE_DIRECTORIES else 0)


@nfs_only
def test_a_file_that_another_client_makes_meanwhile_survives(share, cleanup):
    other = share.second_mount()
    with share.link.hold_call("removal", name=os.path.basename(cleanup.target)) as held:
        cleaner = Background(cleanup.run)
        held.wait()
        (other / "top" / JOB / "theirs").write_text("precious")
    result = cleaner.result()
    if cleanup.name in LEAVE_DIRECTORIES:
        assert result.returncode == 0 and not cleanup.sync()
    elif cleanup.name == "systemd-tmpfiles":
        cleanup.sync()  # to it, a directory that is not empty is no failure
    else:
        cleanup.assert_failed(result)
    assert cleanup.files_left() == {f"{JOB}/theirs": b"precious"}


@nfs_only
def test_xargs_keeps_its_later_children_in_bulk(share, link):
    names = make_files(share / "d", 22)
    mount = share.mount()
    with link.hold_call("removal", name=names[21]):
        run("xargs", "-n20", "rm", input="\n".join(names), cwd=mount / "d")
        assert listing(mount / "d") == [] and names[21] in listing(share / "d")


@nfs_only
def test_the_first_removal_of_each_of_them_waits(share, link):
    names = make_files(share / "d", 40)
    mount = share.mount()
    share.make_undeletable(f"d/{names[20]}")
    result = run("xargs", "-n20", "rm", input="\n".join(names), cwd=mount / "d", check=False)
    assert result.returncode != 0 and names[20] in result.stderr


@nfs_only
@pytest.mark.reads_ahead
def test_the_operands_of_a_glob_are_read_ahead(share, link):
    for number in range(40):
        make_files(share / f"job{number}", 2)
    mount = share.mount()
    link.set_round_trip(ms=20)
    run("sh", "-c", "rm -rf job*", cwd=mount)
    assert listing(share) == []
    assert link.most_in_flight("listing") >= 4


@nfs_only
def test_an_eager_rm_r_returns_before_its_last_rmdir_is_done(share, link):
    make_files(share / "d", 3)
    mount = share.mount("delete=eager")
    with link.hold_call("removal", name="d"):
        run("rm", "-r", mount / "d")
        assert listing(mount) == [] and listing(share) == ["d"]
    run("sync", mount)
    assert listing(share) == []
