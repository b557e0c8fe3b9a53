"""The lab's own instruments, checked with libnfs's tools as the client."""

import pytest

from lab import Background, make_files, run

pytestmark = pytest.mark.backends("nfs3", "nfs4.0")


def nfs_ls(share, check=True):
    url = f"nfs://{share.link.address}{share.served_as}?version={share.backend[3]}"
    output = run("nfs-ls", url, check=check).stdout
    return sorted(line.split()[-1] for line in output.splitlines())


def test_direct_changes_show_at_once_and_calls_are_counted(share, link):
    names = make_files(share.path, 3)
    assert nfs_ls(share) == names
    (share / names.pop()).unlink()
    with link.counting() as counts:
        assert nfs_ls(share) == names
    assert (counts["listing"], counts["removal"], counts["UNKNOWN"]) == (1, 0, 0)
    assert len(link.calls("listing")) == 2


def test_a_held_reply_arrives_unchanged_when_released(share, link):
    names = make_files(share.path, 3)
    link.set_round_trip(ms=2)
    link.set_bandwidth(mbit=10)
    with link.hold_reply("listing") as held:
        client = Background(nfs_ls, share)
        held.wait()
        (share / "later").touch()
        assert not client.done(within=0.1)
    assert client.result() == names


def test_a_stalled_link_loses_nothing(share, link):
    names = make_files(share.path, 3)
    with link.stalled():
        client = Background(nfs_ls, share)
        assert not client.done(within=0.2)
    assert client.result() == names


@pytest.mark.own_server
@pytest.mark.export("privileged")
def test_a_server_serves_the_same_files_after_a_restart(share):
    names = make_files(share.path, 3)
    assert nfs_ls(share) == names
    share.server.restart()
    assert nfs_ls(share) == names
