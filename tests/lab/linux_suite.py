"""A pytest plugin that chooses the mount tests which tools/test-linux runs.

Emulation is slow, so --quick runs a fixed part of them: none that is marked slow, each of the
others on one NFS version only, and one in SOURCE_SAMPLE of those on a local source.
"""

import importlib
import zlib

import pytest

SOURCE_SAMPLE = 3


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
        number = zlib.crc32(_identity(item).encode())
        if _backend(item) == "local":
            return number % SOURCE_SAMPLE == 0
        choices = versions[_identity(item)]
        return _backend(item) == choices[number % len(choices)]

    return [item for item in items if is_chosen(item) and not item.get_closest_marker("slow")]


# First, so that the choice does not depend on --backends.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    items[:] = filter(_backend, items)
    if config.option.quick:
        items[:] = _part_of(items)
