"""create=eager under Kerberos: creations go with their user's ticket, and wait for a new one."""

import pytest
from eager import EAGER, NewTree, assert_waits, contents, describe, fill, holding_changes, new_tree

from lab import ALICE, Background
from lab.control import briskctl
from lab.kerberos import LIFETIME

pytestmark = [pytest.mark.kerberos, pytest.mark.backends("nfs3", "nfs4.1")]


def test_a_new_tree_belongs_to_its_principal(open_share, link, realm):
    realm.kinit(ALICE)
    tree = new_tree(open_share, "sec=krb5p", user=ALICE)
    with holding_changes(link):
        expected = tree.early(fill)
    tree.assert_synced(expected)
    assert {entry["owner"][0] for entry in describe(tree.real).values()} == {ALICE.uid}


@pytest.mark.slow
def test_a_ticket_that_ends_while_creations_are_pending_loses_nothing(open_share, link, realm):
    mount = open_share.mount(f"sec=krb5i,{EAGER}")
    end = realm.kinit(ALICE, lifetime=LIFETIME)
    tree = NewTree(open_share, mount, user=ALICE)
    with link.drop_call("creation", count=None):
        expected = tree.early(fill)
        realm.wait_until_expired(end, for_servers=False)
    link.cut()
    mount.wait_for_log("the ticket has expired")
    syncer = Background(briskctl, open_share.lab, "sync", mount)
    assert_waits(syncer)
    realm.kinit(ALICE)
    syncer.result()
    assert contents(tree.real) == expected
