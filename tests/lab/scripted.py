"""An NFSv3 server in memory, for what real ones will not do.

    server = lab.scripted_server()
    server.add("d/f", b"contents")
    server.script("REMOVE", lambda call: call.fail(JUKEBOX), times=3)
    mount = lab.mount(server.source, "vers=3")

It checks no permissions. scripted_files.py holds its files and its honest answers.
"""

import contextlib
import ctypes
import itertools
import socket
import struct
import threading

from .scripted_acls import ACL_PROCEDURES, FilesWithAcls
from .scripted_files import PROCEDURES, Procedure, Reader, opaque, words

PORTMAP, NFS, MOUNT, NLM, NFSACL = 100000, 100003, 100005, 100021, 100227
SO_ATTACH_FILTER, BPF_RETURN = 26, 6
_LOCK = "caller:opaque handle:opaque owner:opaque svid:word offset:hyper length:hyper"
LOCK_PROCEDURES = {
    0: Procedure("PING", "", 0),
    1: Procedure("TEST", f"cookie:opaque exclusive:word {_LOCK}", 0),
    2: Procedure(
        "LOCK", f"cookie:opaque block:word exclusive:word {_LOCK} reclaim:word state:word", 0
    ),
    4: Procedure("UNLOCK", f"cookie:opaque {_LOCK}", 0),
}
PROGRAMS = {(NFS, 3): PROCEDURES, (NLM, 4): LOCK_PROCEDURES, (NFSACL, 3): ACL_PROCEDURES}
AUTH_SYS, PROG_UNAVAIL = 1, 1
ACCEPTED = words(0, 0, 0)  # and an empty verifier
SILENCE = object()
_addresses = (f"127.2.{n // 250 % 250}.{n % 250 + 1}" for n in itertools.count())


class Raw(bytes):
    """From a script: all that follows the reply's id and direction."""


class Unframed(bytes):
    """From a script: bytes for the connection, with no record mark or header added."""


class Call:
    """`arguments` has the decoded fields, which a script may change before it calls answer()."""

    def __init__(self, server, record, connection):
        reader = Reader(record)
        self.xid, _, _, self.program, self.version, number = reader.words(6)
        flavor, credentials = reader.word(), Reader(reader.opaque())
        if flavor == AUTH_SYS:
            credentials.word(), credentials.opaque()
            self.uid, self.gid, count = credentials.words(3)
            self.groups = credentials.words(count)
        reader.word(), reader.opaque()
        self.port, self._server, self._connection = connection.getpeername()[1], server, connection
        if known := PROGRAMS.get((self.program, self.version)):
            self.procedure = known[number].name
            self.arguments = known[number].decode(reader)
        else:
            self.procedure = {PORTMAP: "GETPORT", MOUNT: "MNT"}.get(self.program, "COMPOUND")
            self.arguments = reader

    def answer(self):
        """Does what was asked, and returns the honest result."""
        return self._server.answer(self)

    def hang_up(self):
        self._connection.shutdown(socket.SHUT_RDWR)

    def fail(self, status):
        """A result with this status, and no attributes."""
        known = PROCEDURES + ACL_PROCEDURES
        empty = next((each.on_failure for each in known if each.name == self.procedure), 0)
        return words(status, *[0] * empty)


class ScriptedServer(FilesWithAcls):
    """It runs on threads of the test's process, with a portmapper, until close()."""

    def __init__(self):
        super().__init__()
        self.address = next(_addresses)
        self.source = f"{self.address}:/export"
        self.calls = []
        self.auth_flavors = [AUTH_SYS]
        self.programs = {(NFS, 3), (MOUNT, 3)}  # what its portmapper knows; NFSACL if added
        self._scripts = []
        self._lock = threading.RLock()
        self._sockets = []
        self.start()

    def start(self):
        """NFS and MOUNT get a new port each time."""
        self.write_verifier += 1
        self.port = self._listen(0)
        self._listen(111)

    def close(self):
        """Drops every connection, and forgets what was written but not committed."""
        with self._lock:
            while self._sockets:
                with self._sockets.pop() as each, contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            self.lose_uncommitted()

    def go_deaf(self):
        """Its present connections drop every packet, as those of a machine that is down do."""
        drop = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RETURN, 0, 0, 0))
        program = struct.pack("HP", 1, ctypes.addressof(drop))
        with self._lock:
            for each in self._sockets:
                with contextlib.suppress(OSError):
                    each.getpeername()
                    each.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)

    def script(self, procedure, handler, skip=0, times=None):
        """handler(call) returns a result, Raw, Unframed, SILENCE, or None for the honest one."""
        last = float("inf") if times is None else skip + times
        self._scripts.append((procedure, handler, itertools.count(), skip, last))

    def behave(self):
        self._scripts = []

    def stop_script(self, procedure):
        self._scripts = [script for script in self._scripts if script[0] != procedure]

    def seen(self, procedure):
        return [call for call in self.calls if call.procedure == procedure]

    def answer(self, call):
        if call.program == PORTMAP:
            return words(self.port if call.arguments.words(2) in self.programs else 0)
        if call.program == NLM:
            return opaque(b"") + words(0)
        if call.program == MOUNT:
            if call.arguments.opaque() != b"/export":
                return words(2)
            flavors = words(len(self.auth_flavors), *self.auth_flavors)
            return words(0) + opaque(self.root.handle) + flavors
        if call.program == NFSACL and (NFSACL, 3) not in self.programs:
            return Raw(ACCEPTED + words(PROG_UNAVAIL))
        if call.version != 3:
            return Raw(ACCEPTED + words(2, 3, 3))
        return self.perform(call)

    def _listen(self, port):
        listener = socket.create_server((self.address, port), reuse_port=True)
        self._spawn(self._accept, listener)
        return listener.getsockname()[1]

    def _spawn(self, work, connection):
        def until_closed():
            with contextlib.suppress(OSError):
                work(connection)

        with self._lock:
            self._sockets.append(connection)
        threading.Thread(target=until_closed, daemon=True).start()

    def _accept(self, listener):
        while True:
            self._spawn(self._serve, listener.accept()[0])

    def _serve(self, connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with connection.makefile("rb") as stream:
            while len(mark := stream.read(4)) == 4:
                length = int.from_bytes(mark, "big") & 0x7FFFFFFF
                if len(record := stream.read(length)) == length:
                    connection.sendall(self._reply_to(Call(self, record, connection)))

    def _reply_to(self, call):
        with self._lock:
            self.calls.append(call)
            result = None
            for procedure, handler, counter, first, last in self._scripts:
                if result is None and procedure == call.procedure and first <= next(counter) < last:
                    result = handler(call)
            result = call.answer() if result is None else result
        if result is SILENCE:
            return b""
        if isinstance(result, Unframed):
            return result
        body = words(call.xid, 1) + (result if isinstance(result, Raw) else succeeded(result))
        return words(0x80000000 | len(body)) + body


def succeeded(result):
    return ACCEPTED + words(0) + result
