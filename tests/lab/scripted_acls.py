"""The scripted server's POSIX ACLs, which behave as those of Linux's server do."""

import struct

from .scripted_files import DIRECTORY, SYMLINK, Files, Procedure, words

OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHER = 1, 2, 4, 8, 16, 32
DEFAULT = 0x1000
ACL_PROCEDURES = [
    Procedure("ACL_NULL", "", 0),
    Procedure("GETACL", "handle:opaque parts:word", 1),
    Procedure("SETACL", "handle:opaque parts:word access:acl default:acl", 1),
]


def acl(mode, users=None):
    """An ACL is {(tag, id): rights}. `users` is {uid: rights}, and the group's bits the mask."""
    entries = {(OWNER, 0): mode >> 6 & 7, (OWNING_GROUP, 0): mode >> 3 & 7}
    entries.update({(USER, uid): rights for uid, rights in (users or {}).items()})
    return {**entries, (MASK, 0): mode >> 3 & 7, (OTHER, 0): mode & 7}


def as_xattr(entries):
    def packed(tag, number):
        shown = number if tag in (USER, GROUP) else 0xFFFFFFFF
        return struct.pack("<HHI", tag, entries[tag, number], shown)

    return struct.pack("<I", 2) + b"".join(packed(*key) for key in sorted(entries))


def _mode_of(entries):
    return entries[OWNER, 0] << 6 | entries[MASK, 0] << 3 | entries[OTHER, 0]


def _from_wire(listed):
    return {
        (tag & ~DEFAULT, number if tag & (USER | GROUP) else 0): rights
        for tag, number, rights in listed
    }


def _to_wire(entries, flag):
    """Backwards, since the protocol promises no order."""
    listed = [words(tag | flag, number, rights) for (tag, number), rights in entries.items()]
    return words(len(listed), len(listed)) + b"".join(reversed(listed))


class FilesWithAcls(Files):
    """A node's `acl` lacks what its mode says. `default_acl` is whole."""

    def _make(self, directory, name, kind, settings):
        node = super()._make(directory, name, kind, settings)
        if directory.default_acl and kind != SYMLINK:
            self.set_acl(node, directory.default_acl, node.mode)
            node.default_acl = directory.default_acl if kind == DIRECTORY else {}
        return node

    @staticmethod
    def set_acl(node, entries, most=0o777):
        is_extended = len(entries) > 4 or entries[MASK, 0] != entries[OWNING_GROUP, 0]
        node.acl = {
            (tag, number): rights
            for (tag, number), rights in entries.items()
            if is_extended and tag in (USER, OWNING_GROUP, GROUP)
        }
        node.set({"mode": node.mode & ~0o777 | _mode_of(entries) & most})

    def _getacl(self, node, given):
        access = _to_wire({**acl(node.mode), **node.acl}, 0)
        default = _to_wire(node.default_acl, DEFAULT)
        return self._post_op(node) + words(given.parts) + access + default

    def _setacl(self, node, given):
        self.set_acl(node, _from_wire(given.access))
        node.default_acl = _from_wire(given.default)
        return self._post_op(node)
