"""Kerberos: the flavours, choosing one, finding tickets, and keeping users apart."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

from lab import ALICE, BOB, Background, Directory, MountError, listing, make_files
from lab import make_tree, run, run_as, snapshot, ticket_caches, within_a_second
from lab.control import briskctl, status
from lab.files import error_of
from lab.forger import word_at, words
from lab.kerberos import FAR_REALM, LIFETIME, NAME, ROOT, STRANGER
from lab.locks import is_free, open_file

pytestmark = pytest.mark.kerberos
one_of_each_protocol = pytest.mark.backends("nfs3", "nfs4.1")
one_protocol = pytest.mark.backends("nfs4.2")


def owner_of_new_file(share, mount, user, name="new"):
    share.path.chmod(0o777)
    run_as(user, (mount / name).write_text, "text")
    return (share / name).stat().st_uid


def refusal(share, options, **arguments):
    with pytest.raises(MountError) as caught:
        share.mount(options, **arguments)
    assert caught.value.status == 1
    return caught.value.log


@pytest.mark.parametrize("flavour", ["krb5", "krb5i", "krb5p"])
def test_files_can_be_used_under_each_flavour(lab, share, flavour):
    data = os.urandom(3 * 2**20 + 1)
    make_tree(share / "tree", 2, 3, 20)
    (share / "old").write_bytes(data)
    mount = share.mount(f"sec={flavour}")

    assert snapshot(mount) == snapshot(share)
    (mount / "new").write_bytes(data)
    run("rm", "-r", mount / "old", mount / "tree")
    assert snapshot(share) == {"new": data}
    report = status(lab, mount)
    assert report["server"]["security"] == flavour
    assert report["deletes"]["early"] > 100
    assert f"sec={flavour}," in briskctl(lab, "status", mount).stdout


@one_of_each_protocol
@pytest.mark.reads_ahead
def test_a_users_walk_is_read_ahead(share, link, realm):
    make_tree(share / "top", depth=2, branching=12, files=1)
    realm.kinit(ALICE)
    mount = share.mount("sec=krb5p,actimeo=600")
    link.set_round_trip(ms=60)
    assert "d11/d11" in run("du", mount / "top", user=ALICE).stdout
    # The link cannot tell what an encrypted call is. Each directory needs a listing and rights.
    assert link.counts().total <= (1 + 12 + 144) * 2.5
    assert link.most_in_flight() >= 20


@one_of_each_protocol
@pytest.mark.parametrize("flavour", ["krb5i", "krb5p"])
def test_only_krb5p_hides_names_and_data(share, tap, flavour):
    (share / "old").write_text("what was read")
    mount = tap.mount(f"sec={flavour}")
    (mount / "a-new-name").write_text("what was written")
    assert (mount / "old").read_text() == "what was read"

    seen = [tap.has_seen(text) for text in (b"a-new-name", b"what was read", b"what was written")]
    assert seen == [flavour == "krb5i"] * 3


@pytest.mark.backends("nfs3", "nfs4.0", "nfs4.2")
@pytest.mark.parametrize(
    "export, options, chosen",
    [
        ("krb5p_then_sys", "", "sys"),
        ("krb5p_then_sys", "sec=krb5p:sys", "sys"),
        ("krb5p_only", "", "krb5p"),
        ("krb5_only", "sec=sys:krb5p:krb5", "krb5"),
        ("krb5i_then_krb5", "", "krb5i"),
        ("krb5i_then_krb5", "sec=krb5p:krb5", "krb5"),
    ],
)
def test_sys_is_taken_if_allowed_and_else_the_servers_choice(lab, backend, export, options, chosen):
    share = lab.share(backend, export, lab.kerberos_server)
    (share / "f").write_text("text")
    mount = share.mount(options)
    assert (mount / "f").read_text() == "text"
    assert status(lab, mount)["server"]["security"] == chosen
    assert ("AS_REQ" in lab.realm.log()) == (chosen != "sys")


@one_of_each_protocol
@pytest.mark.parametrize(
    "export, options, offered",
    [("sys_only", "sec=krb5p", "sys"), ("krb5_only", "sec=krb5p:krb5i", "krb5")]
    + [("krb5p_only", "sec=sys", "krb5p")],
)
def test_a_mount_never_takes_a_flavour_that_it_did_not_name(lab, backend, export, options, offered):
    share = lab.share(backend, export, lab.kerberos_server)
    assert f"only with sec={offered};" in refusal(share, options)


@one_protocol
@pytest.mark.export("krb5p_only")
def test_a_line_with_no_version_or_flavour_works(lab, share):
    (share / "f").write_text("text")
    mount = lab.mount(share.source)
    assert (mount / "f").read_text() == "text"
    assert status(lab, mount)["server"]["security"] == "krb5p"


@one_protocol
def test_a_server_may_turn_auth_sys_away_before_it_sees_a_path(lab, share, tap):
    auth_sys, denied_as_too_weak, turned_away = 1, words(1, 1, 1, 5), set()

    def note_call(call):
        if word_at(call, 20) != 0 and word_at(call, 24) == auth_sys:
            turned_away.add(call[:4])
        return call

    tap.edit_call = note_call
    tap.edit_reply = lambda it: it[:4] + denied_as_too_weak if it[:4] in turned_away else it
    assert status(lab, tap.mount())["server"]["security"] == "krb5p"
    assert "refuses access" in refusal(share, "sec=sys", link=tap)


@one_protocol
def test_the_published_line_works_through_mount_and_remounts(lab, share, realm, helper):
    at = lab.directory()
    line = "nfsvers=4.2,sec=krb5p,xprtsec=none"
    run("mount", "-t", "briskfs", "-o", line, share.source, at)
    try:
        (at / "f").write_text("text")
        run("mount", "-o", f"remount,{line},delete=sync", at)
        assert "cannot change" in run("mount", "-o", "remount,sec=sys", at, check=False).stderr
    finally:
        run("umount", at)
    assert (share / "f").read_text() == "text"


@one_of_each_protocol
def test_a_mount_without_any_ticket_names_the_remedy(share, realm):
    realm.set_machine_principals()
    assert "add host/NAME to /etc/krb5.keytab, or run kinit" in refusal(share, "sec=krb5p")
    assert "there is no ticket; run kinit" in refusal(share, "sec=krb5p", user=ALICE)


@one_protocol
def test_a_server_name_that_the_kdc_does_not_know_is_named(lab, share, realm):
    realm.name_address("127.1.250.251", "alias.lab.test")
    link = share.new_link(address="127.1.250.251")
    assert "the KDC does not know nfs/alias.lab.test" in refusal(share, "sec=krb5", link=link)


@one_protocol
def test_the_machines_principal_is_chosen_as_rpc_gssd_does(share, realm):
    host, root, nfs, account = realm.machine_principals
    for principals in ([nfs, host], [root, host, nfs], [account, host, root]):
        realm.set_machine_principals(*reversed(principals))
        assert share.mount("sec=krb5").unmount() == 0
        last = [line for line in realm.log().splitlines() if "TGS_REQ" in line][-1]
        assert f" {principals[0]}@" in last


@one_protocol
def test_root_without_a_keytab_mounts_with_its_own_ticket(share, realm):
    realm.set_machine_principals()
    realm.kinit(ROOT, principal="alice")
    assert owner_of_new_file(share, share.mount("sec=krb5"), ROOT) == ALICE.uid


def test_an_ordinary_users_mount_needs_only_their_ticket(lab, share, realm):
    realm.set_machine_principals()
    cache = lab.directory() / "anywhere"
    os.chown(cache.parent, ALICE.uid, ALICE.gid)
    realm.kinit(ALICE, cache=cache)
    mount = share.mount("sec=krb5p", user=ALICE, env={"KRB5CCNAME": f"FILE:{cache}"})
    assert owner_of_new_file(share, mount, ALICE) == ALICE.uid


@one_protocol
@pytest.mark.parametrize("kind", ticket_caches.KINDS)
def test_each_kind_of_default_cache_is_found(share, realm, kind):
    realm.use_cache(kind)
    realm.kinit(ALICE)
    mount = share.mount("sec=krb5")
    assert owner_of_new_file(share, mount, ALICE) == ALICE.uid
    assert run_as(BOB, error_of, os.listdir, mount) == errno.EACCES


@one_protocol
def test_caches_of_logins_are_found_newest_first(share, realm):
    realm.kinit(ALICE, cache=realm.tmp / "krb5cc_old", principal=STRANGER)
    os.utime(realm.tmp / "krb5cc_old", (0, 0))
    realm.kinit(ALICE, cache=realm.tmp / f"krb5cc_{ALICE.uid}_Xq3")
    realm.kinit(BOB, cache=f"DIR:/run/user/{BOB.uid}/krb5cc_login")
    mount = share.mount("sec=krb5")
    assert owner_of_new_file(share, mount, ALICE, "a") == ALICE.uid
    assert owner_of_new_file(share, mount, BOB, "b") == BOB.uid


@one_protocol
def test_a_login_of_the_default_realm_goes_before_a_newer_one(share, realm):
    near, far = realm.tmp / "krb5cc_near", realm.tmp / "krb5cc_far"
    for cache in (near, far):
        realm.kinit(ALICE, cache=cache)
    os.utime(near, (0, 0))
    run_as(ALICE, far.write_bytes, far.read_bytes().replace(NAME.encode(), FAR_REALM.encode()))
    assert owner_of_new_file(share, share.mount("sec=krb5"), ALICE) == ALICE.uid

    near.unlink()
    mount = share.mount("sec=krb5")
    assert run_as(ALICE, error_of, os.listdir, mount) == errno.EACCES
    assert f"'{FAR_REALM}'; check that the KDC is up" in mount.log()


@one_protocol
def test_a_client_keytab_serves_its_owner_unless_they_have_a_ticket(share, realm):
    realm.give_client_keytab(ALICE)
    realm.give_client_keytab(BOB, principal="alice")
    realm.kinit(BOB)
    mount = share.mount("sec=krb5")
    assert owner_of_new_file(share, mount, ALICE, "a") == ALICE.uid
    assert owner_of_new_file(share, mount, BOB, "b") == BOB.uid


@one_protocol
@pytest.mark.slow
def test_a_client_keytab_follows_an_expired_ticket_of_its_own_principal_only(share, realm):
    mount = share.mount("sec=krb5")
    for user in (ALICE, BOB):
        realm.give_client_keytab(user, principal="alice")
        end = realm.kinit(user, lifetime=LIFETIME)
        assert owner_of_new_file(share, mount, user, str(user.uid)) == user.uid
    realm.wait_until_expired(end, for_servers=False)
    assert owner_of_new_file(share, mount, ALICE) == ALICE.uid
    assert run_as(BOB, error_of, os.listdir, mount) == errno.EKEYEXPIRED


@one_protocol
def test_nobody_is_given_another_users_ticket(share, realm):
    realm.kinit(ALICE)
    cache = run("klist", user=ALICE).stdout.split()[2].removeprefix("FILE:")
    for name in (cache, Path(cache.replace(str(ALICE.uid), str(BOB.uid))), realm.tmp / "krb5cc_x"):
        if name != cache:
            run("install", "-m", "644", "-o", ALICE.uid, cache, name)
        os.chmod(name, 0o644)
    mount = share.mount("sec=krb5", env={"KRB5CCNAME": cache})
    assert run_as(BOB, error_of, os.listdir, mount) == errno.EACCES


def test_each_user_acts_as_their_own_principal(lab, share, realm):
    realm.kinit(ALICE)
    realm.kinit(BOB)
    mount = share.mount("sec=krb5p")
    assert status(lab, mount)["permissions"]["mode"] == "server"
    assert owner_of_new_file(share, mount, ALICE, "a") == ALICE.uid
    assert owner_of_new_file(share, mount, BOB, "b") == BOB.uid

    run_as(ALICE, os.mkdir, mount / "private", 0o700)
    run_as(ALICE, (mount / "private/f").write_text, "secret")
    run_as(ALICE, os.chmod, mount / "a", 0o600)
    assert run_as(ALICE, snapshot, mount)["private/f"] == b"secret"
    assert run_as(BOB, error_of, os.listdir, mount / "private") == errno.EACCES
    for name in ("a", "private/f"):
        assert run_as(BOB, error_of, (mount / name).read_text) == errno.EACCES


@one_of_each_protocol
def test_rights_follow_the_principal_and_not_the_uid(share, realm):
    realm.kinit(ALICE, principal=STRANGER)
    realm.kinit(BOB, principal="alice")
    (share / "f").write_text("secret")
    os.chown(share / "f", ALICE.uid, ALICE.gid)
    (share / "f").chmod(0o600)
    mount = share.mount("sec=krb5")
    assert run_as(BOB, (mount / "f").read_text) == "secret"
    assert run_as(ALICE, error_of, (mount / "f").read_text) == errno.EACCES


@one_protocol
@pytest.mark.parametrize("option", ["dev", "default_permissions"])
def test_options_that_need_the_kernels_checks_keep_them(lab, share, option):
    assert status(lab, share.mount(f"sec=krb5,{option}"))["permissions"]["mode"] == "kernel"


@one_of_each_protocol
@pytest.mark.every_mode
def test_a_user_without_a_ticket_gets_nothing_that_is_cached(share, realm):
    make_files(share / "d", 1, content=b"text")
    (share / "d").chmod(0o777)
    (share / "link").symlink_to("d")
    realm.kinit(ALICE)
    mount = share.mount("sec=krb5p")
    file = mount / "d/f0000000"
    attempts = [(os.listdir, mount), (os.listdir, mount / "d"), (os.stat, mount / "d")]
    attempts += [(os.readlink, mount / "link"), (os.stat, file), (file.read_text,)]
    attempts += [(os.stat, file), (os.statvfs, mount)]

    def errors():
        return [error_of(*attempt) for attempt in attempts]

    os.chdir(mount / "d")
    assert run_as(ALICE, errors) == [None] * len(attempts)
    assert run_as(BOB, errors) == [errno.EACCES] * len(attempts)
    assert run_as(BOB, error_of, os.unlink, file) == errno.EACCES
    assert os.getcwd() == str(mount / "d")
    assert mount.log().count(f"uid {BOB.uid} cannot use Kerberos") == 1
    assert "there is no ticket; run kinit" in mount.log()

    realm.kinit(BOB)
    assert run_as(BOB, errors) == [None] * len(attempts)


@one_protocol
def test_a_long_listing_is_stated_by_the_kernel_but_only_for_a_moment(lab, share, realm):
    names = make_files(share / "d", 2000)
    mount = share.mount("sec=krb5")
    run("ls", "-l", mount / "d")
    assert status(lab, mount)["requests"]["getattr"]["count"] < len(names)

    def errors():
        return {error_of(os.stat, mount / "d" / name) for name in names[::400]}

    within_a_second(lambda: run_as(BOB, errors) == {errno.EACCES}, "the attributes being hidden")


def test_one_users_silent_kdc_holds_up_nobody_else(share, realm):
    make_files(share / "d", 100)
    run("chmod", "-R", "a+rwX", share)
    realm.kinit(ALICE)
    realm.kinit(BOB)
    mount = share.mount("sec=krb5p")
    with realm.hold_requests(BOB) as held:
        bob = Background(listing, mount, user=BOB)
        held.wait()
        run("rm", "-r", mount / "d", user=ALICE)
        run_as(ALICE, (mount / "new").write_text, "text")
        assert not bob.done()
    assert bob.result() == ["new"]


@pytest.mark.slow
@one_protocol
def test_a_lookup_does_not_hold_its_directory_until_the_kdc_answers(share, realm):
    realm.kinit(BOB)
    mount = share.mount("sec=krb5")
    with realm.hold_requests(BOB) as held:
        bob = Background(error_of, os.stat, mount / "missing", user=BOB)
        held.wait()
        (mount / "d").mkdir()
        assert bob.result() == errno.EACCES
    assert "the KDC is slow" in mount.log()
    assert run_as(BOB, listing, mount) == ["d"]


@one_protocol
def test_a_search_that_hangs_does_not_keep_the_daemon(share, realm):
    realm.kinit(BOB)
    mount = share.mount("sec=krb5")
    with realm.hold_requests(BOB) as held:
        bob = Background(listing, mount, user=BOB)
        held.wait()
        bob.kill()
        assert mount.unmount() == 0


@one_of_each_protocol
@pytest.mark.slow
def test_a_listing_goes_on_for_others_when_its_first_readers_ticket_ends(share, realm):
    names = make_files(share / "d", 500)
    realm.kinit(BOB)
    mount = share.mount("sec=krb5,rsize=4096")
    end = realm.kinit(ALICE, lifetime=8)

    def read_across_the_end():
        os.seteuid(ALICE.uid)
        with Directory(mount / "d", 512) as first:
            first.batch()
            os.seteuid(0)
            os.seteuid(BOB.uid)
            with Directory(mount / "d", 512) as second:
                found = second.batch()
                realm.wait_until_expired(end, for_servers=False)
                return found + second.rest()

    with share.link.hold_call("listing", skip=3) as held:
        reader = Background(read_across_the_end)
        held.wait()
        realm.wait_until_expired(end, for_servers=False)
    assert sorted(reader.result()) == names


@pytest.mark.backends("nfs3", "nfs4.0")
@pytest.mark.export("krb5p_only")
def test_locks_hold_against_another_client(share):
    (share / "f").touch()
    mount, other = share.mount("sec=krb5p"), share.second_mount("sec=krb5p")
    with open_file(mount / "f") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        assert not is_free(other / "f")
    assert is_free(other / "f")
