"""briskctl top, on real mounts."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios

import pytest

from lab import ALICE, BOB, Background, make_files, repeating, run
from lab.control import briskctl

pytestmark = pytest.mark.backends("nfs3")


@contextlib.contextmanager
def top(lab, mount, user=None):
    """Yields the samples as they come, once the daemon is counting."""
    command = [lab.briskctl, "top", "--json", "--interval=0.1", mount]
    settings = user.popen_arguments() if user else {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd="/", **settings) as process:
        samples = (json.loads(line)["mounts"][0] for line in process.stdout)
        next(samples)
        try:
            yield samples
        finally:
            process.terminate()


def until_statfs(samples, mount, user=None):
    """All that covers what has happened so far."""
    Background(os.statvfs, mount, user=user).result()
    taken = [next(samples)]
    while "statfs" not in taken[-1]["requests"]:
        taken.append(next(samples))
    return taken


def total(samples, rates_of):
    return round(sum(sum(rates_of(sample)) * sample["seconds"] for sample in samples))


def of_operation(group, name, field="per_second"):
    return lambda sample: [sample[group].get(name, {}).get(field, 0)]


def of_sender(group, field="requests_per_second", **wanted):
    return lambda sample: [each[field] for each in sample[group] if wanted.items() <= each.items()]


@pytest.mark.backends("local", "nfs3")
def test_rates_add_up_to_what_was_done(lab, share, mount):
    share.path.chmod(0o777)
    briskctl(lab, "refresh", mount)
    with top(lab, mount) as samples, top(lab, mount, BOB) as his_samples:
        run("mkdir", *(mount / f"d{number}" for number in range(30)), user=ALICE)
        run("dd", "if=/dev/zero", f"of={mount}/d0/f", "bs=4k", "count=5", user=ALICE)
        run("rmdir", mount / "d0", check=False)
        run("ls", mount, mount)
        run("stat", "--cached=never", mount / "d1", mount / "d1")
        seen = until_statfs(samples, mount, BOB)
        his = until_statfs(his_samples, mount, BOB)

    for group in ("requests", "backend_operations"):
        assert total(seen, of_operation(group, "mkdir")) == 30
        assert total(his, of_operation(group, "mkdir")) == 30
    assert total(seen, of_operation("requests", "rmdir", "errors_per_second")) == 1
    assert total(seen, lambda sample: [sample["calls_per_second"]]) >= 30
    assert total(seen, lambda sample: [sample["cache_hits_per_second"]]) > 0
    assert total(seen, of_sender("users", uid=ALICE.uid)) >= 35
    assert total(seen, of_sender("processes", name="mkdir", uid=ALICE.uid)) >= 30
    assert total(seen, of_sender("processes", "bytes_per_second", name="dd")) == 5 * 4096
    assert {each["uid"] for sample in his for each in sample["users"] + sample["processes"]} == {
        BOB.uid
    }


def test_it_shows_a_call_in_flight_and_then_its_latency(lab, mount, link):
    with top(lab, mount) as samples:
        with link.hold_reply("MKDIR") as held:
            making = Background(os.mkdir, mount / "d")
            held.wait()
            while next(samples)["calls_in_flight"] == 0:
                continue
            waited = sum(next(samples)["seconds"] for _ in range(2))
        making.result()
        seen = until_statfs(samples, mount)
    (made,) = [each["requests"]["mkdir"] for each in seen if "mkdir" in each["requests"]]
    assert made["mean_seconds"] >= waited and seen[-1]["calls_in_flight"] == 0


def test_it_prints_plain_lines_and_fits_a_terminal(lab, share, mount):
    make_files(share / "d", 5)
    terminal, its_end = pty.openpty()
    fcntl.ioctl(its_end, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))

    def work():
        with open("/proc/self/comm", "wb") as name:
            name.write(b"a\x1b[2J\n\xff")
        for path in (mount / "d").iterdir():
            path.write_text("x")

    with repeating(work):
        plain = briskctl(lab, "top", "-i0.2", "-n5").stdout
        subprocess.run([lab.briskctl, "top", "-i0.5", "-n1"], stdout=its_end, check=True)
    screen = os.read(terminal, 10000).decode()
    os.close(terminal)
    os.close(its_end)
    assert re.fullmatch(r"[ -~\n]+", plain) and plain.count(f"{mount} from {mount.source}") == 5
    for words in ("in flight", "% hits", "  write ", "  root ", r" a\x1b[2J\x0a\xff "):
        assert words in plain
    assert screen.startswith("\x1b[H") and screen.count("\n") < 24


def test_it_ends_with_the_mount(lab, share):
    for end, expected in ((lambda mount: mount.unmount(), 0), (lambda mount: mount.kill(), 1)):
        mount = share.mount()
        with subprocess.Popen([lab.briskctl, "top", "-i0.1"], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            end(mount)
            process.stdout.read()
        assert process.returncode == expected
