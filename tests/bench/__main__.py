"""Chooses rows, runs them in private namespaces, and merges their results into one JSON file."""

import argparse
import contextlib
import datetime
import fnmatch
import json
import os
import platform
import re
import signal
import sys
import time
from pathlib import Path

from lab import Lab, guest_kernel, namespaces

from . import chart, manual, report
from .rig import Rig, Trial
from .row import ROWS, Figures, Unavailable

CHECKOUT = Path(__file__).resolve().parents[2]
PAGE = CHECKOUT / "docs/performance.md"
STEP_SECONDS = 900  # for making or measuring one repeat


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="tools/bench",
        description="Measures briskfs beside its peers. Exits 1 if a row fails or gives a wrong "
        "result; a missed target is only reported.",
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="a name or a pattern, such as 'rm-*'")
    add("--list", action="store_true", help="name the rows, and run nothing")
    add("--repeat", type=positive, metavar="N", help="instead of each row's own count")
    add("--build", type=Path, default=CHECKOUT / "build", help="meson's build directory")
    add("--results", type=Path, help="the JSON file to merge into (BUILD/bench.json)")
    add("--images", default="/var/tmp", help="a directory on a real disk (%(default)s)")
    add("--show", action="store_true", help="print the saved results, and run nothing")
    add("--docs", action="store_true", help="only write them, or the tables of ROW, in the manual")
    arguments = parser.parse_args()
    arguments.results = (arguments.results or arguments.build / "bench.json").resolve()
    for pattern in arguments.rows:
        if not fnmatch.filter(ROWS, pattern):
            parser.error(f"no row matches {pattern!r}; see --list")
    return arguments


def chosen_rows(patterns):
    if not patterns:
        return [row for row in ROWS.values() if row.by_default]
    return [row for row in ROWS.values() if any(fnmatch.fnmatch(row.name, p) for p in patterns)]


def load(path):
    try:
        saved = json.loads(path.read_text())["rows"] if path.exists() else {}
    except (ValueError, KeyError, TypeError):
        sys.exit(f"tools/bench: {path} does not hold results; remove it, or see --results")
    return {name: saved[name] for name in ROWS if name in saved}


def save(path, name, result):
    results = {**load(path), name: result}
    path.with_suffix(".new").write_text(json.dumps({"rows": results}, indent=1) + "\n")
    path.with_suffix(".new").replace(path)
    path.with_suffix(".svg").write_text(chart.draw(load(path)))


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, Linux {platform.release().partition('-')[0]}"
    )


def library_versions(build):
    found = json.loads((build / "meson-info/intro-dependencies.json").read_text())
    return {each["name"]: each["version"] for each in found if each["name"] in ("fuse3", "libnfs")}


def measure(rig, row, repeats):
    figures = Figures()
    with contextlib.ExitStack() as undo:
        workloads = [row.workload(Trial(rig, row, figures, undo)) for _ in range(repeats)]
        for step in (next, list):  # up to the yield, then all the rest
            for workload in workloads:
                namespaces.set_deadline(STEP_SECONDS)
                step(workload)
            rig.settle()
    comparisons = [each.evaluate(figures, row.round_trip_ms) for each in row.comparisons]
    return {"figures": figures.by_label, "comparisons": comparisons}


def run_row(rig, row, repeats):
    result = {
        "section": row.section,
        "title": row.title,
        "round_trip_ms": row.round_trip_ms,
        "date": datetime.date.today().isoformat(),
        "machine": describe_machine(),
        "libraries": library_versions(rig.lab.build),
        "load_average": os.getloadavg()[0],
        "figures": {},
        "comparisons": [],
    }
    start = time.monotonic()
    if not row.name.startswith("guest-"):
        rig.stop_guest()
    try:
        result.update(measure(rig, row, repeats))
    except Unavailable as reason:
        result["skipped"] = str(reason)
    except Exception as error:
        result["failed"] = f"{type(error).__name__}: {error}"
    namespaces.set_deadline(STEP_SECONDS)
    if problems := rig.lab.clean_up():
        result["failed"] = "\n".join([result.get("failed", ""), *problems]).strip()
    result["seconds_to_run"] = round(time.monotonic() - start)
    return result


def time_out(*_):
    raise TimeoutError(f"one step took more than {STEP_SECONDS} s")


def run_rows(arguments):
    rows = chosen_rows(arguments.rows)
    load(arguments.results)  # a bad file is better found now
    if any(row.name.startswith("guest-") for row in rows):
        guest_kernel.kernel()
    namespaces.enter()
    signal.signal(signal.SIGALRM, time_out)
    os.environ["LC_ALL"] = "C.UTF-8"
    results = {}
    with Lab(arguments.build, trace=False, cache=True) as lab:
        rig = Rig(lab, os.path.abspath(arguments.images))
        for row in rows:
            result = results[row.name] = run_row(rig, row, arguments.repeat or row.repeats)
            print(report.for_terminal(row.name, result), flush=True)
            # What another build has measured is worth more than this one's skip.
            if "skipped" not in result or row.name not in load(arguments.results):
                save(arguments.results, row.name, result)
        rig.stop_guest()
    print(f"\nSaved in {arguments.results}, with a chart beside it.\n{report.summary(results)}")
    return any("failed" in result for result in results.values())


def main():
    arguments = parse_arguments()
    if arguments.list:
        for row in chosen_rows(arguments.rows or ["*"]):
            note = "" if row.by_default else " (only when named)"
            print(f"{row.name:20} {report.title(vars(row))}{note}".replace("`", ""))
        return 0
    if not (arguments.show or arguments.docs):
        return run_rows(arguments)

    names = [row.name for row in chosen_rows(arguments.rows or ["*"])]
    results = {name: result for name, result in load(arguments.results).items() if name in names}
    if not results:
        sys.exit(f"tools/bench: {arguments.results} has no results for those rows; run them first")
    if arguments.show:
        print(*(report.for_terminal(*item) for item in results.items()), sep="\n")
        print(report.summary(results))
    if arguments.docs:
        manual.rewrite_page(PAGE, results, keep_others=bool(arguments.rows))
    return 0


sys.exit(main())
