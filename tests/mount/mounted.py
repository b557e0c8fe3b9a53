"""Checks that the tests of briskfs and of mount.briskfs share."""

import json
import os
from pathlib import Path

from lab import namespaces, run, wait_until


def mount_table_entry(path):
    """What findmnt shows for a mount point that has exactly one mount."""
    output = run("findmnt", "--json", "--mountpoint", path).stdout
    (entry,) = json.loads(output)["filesystems"]
    return {**entry, "options": set(entry["options"].split(","))}


def assert_refused(result, status, *words):
    """One line that holds the words, that exit status, and nothing left behind."""
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert result.stderr.startswith("briskfs: ") and result.stderr.count("\n") == 1, result.stderr
    for word in words:
        assert word in result.stderr, result.stderr
    assert not namespaces.fuse_mounts()


def daemons():
    """The briskfs processes, whether or not they have mounted yet."""
    found = []
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            text = status.read_text(errors="replace")
        except OSError:
            continue
        if text.splitlines()[0].endswith("briskfs") and "\nState:\tZ" not in text:
            found.append(int(status.parent.name))
    return found


def unmount_and_wait(path):
    """For a daemon that runs in the background."""
    namespaces.unmount(path)
    wait_until(lambda: not daemons(), "the daemon to exit")


def directory_of(lab, user):
    path = lab.directory()
    os.chown(path, user.uid, user.gid)
    return path
