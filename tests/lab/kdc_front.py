"""Stands before the KDC, and makes it slow for chosen users."""

import contextlib
import socket
import threading
from pathlib import Path

from .processes import wait_until


def _owner_of(port):
    """The uid behind a connection to the KDC. A request for a service hides its client's name."""
    for line in Path("/proc/net/tcp").read_text().splitlines()[1:]:
        fields = line.split()
        if fields[1].endswith(f":{port:04X}") and fields[2].endswith(":0058") and fields[3] == "01":
            return int(fields[7])
    return None


def _read_message(connection):
    with connection.makefile("rb") as stream:
        size = stream.read(4)
        return size + stream.read(int.from_bytes(size, "big"))


class Hold:
    """As a context manager, it is released at the end of the block."""

    def __init__(self, uid):
        self.uid = uid
        self.requests = []
        self.released = threading.Event()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()

    @property
    def caught(self):
        return len(self.requests)

    def wait(self, count=1):
        wait_until(lambda: self.caught >= count, f"{count} of the chosen requests to the KDC")

    def release(self):
        """Sends on what it holds, and catches no more."""
        self.released.set()


class KdcFront:
    def __init__(self, address, kdc_address):
        self._kdc_address = kdc_address
        self._holds = []
        self._listener = socket.create_server(address)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def hold(self, uid):
        """A uid of None means everybody."""
        self._holds.append(Hold(uid))
        return self._holds[-1]

    def release_all(self):
        while self._holds:
            self._holds.pop().release()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, (_, port) = self._listener.accept()
                threading.Thread(target=self._serve, args=(client, port), daemon=True).start()

    def _serve(self, client, port):
        with client, contextlib.suppress(OSError):
            request = _read_message(client)
            for hold in list(self._holds):
                if not hold.released.is_set() and hold.uid in (None, _owner_of(port)):
                    hold.requests.append(request)
                    hold.released.wait()
            with socket.create_connection(self._kdc_address) as kdc:
                kdc.sendall(request)
                client.sendall(_read_message(kdc))
