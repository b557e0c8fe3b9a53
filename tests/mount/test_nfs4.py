"""What is particular to NFSv4: versions, the name space, owners, open state and removals."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab import ALICE, BOB, Background, MountError, listing, make_files, run, run_as, wait_until

pytestmark = pytest.mark.backends("nfs4")


def protocol_of(lab, mount):
    status = json.loads(run(lab.briskctl, "status", "--json", mount).stdout)
    return status["mounts"][0]["server"]["protocol"]


def test_status_shows_the_version(lab, mount, backend):
    assert protocol_of(lab, mount) == backend


def test_a_server_with_only_port_2049_mounts_without_options(lab, share):
    mount = lab.mount(share.source_through(share.new_link(ports=[2049])))
    (mount / "f").write_text("data")
    assert (share / "f").read_text() == "data"


@pytest.mark.export("v4_only")
def test_an_export_for_nfs4_only_mounts_without_options(lab, share):
    assert protocol_of(lab, lab.mount(share.source)).startswith("nfs4")


@pytest.mark.parametrize("tail, cause", [("missing", "does not export"), ("f", "directory")])
def test_a_wrong_path_is_refused(lab, share, tail, cause):
    (share / "f").touch()
    with pytest.raises(MountError) as refusal:
        lab.mount(f"{share.source}/{tail}", share.options)
    assert cause in refusal.value.log and refusal.value.log.count("\n") == 1


def test_the_pseudo_file_system_leads_to_the_exports(lab, share):
    top = lab.mount(f"{share.link.address}:/", share.options).path
    for name in share.served_as.strip("/").split("/"):
        assert name in os.listdir(top)
        top /= name
    (top / "f").write_text("data")
    assert (share / "f").read_text() == "data"


@pytest.mark.export("nested")
def test_inode_numbers_stay_unique_across_nested_exports(share):
    # Two new file systems count from the same number; bring an older one level first.
    def make(directory, name):
        (directory / name).touch()
        return os.stat(directory / name).st_ino

    tops = share.path, share / "inner"
    numbers = [make(top, "0") for top in tops]
    for name in range(1, 100000):
        if numbers[0] == numbers[1]:
            break
        behind = numbers.index(min(numbers))
        numbers[behind] = make(tops[behind], str(name))
    assert numbers[0] == numbers[1]

    mount = share.mount()
    seen = run("find", mount, "-printf", "%i\n").stdout.split()
    assert len(set(seen)) == len(seen) == len(run("find", share).stdout.split())
    with pytest.raises(OSError, match="cross-device"):
        os.rename(mount / "0", mount / "inner/moved")


def test_owners_travel_as_numbers(share, mount):
    (mount / "f").touch()
    os.chown(mount / "f", 123456, 4000000000)
    for top in (share, share.second_mount()):
        assert (os.stat(top / "f").st_uid, os.stat(top / "f").st_gid) == (123456, 4000000000)


def test_create_write_close_takes_two_round_trips(mount, link):
    def create(name):
        with open(mount / name, "wb") as file:
            file.write(bytes(2000))

    os.listdir(mount)
    # Leaves a confirmed open-owner spare, which 4.0 needs.
    create("first")
    wait_until(lambda: [call for call in link.calls("close") if call.answered < float("inf")])
    os.listdir(mount)
    with link.counting() as counts, link.hold_call("close"):
        create("second")
    assert (counts["OPEN"], counts["write"]) == (1, 1)
    assert counts.total - counts["close"] - counts["lookup"] == 2, counts


def test_opens_of_different_files_overlap(share, link):
    names = make_files(share, 8)
    mount = share.mount()
    with link.hold_reply("OPEN", count=None) as held:
        readers = [Background((mount / name).read_bytes) for name in names]
        held.wait(len(names))
    for reader in readers:
        reader.result()


def test_every_open_is_closed_on_the_server(share, mount, link):
    for name in make_files(share, 20):
        with open(mount / name), open(mount / name):
            pass
    assert mount.unmount() == 0
    assert link.counts()["OPEN"] == link.counts()["close"] >= 20


def test_a_shared_open_gives_no_user_another_users_rights(share, mount):
    (share / "f").write_text("secret")
    os.chown(share / "f", ALICE.uid, ALICE.gid)
    os.chmod(share / "f", 0o600)

    def reopen_after_chmod():
        with open(mount / "f"):
            os.chmod(mount / "f", 0)
            with pytest.raises(PermissionError):
                open(mount / "f")

    run_as(ALICE, reopen_after_chmod)
    with open(mount / "f"), pytest.raises(PermissionError):
        run_as(BOB, (mount / "f").read_text)


def test_a_program_that_may_only_be_run_cannot_be_read(share, mount):
    shutil.copy("/bin/true", share / "program")
    os.chmod(share / "program", 0o711)
    run(mount / "program", user=ALICE)
    with pytest.raises(PermissionError):
        run_as(ALICE, (mount / "program").read_bytes)


def test_a_file_can_be_opened_again_after_its_name_went_to_another(share, mount, link):
    (share / "f").write_text("old")
    with open(mount / "f") as file:
        os.rename(share / "f", share / "g")
        (share / "f").write_text("new")
        with open(f"/proc/self/fd/{file.fileno()}", "a") as again:
            again.write(" and more")
    assert ((share / "f").read_text(), (share / "g").read_text()) == ("new", "old and more")


def test_unlink_leaves_a_directory_and_rmdir_a_file_that_took_the_name(share, mount, link):
    (mount / "f").touch()
    (mount / "d").mkdir()
    with link.hold_call("removal") as held:
        remover = Background(os.unlink, mount / "f")
        held.wait()
        (share / "f").unlink()
        (share / "f").mkdir()
    with pytest.raises(IsADirectoryError):
        remover.result()
    with link.hold_call("removal") as held:
        remover = Background(os.rmdir, mount / "d")
        held.wait()
        (share / "d").rmdir()
        (share / "d").touch()
    with pytest.raises(NotADirectoryError):
        remover.result()
    assert (share / "f").is_dir() and (share / "d").is_file()


def remove_all(mount, names):
    assert len(os.listdir(mount)) == len(names)
    for name in names:
        os.unlink(mount / name)


@pytest.mark.parametrize("change", ["replace", "append", "rewrite"])
def test_an_early_delete_spares_a_file_that_has_changed(lab, share, link, change):
    names = make_files(share, 40)
    victim = share / names[-1]
    victim.write_text("old")
    os.utime(victim, (1, 1))
    mount = share.mount()
    with link.hold_call("removal", name=victim.name) as held:
        Background(remove_all, mount, names).result()
        held.wait()
        if change == "replace":
            (share / "next").write_text("new")
        with open(victim, "a" if change == "append" else "r+") as file:
            file.write("new")
        if change == "replace":
            os.rename(share / "next", victim)
        if change != "rewrite":
            os.utime(victim, (1, 1))
    run(lab.briskctl, "sync", mount, check=False)
    assert listing(share) == listing(mount) == [victim.name]
    assert (mount / victim.name).read_text().endswith("new")


def test_an_early_delete_is_one_call(lab, share, link):
    names = make_files(share, 200)
    mount = share.mount()
    Background(remove_all, mount, names).result()
    run(lab.briskctl, "sync", mount)
    counts = link.counts()
    assert listing(share) == []
    assert counts["removal"] == 200 and counts["VERIFY"] >= 180 and counts["lookup"] < 5


def test_session_slots_do_not_cap_the_removals_in_flight(share, link):
    # A directory and a thread for each, so that neither the kernel nor the window is the limit.
    names = [f"d{number}/f" for number in range(200)]
    for name in names:
        (share / name).parent.mkdir()
        (share / name).touch()
    mount = share.mount("delete=sync")

    def remove_at_once():
        with ThreadPoolExecutor(len(names)) as pool:
            list(pool.map(os.unlink, [mount / name for name in names]))

    with link.hold_reply("removal", count=None) as held:
        remover = Background(remove_at_once)
        held.wait(len(names))
    remover.result()
    assert not any((share / name).exists() for name in names)


def test_a_listing_takes_large_pages(share, link):
    make_files(share, 8000)
    assert len(run("ls", "-fl", share.mount()).stdout.splitlines()) == 8003
    assert link.counts()["listing"] <= 4


@pytest.mark.backends("nfs4.1", "nfs4.2")
def test_unmounting_leaves_no_session_behind(mount, link):
    assert mount.unmount() == 0
    assert link.counts()["DESTROY_SESSION"] == link.counts()["DESTROY_CLIENTID"] == 1
