"""Workloads that no standard program offers. Each prints one JSON value.

They are a program of their own so that they run the same on the host and in the guest, and so
that the benchmark can give up on one that hangs.
"""

import json
import os
import queue
import select
import subprocess
import sys
import threading
import time


def command(text):
    """The seconds that a shell command takes, as seen from where it runs."""
    start = time.perf_counter()
    subprocess.run(text, shell=True, check=True, stdout=sys.stderr)
    return time.perf_counter() - start


def churn(directory):
    """The seconds of each create, close and unlink, from now until standard input closes."""
    times = []
    while not select.select([sys.stdin], [], [], 0)[0]:
        path = f"{directory}/churn{len(times)}"
        start = time.perf_counter()
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644))
        os.unlink(path)
        times.append(time.perf_counter() - start)
    return times


def create(directory, *names):
    """The seconds of each create, write of 4 KiB and close, straight after a listing.

    A file holds its own name, repeated.
    """
    os.listdir(directory)
    times = []
    for name in names:
        start = time.perf_counter()
        file = os.open(f"{directory}/{name}", os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o644)
        os.write(file, name.encode() * (4096 // len(name)))
        os.close(file)
        times.append(time.perf_counter() - start)
    return times


def fill(top, directories, files):
    """The seconds to make a tree of directories with that many files of 4 KiB each, and sync it.

    A file holds its directory's name and its own, repeated.
    """
    names = [f"{number:08}" for number in range(max(int(directories), int(files)))]
    start = time.perf_counter()
    os.mkdir(top)
    for directory in names[: int(directories)]:
        os.mkdir(f"{top}/{directory}")
        for name in names[: int(files)]:
            file = os.open(f"{top}/{directory}/{name}", os.O_CREAT | os.O_WRONLY, 0o644)
            os.write(file, (directory + name).encode() * 256)
            os.close(file)
    subprocess.run(["sync", top], check=True)
    return time.perf_counter() - start


def first_name(directory):
    """The seconds from opening a directory to its first name."""
    start = time.perf_counter()
    next(os.scandir(directory))
    return time.perf_counter() - start


def walk(directory, order):
    """The seconds that four threads with one queue take to list a tree, and the names they saw."""
    unlisted = {"breadth": queue.Queue, "depth": queue.LifoQueue}[order]()
    counts = []

    def work():
        while True:
            try:
                entries = list(os.scandir(unlisted.get()))
                counts.append(len(entries))
                for entry in filter(os.DirEntry.is_dir, entries):
                    unlisted.put(entry.path)
            finally:
                unlisted.task_done()

    start = time.perf_counter()
    unlisted.put(directory)
    for _ in range(4):
        threading.Thread(target=work, daemon=True).start()
    unlisted.join()
    return time.perf_counter() - start, sum(counts)


if __name__ == "__main__":
    probes = {probe.__name__: probe for probe in (command, churn, create, fill, first_name, walk)}
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))
