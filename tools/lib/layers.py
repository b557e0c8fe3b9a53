"""Checks the structure of src/ and include/: layers.py CHECKOUT BUILD_DIRECTORY.

Includes and calls go down the layers, no more than three files call each other in a cycle, and
types carry their part's prefix. Calls are read from the object files, so the build must be fresh.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CYCLE_MAX = 3

BASE, BACKEND, CORE = "src/base", "src/backend", "src/core"
# From the top down. A file is in the deepest of these directories that holds it.
LAYERS = [
    ["src/cli"],
    ["src/control", "src/fuse"],
    [CORE],
    [f"{CORE}/ops"],
    [f"{CORE}/predict"],
    [f"{CORE}/calls"],
    [f"{CORE}/cache"],
    [BACKEND],
    [BASE],
]
DEPTHS = {directory: depth for depth, layer in enumerate(LAYERS) for directory in layer}

# A header in include/briskfs belongs to the part that implements it.
PUBLIC_HEADERS = {
    "backend.h": BASE,
    "buffer.h": f"{BACKEND}/buffer",
    "control.h": "src/control",
    "core.h": CORE,
    "frontend.h": "src/fuse",
    "list.h": BASE,
    "local.h": f"{BACKEND}/local",
    "log.h": BASE,
    "loop.h": BASE,
    "mount.h": "src/fuse",
    "nfs.h": BACKEND,
    "offload.h": BASE,
    "ranges.h": BASE,
    "syscall.h": BASE,
    "table.h": BASE,
    "thread.h": BASE,
    "util.h": BASE,
}

# A tag is one of its part's words, or begins with one and "_". In src/base the word is the name of
# the file. "fuse" is libfuse's.
PREFIXES = {
    "src/cli": ["cli"],
    "src/control": ["control"],
    "src/fuse": ["frontend", "mount", "wire"],
    CORE: ["core"],
    BACKEND: ["nfs"],
    f"{BACKEND}/buffer": ["buffer"],
    f"{BACKEND}/local": ["local"],
    f"{BACKEND}/nfs3": ["nfs3"],
    f"{BACKEND}/nfs4": ["nfs4"],
    f"{BACKEND}/nlm": ["nlm"],
    f"{BACKEND}/rpc": ["rpc"],
}

COMMENT_OR_LITERAL = re.compile(
    r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.S
)
INCLUDE = re.compile(r'^\s*#\s*include\s*(["<])([^">]+)[">]', re.M)
LIBRARY_HEADER = re.compile(r"nfsc/.*|fuse3/.*|(linux/)?fuse\w*\.h")
TAG = re.compile(r"\b(?:struct|enum|union)\s+(?:__attribute__\s*\(\(.*?\)\)\s*)?(\w+)\s*(\{)?")

# For each file, the files that it uses, and through which symbols.
Calls = dict[str, dict[str, set[str]]]


@dataclass
class Unit:
    """One run of the compiler. `source` is relative to the checkout, like every file name here."""

    source: str
    output: Path
    include_path: list[Path]


def is_in(file: str, directory: str) -> bool:
    return f"{file}/".startswith(f"{directory}/")


def is_public(file: str) -> bool:
    return is_in(file, "include")


def home_of(file: str) -> str:
    """The directory that a file belongs to; "" for a public header that has none."""
    return PUBLIC_HEADERS.get(Path(file).name, "") if is_public(file) else os.path.dirname(file)


def deepest(file: str, directories: list[str]) -> str:
    return max((d for d in directories if is_in(home_of(file), d)), key=len, default="")


def layer_of(file: str) -> str:
    return deepest(file, list(DEPTHS))


def read_code(path: Path) -> str:
    """The text without its comments."""
    return COMMENT_OR_LITERAL.sub(
        lambda match: " " if match[0].startswith("/") else match[0], path.read_text()
    )


def read_units(checkout: Path, build: Path) -> list[Unit]:
    units = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        directory = Path(entry["directory"])
        source = os.path.relpath((directory / entry["file"]).resolve(), checkout)
        words = shlex.split(entry["command"])
        if is_in(source, "src"):
            include_path = [directory / word[2:] for word in words if word.startswith("-I")]
            units.append(Unit(source, directory / entry["output"], include_path))
    return units


def read_includes(checkout: Path, code: dict[str, str], units: list[Unit]) -> set[tuple[str, str]]:
    """Pairs of a file and a header. One from outside the project keeps the name it was given."""
    includes = set()

    def follow(file: str, include_path: list[Path], seen: set[str]) -> None:
        seen.add(file)
        for bracket, name in INCLUDE.findall(code[file]):
            beside = [(checkout / file).parent] if bracket == '"' else []
            places = (
                os.path.relpath((d / name).resolve(), checkout) for d in beside + include_path
            )
            header = next((place for place in places if place in code), name)
            includes.add((file, header))
            if header in code and header not in seen:
                follow(header, include_path, seen)

    for unit in units:
        follow(unit.source, unit.include_path, set())
    reached = {unit.source for unit in units} | {header for _, header in includes}
    for file in code.keys() - reached:
        follow(file, [checkout / "include"], set())
    return includes


def read_calls(units: list[Unit]) -> Calls:
    definers, needs = defaultdict(set), []
    for unit in units:
        command = ["nm", "--extern-only", "--portability", str(unit.output)]
        for line in subprocess.check_output(command, text=True).splitlines():
            symbol, kind = line.split()[:2]
            if kind in "Uvw":
                needs.append((unit.source, symbol))
            else:
                definers[symbol].add(unit.source)
    calls: Calls = {unit.source: defaultdict(set) for unit in units}
    for file, symbol in needs:
        # Two programs may each have a function of one name. The caller means the one beside it.
        nearby = {other for other in definers[symbol] if layer_of(other) == layer_of(file)}
        for definer in nearby or definers[symbol]:
            calls[file][definer].add(symbol)
    return calls


def objection(user: str, used: str) -> str:
    """Why one file may not depend on another, or ""."""
    upper, lower = layer_of(user), layer_of(used)
    if not upper or not lower:
        return ""
    if is_in(upper, CORE) and lower == BACKEND:
        return "the core reaches a backend only through backend.h"
    # What the core offers the others is the vocabulary of all its layers.
    if is_in(upper, CORE) and lower == CORE and is_public(used):
        return ""
    if DEPTHS[lower] < DEPTHS[upper]:
        return f"{lower} is above {upper}"
    return ""


def check_homes(code: dict[str, str]) -> Iterator[str]:
    for file in code:
        if not layer_of(file):
            yield f"{file} is in no layer; move it, or give it one in tools/lib/layers.py"


def check_includes(includes: set[tuple[str, str]]) -> Iterator[str]:
    for file, header in sorted(includes):
        if LIBRARY_HEADER.fullmatch(header):
            # The core includes the base, so the base must be as ignorant.
            if is_in(home_of(file), CORE) or is_in(home_of(file), BASE):
                yield f"{file} includes {header}: the core knows neither libfuse nor libnfs"
        elif is_in(header, CORE) and not is_in(file, CORE):
            yield f"{file} includes {header}: that is private to the core"
        elif reason := objection(file, header):
            yield f"{file} includes {header}: {reason}"


def describe_call(calls: Calls, caller: str, callee: str) -> str:
    return f"{caller} calls {callee} ({', '.join(sorted(calls[caller][callee]))})"


def check_calls(calls: Calls) -> Iterator[str]:
    for caller in sorted(calls):
        for callee in sorted(calls[caller]):
            if reason := objection(caller, callee):
                yield f"{describe_call(calls, caller, callee)}: {reason}"


def reachable_from(calls: Calls, start: str) -> set[str]:
    reached, pending = {start}, [start]
    while pending:
        news = calls[pending.pop()].keys() - reached
        reached |= news
        pending += news
    return reached


def check_cycles(calls: Calls) -> Iterator[str]:
    reach = {file: reachable_from(calls, file) for file in calls}
    cycles = {tuple(sorted(f for f in reach[file] if file in reach[f])) for file in calls}
    for cycle in sorted(cycles):
        if len(cycle) > CYCLE_MAX:
            edges = [describe_call(calls, a, b) for a in cycle for b in cycle if b in calls[a]]
            yield "\n    ".join(
                [f"a cycle of {len(cycle)} files; {CYCLE_MAX} is the most:", *edges]
            )


def prefixes_of(file: str) -> list[str]:
    if layer_of(file) == BASE:
        return [Path(file).stem]
    return PREFIXES.get(deepest(file, list(PREFIXES)), [])


def check_tags(code: dict[str, str]) -> Iterator[str]:
    """A type that a header only names is held to the prefix of the part that defines it."""
    definers, in_headers = defaultdict(list), set()
    for file, text in code.items():
        for tag, brace in TAG.findall(COMMENT_OR_LITERAL.sub(" ", text)):
            if brace:
                definers[tag].append(file)
            if file.endswith(".h"):
                in_headers.add(tag)
    for tag, files in sorted(definers.items()):
        if len(files) > 1:
            yield f"the type {tag} is defined more than once: {', '.join(files)}"
        for file in files if tag in in_headers else []:
            prefixes = prefixes_of(file)
            if prefixes and not any(f"{tag}_".startswith(f"{prefix}_") for prefix in prefixes):
                wanted = " or ".join(f"{prefix}_" for prefix in prefixes)
                yield f"{file}: the type {tag} is in a header, so it needs the prefix {wanted}"


def main() -> int:
    if len(sys.argv) != 3:
        sys.exit("usage: layers.py CHECKOUT BUILD_DIRECTORY")
    checkout, build = (Path(argument).resolve() for argument in sys.argv[1:])
    paths = sorted(path for top in ("include", "src") for path in (checkout / top).rglob("*.[ch]"))
    code = {str(path.relative_to(checkout)): read_code(path) for path in paths}
    units = read_units(checkout, build)
    if not units:
        sys.exit(f"{build} is not a build of {checkout}")
    calls = read_calls(units)
    problems = [
        *check_homes(code),
        *check_includes(read_includes(checkout, code, units)),
        *check_calls(calls),
        *check_cycles(calls),
        *check_tags(code),
    ]
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
