"""Who may use the control socket, clients that misbehave, and daemons of other versions.

The sockets are those of the test's own mounts, in its private network namespace.
"""

import contextlib
import errno
import json
import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from lab import ALICE, BOB, Background, User, listing, run_as, wait_until
from lab.control import briskctl, leave_backlog, parse_metrics, status

pytestmark = pytest.mark.backends("local")
STATUS = b'{"protocol":1,"command":"status"}\n'


def socket_name(lab, mount):
    status(lab, mount)
    (name,) = set(re.findall(r" @(briskfs/\S+)", Path("/proc/net/unix").read_text()))
    return f"\0{name}"


def connect(name):
    client = socket.socket(socket.AF_UNIX)
    client.connect(name)
    return client


def exchange(name, request):
    """The first reply, or None if the daemon hangs up instead."""
    with connect(name) as client, contextlib.suppress(ConnectionError):
        client.sendall(request)
        return json.loads(client.makefile().readline() or "null")


def listen(name, user=None, queue=8):
    """A socket that is listened on as that user."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(name)
    run_as(user, listener.listen, queue)
    return listener


def test_a_users_daemon_answers_only_root_and_that_user(lab, share):
    mount = share.mount(user=ALICE)
    name = socket_name(lab, mount)
    for user in (None, ALICE):
        assert status(lab, mount / "x", user=user)["owner_uid"] == ALICE.uid
        briskctl(lab, "sync", mount / "x", user=user)
    assert run_as(ALICE, exchange, name, STATUS)["status"]["daemon"]["pid"] == mount.pid
    assert run_as(BOB, exchange, name, STATUS) is None
    for command in ("status", "sync", "refresh", "top", "metrics"):
        result = briskctl(lab, command, mount, user=BOB, check=False)
        assert result.returncode == 2 and "only root" in result.stdout + result.stderr


def test_other_users_mounts_do_not_spoil_the_answer(lab, share):
    share.mount(user=BOB)
    share.second_mount(user=ALICE)
    found = json.loads(briskctl(lab, "status", "--json", user=ALICE).stdout)["mounts"]
    assert [each["state"] for each in found] == ["denied", "ok"]
    briskctl(lab, "sync", user=ALICE)
    briskctl(lab, "top", "-i0.1", "-n1", user=ALICE)


def test_another_users_socket_is_not_taken_for_the_daemon(lab, mount):
    name = socket_name(lab, mount)
    with contextlib.ExitStack() as stack:
        for number in range(20):
            stack.enter_context(listen(f"{name}{number}", BOB))
        with listen(f"{name}full", BOB, queue=0), connect(f"{name}full"):
            assert status(lab, mount)["daemon"]["pid"] == mount.pid
        mount.kill()
        stack.enter_context(listen(name, BOB))
        assert status(lab, mount)["state"] == "dead"


def test_only_the_callers_own_sockets_count_as_unmounted_daemons(lab):
    with listen("\0briskfs/0:0/theirs", BOB), socket.socket(socket.AF_UNIX) as stopped:
        stopped.bind("\0briskfs/0:0/stopped")
        stopped.listen()
        printed = [briskctl(lab, "status", "-t", "0.1", *flags).stdout for flags in ([], ["-j"])]
    assert printed[0].count("has no mount here, and does not answer") == 1
    assert json.loads(printed[1])["unmounted"] == [{"daemon": {"pid": os.getpid()}}]


def test_bad_requests_get_an_error(lab, mount):
    name = socket_name(lab, mount)
    for line in (b"", b"\xff\0", b"[]", b"[" * 9000, b'{"command":"status"}', b'{"protocol":-1}'):
        assert exchange(name, line + b"\n")["errno"] == errno.EPROTO
    paths = [{"path": path} for path in (None, 7, "/", "a/", "../a", "a\0b", "x" * 256)]
    for fields in paths + [{"path": "a", "path_hex": digits} for digits in ("6", "zz", "6100")]:
        request = json.dumps({"protocol": 1, "command": "refresh", **fields}) + "\n"
        assert exchange(name, request.encode())["errno"] == errno.EINVAL, fields
    assert exchange(name, b" " * 100_000 + STATUS) is None
    assert status(lab, mount)["healthy"]


def test_a_newer_client_is_served(lab, mount):
    name = socket_name(lab, mount)
    reply = exchange(name, b'{"protocol":9,"command":"status","new":[1]}\n')
    assert reply["protocol"] == 1 and reply["status"]["daemon"]["pid"] == mount.pid
    assert exchange(name, b'{"protocol":9,"command":"new"}\n')["errno"] == errno.EOPNOTSUPP


def test_idle_clients_hold_up_nobody_and_are_bounded(lab, mount):
    name = socket_name(lab, mount)
    descriptors = len(os.listdir(f"/proc/{mount.pid}/fd"))
    with contextlib.ExitStack() as stack:
        for number in range(100):
            stack.enter_context(connect(name)).sendall(STATUS[: number % 3 * 10])
        assert status(lab, mount)["healthy"]
        assert len(os.listdir(f"/proc/{mount.pid}/fd")) <= descriptors + 32
        (mount / "f").touch()
        assert listing(mount) == ["f"]


@pytest.mark.backends("nfs3")
def test_waiting_clients_leave_room_for_status(lab, share, mount):
    name = socket_name(lab, mount)
    with leave_backlog(share, mount), contextlib.ExitStack() as stack:
        waiting = [stack.enter_context(connect(name)) for _ in range(24)]
        for client in waiting:
            client.sendall(b'{"protocol":1,"command":"sync","path":""}\n')
        assert all(b"progress" in client.recv(1000) for client in waiting)
        assert "too many commands" in briskctl(lab, "sync", mount, check=False).stderr
        assert status(lab, mount)["deletes"]["backlog"] == 1
    briskctl(lab, "sync", mount)


def wait_as(user, name, count):
    """Connections of that user's that each wait for the daemon, and their first replies."""
    clients = [socket.socket(socket.AF_UNIX) for _ in range(count)]
    run_as(user, lambda: [client.connect(name) for client in clients])
    for client in clients:
        with contextlib.suppress(ConnectionError):
            client.sendall(b'{"protocol":1,"command":"watch"}\n')
    return clients, [json.loads(client.makefile().readline()) for client in clients]


def test_a_user_cannot_take_the_places_of_others(lab, mount):
    name = socket_name(lab, mount)
    hers, replies = wait_as(ALICE, name, 40)
    assert [reply.get("errno") for reply in replies] == [None] * 12 + [errno.EBUSY] * 28
    assert status(lab, mount, user=ALICE)["healthy"]
    assert "too many commands" in briskctl(lab, "sync", mount, user=ALICE, check=False).stderr
    briskctl(lab, "sync", mount, user=BOB)

    crowd = [wait_as(User(62000 + number, 62000), name, 12)[0] for number in range(10)]
    assert briskctl(lab, "sync", mount, user=BOB, check=False).returncode == 1
    briskctl(lab, "sync", mount)
    for client in hers + sum(crowd, []):
        client.close()
    wait_until(lambda: not briskctl(lab, "sync", mount, user=ALICE, check=False).stderr, "room")


def test_a_user_who_asks_without_pause_is_refused(lab, mount):
    name = socket_name(lab, mount)

    def is_refused():
        for _ in range(100):
            connect(name).close()
        return "status" not in (exchange(name, STATUS) or {})

    run_as(ALICE, wait_until, is_refused, "a refusal")
    assert status(lab, mount, user=BOB)["healthy"]
    assert not any(is_refused() for _ in range(4))


@pytest.mark.backends("nfs3")
def test_syncs_that_hang_up_keep_their_places_until_their_work_is_done(lab, mount, link):
    name = socket_name(lab, mount)

    def ask_and_hang_up():
        for _ in range(100):
            with connect(name) as client, contextlib.suppress(ConnectionError):
                client.sendall(b'{"protocol":1,"command":"sync","path":""}\n')

    with open(mount / "f", "wb", buffering=0) as file, link.hold_call("write", count=None):
        file.write(b"data")
        # In this process, since a child would close the file, and wait.
        os.seteuid(BOB.uid)
        try:
            ask_and_hang_up()
        finally:
            os.seteuid(0)
        with connect(name) as client:
            client.sendall(STATUS)
            server = json.loads(client.makefile().readline())["status"]["server"]
    assert 0 < server["in_flight"] <= 12
    wait_until(lambda: not briskctl(lab, "sync", mount, user=BOB, check=False).stderr, "room")


def test_a_user_cannot_remount(lab, mount):
    request = b'{"protocol":1,"command":"remount","options":"delete=eager"}\n'
    assert run_as(ALICE, exchange, socket_name(lab, mount), request)["errno"] == errno.EACCES
    assert "delete=pipelined" in status(lab, mount)["options"]


def test_a_daemon_leaves_no_socket_and_clears_a_dead_ones(lab, share):
    def sockets():
        return sorted(Path("/run/briskfs").glob("*/*"))

    before, mount = sockets(), share.mount()
    (own,) = set(sockets()) - set(before)
    assert mount.unmount() == 0 and not own.exists()

    # Other tests' mounts take device numbers too.
    planted = [Path(f"/run/briskfs/0:{number}/dead") for number in range(1024)]
    for path in planted:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    device = os.minor(os.stat(share.mount()).st_dev)
    assert [path for path in planted if not path.exists()] == [planted[device]]
    for path in planted:
        path.unlink(missing_ok=True)


@pytest.mark.backends("nfs3")
def test_a_crowd_that_waits_for_a_hung_server_is_all_answered(lab, mount, link):
    name = socket_name(lab, mount)
    with link.stalled(), contextlib.ExitStack() as stack:
        clients = []
        for _ in range(40):
            clients.append(stack.enter_context(connect(name)))
            clients[-1].sendall(b'{"protocol":1,"command":"status","probe_ms":10000}\n')
        for client in clients:
            reply = client.makefile().readline()
            assert reply and not json.loads(reply)["status"]["server"]["reachable"]


@pytest.fixture
def ask_scripted_daemon(lab, mount):
    """Runs briskctl on a mount whose daemon gives one fixed answer."""
    name = socket_name(lab, mount)
    mount.kill()

    def serve(answer):
        with listener.accept()[0] as client, contextlib.suppress(ConnectionError):
            assert json.loads(client.makefile().readline())["protocol"] == 1
            client.sendall(answer if isinstance(answer, bytes) else json.dumps(answer).encode())
            client.sendall(b"\n")

    def ask(answer, *arguments):
        daemon = Background(serve, answer)
        result = briskctl(lab, *arguments, mount, check=False)
        daemon.result()
        return result

    with listen(name) as listener:
        yield ask


def test_a_daemon_with_other_fields_and_commands_is_understood(mount, ask_scripted_daemon):
    answer = {"protocol": 1, "done": True, "status": {"server": {"reachable": True}, "new": 5}}
    assert ask_scripted_daemon(answer, "status").returncode == 0
    assert json.loads(ask_scripted_daemon(answer, "status", "-j").stdout)["mounts"][0]["new"] == 5
    assert parse_metrics(ask_scripted_daemon(answer, "metrics").stdout) == {
        ("briskfs_up", str(mount), mount.source): 1,
        ("briskfs_server_up", str(mount)): 1,
    }
    result = ask_scripted_daemon({"protocol": 1, "done": True, "errno": errno.EOPNOTSUPP}, "sync")
    assert result.returncode == 1 and "too old" in result.stderr


def test_a_daemon_that_knows_no_creations_is_shown_without_them(ask_scripted_daemon):
    report = {"server": {"reachable": True}, "deletes": {"backlog": 3}}
    text = ask_scripted_daemon({"done": True, "status": report}, "status").stdout
    assert "3 pending" in text and "creation" not in text
    replies = ({"sample": report}, {"sample": report}, {"done": True})
    answer = "\n".join(map(json.dumps, replies)).encode()
    for flags in ([], ["-j"]):
        text = ask_scripted_daemon(answer, "top", *flags).stdout
        assert "pending" in text and "creation" not in text


def test_a_daemons_answer_stays_data(mount, ask_scripted_daemon):
    odd = '\x1b[2J\x9b"} 1\n'
    report = {
        "mountpoint": "/elsewhere",
        "healthy": True,
        "server": {"protocol": odd},
        "daemon": {"version": odd},
        "cache": [],
        "recent_failures": [None, {"path": odd, "time": 2**63, "errno": 2**40}],
        "requests": {odd: {"count": 1, "buckets": [{"le": 1.0, "count": 1}] * 2 + [odd]}, "": 1},
    }
    answer = {"done": True, "status": report}
    assert re.fullmatch(r"[ -~\n]+", ask_scripted_daemon(answer, "status").stdout)
    assert len(parse_metrics(ask_scripted_daemon(answer, "metrics").stdout)) == 4
    (found,) = json.loads(ask_scripted_daemon(answer, "status", "--json").stdout)["mounts"]
    assert (found["mountpoint"], found["healthy"]) == (str(mount), False)
    for nonsense in (b"", b"[]", b"x" * (17 << 20)):
        result = ask_scripted_daemon(nonsense, "status")
        assert result.returncode == 1 and "makes no sense" in result.stdout


def test_a_daemons_samples_stay_data(ask_scripted_daemon):
    odd = '\x1b[2J\x9b"} 1\n'
    sample = {"requests": {odd: {"count": 1}, "": 2}, "users": [None], "processes": [{"name": odd}]}
    replies = ({"sample": {}}, {"sample": sample}, {"done": True})
    answer = "\n".join(map(json.dumps, replies)).encode()
    assert re.fullmatch(r"[ -~\n]+", ask_scripted_daemon(answer, "top").stdout)
    assert (
        odd in json.loads(ask_scripted_daemon(answer, "top", "-j").stdout)["mounts"][0]["requests"]
    )


def test_a_full_disk_is_not_taken_for_success(lab, mount):
    with open("/dev/full", "w") as full:
        result = subprocess.run([lab.briskctl, "metrics", mount], stdout=full, stderr=full)
    assert result.returncode == 2
