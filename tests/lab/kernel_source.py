"""Runs the local backend's mount tests in the guest, with their source on a kernel NFS mount.

    python3 -m lab.kernel_source BUILD NFS_VERSION [PYTEST_ARGUMENT...]

Inside the guest this file is also a pytest plugin, for what only the server can arrange.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import Lab, Share, linux_server, namespaces, run

CHECKOUT = Path(__file__).resolve().parents[2]
SOURCE = Path("/srv/source")
SILENCE_LIMIT = 3600  # each test has a limit of its own


def pytest_addoption(parser):
    parser.addoption("--served-from", help="where the server keeps what --local-root shows")


@pytest.fixture(autouse=True)
def immutable_on_the_server(pytestconfig, monkeypatch, lab):
    """NFS does not carry chattr."""
    paths = []

    def make_undeletable(share, name):
        path = share / name
        if SOURCE in path.parents:
            path = pytestconfig.option.served_from / path.relative_to(SOURCE)
        run("chattr", "+i", path)
        paths.append(path)

    monkeypatch.setattr(Share, "make_undeletable", make_undeletable)
    yield
    for path in paths:
        run("chattr", "-i", path, check=False)


def main(build, version, *arguments):
    linux_server.download()
    namespaces.enter()
    with Lab(build, linux_server.LinuxServer) as lab:
        # Compiled out here, since the guest would take a minute over it.
        python = ["env", "-C", CHECKOUT, "-u", namespaces.ROOT_VARIABLE]
        python += ["-u", "PYTHONDONTWRITEBYTECODE", f"PYTHONPYCACHEPREFIX={lab.root}/compiled"]
        python += [f"PYTHONPATH={CHECKOUT}/tests", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"]
        command = [*python, sys.executable, "-m", "pytest", "-p", "lab.kernel_source"]
        command += [f"--build={os.path.abspath(build)}", "--backends=local", *arguments]
        subprocess.run([*command, "--collect-only"], stdout=subprocess.DEVNULL, timeout=600)

        server = lab.server
        export = server.remote_path_of("plain", int(version[0]))
        options = f"vers={version},proto=tcp,addr={server.address}"
        options += ",mountproto=tcp,nolock" if version == "3" else ""
        server.guest.run(["mkdir", SOURCE])
        server.guest.run(
            ["mount", "-i", "-t", "nfs", "-o", options, f"{server.address}:{export}", SOURCE]
        )
        command += [f"--local-root={SOURCE}", f"--served-from={server.home}{export}"]
        return server.guest.run(
            command,
            timeout=SILENCE_LIMIT,
            check=False,
            echo=lambda line: print(line, end="", flush=True),
        ).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
