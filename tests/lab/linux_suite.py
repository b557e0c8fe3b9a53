"""A pytest plugin that chooses the mount tests which tools/test-linux runs.

Emulation is slow, so --quick runs a fixed part of them, each on one NFS version only: none that is
in LEFT_OUT, those in ALWAYS unless their daemon is contained, and one in SAMPLE of the others. Of
the slow ones, only those in RECOVERY run.
"""

import importlib
import zlib

import pytest

SAMPLE = 6
# These need what only Linux's server has, such as ACLs.
ALWAYS = """
    test_beside_the_kernel.py test_kept_listings.py test_lock_recovery.py test_locks.py test_nfs4.py
    test_nlm.py test_server_permissions.py test_sparse_and_copy.py test_users.py test_versions.py
    test_nfs4_xattr.py test_tls_linux.py test_kerberos_expiry.py test_kerberos_faults.py
    test_posix_acls.py
""".split()
RECOVERY = "test_lock_recovery.py"
# Which server is behind the mount makes little difference to these.
LEFT_OUT = """
    test_bounds.py test_briskctl.py test_briskctl_top.py test_briskctl_users.py test_command_line.py
    test_control_socket.py test_lab.py test_mount_helper.py test_odd_servers.py test_remount.py
    test_nfs3_acls.py test_tls.py test_umount_helper.py
""".split()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only a part; see linux_suite.py")


def pytest_configure(config):
    # Only now is tests/ on the path.
    importlib.import_module("lab.linux_shortcuts").install(importlib.import_module("lab"))


def _backend(item):
    return item.callspec.params.get("backend") if hasattr(item, "callspec") else None


def _identity(item):
    """The same for one test on every backend."""
    return item.nodeid.replace(_backend(item), "")


def _part_of(items):
    versions = {}
    for item in items:
        if _backend(item) != "local":
            versions.setdefault(_identity(item), []).append(_backend(item))

    def is_chosen(item):
        if item.path.name in LEFT_OUT or (
            item.get_closest_marker("slow") and item.path.name != RECOVERY
        ):
            return False
        number = zlib.crc32(_identity(item).encode())
        if _backend(item) == "local":
            return number % SAMPLE == 0
        if "contained" in item.name or (item.path.name not in ALWAYS and number // 2 % SAMPLE):
            return False
        choices = versions[_identity(item)]
        if item.path.name == RECOVERY and _backend(item) == "nfs3":
            return True  # it shares no code with the others
        return _backend(item) == choices[number % len(choices)]

    return list(filter(is_chosen, items))


# First, so that the choice does not depend on --backends.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_backend, items)
    if config.option.quick:
        items[:] = _part_of(items)
