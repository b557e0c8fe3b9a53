"""Running briskctl, reading what it prints, and putting a mount in the states that it reports."""

import json
import re

from .files import make_files
from .processes import run, wait_until

BULK = 24  # removals in a row, after which the next is answered early
LABEL = r'[a-z_]+="((?:[^"\\\n]|\\["\\n])*)"'


def briskctl(lab, *arguments, **settings):
    return run(lab.briskctl, *arguments, **settings)


def status(lab, path, **settings):
    """The JSON status of the mount that holds a path, healthy or not."""
    result = briskctl(lab, "status", "--json", path, check=False, **settings)
    assert result.stdout, result.stderr
    (found,) = json.loads(result.stdout)["mounts"]
    return found


def parse_metrics(text):
    """{(name, label value, ...): value}. Fails on whatever breaks Prometheus's text format."""
    text.encode()  # raises unless it was UTF-8
    samples, families = {}, []
    for line in text.split("\n")[:-1]:
        if match := re.fullmatch(r"# TYPE (\w+) (counter|gauge|histogram)", line):
            assert match[1] not in families
            families.append(match[1])
        elif not line.startswith("# HELP "):
            pattern = rf"({families[-1]}(?:_bucket|_sum|_count)?)\{{(?:{LABEL},?)+\}} ([\d.]+)"
            match = re.fullmatch(pattern, line)
            assert match, line
            key = (match[1], *(json.loads(f'"{value}"') for value in re.findall(LABEL, line)))
            assert key not in samples
            samples[key] = float(match[3])
    return samples


def _files_to_remove(share, last, directory="d"):
    names = make_files(share / directory, BULK) + [last]
    (share / directory / last).touch()
    return names


def leave_backlog(share, mount):
    """Empties d through the mount, but the link holds the removal of d/last. Returns its rule."""
    names = _files_to_remove(share, "last")
    held = mount.link.hold_call("removal", name="last")
    run("rm", "--", *names, cwd=mount / "d")
    held.wait()
    wait_until(lambda: status(share.lab, mount)["deletes"]["backlog"] == 1, "the other removals")
    return held


def fail_late(lab, share, mount, name, user=None, directory="d"):
    """The removal of DIRECTORY/NAME is answered early, and then refused."""

    def failures():
        return status(lab, mount)["deletes"]["late_failures"]

    before, names = failures(), _files_to_remove(share, name, directory)
    if user:
        run("chown", "-R", user.uid, share / directory)
    share.make_undeletable(f"{directory}/{name}")
    run("rm", "--", *names, cwd=mount / directory, user=user)
    wait_until(lambda: failures() > before, "the late failure")
