"""A listing outlives a change through the mount only where no other can hide behind it (P4)."""

import pytest

from lab import listing, make_files

pytestmark = [pytest.mark.backends("nfs"), pytest.mark.parametrize("cto", ["cto", "nocto"])]


@pytest.fixture
def names(share):
    made = make_files(share / "d", 200)
    share.settle()
    return made


def test_it_stays_with_an_atomic_stamp_or_nocto(share, names, backend, link, cto):
    mount = share.mount(cto)
    listing(mount / "d")
    with link.counting() as calls:
        (mount / "d" / names[7]).unlink()
        assert listing(mount / "d") == names[:7] + names[8:]
    stays = cto == "nocto" or (backend != "nfs3" and share.server.has_atomic_changes)
    assert (calls["listing"] == 0) == stays
    assert calls.total - calls["lookup"] <= 3 or not stays

    with link.counting() as calls:
        (mount / "d/made").touch()
        assert listing(mount / "d") == names[:7] + names[8:] + ["made"]
    assert (calls["listing"] == 0) == stays
    (mount / "d" / names[8]).rename(mount / "d/moved")
    assert listing(mount / "d") == names[:7] + names[9:] + ["made", "moved"]


def test_another_clients_change_before_ours_shows(share, names, cto):
    mount, other = share.mount(cto), share.second_mount()
    listing(mount / "d")
    (other / "d/theirs").touch()
    (mount / "d" / names[0]).unlink()
    assert listing(mount / "d") == names[1:] + ["theirs"]
