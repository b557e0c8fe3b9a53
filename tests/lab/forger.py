"""Stands between a client and an NFSv4 server, and makes the server seem to misbehave."""

import contextlib
import itertools
import socket
import struct
import threading

from .server import NFS_PORT

LAST_FRAGMENT = 1 << 31
OPEN_CONFIRM, RENEW = 20, 30
GETATTR, LOOKUP, NVERIFY, PUTFH, SAVEFH, VERIFY, SEQUENCE = 9, 15, 17, 22, 32, 37, 53


def words(*numbers):
    return struct.pack(f">{len(numbers)}I", *numbers)


def opaque(data):
    return words(len(data)) + data + bytes(-len(data) % 4)


def word_at(message, at):
    return int.from_bytes(message[at : at + 4], "big")


def after_opaque(message, at):
    return at + 4 + (word_at(message, at) + 3) // 4 * 4


def operations_start(call):
    """Where a COMPOUND's first operation is. Its minor version and their number come before."""
    return after_opaque(call, after_opaque(call, after_opaque(call, 28) + 4)) + 8


def with_word(message, at, value):
    return message[:at] + words(value) + message[at + 4 :]


def cut_before(call, marker):
    """The call up to its last operation that starts with `marker`, counting that one; or None.

    Only the operations that set the scene for another are read past. A search of the bytes would
    not do, since a stateid or a sequence number can equal any operation's number.
    """

    def after_bitmap(at):
        return at + 4 + 4 * word_at(call, at)

    ends = {
        SEQUENCE: lambda at: at + 32,
        PUTFH: lambda at: after_opaque(call, at),
        LOOKUP: lambda at: after_opaque(call, at),
        SAVEFH: lambda at: at,
        RENEW: lambda at: at + 8,
        OPEN_CONFIRM: lambda at: at + 20,
        GETATTR: after_bitmap,
        VERIFY: lambda at: after_opaque(call, after_bitmap(at)),
        NVERIFY: lambda at: after_opaque(call, after_bitmap(at)),
    }
    at = start = operations_start(call)
    found = None
    for count in range(1, word_at(call, start - 4) + 1):
        if call.startswith(marker, at):
            found = call[: start - 4] + words(count) + call[start:at]
        if word_at(call, at) not in ends:
            break
        at = ends[word_at(call, at)](at + 4)
    return found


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
        self.calls = []  # as the client sent them
        self.behave()
        self._server = server_address, NFS_PORT
        self._sockets = [socket.create_server((self.address, NFS_PORT))]
        self._start(self._accept)

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def fail(self, marker, status, count=1, skip=0):
        """After `skip` of them, `count` calls that hold `marker` do nothing and fail with `status`.

        The marker is the start of an operation, its number and perhaps arguments, or a tuple of
        such. The server is given an illegal operation in its place, so sessions stay in step.
        Returns a dictionary that gains each such call.
        """
        spoiled, met = {}, itertools.count()
        illegal = 10044

        def edit_call(call):
            before = cut_before(call, marker)
            if not before or next(met) < skip or len(spoiled) == count:
                return call
            spoiled[call[:4]] = call[len(before) :]
            return before + words(illegal)

        def edit_reply(reply):
            if reply[:4] not in spoiled or not reply.endswith(words(illegal, illegal)):
                return reply
            operation = spoiled[reply[:4]][:4]
            return reply[:24] + words(status) + reply[28:-8] + operation + words(status)

        self.edit_call, self.edit_reply = edit_call, edit_reply
        return spoiled

    def behave(self):
        self.edit_call = self.edit_reply = lambda message: message

    def speak_up_to(self, minor):
        """The server seems to have no later minor version."""

        def edit_call(call):
            at = operations_start(call) - 8
            return call if word_at(call, at) <= minor else with_word(call, at, 99)

        self.edit_call = edit_call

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
            if hook == "edit_call":
                self.calls.append(record)
            record = getattr(self, hook)(record)
            target.sendall(words(LAST_FRAGMENT | len(record)) + record)
        target.shutdown(socket.SHUT_RDWR)
