"""The scripted server's files, and NFSv3's encoding of what is done to them."""

import itertools
import os
import struct
import time
from collections import namedtuple
from types import SimpleNamespace

PERM, NOENT, ACCES, EXIST, INVAL, NOSPC, NOTEMPTY, DQUOT, STALE = 1, 2, 13, 17, 22, 28, 66, 69, 70
NOT_SYNC, BAD_COOKIE, NOTSUPP, JUKEBOX = 10002, 10003, 10004, 10008
FILE, DIRECTORY, SYMLINK = 1, 2, 5
GUARDED, EXCLUSIVE = 1, 2


def words(*values):
    return struct.pack(f">{len(values)}I", *values)


def hyper(*values):
    return struct.pack(f">{len(values)}Q", *values)


def opaque(data):
    return words(len(data)) + bytes(data) + bytes(-len(data) % 4)


class Reader:
    def __init__(self, data):
        self._data, self._place = data, 0

    def fixed(self, size):
        start, self._place = self._place, self._place + size + -size % 4
        return self._data[start : start + size]

    def words(self, count):
        return struct.unpack(f">{count}I", self.fixed(4 * count))

    def word(self):
        return self.words(1)[0]

    def hyper(self):
        return int.from_bytes(self.fixed(8), "big")

    def opaque(self):
        return self.fixed(self.word())

    def name(self):
        return os.fsdecode(self.opaque())

    def settings(self):
        fields = {"mode": self.word, "uid": self.word, "gid": self.word, "size": self.hyper}
        settings = {name: read() for name, read in fields.items() if self.word()}
        for name in ("atime", "mtime"):
            if self.word() == 2:
                settings[name] = self.fixed(8)
        return settings

    def acl(self):
        return [self.words(3) for _ in range(self.words(2)[1])]

    def guard(self):
        return self.fixed(8) if self.word() else None

    def how(self):
        mode = self.word()
        return mode, self.fixed(8) if mode == EXCLUSIVE else self.settings()


class Procedure(namedtuple("Procedure", "name fields on_failure")):
    """`fields` is "name:type ...", and `on_failure` the words that follow a failed status."""

    def decode(self, reader):
        pairs = (field.split(":") for field in self.fields.split())
        return SimpleNamespace(**{name: getattr(reader, kind)() for name, kind in pairs})


_HANDLE, _NAME = "handle:opaque", "handle:opaque name:name"
PROCEDURES = [
    Procedure("NULL", "", 0),
    Procedure("GETATTR", _HANDLE, 0),
    Procedure("SETATTR", f"{_HANDLE} settings:settings guard:guard", 2),
    Procedure("LOOKUP", _NAME, 1),
    Procedure("ACCESS", f"{_HANDLE} wanted:word", 1),
    Procedure("READLINK", _HANDLE, 1),
    Procedure("READ", f"{_HANDLE} offset:hyper count:word", 1),
    Procedure("WRITE", f"{_HANDLE} offset:hyper count:word stable:word data:opaque", 2),
    Procedure("CREATE", f"{_NAME} how:how", 2),
    Procedure("MKDIR", f"{_NAME} settings:settings", 2),
    Procedure("SYMLINK", f"{_NAME} settings:settings text:opaque", 2),
    Procedure("MKNOD", f"{_NAME} kind:word settings:settings", 2),
    Procedure("REMOVE", _NAME, 2),
    Procedure("RMDIR", _NAME, 2),
    Procedure("RENAME", f"{_NAME} to:opaque new_name:name", 4),
    Procedure("LINK", "file:opaque handle:opaque name:name", 3),
    Procedure("READDIR", f"{_HANDLE} cookie:hyper verifier:hyper count:word", 1),
    Procedure("READDIRPLUS", f"{_HANDLE} cookie:hyper verifier:hyper names:word count:word", 1),
    Procedure("FSSTAT", _HANDLE, 1),
    Procedure("FSINFO", _HANDLE, 1),
    Procedure("PATHCONF", _HANDLE, 1),
    Procedure("COMMIT", _HANDLE, 2),
]


class Refusal(Exception):
    pass


class Node:
    keeps_atime, atime = False, None

    def __init__(self, number, kind):
        self.number, self.kind, self.handle = number, kind, hyper(number)
        self.mode, self.uid, self.gid = 0o755 if kind == DIRECTORY else 0o644, 0, 0
        self.data, self.committed = bytearray(), None  # the latter only while they differ
        self.entries = {}  # name: (cookie, node)
        self.verifier = None
        self.acl, self.default_acl = {}, {}  # see scripted_acls.py
        self.touch()

    def touch(self):
        self.changed = words(*divmod(time.time_ns(), 10**9))

    def attributes(self):
        size = len(self.data)
        numbers = hyper(size, size, 0, 1, self.number)
        times = (self.atime if self.keeps_atime and self.atime else self.changed) + self.changed * 2
        return words(self.kind, self.mode, 1, self.uid, self.gid) + numbers + times

    def set(self, settings):
        for name, value in settings.items():
            if name == "size":
                self.data = self.data[:value].ljust(value, b"\0")
            else:
                setattr(self, name, value)
        self.touch()


class Files:
    """Tests may set the fields that are not private."""

    def __init__(self):
        self.page_entries = 100
        self.terse = False  # leaves out every attribute and handle that it may
        self.ignores_case = False
        self.hidden = set()  # names that are not listed
        self.reuses_handles = False  # a new file gets the handle and number of the last removed
        self.portray = lambda node: node  # whose handle and attributes a reply gives for a node
        self.write_verifier = 0
        self._freed = []
        self._numbers = itertools.count(1)
        self._nodes = {}
        self.root = self._new_node(DIRECTORY)

    def add(self, path, data=b"", kind=FILE):
        """Makes or replaces a file, and makes the directories above it."""
        above, _, name = path.rpartition("/")
        parent = self.find(above) or self.add(above, kind=DIRECTORY)
        node = self._new_node(kind)
        node.data += data
        self._enter(parent, name, node)
        return node

    def find(self, path):
        node = self.root
        for name in filter(None, path.split("/")):
            node = node and node.entries.get(name, (0, None))[1]
        return node

    def delete(self, path):
        """Its handle goes stale."""
        above, _, name = path.rpartition("/")
        self._drop(self.find(above), name)

    def lose_uncommitted(self):
        for node in self._nodes.values():
            if node.committed is not None:
                node.data, node.committed = node.committed, None

    def page(self, entries, end, plus=True):
        """A listing's result, from (name, cookie, node); the name may be any bytes."""
        parts = [words(0, 0), hyper(0)]
        for name, cookie, node in entries:
            parts += [words(1), hyper(node.number), opaque(os.fsencode(name)), hyper(cookie)]
            if plus:
                parts += [self._post_op(node), self._post_op_handle(node)]
        return b"".join(parts) + words(0, end)

    def perform(self, call):
        if call.procedure.endswith("NULL"):
            return b""
        try:
            node = self._node(call.arguments.handle)
            return words(0) + getattr(self, f"_{call.procedure.lower()}")(node, call.arguments)
        except Refusal as refusal:
            return call.fail(refusal.args[0])

    def _new_node(self, kind):
        is_reused = self.reuses_handles and self._freed
        node = Node(self._freed.pop() if is_reused else next(self._numbers), kind)
        self._nodes[node.handle] = node
        return node

    def _node(self, handle):
        if handle not in self._nodes:
            raise Refusal(STALE)
        return self._nodes[handle]

    def _spelling(self, directory, name):
        if self.ignores_case:
            return next((each for each in directory.entries if each.lower() == name.lower()), name)
        return name

    def _child(self, directory, name):
        if (name := self._spelling(directory, name)) not in directory.entries:
            raise Refusal(NOENT)
        return directory.entries[name][1]

    def _enter(self, directory, name, node):
        directory.entries.pop(name, None)
        directory.entries[name] = (next(self._numbers), node)
        directory.touch()

    def _take(self, directory, name):
        node = self._child(directory, name)
        del directory.entries[self._spelling(directory, name)]
        directory.touch()
        return node

    def _drop(self, directory, name):
        node = self._take(directory, name)
        self._nodes.pop(node.handle, None)
        self._freed.append(node.number)

    def _post_op(self, node):
        return words(0) if self.terse else words(1) + self.portray(node).attributes()

    def _post_op_handle(self, node):
        return words(0) if self.terse else words(1) + opaque(self.portray(node).handle)

    def _change(self, node):
        return words(0) + self._post_op(node)

    def _made(self, directory, node):
        return self._post_op_handle(node) + self._post_op(node) + self._change(directory)

    def _make(self, directory, name, kind, settings):
        if self._spelling(directory, name) in directory.entries:
            raise Refusal(EXIST)
        node = self._new_node(kind)
        node.set(settings)
        self._enter(directory, name, node)
        return node

    def _getattr(self, node, _):
        return self.portray(node).attributes()

    def _setattr(self, node, given):
        if given.guard not in (None, node.changed):
            raise Refusal(NOT_SYNC)
        node.set(given.settings)
        return self._change(node)

    def _lookup(self, directory, given):
        node = self._child(directory, given.name)
        return opaque(self.portray(node).handle) + self._post_op(node) + self._post_op(directory)

    def _access(self, node, given):
        return self._post_op(node) + words(given.wanted)

    def _readlink(self, node, _):
        return self._post_op(node) + opaque(node.data)

    def _read(self, node, given):
        data = node.data[given.offset : given.offset + given.count]
        at_end = given.offset + len(data) >= len(node.data)
        return self._post_op(node) + words(len(data), at_end) + opaque(data)

    def _write(self, node, given):
        if node.committed is None:
            node.committed = node.data.copy()
        for contents in [node.data] + [node.committed] * bool(given.stable):
            contents += bytes(max(0, given.offset - len(contents)))
            contents[given.offset : given.offset + given.count] = given.data[: given.count]
        node.touch()
        return self._change(node) + words(given.count, given.stable) + hyper(self.write_verifier)

    def _commit(self, node, _):
        node.committed = None
        return self._change(node) + hyper(self.write_verifier)

    def _create(self, directory, given):
        mode, detail = given.how
        _, node = directory.entries.get(given.name, (0, None))
        if mode != EXCLUSIVE:
            node = self._make(directory, given.name, FILE, detail)
        elif not node or node.verifier != detail:
            node = self._make(directory, given.name, FILE, {"mode": 0, "verifier": detail})
        return self._made(directory, node)

    def _mkdir(self, directory, given):
        return self._made(directory, self._make(directory, given.name, DIRECTORY, given.settings))

    def _symlink(self, directory, given):
        settings = {**given.settings, "data": given.text}
        return self._made(directory, self._make(directory, given.name, SYMLINK, settings))

    def _mknod(self, directory, given):
        return self._made(directory, self._make(directory, given.name, given.kind, given.settings))

    def _remove(self, directory, given):
        if self._child(directory, given.name).entries:
            raise Refusal(NOTEMPTY)
        self._drop(directory, given.name)
        return self._change(directory)

    _rmdir = _remove

    def _rename(self, directory, given):
        destination = self._node(given.to)
        self._enter(destination, given.new_name, self._take(directory, given.name))
        return self._change(directory) + self._change(destination)

    def _link(self, directory, given):
        raise Refusal(NOTSUPP)

    def _readdir(self, directory, given, plus=False):
        rest = [
            (name, cookie, node)
            for name, (cookie, node) in directory.entries.items()
            if cookie > given.cookie and name not in self.hidden
        ]
        page = self.page(rest[: self.page_entries], len(rest) <= self.page_entries, plus)
        return self._post_op(directory) + page[8:]

    def _readdirplus(self, directory, given):
        return self._readdir(directory, given, plus=True)

    def _fsstat(self, node, _):
        return self._post_op(node) + hyper(*[1 << 30] * 6) + words(0)

    def _fsinfo(self, node, _):
        limits = words(65536, 65536, 4096, 65536, 65536, 4096, 16384)
        return self._post_op(node) + limits + hyper(1 << 62) + words(0, 1, 0x1A)

    def _pathconf(self, node, _):
        return self._post_op(node) + words(1, 255, 1, 1, self.ignores_case, 1)
