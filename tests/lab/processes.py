"""Running commands and functions: as other users, in the background, and until something holds."""

import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

PATIENCE = 30  # seconds; only a failing test waits this long


@dataclass(frozen=True)
class User:
    """An identity. Only ALICE and BOB have a name in the lab's /etc/passwd."""

    uid: int
    gid: int
    groups: tuple = ()

    def popen_arguments(self):
        return {"user": self.uid, "group": self.gid, "extra_groups": list(self.groups)}


ALICE = User(61001, 61001)
BOB = User(61002, 61002)
ANONYMOUS = User(61099, 61099)  # whom the all_squash export takes everybody for


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Polls until condition() is true, and returns its value."""
    deadline = time.monotonic() + timeout
    pause = 0.001
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.3, 0.05)
    return value


def within_a_second(condition, what):
    """Polls until condition() is true. Fails if a try that began over a second from now is not.

    A slow machine only makes the tries fewer. The margin is for the kernel, which starts to count
    an answer's lifetime when its caller next runs.
    """
    deadline = time.monotonic() + 1.3
    while True:
        is_late = time.monotonic() > deadline
        if condition():
            return
        assert not is_late, f"over a second has passed without {what}"
        time.sleep(0.02)


def at_once(function, items):
    """Calls function(item) for each, in threads that start together. Returns the results."""
    start = threading.Barrier(len(items))

    def call(item):
        start.wait()
        return function(item)

    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(call, items))


def run(*command, user=None, check=True, **arguments):
    """subprocess.run with captured text. A failure shows the command's own complaint."""
    if user:
        arguments = {"cwd": "/", **user.popen_arguments(), **arguments}
    if "input" not in arguments:
        arguments.setdefault("stdin", subprocess.DEVNULL)
    words = [word if isinstance(word, bytes) else str(word) for word in command]
    result = subprocess.run(words, capture_output=True, errors="surrogateescape", **arguments)
    if check and result.returncode != 0:
        raise AssertionError(f"{words[:8]} exited {result.returncode}: {result.stderr[-2000:]}")
    return result


class Background:
    """Calls function(*arguments) in a forked process, which briskfs sees as another caller.

    The child inherits open descriptors, and so keeps those files open until it ends.
    """

    unfinished = set()

    def __init__(self, function, *arguments, user=None):
        reader, writer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                with open(writer, "wb") as pipe:
                    pipe.write(pickle.dumps(self._outcome(function, arguments, user)))
            finally:
                os._exit(0)
        os.close(writer)
        self._pipe = open(reader, "rb")
        self.unfinished.add(self)

    @staticmethod
    def _outcome(function, arguments, user):
        try:
            if user:
                os.setgroups(user.groups)
                os.setresgid(user.gid, user.gid, user.gid)
                os.setresuid(user.uid, user.uid, user.uid)
            return function(*arguments), None, None
        except Exception as error:
            return None, error, traceback.format_exc()
        except BaseException as error:  # pytest's own outcomes cannot be pickled
            return None, AssertionError(str(error)), traceback.format_exc()

    def done(self, within=0):
        """Whether it has ended, or does within that many seconds."""
        return self._pipe.closed or bool(select.select([self._pipe], [], [], within)[0])

    def is_waiting(self):
        """Whether it is asleep, and stays so for a moment."""

        def progress():
            with open(f"/proc/{self.pid}/status") as status:
                return [line for line in status if line.startswith("State") or "ctxt" in line]

        before = progress()
        time.sleep(0.05)
        return progress() == before and before[0].split()[1] in "SD"

    def result(self):
        """Waits, then returns what the function returned or raises what it raised."""
        message = self._pipe.read()
        status = self._reap()
        assert message, f"the process ended with wait status {status} and no result"
        value, error, trace = pickle.loads(message)
        if error:
            raise error from RuntimeError(f"in the background:\n{trace}")
        return value

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self._reap()

    def _reap(self):
        status = os.waitpid(self.pid, 0)[1]
        self._pipe.close()
        self.unfinished.discard(self)
        return status


@contextlib.contextmanager
def repeating(*functions, user=None):
    """Calls each over and over in a process of its own, for the block and at least once in it."""
    stop, started = multiprocessing.Event(), multiprocessing.Semaphore(0)

    def repeat(function):
        started.release()
        function()
        while not stop.is_set():
            function()

    processes = [Background(repeat, function, user=user) for function in functions]
    try:
        for _ in processes:
            started.acquire()
        yield
    finally:
        stop.set()
    for process in processes:
        process.result()


def run_as(user, function, *arguments):
    """Calls a function as another user, and returns or raises what it did."""
    return Background(function, *arguments, user=user).result()
