"""The few figures that the manual shows, as tables. The rest stay in the benchmark's own output."""

import statistics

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


def tables(results):
    machines = sorted({result["machine"] for result in results.values()})
    dates = sorted({result["date"] for result in results.values()})
    lines = [f"Measured on {', '.join(dates)}, on {' and on '.join(machines)}."]
    lines += [f"In the whole benchmark: {summary(results)}."]
    for heading, (columns, *body) in TABLES.items():
        lines += [
            "",
            f"### {heading}",
            "",
            f"| {' | '.join(columns)} |",
            "|---" * len(columns) + "|",
        ]
        lines += [f"| {' | '.join(cell(results, each) for each in line)} |" for line in body]
    return "\n".join(lines) + "\n"


def rewrite_page(page, results):
    before, begin, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{page} lacks the two lines that mark the results:\n{BEGIN}{END}")
    page.write_text(f"{before}{begin}\n{tables(results)}\n{end}{after}")
