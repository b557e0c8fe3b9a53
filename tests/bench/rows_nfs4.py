"""NFSv4 beside NFSv3. NFSv4.1 is measured where the build speaks it."""

from . import work
from .row import Comparison, Unavailable, row
from .rows_listing import FILES
from .rows_removal import FLAT_FILES, TREE_FILES


def add_row(version, name, title, make, measure):
    def time_ratio(figures):
        ratio = figures[f"v{version}"] / figures["v3"]
        return ratio if figures.unit("v3") == "s" else 1 / ratio

    @row(
        f"v{version}-{name}",
        "NFSv4",
        title,
        Comparison(f"time on v{version} ÷ on v3", time_ratio, at_most=1.5),
        repeats=2,
    )
    def compare(trial):
        if not trial.speaks(version):
            raise Unavailable(f"NFSv{version} needs a build with libnfs 6; see --build")
        trees = {each: make(trial) for each in (version, "3")}
        yield
        for each, tree in trees.items():
            measure(trial, f"v{each}", trial.briskfs(version=each), tree)


def list_sorted(*arguments):
    work.list_cold(*arguments, flags="-l")


WORK = (
    ("rm-flat", "`rm -rf`, 20,000 files", lambda trial: trial.flat(FLAT_FILES), work.remove),
    ("rm-tree", "`rm -rf`, a tree of 10,000 files", lambda t: t.branching(TREE_FILES), work.remove),
    ("ls", "cold `ls -l`, 200,000 entries", lambda t: t.flat(FILES, keep=True), list_sorted),
)

for minor in ("4.0", "4.1"):
    for each in WORK:
        add_row(minor, *each)
