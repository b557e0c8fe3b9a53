"""Rows on files with several names, each beside the same work on plain files."""

from .rig import OUTPUT
from .row import Comparison, expect, ratio, row

SECTION = "Hard links"
FILES = 1000
ROUNDS = 10
KINDS = {"plain": False, "linked": True}


def calls_beside_plain(command):
    return Comparison(
        f"RPCs of {command}, linked ÷ plain",
        lambda f: f.calls(f"{command}, linked") / f.calls(f"{command}, plain"),
        at_most=1.1,
    )


@row(
    "links",
    SECTION,
    "`ls -lR` and `rm -r` of a tree of 1,000 files and its `cp -al` copy",
    calls_beside_plain("ls -lR"),
    calls_beside_plain("rm -r"),
    repeats=2,
)
def linked_tree(trial):
    trees = {kind: trial.copied(FILES, linked) for kind, linked in KINDS.items()}
    yield
    for kind, tree in trees.items():
        with trial.briskfs() as client:
            seconds, calls = client.time(f"ls -lR {tree.name} >{OUTPUT}")
            lines = [line.split() for line in client.read(OUTPUT).splitlines() if line[:1] == "-"]
        expect("the link counts", [line[1] for line in lines], [str(1 + KINDS[kind])] * tree.files)
        trial.record(f"ls -lR, {kind}", seconds, "s", calls)

        with trial.briskfs() as client:
            seconds, calls = client.time(f"rm -r {tree.name}")
            tree.expect_gone()
        trial.record(f"rm -r, {kind}", seconds, "s", calls)


@row(
    "link-move",
    SECTION,
    "`ln a b; rm a; cat b`, beside `cp a b; rm a; cat b`",
    ratio("time with ln ÷ with cp", "ln", "cp", at_most=1.5),
    repeats=2,
)
def move_by_link(trial):
    trees = {command: trial.flat(0) for command in ("cp", "ln")}
    for tree in trees.values():
        (tree.path / "0").write_text("data")
    yield
    for command, tree in trees.items():
        rounds = (f"{command} {n} {n + 1} && rm {n} && cat {n + 1}" for n in range(ROUNDS))
        with trial.briskfs() as client:
            seconds, calls = client.time(f"cd {tree.name} && ({' && '.join(rounds)}) >{OUTPUT}")
            expect("what cat read", client.read(OUTPUT), "data" * ROUNDS)
            tree.expect_names([str(ROUNDS)])
        trial.record(command, 1000 * seconds / ROUNDS, "ms", calls)
