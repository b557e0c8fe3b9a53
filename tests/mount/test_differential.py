"""The same random system calls, on a mount and on a plain directory, give the same results.

A failure shows the calls that led to it. BRISKFS_SEEDS="FIRST LAST" runs other seeds.
"""

import errno
import itertools
import mmap
import multiprocessing
import os
import random
import stat

import pytest

from lab import ALICE, BOB, Background, wait_until
from lab.rights import make_directory, make_file

FIRST_SEED, LAST_SEED = map(int, os.environ.get("BRISKFS_SEEDS", "1 3").split())
STEPS = 700
SLOTS = 4
CLOSED = 2**30  # a descriptor that is never open
FILE_MODES = (0o644, 0o644, 0o600, 0o755, 0o444, 0o200, 0o000)
DIRECTORY_MODES = (0o755, 0o700, 0o1777, 0o750)
OPTIONS = ("", "actimeo=0", "cache_size=1M,lookupcache=positive")
BUSY = ("error", "EBUSY")
REFUSED = [("error", "EACCES"), ("error", "EPERM")]


def describe(status):
    """What two different file systems must agree on."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_mode, status.st_uid
    return status.st_mode, status.st_uid, status.st_size, status.st_nlink


def describe_tree(top):
    """With the names that share a file, and without needing the right to read anything."""
    found, names_of = {}, {}
    for directory, directories, files in os.walk(top):
        for name in directories + files:
            path = os.path.join(directory, name)
            status = os.lstat(path)
            found[os.path.relpath(path, top)] = entry = [describe(status)]
            names_of.setdefault(status.st_ino, set()).add(os.path.relpath(path, top))
            entry.append(names_of[status.st_ino])
            if stat.S_ISLNK(status.st_mode):
                entry.append(os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    entry.append(file.read())
    return found


class Side:
    """One directory and the files that are open in it. Each public method is one kind of step."""

    def __init__(self, top):
        self._top = top
        self._files = [CLOSED] * SLOTS

    def _at(self, path):
        return f"{self._top}/{path}"

    def open(self, slot, path, flags, mode):
        # Not to block on a FIFO, and not to hold a directory that is then removed.
        if not os.path.lexists(self._at(path)) or os.path.isfile(self._at(path)):
            fd = os.open(self._at(path), flags, mode)
            self.close(slot)
            self._files[slot] = fd

    def close(self, slot):
        fd, self._files[slot] = self._files[slot], CLOSED
        if fd != CLOSED:
            os.close(fd)

    def write(self, slot, size, seed):
        return os.write(self._files[slot], random.Random(seed).randbytes(size))

    def pwrite(self, slot, size, seed, offset):
        return os.pwrite(self._files[slot], random.Random(seed).randbytes(size), offset)

    def read(self, slot, size):
        return os.read(self._files[slot], size)

    def pread(self, slot, size, offset):
        return os.pread(self._files[slot], size, offset)

    def map_and_write(self, slot, offset):
        size = os.fstat(self._files[slot]).st_size
        if size > 0:
            with mmap.mmap(self._files[slot], size) as pages:
                pages[offset % size] ^= 0xFF
                return pages[:]

    def seek_end(self, slot):
        return os.lseek(self._files[slot], 0, os.SEEK_END)

    def ftruncate(self, slot, size):
        os.ftruncate(self._files[slot], size)

    def fsync(self, slot):
        os.fsync(self._files[slot])

    def fstat(self, slot):
        # On NFS an unlinked file keeps a hidden name, so the link count is left out.
        return describe(os.fstat(self._files[slot]))[:3]

    def truncate(self, path, size):
        os.truncate(self._at(path), size)

    def stat(self, path):
        return describe(os.lstat(self._at(path)))[:3], describe(os.stat(self._at(path)))[:3]

    def set_times(self, path, seconds):
        # Not a symlink's own, which nfs-ganesha leaves unchanged.
        os.utime(self._at(path), (seconds, seconds + 1))
        return os.stat(self._at(path)).st_mtime

    def chmod(self, path, file_mode, directory_mode):
        os.chmod(self._at(path), directory_mode if os.path.isdir(self._at(path)) else file_mode)

    def list(self, path):
        with os.scandir(self._at(path)) as entries:
            return sorted((each.name, each.is_dir(follow_symlinks=False)) for each in entries)

    def mkdir(self, path, mode):
        os.mkdir(self._at(path), mode)

    def mkfifo(self, path):
        os.mkfifo(self._at(path))

    def symlink(self, path, text):
        os.symlink(text, self._at(path))

    def readlink(self, path):
        return os.readlink(self._at(path))

    def link(self, path, other):
        os.link(self._at(path), self._at(other), follow_symlinks=False)

    def links(self, path, other):
        first, second = os.lstat(self._at(path)), os.lstat(self._at(other))
        return describe(first), describe(second), first.st_ino == second.st_ino

    def put(self, path, how, seed):
        with open(self._at(path), how) as file:
            file.write(str(seed))

    def get(self, path):
        with open(self._at(path), "rb") as file:
            return file.read()

    def patch(self, path, offset, seed):
        with open(self._at(path), "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), seed.to_bytes(4, "big"), offset)
            return os.pread(file.fileno(), 4, offset)

    def rename(self, path, other):
        os.rename(self._at(path), self._at(other))

    def unlink(self, path):
        os.unlink(self._at(path))

    def rmdir(self, path):
        os.rmdir(self._at(path))


def random_step(generator):
    pick, between = generator.choice, generator.randrange

    def path(last=30 * "abc" + "de"):
        return "/".join([*generator.choices("de", k=pick((0, 0, 1, 1, 2))), pick(last)])

    def directory():
        return path(10 * "de" + "a")

    def amount():
        return between(pick((20, 5000, 5000, 400000)))

    slot, seed = between(SLOTS), between(1 << 30)
    flags = pick((os.O_RDWR, os.O_RDWR, os.O_RDWR, os.O_WRONLY, os.O_RDONLY))
    for flag, chance in [(os.O_CREAT, 0.7), (os.O_APPEND, 0.2), (os.O_SYNC, 0.05)]:
        flags |= flag if generator.random() < chance else 0
    flags |= pick((0, 0, 0, os.O_EXCL if flags & os.O_CREAT else 0, os.O_TRUNC))
    steps = [
        (14, "open", slot, path(), flags, pick(FILE_MODES)),
        (2, "close", slot),
        (8, "write", slot, amount(), seed),
        (8, "pwrite", slot, amount(), seed, amount()),
        (4, "read", slot, amount()),
        (8, "pread", slot, amount(), amount()),
        (2, "map_and_write", slot, amount()),
        (2, "seek_end", slot),
        (2, "ftruncate", slot, amount()),
        (1, "fsync", slot),
        (3, "fstat", slot),
        (2, "truncate", path(), amount()),
        (6, "stat", path("abcde")),
        (2, "set_times", path(), seed),
        (2, "chmod", path("abcde"), pick(FILE_MODES), pick(DIRECTORY_MODES)),
        (5, "list", os.path.dirname(path())),
        (8, "mkdir", directory(), pick(DIRECTORY_MODES)),
        (1, "mkfifo", path()),
        (1, "symlink", path(), pick("abcde")),
        (1, "readlink", path()),
        (4, "link", path(), path()),
        (7, "rename", path(), path()),
        (2, "rename", directory(), directory()),
        (9, "unlink", path()),
        (4, "rmdir", directory()),
    ]
    return generator.choices(steps, [step[0] for step in steps])[0][1:]


def linking_step(generator):
    """Few files with many names. None stays open, so their link counts must agree too."""
    pick = generator.choice

    def path():
        return pick(("", "d/", "e/")) + pick("abc")

    seed = generator.randrange(1 << 30)
    steps = [
        (2, "mkdir", pick("de"), 0o777),
        (1, "chmod", pick("de"), 0o666, pick((0o777, 0o777, 0o777, 0o1777, 0o755, 0o700))),
        (1, "rename", pick("de"), pick("de")),
        (14, "link", path(), path()),
        (6, "rename", path(), path()),
        (8, "unlink", path()),
        (4, "put", path(), pick("wax"), seed),
        (6, "get", path()),
        (8, "links", path(), path()),
        (2, "truncate", path(), seed % 20),
        (2, "set_times", path(), seed),
        (3, "chmod", path(), pick((0o666, 0o666, *FILE_MODES)), 0o777),
        (2, "list", pick(("", "d", "e"))),
    ]
    return generator.choices(steps, [step[0] for step in steps])[0][1:]


def outcome(side, name, *arguments):
    try:
        return "ok", getattr(side, name)(*arguments)
    except OSError as error:
        # POSIX allows either for a directory that is in the way and not empty.
        either = name in ("rename", "rmdir") and error.errno == errno.EEXIST
        return "error", errno.errorcode[errno.ENOTEMPTY if either else error.errno]


class Caller:
    """A process that takes each step in both directories, with open files of its own."""

    def __init__(self, user, mounted, plain):
        self.user = user
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = Background(self._serve, theirs, Side(mounted), Side(plain), user=user)
        theirs.close()

    @staticmethod
    def _serve(pipe, mounted, plain):
        os.umask(0)
        for step, is_repeat in iter(pipe.recv, None):
            pipe.send((is_repeat or outcome(plain, *step), outcome(mounted, *step)))
        for slot in range(SLOTS):
            mounted.close(slot)
            plain.close(slot)

    def begin(self, step, is_repeat=False):
        """A repeat is taken on the mount alone."""
        self._pipe.send((step, is_repeat))

    def outcomes(self):
        return self._pipe.recv()

    def take(self, step, is_repeat=False):
        self.begin(step, is_repeat)
        return self.outcomes()

    def finish(self):
        self._pipe.send(None)
        self._process.result()


class Referee:
    def __init__(self, mode):
        self._mode, self._history, self.successes = mode, [], 0

    def judge(self, caller, step, expected, got):
        uid = caller.user.uid if caller.user else 0
        self._history.append(f"{uid}: {step} -> {expected!r:.60}")
        self.successes += expected[0] == "ok"
        # A refused call may be wrong in another way too. Which of the two is reported depends on
        # who checks the rights, and when.
        if self._mode.permissions == "server" and expected in REFUSED and got[0] == "error":
            if got[1] not in ("ESTALE", "EIO"):
                return
        if got != expected:
            recent = "\n".join(line for line in self._history[-300:-1] if "-> ('ok'" in line)
            raise AssertionError(f"{recent}\n{self._history[-1]}, but the mount gave {got!r:.60}")


@pytest.fixture
def plain(lab, share):
    plain = lab.directory()
    for top in (plain, share.path):
        os.chown(top, ALICE.uid, ALICE.gid)
        top.chmod(0o777)
    return plain


def assert_same_end(callers, mount, share, plain):
    for caller in callers:
        caller.finish()
    expected = describe_tree(plain)
    assert mount.unmount() == 0
    assert describe_tree(share) == expected


def take_turns(share, plain, seed, users, make_step=random_step, options=""):
    mount = share.mount(options)
    callers = [Caller(user, mount, plain) for user in users]
    generator, turns, referee = random.Random(seed), random.Random(seed), Referee(share.mode)
    for _ in range(STEPS):
        caller, step = turns.choice(callers), make_step(generator)
        expected, got = caller.take(step)
        if got == BUSY and share.is_nfs and len(users) > 1:
            # One user may have no right to move the stand-in for another's unlinked file (P7).
            for holder, slot in itertools.product(callers, range(SLOTS)):
                referee.judge(holder, ("close", slot), *holder.take(("close", slot)))
            got = wait_until(lambda: {caller.take(step, True)[1]} - {BUSY}, "the stand-ins").pop()
        referee.judge(caller, step, expected, got)
    assert referee.successes > STEPS / (4 if len(users) == 1 else 6)
    assert_same_end(callers, mount, share, plain)


every_seed = pytest.mark.parametrize("seed", range(FIRST_SEED, LAST_SEED + 1))
# These tests run in several modes, so by default they take fewer seeds.
some_seeds = every_seed if "BRISKFS_SEEDS" in os.environ else pytest.mark.parametrize("seed", [1])


@every_seed
def test_a_mount_behaves_like_a_plain_directory(share, plain, seed):
    take_turns(share, plain, seed, [ALICE if seed % 2 else None], options=OPTIONS[seed % 3])


@some_seeds
def test_it_does_so_without_reading_ahead(share, plain, seed):
    take_turns(share, plain, seed + 100, [None, ALICE], options="prefetch=off")


@some_seeds
@pytest.mark.every_mode
@pytest.mark.parametrize("make_step", [random_step, linking_step])
def test_it_does_so_for_several_users_who_take_turns(share, plain, seed, make_step):
    take_turns(share, plain, seed + 200, [None, ALICE, ALICE, BOB], make_step)


@some_seeds
@pytest.mark.every_mode
def test_it_does_so_for_several_users_at_once(share, plain, seed):
    """Each has a directory, and four bytes of every shared file. So no order changes a result."""
    users = [None, ALICE, ALICE, BOB, BOB, None]
    for top in (plain, share):
        for name in ("shared", *range(len(users))):
            make_directory(top / str(name), 0o777)
        for name in "xy":
            make_file(top / "shared" / name, 0o666).write_bytes(bytes(4 * len(users)))
    mount = share.mount()
    callers = [Caller(user, mount, plain) for user in users]
    generator, referee = random.Random(seed), Referee(share.mode)

    def step_of(number):
        pick = generator.choice
        if generator.random() < 0.4:
            name, *arguments = linking_step(generator)
            paths = 2 if name in ("link", "links", "rename") else 1
            return name, *(f"{number}/{path}" for path in arguments[:paths]), *arguments[paths:]
        mine, other = (f"{pick(('shared', number))}/{number}{pick('pq')}" for _ in range(2))
        return pick(
            [
                ("link", f"shared/{pick('xy')}", mine),
                ("link", f"shared/{pick('xy')}", mine),
                ("rename", mine, other),
                ("unlink", mine),
                ("patch", mine, 4 * number, generator.randrange(1 << 30)),
                ("patch", f"shared/{pick('xy')}", 4 * number, generator.randrange(1 << 30)),
            ]
        )

    for _ in range(STEPS // len(users)):
        steps = [step_of(number) for number in range(len(users))]
        for caller, step in zip(callers, steps):
            caller.begin(step)
        for caller, step in zip(callers, steps):
            referee.judge(caller, step, *caller.outcomes())
    assert referee.successes > STEPS / 4
    assert_same_end(callers, mount, share, plain)
