"""The few figures that the manual shows, as tables. The rest stay in the benchmark's own output."""

import re
import statistics

from . import rows_eager as eager
from .day_jobs import JOBS
from .report import number, summary
from .rows_cleanups import CLEANUPS, label_of
from .rows_guest import LINUX, OVER_LINUX, SAMPLE
from .rows_local import DIRECT
from .rows_security import VERSIONS as SECURED_VERSIONS
from .rows_security import WORK as SECURED_WORK

BEGIN = "<!-- Written by `tools/bench --docs` from here on. -->\n"
END = "<!-- End of what tools/bench writes. -->\n"


def beside_linux(title, name, label="briskfs", linux=LINUX, guest=None):
    guest = guest or f"guest-{name}"
    return [
        title,
        (name, label),
        (guest, label if "briskfs" in label else f"briskfs {label}"),
        (guest, linux),
    ]


def cleanup_line(name, cleanup):
    ours = [(f"clean-{name}", label_of("4.2", mode)) for mode in ("default", "eager")]
    return [cleanup.title, *ours, (f"guest-clean-{name}", SAMPLE)]


def day_line(name, job):
    ours = [(f"day-{name}", label) for label in ("v3", "v4.2", "v3, calls")]
    guest = [(f"guest-day-{name}", label) for label in (f"{LINUX}, calls", "briskfs", LINUX)]
    return [job.title, *ours, *guest]


def eager_line(title, name):
    labels = [eager.label_of(version, mode) for version in eager.VERSIONS for mode in eager.MODES]
    return [title, *((f"eager-{name}", label) for label in labels)]


def fill_line(title, label_at, files):
    v3, v4 = (("eager-scale", label_at(version, files)) for version in eager.VERSIONS)
    return [title, v3, "", v4, ""]


def local_line(title, name, suffix=""):
    return [title, *((name, client + suffix) for client in ("briskfs", "bindfs", DIRECT))]


def secured_line(title, job, version):
    kerberos = [(f"krb5p-{job}", f"{version} {label}") for label in ("krb5p", "plain")]
    tls = [(f"tls-{job}", f"{version} {label}") for label in ("TLS", "plain through the front")]
    return [title, *kerberos, *tls]


IN_GUEST = ["Work", "briskfs", "briskfs in the guest", "Linux's client in the guest"]
# A cell is text, or the name of a row and the label of one of its figures.
TABLES = {
    "Deleting with `rm -rf`": [
        IN_GUEST,
        beside_linux("`rm -rf`, 20,000 files", "rm-flat", linux=SAMPLE),
        beside_linux("The same at 50 ms", "rm-flat@50ms", linux=SAMPLE),
        beside_linux("The same at 0 ms", "rm-flat@0ms", linux=SAMPLE),
        beside_linux("`rm -rf`, a tree of 10,000 files", "rm-tree", linux=SAMPLE),
    ],
    "Other cleanups, on NFSv4.2": [
        ["Work", "Default options", "`delete=eager`", "Linux's client, on NFSv3"],
        *(cleanup_line(*item) for item in CLEANUPS.items()),
    ],
    "Listing": [
        IN_GUEST,
        beside_linux("`ls -fl`, 200,000 entries", "ls-cold", guest="guest-ls"),
        beside_linux("`du`, 1,111 directories", "du"),
        ["Ten such `ls -fl` at once", ("ls-ten", "ten"), "", ""],
        ["A second `ls` of those entries", ("ls-again", "second"), "", ""],
        ["`rm` of one of 100,000 and `ls`, with `nocto`", ("clean-one", "v3, nocto"), "", ""],
        ["Memory for a listing", ("memory", "memory at 200,000"), "", ""],
    ],
    "A day's work": [
        ["Work", "briskfs", "On NFSv4.2", "Its calls", "Linux's calls", *IN_GUEST[2:]],
        *(day_line(*item) for item in JOBS.items()),
    ],
    "Filling a new directory, and `sync`": [
        ["Work", "`create=eager`", "`create=sync`", "`eager` on NFSv4.2", "`sync` on NFSv4.2"],
        *(eager_line(job.title, name) for name, (_, job) in eager.JOBS.items()),
        eager_line("One large file, on a 400 Mbit/s link", "large"),
        *(fill_line(f"{n:,} files of 4 KiB", eager.speed_at, n) for n in eager.FILL_SIZES),
        fill_line("Peak memory for those, beside the cache", eager.memory_at, eager.FILL_SIZES[1]),
    ],
    "File data": [
        IN_GUEST,
        beside_linux("Create, write 4 KiB and close", "create"),
        beside_linux("Sequential write, on a 400 Mbit/s link", "data", "write", f"{LINUX} write"),
        beside_linux("Sequential read, on the same", "data", "read", f"{LINUX} read"),
    ],
    "Secured shares": [
        ["Work", "`krb5p`", "Plain", "TLS", "Plain, through the same front"],
        *(
            secured_line(f"{title}, NFSv{version}", job, f"v{version}")
            for job, (title, *_) in SECURED_WORK.items()
            for version in SECURED_VERSIONS
        ),
    ],
    "A local source": [
        ["Work", "briskfs", "bindfs", "The source itself"],
        local_line("tmpfs: `ls -l`, 20,000 entries", "local-ls"),
        ["The same with `xattr`", ("local-xattr", "with"), "", ""],
        local_line("tmpfs: `rm -rf`, 20,000 files", "local-rm"),
        local_line("tmpfs: `find -delete`, 20,000 files", "local-find"),
        local_line("tmpfs: sequential write", "local-data", " write"),
        local_line("tmpfs: sequential read", "local-data", " read"),
        [
            "`sync` ext4: `xargs rm` in one directory",
            ("ext4-sync", "briskfs"),
            "",
            ("ext4-sync", f"{DIRECT} (a sample)"),
        ],
        [
            "`sync` ext4: `rm -rf` of a tree",
            ("ext4-sync-tree", "briskfs"),
            "",
            ("ext4-sync-tree", DIRECT),
        ],
        *(
            [f"Kernel NFS mount: `rm -rf` of {what}", (name, OVER_LINUX), "", (name, LINUX)]
            for what, name in (
                ("one directory", "guest-source-flat"),
                ("a tree", "guest-source-tree"),
            )
        ),
    ],
}


def cell(results, content):
    if isinstance(content, str):
        return content
    name, label = content
    figure = results.get(name, {}).get("figures", {}).get(label)
    if not figure:
        return "not measured"
    return f"{number(statistics.median(figure['samples']))} {figure['unit']}"


def provenance(results):
    machines = sorted({result["machine"] for result in results.values()})
    dates = sorted({result["date"] for result in results.values()})
    return f"on {', '.join(dates)}, on {' and on '.join(machines)}"


def table(heading, results, remark=""):
    columns, *body = TABLES[heading]
    lines = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    lines += [f"| {' | '.join(cell(results, each) for each in line)} |" for line in body]
    return f"### {heading}\n\n{remark}" + "\n".join(lines) + "\n\n"


def all_tables(results):
    text = f"\nMeasured {provenance(results)}.\nIn the whole benchmark: {summary(results)}.\n\n"
    return text + "".join(table(heading, results) for heading in TABLES)


def rows_in(heading):
    return {each[0] for line in TABLES[heading] for each in line if isinstance(each, tuple)}


def some_tables(old, results):
    """Writes the tables that have all their rows among the results, and keeps the others."""
    opening, *parts = re.split(r"(?m)^(?=### )", old)
    texts = {part.partition("\n")[0].removeprefix("### "): part for part in parts}
    whole = [heading for heading in TABLES if rows_in(heading) <= results.keys()]
    if not whole:
        raise SystemExit("tools/bench: those rows fill no table; name all the rows of one")
    for heading in whole:
        own = {name: result for name, result in results.items() if name in rows_in(heading)}
        remark = f"Measured apart from the rest, {provenance(own)}: {summary(own)}.\n\n"
        texts[heading] = table(heading, own, remark)
    return opening + "".join(texts.get(heading, "") for heading in TABLES)


def rewrite_page(page, results, keep_others=False):
    before, begin, rest = page.read_text().partition(BEGIN)
    old, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{page} lacks the two lines that mark the results:\n{BEGIN}{END}")
    new = some_tables(old, results) if keep_others else all_tables(results)
    page.write_text(f"{before}{begin}{new}{end}{after}")
