"""The network between a client and the server: controls the relay, and reads what crossed it.

Wherever calls are chosen, a selector is a key of KINDS, which means the same on every NFS
version, or the protocol's own name for a procedure or an operation, such as "COMMIT".
"""

import contextlib
import os
import subprocess
import threading
from collections import Counter, namedtuple
from dataclasses import dataclass

from .processes import wait_until

KINDS = {
    "listing": {"READDIR", "READDIRPLUS"},
    "removal": {"REMOVE", "RMDIR"},
    "creation": {"CREATE", "MKDIR", "SYMLINK", "MKNOD", "OPEN"},  # NFSv4: any OPEN
    "lookup": {"LOOKUP", "LOOKUPP"},
    "getattr": {"GETATTR"},
    "setattr": {"SETATTR"},
    "access": {"ACCESS"},
    "rename": {"RENAME"},
    "link": {"LINK"},
    "read": {"READ"},
    "write": {"WRITE"},
    "commit": {"COMMIT"},
    "close": {"CLOSE"},
    "lock": {"LOCK", "LOCKT", "LOCKU"},
    "any": {"*"},
}

# In a COMPOUND these only set the scene for another operation.
FRAMING = {"SEQUENCE", "PUTFH", "PUTROOTFH", "SAVEFH", "RESTOREFH", "GETFH", "VERIFY", "NVERIFY"}
# These ride along with others. Counted by kind, a call is the first of them only if it does
# nothing else.
RIDERS = ("lookup", "access", "getattr")
UPKEEP = ("nfs4:RENEW", "nfs4:SEQUENCE", "nfs4:NULL", "nfs3:NULL", "nfs3-nlm:NULL", "nfs3-acl:NULL")

Traffic = namedtuple("Traffic", "open_connections connections bytes_to_server bytes_to_client")


def selects(selector, signature):
    """Whether a call such as "nfs4:PUTFH,REMOVE,GETATTR" is one that the selector means."""
    operations = set(signature.partition(":")[2].split(","))
    if selector == "any":
        return signature.startswith("nfs") and signature not in UPKEEP
    if selector in RIDERS:
        riders = [kind for kind in RIDERS if KINDS[kind] & operations]
        others = operations.difference(FRAMING, *(KINDS[kind] for kind in RIDERS))
        return not others and riders[:1] == [selector]
    return bool(_operations(selector) & operations)


def _operations(selector):
    return {selector} if selector.isupper() else KINDS[selector]


class Counts:
    """counts["removal"] is how many calls were removals; `total` leaves out lease renewals."""

    def __init__(self, signatures=()):
        self.signatures = Counter(signatures)

    def __getitem__(self, selector):
        return sum(n for signature, n in self.signatures.items() if selects(selector, signature))

    def __sub__(self, earlier):
        return Counts(self.signatures - earlier.signatures)

    def __repr__(self):
        return f"Counts({dict(self.signatures.most_common())})"

    @property
    def total(self):
        return self["any"]


@dataclass
class Call:
    """`sent` and `answered` are places in the order of all calls and replies on the link."""

    signature: str
    name: str  # the file name in it, if any; a rename's old one
    connection: int
    sent: int
    answered: float = float("inf")


class Rule:
    """As a context manager, it is released at the end of the block."""

    def __init__(self, link, number):
        self._link, self._number = link, number

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()

    @property
    def caught(self):
        return int(self._link.command("caught", self._number))

    def wait(self, count=1):
        wait_until(lambda: self.caught >= count, f"the link to catch {count} of the chosen calls")

    def release(self):
        """Sends on what it holds, and catches no more."""
        self._link.command("release", self._number)


class Link:
    """Offers the server's ports at `address`, so a client needs no port options."""

    def __init__(self, program, address, server, ports=None, trace_file=""):
        self.address = address
        self._trace_file = trace_file
        self._rules = []
        self._lock = threading.Lock()
        self._start = Counts()
        self._trace_start = 0
        self.process = subprocess.Popen(
            [program, address, server.address, server.network_namespace, trace_file]
            + [str(port) for port in ports or server.ports],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.accept()

    def command(self, *words):
        with self._lock:
            print(*words, file=self.process.stdin, flush=True)
            answer = self.process.stdout.readline()
        assert answer not in ("", "error\n", "-1\n"), f"the relay failed at {words}"
        return answer

    def close(self):
        self.process.kill()
        self.process.communicate()

    def set_round_trip(self, ms):
        self.command("delay", round(ms * 1e6 / 2))

    def set_bandwidth(self, mbit):
        """Each way, shared fairly by all connections; 0 for no limit."""
        self.command("bandwidth", round(mbit * 1e6 / 8))

    def stall(self):
        """Nothing is delivered until resume(). Nothing is lost, and calls are still counted."""
        self.command("stall", 1)

    def resume(self):
        self.command("stall", 0)

    @contextlib.contextmanager
    def stalled(self):
        self.stall()
        try:
            yield
        finally:
            self.resume()

    def cut(self):
        """Closes every connection, and loses what was on its way."""
        self.command("cut")

    def refuse(self):
        """New connections are refused until accept()."""
        self.command("listen", 0)

    def accept(self):
        self.command("listen", 1)

    def heal(self):
        """Ends every fault, delay and limit."""
        while self._rules:
            self._rules.pop().release()
        self.set_round_trip(0)
        self.set_bandwidth(0)
        self.resume()
        self.accept()

    def _rule(self, action, selector, name=None, skip=0, count=1):
        """Lets `skip` matching calls by, then catches `count` (None: all), with that file name.

        A COMPOUND matches if any of its operations does.
        """
        operations = ",".join(_operations(selector))
        name = os.fsencode(name).hex() if name else "-"
        number = self.command("rule", action, operations, name, skip, count or -1)
        self._rules.append(Rule(self, int(number)))
        return self._rules[-1]

    def hold_call(self, selector, **which):
        """The server does not see it until release(); other calls overtake it."""
        return self._rule("hold-call", selector, **which)

    def hold_reply(self, selector, **which):
        """The server does it, but the client does not hear until release()."""
        return self._rule("hold-reply", selector, **which)

    def drop_call(self, selector, cut=False, **which):
        return self._rule("cut-call" if cut else "drop-call", selector, **which)

    def drop_reply(self, selector, cut=False, **which):
        """The server does it, and the reply is lost; with `cut`, so is every connection."""
        return self._rule("cut-reply" if cut else "drop-reply", selector, **which)

    def _all_counts(self):
        pairs = (word.split("=") for word in self.command("counts").split())
        return Counts({signature: int(number) for signature, number in pairs})

    def counts(self):
        """The calls that clients have sent since reset()."""
        return self._all_counts() - self._start

    def reset(self):
        """Starts counts() and calls() afresh."""
        self._start = self._all_counts()
        self._trace_start = len(self._trace())

    @contextlib.contextmanager
    def counting(self):
        """Gives a Counts that is filled in at the end of the block."""
        before, during = self._all_counts(), Counts()
        yield during
        during.signatures = (self._all_counts() - before).signatures

    def traffic(self):
        return Traffic(*map(int, self.command("traffic").split()))

    def _trace(self):
        if not self._trace_file:
            return []
        self.traffic()  # any command flushes it
        with open(self._trace_file) as trace:
            return trace.read().split("\n")[:-1]

    def calls(self, selector="any"):
        """The calls since reset(), in the order in which they were sent."""
        assert self._trace_file, "this link keeps no trace"
        calls, unanswered = [], {}
        for place, line in enumerate(self._trace()[self._trace_start :]):
            event, connection, xid, *details = line.split()
            if event == "call" and selects(selector, details[0]):
                name = os.fsdecode(bytes.fromhex(details[1].strip("-")))
                calls.append(Call(details[0], name, int(connection), place))
                unanswered[connection, xid] = calls[-1]
            elif event == "reply" and (connection, xid) in unanswered:
                unanswered.pop((connection, xid)).answered = place
        return calls

    def most_in_flight(self, selector="any"):
        """The most calls that were unanswered at once, since reset()."""
        calls = self.calls(selector)
        steps = [(call.sent, 1) for call in calls] + [(call.answered, -1) for call in calls]
        most = current = 0
        for _, step in sorted(steps):
            current += step
            most = max(most, current)
        return most
