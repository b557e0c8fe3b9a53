"""Stands between a client and an NFSv4 server, and makes the server seem to misbehave."""

import contextlib
import itertools
import socket
import struct
import threading

from .server import NFS_PORT

LAST_FRAGMENT = 1 << 31
SEQUENCE, PUTFH = 53, 22


def words(*numbers):
    return struct.pack(f">{len(numbers)}I", *numbers)


def opaque(data):
    return words(len(data)) + data + bytes(-len(data) % 4)


def _records(connection):
    with connection.makefile("rb") as stream:
        record = b""
        while len(header := stream.read(4)) == 4:
            (mark,) = struct.unpack(">I", header)
            record += stream.read(mark & ~LAST_FRAGMENT)
            if mark & LAST_FRAGMENT:
                yield record
                record = b""


class Forger:
    """Serves at `address`. Both hooks take and return a whole RPC message, and may be replaced."""

    _numbers = itertools.count(1)

    def __init__(self, server_address):
        self.address = f"127.2.0.{next(self._numbers) % 250 + 1}"
        self.edit_call = self.edit_reply = lambda message: message
        self._server = server_address, NFS_PORT
        self._sockets = [socket.create_server((self.address, NFS_PORT))]
        self._start(self._accept)

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def fail(self, marker, status, count=1):
        """The next calls that hold `marker` do nothing, and fail with `status`.

        The marker is the start of an operation: its number, and perhaps arguments. The server is
        given an illegal operation in its place, so sessions stay in step. Returns a list that
        grows by one for each.
        """
        spoiled = []
        illegal = 10044

        def edit_call(call):
            if marker not in call or len(spoiled) == count:
                return call
            spoiled.append(call[:4])
            return self._cut_short(call, call.rindex(marker)) + words(illegal)

        def edit_reply(reply):
            if reply[:4] not in spoiled or not reply.endswith(words(illegal, illegal)):
                return reply
            return reply[:24] + words(status) + reply[28:-8] + marker[:4] + words(status)

        self.edit_call, self.edit_reply = edit_call, edit_reply
        return spoiled

    @staticmethod
    def _cut_short(call, end):
        """The call up to `end`, counting one more operation than it then holds."""

        def after_opaque(at):
            return at + 4 + (struct.unpack_from(">I", call, at)[0] + 3) // 4 * 4

        count_at = after_opaque(after_opaque(after_opaque(28) + 4)) + 4
        at, count = count_at + 4, 1
        while at < end:
            (operation,) = struct.unpack_from(">I", call, at)
            at += 4
            if operation == SEQUENCE:
                at += 32
            elif operation == 9:  # GETATTR
                at += 4 + 4 * struct.unpack_from(">I", call, at)[0]
            elif operation in (17, 37):  # NVERIFY, VERIFY
                at = after_opaque(at + 4 + 4 * struct.unpack_from(">I", call, at)[0])
            else:
                assert operation in (PUTFH, 15), operation  # or LOOKUP
                at = after_opaque(at)
            count += 1
        return call[:count_at] + words(count) + call[count_at + 4 : end]

    @staticmethod
    def _start(function, *arguments):
        def quietly():
            with contextlib.suppress(OSError):
                function(*arguments)

        threading.Thread(target=quietly, daemon=True).start()

    def _accept(self):
        while True:
            client, _ = self._sockets[0].accept()
            server = socket.create_connection(self._server)
            self._sockets += [client, server]
            self._start(self._carry, client, server, "edit_call")
            self._start(self._carry, server, client, "edit_reply")

    def _carry(self, source, target, hook):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for record in _records(source):
            record = getattr(self, hook)(record)
            target.sendall(words(LAST_FRAGMENT | len(record)) + record)
        target.shutdown(socket.SHUT_RDWR)
