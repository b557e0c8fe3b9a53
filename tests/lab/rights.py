"""Files with chosen owners and rights, and what a user is refused."""

import os

from .files import error_of
from .processes import run, run_as


def denial(user, function, *arguments):
    """The errno with which the call fails for that user, or None."""
    return run_as(user, error_of, function, *arguments)


def make_directory(path, mode, uid=0, gid=0):
    path.mkdir()
    os.chown(path, uid, gid)
    path.chmod(mode)
    return path


def make_file(path, mode, uid=0, gid=0):
    path.write_text("secret")
    os.chown(path, uid, gid)
    path.chmod(mode)
    return path


def owner_of(path):
    status = os.lstat(path)
    return status.st_uid, status.st_gid


def set_acl(path, user, rights):
    run("setfacl", "-m", f"u:{user.uid}:{rights}", path)
