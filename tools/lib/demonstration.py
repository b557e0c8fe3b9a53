"""What tools/try shows: real ls and rm through briskfs, on a private server behind a slow link."""

import subprocess
import sys
import time
from pathlib import Path

from lab import Lab, Share, make_files, namespaces

ROUND_TRIP_MS = 10
HUGE = 20_000
SMALL = 500  # for delete=sync, which would take minutes over HUGE


def timed(share: Share, title: str, command: list[str | Path], copies: int = 1) -> float:
    """Runs copies of a command at once, prints a row of the table, and returns the seconds."""
    with share.link.counting() as calls:
        start = time.monotonic()
        processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for _ in range(copies)]
        failed = any([process.wait() for process in processes])
        seconds = time.monotonic() - start
    if failed:
        sys.exit(f"try: {title} failed")
    print(f"{title:<44}{seconds:>8.2f} s{calls.total:>10,}{calls['listing']:>15,}", flush=True)
    return seconds


def removal_rate(share: Share, title: str, directory: Path, files: int) -> float:
    seconds = timed(share, title, ["rm", "-r", directory])
    if (share / directory.name).exists():
        sys.exit(f"try: {directory.name} is still on the server after rm -r")
    return files / seconds


def demonstrate(lab: Lab) -> None:
    print(f"Starting a private NFSv3 server, {ROUND_TRIP_MS} ms away.\n", flush=True)
    share = lab.share("nfs3")
    make_files(share / "huge", HUGE)
    make_files(share / "small", SMALL)
    share.settle()
    share.link.set_round_trip(ms=ROUND_TRIP_MS)

    print(f"{'':<44}{'time':>10}{'calls':>10}{'listing calls':>15}")
    mount = share.mount()
    timed(share, f"ls -l of {HUGE:,} files, cold", ["ls", "-l", mount / "huge"])
    # So that on a slow machine the attributes last until the next command.
    mount = share.mount("actimeo=60")
    timed(share, "ten of those at once, cold", ["ls", "-l", mount / "huge"], copies=10)
    timed(share, "ls -l again", ["ls", "-l", mount / "huge"])
    fast = removal_rate(share, f"rm -r of {HUGE:,} files", mount / "huge", HUGE)
    mount = share.mount("delete=sync")
    slow = removal_rate(share, f"rm -r of {SMALL:,} files with delete=sync", mount / "small", SMALL)

    print(f"\nrm -r removed {fast:,.0f} files a second, against {slow:,.0f} with delete=sync:")
    print(f"{fast / slow:.0f} times as many. Each directory was gone on the server when rm exited.")


if __name__ == "__main__":
    namespaces.set_deadline(300)
    with Lab(sys.argv[1], cache=True, trace=False) as private_lab:
        demonstrate(private_lab)
