"""With prefetch=off nothing is read before it is asked for. Each test also runs with it on."""

import os

import pytest

from lab import listing, make_files, make_tree, wait_until

pytestmark = [
    pytest.mark.backends("nfs"),
    pytest.mark.parametrize(
        "options",
        ["prefetch=off", "noac", "actimeo=0", pytest.param("", marks=pytest.mark.reads_ahead)],
    ),
]
CHUNK = 128 << 10


def test_only_what_is_listed_is_listed(share, link, options):
    make_tree(share / "top", depth=3, branching=4, files=1)
    names = make_files(share / "flat", 100)
    mount = share.mount(options)

    def walk():
        for path in ("top", "top/d0", "top/d0/d0", "top/d0/d1"):
            listing(mount / path)
        return 4

    def look_up():
        for name in names:
            os.stat(mount / "flat" / name)
        return 0

    for work in (walk, look_up):
        link.reset()
        asked_for = work()
        if options:
            os.statvfs(mount)  # a round trip, for whatever was about to be sent
            assert link.counts()["listing"] == asked_for, work.__name__
        else:
            wait_until(lambda: link.counts()["listing"] > asked_for, "reading ahead")


def test_only_what_is_read_is_read(share, link, options):
    (share / "f").write_bytes(bytes(64 * CHUNK))
    (share / "unread").write_bytes(b"data")
    mount = share.mount(options)
    before = link.traffic().bytes_to_client

    def chunks_received():
        return (link.traffic().bytes_to_client - before) // CHUNK

    if options:
        open(mount / "unread").close()
        assert link.counts()["read"] == 0
    with open(mount / "f", "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # the kernel reads ahead too
        for _ in range(8):
            assert len(file.read(CHUNK)) == CHUNK
        if options:
            os.statvfs(mount)
            wait_until(lambda: link.calls("read")[-1].answered < float("inf"), "the last reply")
            assert chunks_received() == 8
        else:
            wait_until(lambda: chunks_received() > 8, "reading ahead")
