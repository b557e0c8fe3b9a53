"""Makes and removes large directories inside the guest: through the window, a file takes 4 ms."""

import os
from pathlib import Path

from . import files, lab
from .linux_server import STORE, WINDOW, shared_guest

WORTH_A_COMMAND = 100  # files


def _in_guest(path):
    return STORE / Path(path).relative_to(WINDOW)


def install(package):
    """Call it before the tests import make_files from `package`."""
    make_files, remove = files.make_files, lab._remove
    filled = set()

    def make_files_there(directory, count, prefix="f", content=b""):
        path = Path(directory)
        if WINDOW not in path.parents or count < WORTH_A_COMMAND or content or not prefix.isalnum():
            return make_files(directory, count, prefix, content)
        os.makedirs(path, exist_ok=True)
        script = f"umask 022; seq -f {prefix}%07.0f 0 {count - 1} | xargs touch"
        shared_guest().run(["env", "-C", _in_guest(path), "sh", "-ec", script], timeout=3600)
        filled.update([path, *path.parents])
        return [f"{prefix}{number:07}" for number in range(count)]

    def remove_there(path):
        if path in filled and WINDOW in path.parents:
            command = ["find", _in_guest(path), "-type", "f", "-delete"]
            shared_guest().run(command, timeout=3600, check=False)
        remove(path)

    package.make_files = files.make_files = make_files_there
    lab._remove = remove_there
