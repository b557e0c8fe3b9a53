"""xprtsec against Linux's own server and tlshd. Its exports refuse whatever comes in the clear."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from lab import BOB, Background, MountError, listing, make_files, run
from lab.certificates import Authority, tlshd_conf
from lab.linux_server import LinuxServer
from lab.linux_tls import LinuxTlsServer
from lab.rights import set_acl

# Each test chooses its own versions.
pytestmark = pytest.mark.backends("nfs4.2")


@pytest.fixture(scope="module")
def server(session_lab, pytestconfig):
    if not pytestconfig.option.server.endswith(LinuxServer.__name__):
        pytest.skip("it needs Linux's server; see tools/test-linux")
    directory = Path(tempfile.mkdtemp(dir=session_lab.root))
    with contextlib.closing(LinuxTlsServer(directory)) as server:
        server.start()
        yield server


@pytest.fixture
def share(lab, backend, server):
    server.demand("plain", "tls:mtls")
    server.show(server.authority.issue(server.address))
    return lab.share(backend, server=server)


def mount(share, options, identity=None):
    config = share.lab.directory() / "tlshd.conf"
    config.write_text(tlshd_conf(identity, truststore=share.server.authority.certificate))
    source = f"{share.server.address}:{share.served_as}"
    return share.lab.mount(source, options, env={"BRISKFS_TLS_CONFIG": str(config)})


def refusal(*arguments):
    with pytest.raises(MountError) as failure:
        mount(*arguments)
    return failure.value.log


def test_data_and_bulk_deletes(share):
    data = os.urandom((1 << 20) + 123)
    for version in ("3", "4.0", "4.2"):
        names, mounted = make_files(share / "d", 100), mount(share, f"xprtsec=tls,vers={version}")
        (mounted / version).write_bytes(data)
        assert (mount(share, f"xprtsec=tls,vers={version}") / version).read_bytes() == data
        assert listing(mounted / "d") == names
        run("rm", "-r", mounted / "d")
        assert not (share / "d").exists() and "TLS" not in mounted.log()


def test_nfsacl_goes_inside_it_too(share):
    (share / "f").touch()
    file = mount(share, "xprtsec=tls,vers=3,acl") / "f"
    set_acl(file, BOB, "rw-")
    for path in (share / "f", file):
        assert f"user:{BOB.uid}:rw-" in run("getfacl", "-n", path).stdout


def test_what_an_export_demands(lab, share, server):
    assert "mount with xprtsec=tls" in refusal(share, "vers=3")
    server.demand("plain", "mtls")
    assert "mount with xprtsec=mtls" in refusal(share, "xprtsec=tls,vers=3")
    assert "mount with xprtsec=mtls" in refusal(share, "xprtsec=tls,vers=4")
    assert "mount with xprtsec=tls" in refusal(share, "vers=4")
    other = Authority(lab.directory(), "Stranger").issue("laptop")
    assert "refuses this machine's certificate" in refusal(share, "xprtsec=mtls", other)
    mounted = mount(share, "xprtsec=mtls", server.authority.issue("laptop"))
    (mounted / "f").write_text("text")
    assert (share / "f").read_text() == "text"


def test_a_server_that_cannot_prove_itself(lab, share, server):
    server.show(Authority(lab.directory(), "Stranger").issue(server.address))
    assert "is not trusted" in refusal(share, "xprtsec=tls,retry=5")
    server.show(None)
    assert "check that tlshd" in refusal(share, "xprtsec=tls,retry=5")


def test_a_restart_without_tlshd_and_then_with_a_wrong_certificate(share, server):
    data, mounted = os.urandom(200_000), mount(share, "xprtsec=tls,vers=4.2")
    with open(mounted / "f", "wb", buffering=0) as file:
        file.write(data)
        server.show(None)
        server.restart()
        writer = Background(lambda: file.write(data) and os.fsync(file))
        mounted.wait_for_log("check that tlshd")
        server.show(server.authority.issue("filer"))
        mounted.wait_for_log("is for filer, not for")
        assert not writer.done()
        server.show(server.authority.issue(server.address))
        writer.result()
    assert (share / "f").read_bytes() == data * 2
