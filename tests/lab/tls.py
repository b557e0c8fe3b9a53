"""RPC with TLS for a server that has none: a front that ends TLS, and passes the calls on.

    client --TLS--> Front --> share.link --> server

The link reads records, so it stands behind the front, and its rules and counts work as ever. The
front uses OpenSSL, so that briskfs's GnuTLS does not only talk to itself.

The front is threads of this process, and they stand still while it starts a program. So start none
while this process has a file open on the mount: the child's close would wait for them.
"""

import contextlib
import os
import socket
import ssl
import threading
import time

from .certificates import Authority, tlshd_conf
from .forger import LAST_FRAGMENT, opaque, word_at, words
from .server import NFS_PORT

ADDRESS, NAME = "127.0.0.1", "localhost"
AUTH_TLS, REPLY, ACCEPTED = 7, 1, 0
CHUNK = 256 << 10


def record(message):
    return words(LAST_FRAGMENT | len(message)) + message


def accepted(call, verifier=b"", outcome=0):
    """The record that answers a call, with no results."""
    return record(call[:4] + words(REPLY, ACCEPTED, 0) + opaque(verifier) + words(outcome))


def agree(call):
    return accepted(call, b"STARTTLS")


def _is_probe(call):
    """A NULL call to NFS, whose credential is AUTH_TLS and whose verifier is AUTH_NONE."""
    return call[4:] == words(0, 2, 100003, word_at(call, 16), 0, AUTH_TLS, 0, 0, 0)


def _hang_up(*sockets):
    """A forked test holds copies of them, so closing would not do."""
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


class _Session:
    """The server's end of TLS. One thread may receive while another sends."""

    def __init__(self, client, context):
        self._client, self._lock = client, threading.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def _fill(self):
        data = self._client.recv(CHUNK)
        if not data:
            raise ConnectionResetError
        with self._lock:
            self._incoming.write(data)

    def shake_hands(self):
        while True:
            try:
                return self.tls.do_handshake()
            except ssl.SSLWantReadError:
                pass
            finally:
                self._client.sendall(self._outgoing.read())
            self._fill()

    def receive(self):
        """Empty at the end of the session."""
        while True:
            pieces = []
            with self._lock:
                try:
                    while piece := self.tls.read(CHUNK):
                        pieces.append(piece)
                except ssl.SSLWantReadError:
                    piece = None
            if pieces or piece == b"":
                return b"".join(pieces)
            self._fill()

    def seal(self, data):
        with self._lock:
            self.tls.write(data)
            return self._outgoing.read()


class Front:
    """Offers a share's server at ADDRESS, with a certificate that a mount made here trusts.

    A change to an attribute holds for the connections that come after it:
      answer          makes the reply to the AUTH_TLS probe; None passes the probe to the server
      round_trip_ms   what the probe and the handshake each wait, since they do not cross the link
      shakes_hands    if false, it hangs up after the reply, as Linux does without tlshd
    `spoil`, if set, changes the next bytes that go to a client inside TLS.
    """

    def __init__(self, share):
        self.share, self.authority = share, Authority(share.lab.directory())
        self.answer, self.round_trip_ms, self.shakes_hands, self.spoil = agree, 0, True, None
        self.probes = 0
        self.in_the_clear = b""  # the first of anything else that has come outside TLS
        self.sessions = []  # the ssl.SSLObject of each handshake that succeeded
        self.names_asked_for = set()
        self.config = share.lab.directory() / "tlshd.conf"
        self.configure()
        self.show(self.authority.issue(NAME, ADDRESS))

        other_ports = [port for port in share.server.ports if port != NFS_PORT]
        self.side_link = share.lab.link(share.server, ADDRESS, other_ports)
        self._sockets = set()
        self._listener = socket.create_server((ADDRESS, NFS_PORT))
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def configure(self, identity=None, **files):
        """Writes the client's tlshd.conf."""
        files.setdefault("truststore", self.authority.certificate)
        self.config.with_suffix(".new").write_text(tlshd_conf(identity, **files))
        os.rename(self.config.with_suffix(".new"), self.config)

    def show(self, identity, demands_certificate=False, newest=ssl.TLSVersion.TLSv1_3):
        """Sets the server's certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.maximum_version = newest
        context.load_cert_chain(identity.certificate, identity.private_key)
        context.load_verify_locations(self.authority.certificate)
        context.verify_mode = ssl.CERT_REQUIRED if demands_certificate else ssl.CERT_OPTIONAL
        context.set_alpn_protocols(["sunrpc"])
        context.sni_callback = lambda _, name, __: self.names_asked_for.add(name)
        self._context = context

    def mount(self, options="xprtsec=tls", host=ADDRESS, **arguments):
        """With the arguments of Lab.mount(). The link then counts from zero."""
        arguments.setdefault("env", {"BRISKFS_TLS_CONFIG": str(self.config)})
        options = ",".join(filter(None, [self.share.options, options]))
        mount = self.share.lab.mount(f"{host}:{self.share.served_as}", options, **arguments)
        mount.link = self.share.link
        mount.link.reset()
        return mount

    def cut(self):
        _hang_up(*list(self._sockets))

    def close(self):
        _hang_up(self._listener)
        self._acceptor.join()
        self._listener.close()
        self.cut()
        self.side_link.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.add(client)
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError):
            try:
                self._converse(client)
            finally:
                _hang_up(client)
                self._sockets.discard(client)

    def _converse(self, client):
        mark = client.recv(4, socket.MSG_WAITALL)
        call = client.recv(word_at(mark, 0) & ~LAST_FRAGMENT, socket.MSG_WAITALL) if mark else b""
        answer, context = self.answer, self._context
        if _is_probe(call):
            self.probes += 1
        else:
            self.in_the_clear = self.in_the_clear or call
        if not (answer and _is_probe(call)):
            return self._relay(client, lambda: self._overhear(client), bytes, mark + call)

        time.sleep(self.round_trip_ms / 1000)
        client.sendall(answer(call))
        if client.recv(2, socket.MSG_PEEK | socket.MSG_WAITALL) != b"\x16\x03":  # a handshake
            return self._relay(client, lambda: self._overhear(client), bytes)
        if self.shakes_hands:
            time.sleep(self.round_trip_ms / 1000)
            session = _Session(client, context)
            session.shake_hands()
            self.sessions.append(session.tls)
            self._relay(client, session.receive, lambda data: self._spoilt(session.seal(data)))

    def _overhear(self, client):
        data = client.recv(CHUNK)
        self.in_the_clear = self.in_the_clear or data
        return data

    def _spoilt(self, data):
        spoil, self.spoil = self.spoil, None
        return spoil(data) if spoil else data

    def _relay(self, client, receive, seal, first=b""):
        def carry_replies():
            with contextlib.suppress(OSError):
                while data := server.recv(CHUNK):
                    client.sendall(seal(data))
            _hang_up(client)

        with socket.create_connection((self.share.link.address, NFS_PORT)) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=carry_replies, daemon=True)
            replies.start()
            try:
                server.sendall(first)
                while data := receive():
                    server.sendall(data)
            finally:
                _hang_up(server, client)
                replies.join()
