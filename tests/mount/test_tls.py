"""xprtsec=tls and mtls, through a front that ends TLS before the server."""

import contextlib
import errno
import fcntl
import os
import re
import ssl

import pytest

from lab import ALICE, Background, Ganesha, MountError, listing, make_files, namespaces, run
from lab import make_tree, wait_until
from lab.certificates import Authority, tlshd_conf
from lab.control import briskctl, status
from lab.files import fails_with
from lab.forger import words
from lab.kerberos import SERVER_NAME
from lab.locks import open_file, set_lock
from lab.tls import ADDRESS, NAME, Front, accepted, agree, record

# What happens before the first call is the same for every version.
one_version = pytest.mark.backends("nfs4.2")
each_protocol = pytest.mark.backends("nfs3", "nfs4.2")


@pytest.fixture
def front(lab, share):
    """Whatever the test does, nothing but the probe may come to it outside TLS."""
    if not isinstance(share.server, Ganesha):
        pytest.skip("the front is for a server that has no TLS; see test_tls_linux.py")
    with contextlib.closing(Front(share)) as front:
        yield front
        for mount in lab.mounts:
            if mount.is_mounted():
                assert mount.unmount() == 0
    assert front.in_the_clear == b""


def refusal(front, options="xprtsec=tls", **arguments):
    """Why the mount fails. It tries once, though it may take any version and retry for long."""
    front.share.options, before = "retry=5", front.probes
    with front.share.link.counting() as calls, pytest.raises(MountError) as failure:
        front.mount(options, **arguments)
    assert front.probes - before <= 1 and "still trying" not in failure.value.log
    assert calls.total == 0
    return failure.value.log


def stranger(front):
    return Authority(front.share.lab.directory(), "Stranger")


def other_authority(front):
    front.show(stranger(front).issue(NAME, ADDRESS))


def forged_authority(front):
    """It has the trusted one's name, and another key."""
    front.show(Authority(front.share.lab.directory()).issue(NAME, ADDRESS))


def certificate(*names, **details):
    return lambda front: front.show(front.authority.issue(*names, **details))


def revoked(front):
    identity = front.authority.issue(ADDRESS)
    front.show(identity)
    front.configure(crl=front.authority.revoke(identity))


def server_with(**settings):
    return lambda front: front.show(front.authority.issue(ADDRESS), **settings)


def front_with(**attributes):
    return lambda front: vars(front).update(attributes)


def reply_in_the_clear(probe):
    """After its own, the reply to the first call."""
    return agree(probe) + accepted(words((int.from_bytes(probe[:4], "big") + 1) % 2**32))


FAULTS = {
    "other authority": (other_authority, "signed by 'CN=Stranger', which is not trusted in /"),
    "forged authority": (forged_authority, "certificate fails a check .*signature"),
    "other name": (certificate("filer", "10.0.0.1"), "is for filer, 10.0.0.1, not for 127.0.0.1"),
    "expired": (certificate(ADDRESS, days=(-2, -1)), "has expired; renew it"),
    "not yet valid": (certificate(ADDRESS, days=(1, 2)), "is not valid yet; .* clock"),
    "revoked": (revoked, "has been revoked"),
    "no TLS": (front_with(answer=None), "does not offer TLS; turn that on"),
    "no verifier": (front_with(answer=accepted), "does not offer TLS"),
    "no tlshd": (front_with(shakes_hands=False), "hung up; check that tlshd"),
    "TLS 1.2": (server_with(newest=ssl.TLSVersion.TLSv1_2), "TLS 1.3"),
    "clear reply": (front_with(answer=reply_in_the_clear), "went on in the clear"),
    "wants mtls": (server_with(demands_certificate=True), "mount with xprtsec=mtls"),
}


@pytest.mark.backends("nfs")
def test_data_listings_and_bulk_deletes(lab, share, front):
    names, data = make_files(share / "d", 300), os.urandom((5 << 20) + 123)
    (share / "theirs").write_bytes(data)
    mount = front.mount("xprtsec=tls,nconnect=2")
    assert "xprtsec=tls" in status(lab, mount)["options"]
    (mount / "ours").write_bytes(data)
    assert (share / "ours").read_bytes() == data and (mount / "theirs").read_bytes() == data
    assert listing(mount / "d") == names

    with share.link.hold_reply("removal", skip=100, count=None) as held:
        remover = Background(run, "rm", "-r", mount / "d")
        held.wait(4)
    remover.result()
    assert not (share / "d").exists()
    assert len(front.sessions) > 2
    for session in front.sessions:
        assert (session.version(), session.selected_alpn_protocol()) == ("TLSv1.3", "sunrpc")


@each_protocol
@pytest.mark.reads_ahead
def test_a_walk_is_read_ahead(share, link, front):
    make_tree(share / "top", depth=2, branching=12, files=1)
    mount = front.mount("xprtsec=tls,actimeo=600")
    link.set_round_trip(ms=60)
    assert "d11/d11" in run("du", mount / "top").stdout
    assert link.counts()["listing"] <= (1 + 12 + 144) * 1.1
    assert link.most_in_flight("listing") >= 10


@one_version
def test_the_front_notices_calls_in_the_clear(front):
    assert front.mount("").unmount() == 0
    assert front.in_the_clear
    front.in_the_clear = b""


@one_version
def test_writes_outlast_a_full_socket(share, front):
    data = os.urandom(16 << 20)
    mount = front.mount()
    share.link.set_bandwidth(mbit=800)
    (mount / "f").write_bytes(data)
    assert (share / "f").read_bytes() == data


@pytest.mark.backends("nfs3")
def test_nfs3_locks_go_beside_it(share, front):
    (share / "f").touch()
    mount, rival = front.mount(), share.second_mount()
    with open_file(mount / "f") as ours, open_file(rival / "f") as theirs:
        assert set_lock(ours, fcntl.F_WRLCK, 0, 0) and not set_lock(theirs, fcntl.F_WRLCK, 0, 0)


@one_version
def test_a_name_is_checked_and_not_its_address(front):
    certificate(ADDRESS)(front)
    assert f"is for {ADDRESS}, not for {NAME}" in refusal(front, host=NAME)
    certificate(NAME)(front)
    assert f"is for {NAME}, not for {ADDRESS}" in refusal(front)
    front.mount(host=NAME)
    assert front.names_asked_for == {NAME, None}


@one_version
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_check_fails_the_mount(front, fault):
    spoil, cause = FAULTS[fault]
    spoil(front)
    assert re.search(f"no TLS with server {ADDRESS}: .*{cause}", refusal(front))


@one_version
def test_nfs3_is_not_followed_by_nfs4_either(front):
    other_authority(front)
    assert "not trusted" in refusal(front, "xprtsec=tls,mountport=20048")


@one_version
def test_a_server_without_nfs4_is_mounted_with_nfs3(lab, share, front):
    program_mismatch = 2
    front.answer = lambda probe: (
        accepted(probe, outcome=program_mismatch) if probe[16:20] == words(4) else agree(probe)
    )
    share.options = ""
    assert status(lab, front.mount())["server"]["protocol"] == "nfs3" and front.sessions


@pytest.mark.kerberos
@each_protocol
def test_kerberos_inside_tls(share, front, realm):
    data = os.urandom(2**20)
    (realm.directory / "hosts").write_text(f"{ADDRESS} {SERVER_NAME}\n")
    mount = front.mount("xprtsec=tls,sec=krb5p")
    front.cut()
    (mount / "f").write_bytes(data)
    assert (share / "f").read_bytes() == data and "TGS_REQ" in realm.log()


@one_version
def test_a_line_with_no_version_asks_nothing_in_the_clear(lab, share, front):
    share.options = ""
    assert status(lab, front.mount())["server"]["protocol"] == "nfs4.2"
    assert front.side_link.traffic().connections == 0


@one_version
def test_a_probe_answered_with_nonsense(front):
    front.answer = lambda probe: record(b"HTTP/1.1 400")
    with pytest.raises(MountError, match="no usable NFS reply"):
        front.mount()


@each_protocol
def test_only_mtls_shows_our_certificate(share, front):
    (share / "f").write_text("text")
    front.configure(front.authority.issue("laptop"))
    assert front.mount().unmount() == 0
    assert {session.getpeercert() for session in front.sessions} == {None}
    front.sessions.clear()
    server_with(demands_certificate=True)(front)
    assert (front.mount("xprtsec=mtls") / "f").read_text() == "text"
    assert front.sessions[0].getpeercert()["subjectAltName"] == (("DNS", "laptop"),)


@one_version
def test_mtls_without_a_good_certificate(front):
    ours, other = front.authority.issue("laptop"), stranger(front).issue("laptop")
    for identity, files, cause in (
        (None, {}, "needs a certificate for this machine; set x509.certificate"),
        (other, {}, f"refuses this machine's certificate {other.certificate}"),
        (ours, {"private_key": other.private_key}, "do not match"),
        (ours, {"private_key": "/missing"}, "No such file or directory; correct x509.private_key"),
    ):
        front.configure(identity, **files)
        assert cause in refusal(front, "xprtsec=mtls")


@one_version
def test_an_ordinary_user_needs_only_the_trust_store(front):
    front.configure(front.authority.issue("laptop"))
    assert front.mount(user=ALICE).unmount() == 0
    assert "Permission denied; correct x509.private_key" in refusal(
        front, "xprtsec=mtls", user=ALICE
    )


@one_version
def test_the_file_as_people_type_it(lab, front):
    store = lab.directory() / "our ca.pem"
    store.write_bytes(front.authority.certificate.read_bytes())
    escaped = str(store).replace(" ", "\\s")
    for text in (
        f"\ufeff[authenticate.client]\r\n\r\n  # ours\r\n\tx509.truststore = {store} \r\n",
        f'; ours\n[ Authenticate.Client ] # NFS\nX509.TrustStore="{store}"\nx509.crl=',
        f"[authenticate.client]\nx509.truststore=/old\nx509.truststore={escaped[1:]}\n"
        "x509.pq.certificate=/missing\n[authenticate.server]\nx509.truststore=/missing\n",
    ):
        front.config.write_bytes(text.encode())
        assert "unknown key" not in front.mount().log()
    front.configure(clr="/typo")
    assert "ignoring the unknown key 'x509.clr'" in front.mount().log()


@one_version
def test_a_wrong_file_names_its_fault(front):
    good = front.config.read_text()
    for text, cause in (
        (good.replace("=", ":").encode(), f"line 2 of {front.config} is not a [group]"),
        (good.partition("\n")[2].encode(), "is in no group; put [authenticate.client]"),
        (good.encode("utf-16"), "save the file as UTF-8"),
        (f"# ours\n{good}".replace("\n", "\r").encode(), "with Unix line ends"),
        (tlshd_conf(truststore="/missing").encode(), "cannot read '/missing'"),
        (tlshd_conf(truststore=front.config).encode(), "holds no certificate in PEM form"),
        (f"{good}x509.crl={front.config}".encode(), "holds no revocation list"),
    ):
        front.config.write_bytes(text)
        assert cause in refusal(front)
    front.config.unlink()
    assert f"cannot read {front.config}: No such file" in refusal(front)


@contextlib.contextmanager
def own_etc(lab):
    """Gives a directory to fill, which then stands in for /etc."""
    etc = lab.directory()
    (etc / "ssl/certs").mkdir(parents=True)
    (etc / "tlshd").mkdir()
    namespaces.mount(etc, "/etc", flags=namespaces.MS_BIND)
    try:
        yield etc
    finally:
        namespaces.unmount("/etc", namespaces.MNT_DETACH)


@one_version
def test_the_usual_files_in_tlshd_s_order(lab, front):
    ours, other = front.authority.certificate, stranger(front).certificate
    with own_etc(lab) as etc:
        system = etc / "ssl/certs/ca-certificates.crt"
        assert "the system's trust store is empty" in refusal(front, env={})
        system.write_bytes(other.read_bytes())
        assert "not trusted in the system's trust store" in refusal(front, env={})
        system.write_bytes(other.read_bytes() + ours.read_bytes())
        assert front.mount(env={}).unmount() == 0

        (etc / "tlshd/config").write_text(tlshd_conf(truststore=other))
        assert f"not trusted in {other}" in refusal(front, env={})
        (etc / "tlshd.conf").write_text(tlshd_conf(truststore=ours))
        front.mount(env={})


@each_protocol
@pytest.mark.parametrize("fault", ["no TLS", "other authority"])
def test_a_later_failure_sends_nothing_and_loses_nothing(lab, share, front, fault):
    (spoil, cause), data = FAULTS[fault], os.urandom(3 << 20)
    mount = front.mount()
    with share.link.drop_call("write", count=None) as lost:
        writer = Background((mount / "f").write_bytes, data)
        lost.wait()
        spoil(front)
        front.cut()
        mount.wait_for_log(cause)
    probes, sessions = front.probes, len(front.sessions)
    wait_until(lambda: front.probes >= probes + 3, "more attempts")
    assert len(front.sessions) == sessions and not writer.done()
    assert not status(lab, mount)["server"]["reachable"]
    assert len(re.findall(cause, mount.log())) == 1

    front.answer = agree
    certificate(ADDRESS)(front)
    writer.result()
    assert (share / "f").read_bytes() == data
    mount.wait_for_log("is responding again")


@pytest.mark.backends("nfs3")
def test_a_soft_mount_gives_up_on_a_bad_certificate(front):
    mount = front.mount("xprtsec=tls,soft,timeo=2,retrans=0")
    other_authority(front)
    front.cut()
    with fails_with(errno.EIO):
        os.mkdir(mount / "d")


@one_version
def test_a_reconnect_takes_renewed_files(front):
    front.configure(front.authority.issue("old"))
    mount = front.mount("xprtsec=mtls")
    front.authority = stranger(front)
    front.configure(front.authority.issue("new"))
    certificate(ADDRESS)(front)
    front.cut()
    os.mkdir(mount / "d")
    assert front.sessions[-1].getpeercert()["subjectAltName"] == (("DNS", "new"),)
    assert "no TLS" not in mount.log()


@one_version
def test_files_that_hang_hold_up_nothing_else(lab, front):
    mount = front.mount()
    good = front.config.read_text()
    front.config.unlink()
    os.mkfifo(front.config)
    front.cut()
    caller = Background(os.mkdir, mount / "d")
    with open(front.config, "w") as pipe:
        assert briskctl(lab, "metrics", mount).stdout and not caller.done()
        front.configure()
        pipe.write(good)
    caller.result()


@pytest.mark.backends("nfs3")
@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "was changed on the way"),
        (lambda data: accepted(words(1)), "is not good TLS 1.3"),
    ],
    ids=["changed byte", "clear reply"],
)
def test_what_is_not_sealed_is_no_reply(share, front, spoil, cause):
    (share / "f").write_text("text")
    mount = front.mount()
    front.spoil = spoil
    assert (mount / "f").read_text() == "text"
    mount.wait_for_log(cause)


@each_protocol
@pytest.mark.own_server
def test_a_server_restart(share, front):
    data, mount = os.urandom(3 << 20), front.mount()
    with share.link.drop_call("write", skip=1, count=None) as lost:
        writer = Background((mount / "f").write_bytes, data)
        lost.wait()
        share.server.stop()
    share.server.start()
    writer.result()
    assert (share / "f").read_bytes() == data
