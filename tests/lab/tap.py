"""Records what passes between a client and the NFS port, and changes single bytes of it."""

from .forger import Forger, after_opaque, word_at
from .processes import wait_until
from .server import NFS_PORT

NULL = 0  # the procedure that also makes and destroys RPCSEC_GSS contexts


def _parts_of_call(call):
    """Where the verifier's bytes are, and the body's."""
    verifier = after_opaque(call, 28)
    return _parts(call, verifier, after_opaque(call, verifier + 4))


def _parts_of_reply(reply):
    """The same. A denial has neither."""
    if word_at(reply, 8) != 0:
        return {"verifier": range(0), "body": range(0)}
    return _parts(reply, 12, after_opaque(reply, 16) + 4)


def _parts(message, verifier, body):
    return {
        "verifier": range(verifier + 8, verifier + 8 + word_at(message, verifier + 4)),
        "body": range(body, len(message)),
    }


class Spoiler:
    """Flips one bit in each message that it chooses: see Tap.spoil_call()."""

    def __init__(self, containing=b"", larger_than=0, part="body", skip=0, count=1):
        self.caught = 0
        self._marker, self._size, self._part = containing, larger_than, part
        self._skip, self._count = skip, count

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()

    def wait(self, count=1):
        wait_until(lambda: self.caught >= count, f"the tap to spoil {count} of the chosen messages")

    def release(self):
        self._count = 0

    def edit(self, message, parts):
        body, part = parts["body"], parts[self._part]
        marker_at = message.find(self._marker, body.start)
        is_spent = self._count is not None and self.caught >= self._count
        if is_spent or not part or marker_at < 0 or len(body) <= self._size:
            return message
        if self._skip:
            self._skip -= 1
            return message
        self.caught += 1
        if self._part == "verifier":
            at = part[-1]
        elif self._marker:
            at = marker_at
        else:  # the end of what is signed or sealed, which is no length and no padding
            at = min(body.start + 3 + word_at(message, body.start), body[-1])
        return message[:at] + bytes([message[at] ^ 1]) + message[at + 1 :]


class Tap(Forger):
    """In front of a share's link. `calls` and `replies` are whole messages, as they were sent."""

    def __init__(self, share):
        super().__init__(share.link.address)
        self.replies = []
        self._share = share
        self._call_spoilers, self._reply_spoilers = [], []
        self._null_calls = set()
        self.edit_call, self.edit_reply = self._see_call, self._see_reply
        other_ports = [port for port in share.server.ports if port != NFS_PORT]
        share.new_link(address=self.address, ports=other_ports)

    def mount(self, options="", **arguments):
        """Share.mount(), through the tap. The link counts from zero; the tap forgets nothing."""
        mount = self._share.mount(options, link=self, **arguments)
        mount.link = self._share.link
        return mount

    def reset(self):
        self._share.link.reset()

    def has_seen(self, data):
        return any(data in message for message in self.calls + self.replies)

    def spoil_call(self, **which):
        """Lets `skip` matching calls by, then changes a byte in `count` (None: all) of them.

        A call matches if its body is `larger_than` so many bytes and is `containing` these. The
        byte is the first of those, if any are given. `part="verifier"` changes that instead.
        Calls to the NULL procedure never match.
        """
        self._call_spoilers.append(Spoiler(**which))
        return self._call_spoilers[-1]

    def spoil_reply(self, **which):
        """The same for replies, chosen by their own bodies."""
        self._reply_spoilers.append(Spoiler(**which))
        return self._reply_spoilers[-1]

    def _see_call(self, call):
        if word_at(call, 4) != 0:  # the answer to a callback
            return call
        if word_at(call, 20) == NULL:
            self._null_calls.add(call[:4])
            return call
        for spoiler in self._call_spoilers:
            call = spoiler.edit(call, _parts_of_call(call))
        return call

    def _see_reply(self, reply):
        self.replies.append(reply)
        if word_at(reply, 4) != 1 or reply[:4] in self._null_calls:
            return reply
        for spoiler in self._reply_spoilers:
            reply = spoiler.edit(reply, _parts_of_reply(reply))
        return reply
