"""The jobs of an ordinary day, as shell text. rows_day.py runs them.

$TREE is a real source tree, and $SCRATCH a directory that is not on the share.
"""

from dataclasses import dataclass, field

TREE = "/usr/include/linux"


@dataclass
class Job:
    title: str
    command: str  # what is measured
    check: str  # run on the server, with the command's output as its input
    files: str = "true"  # run on the server beforehand
    inputs: str = "true"  # run by the client beforehand, in $SCRATCH
    warm: str = ""  # run on the mount just before
    options: str = ""
    on_tree: bool = False  # it is measured in round trips for each entry of $TREE
    at_most: dict = field(default_factory=dict)  # by NFS version, or by procedure on NFSv3


def each(count, command):
    return f"for n in $(seq {count}); do {command}; done"


def lines(count):
    return f"test $(wc -l) = {count}"


def python(*statements):
    return f"/usr/bin/python3 -I -S -c '{'; '.join(statements)}'"


COPY_TREE = "cp -r $TREE tree"
COMMIT = "git init -q && git add . && git -c gc.auto=0 commit -qm first"
SAME_TREE = "diff -r $TREE {}"

C_PROJECT = r"""
mkdir src include build
for n in $(seq 30); do
    printf '#pragma once\n#include <stdio.h>\nint f%d(void);\n' $n >include/h$n.h
    echo "#include <h$n.h>" >>include/all.h
done
for n in $(seq 20); do
    printf '#include <%s.h>\n' stdlib string all >src/f$n.c
    echo "int f$n(void) { return $n; }" >>src/f$n.c
done
printf '#include <all.h>\nint main(void) { return f7() - 7; }\n' >src/main.c
cat >Makefile <<'END'
build/program: $(patsubst src/%.c,build/%.o,$(wildcard src/*.c)); gcc -o $@ $^
build/%.o: src/%.c; gcc -Iinclude -MMD -c -o $@ $<
-include build/*.d
END
"""

NODE_PACKAGE = f"""
mkdir -p package/lib
echo '{{"name": "parts", "version": "1.0.0"}}' >package/package.json
{each(200, 'echo "module.exports = $n" >package/lib/part$n.js')}
tar czf parts.tgz package
"""

DELIVER_AND_READ = python(
    "import mailbox",
    'box = mailbox.Maildir("mail")',
    '[box.add(f"Subject: {n}\\n\\nhello") for n in range(100)]',
    '[print(box[key]["subject"]) for key in box.keys()]',
)

# As Vim does it: a swap file, a backup by renaming, then the new text with fsync.
SAVE = (
    "cat notes >/dev/null && echo swap >.notes.swp && mv notes notes~ && "
    "(cat notes~; echo $n) | dd of=notes conv=fsync status=none && chmod 644 notes && "
    "rm notes~ .notes.swp"
)

READERS = {
    "grep": (
        "`grep -r`",
        "grep -rc define tree",
        'test "$(sort)" = "$(grep -rc define tree | sort)"',
    ),
    "tar-c": (
        "`tar c`",
        "tar c --sort=name tree | md5sum",
        'test "$(cat)" = "$(tar c --sort=name tree | md5sum)"',
    ),
    "cp-out": (
        "`cp -r` out of the share",
        f"cp -r tree $SCRATCH && {SAME_TREE.format('$SCRATCH/tree')} && echo same",
        lines(1),
    ),
}

JOBS = {
    "link": Job(
        "`stat` through one symbolic link, 200 times",
        "stat -L -c %s $(yes link | head -200)",
        lines(200),
        files="touch file && ln -s file link",
        at_most={"READLINK": 1},
    ),
    "links": Job(
        "`ls -l` of 1,000 links",
        "ls -l links",
        "test $(grep -c ' \\([0-9]*\\) -> to\\1$') = 1000",
        files=f"mkdir links && {each(1000, 'ln -s to$n links/$n')}",
        at_most={"seconds": 0.5},
    ),
    "links-again": Job(
        "The same again",
        "ls -l links",
        "test $(grep -c ' \\([0-9]*\\) -> to\\1$') = 1000",
        files=f"mkdir links && {each(1000, 'ln -s to$n links/$n')}",
        warm="ls -l links",
        at_most={"READLINK": 0},
    ),
    "reopen": Job(
        "Open one file 100 times, with `nocto`",
        "cat $(yes file | head -100)",
        lines(100),
        files="echo text >file",
        options="nocto",
        at_most={"calls": 8},
    ),
    "gcc": Job(
        "`gcc -c`",
        "gcc -g -c hello.c",
        "nm hello.o | grep -q main",
        files="printf '#include <stdio.h>\\nint main(void) { puts(\"hello\"); }\\n' >hello.c",
        at_most={"WRITE": 1, "READ": 1},  # that READ is of the source
    ),
    "make": Job(
        "`make` of 21 C files with 31 headers",
        "make",
        "nm build/program | grep -q f20",
        files=C_PROJECT,
    ),
    "pip": Job(
        "`pip list` in a virtual environment, warm",
        "env/bin/python -m pip list --disable-pip-version-check",
        "grep -q setuptools",
        files="/usr/bin/python3 -m venv env",
        warm="env/bin/python -m pip list --disable-pip-version-check",
    ),
    "pip-install": Job(
        "`pip install` of setuptools",
        "/usr/bin/python3 -m pip install -q --no-index --no-compile --prefix=env -I $SCRATCH/*.whl",
        "find env -name setuptools | grep -q .",
        inputs="cp /usr/share/python-wheels/setuptools-*.whl .",
    ),
    "npm": Job(
        "`npm install` of a package of 200 files",
        "npm install --offline --no-audit --no-fund $SCRATCH/parts.tgz",
        f"ls node_modules/parts/lib | {lines(200)}",
        files="echo {} >package.json",
        inputs=NODE_PACKAGE,
    ),
    "mv": Job(
        "`mv new/* cur/`, 300 files",
        "mv new/* cur/",
        f"rmdir new && ls cur | {lines(300)}",
        files=f"mkdir new cur && {each(300, 'echo $n >new/$n')}",
        at_most={"calls": 630},
    ),
    "mail": Job(
        "Deliver 100 messages to a maildir, and read them",
        DELIVER_AND_READ,
        f"sort -u | {lines(100)}",
        files="mkdir -p mail/tmp mail/new mail/cur",
    ),
    "save": Job(
        "An editor's save, 20 times",
        each(20, SAVE),
        "seq 0 20 | cmp - notes && test $(ls -A) = notes",
        files="echo 0 >notes",
    ),
    "stats": Job(
        "40 `stat`s in a directory of 100,000",
        "stat -c %s $(seq -f big/%g 1000 2400 96000)",
        lines(40),
        files="mkdir big && cd big && seq 100000 | xargs touch",
    ),
    **{
        f"{name}{'-' if options else ''}{options}": Job(
            f"{title}, with `nocto`" if options else title,
            command,
            check,
            files=COPY_TREE,
            options=options,
            on_tree=True,
            at_most={"3": bound, "4.2": bound},
        )
        for options, bound in (("", 1.25), ("nocto", 0.2))
        for name, (title, command, check) in READERS.items()
    },
    "tar-x": Job(
        "`tar x`",
        "tar xf $SCRATCH/tree.tar",
        SAME_TREE.format("tree"),
        inputs=f"{COPY_TREE} && tar cf tree.tar tree",
        on_tree=True,
        at_most={"3": 3.2, "4.2": 2.2},
    ),
    "cp-a": Job(
        "`cp -a` within the share",
        "cp -a tree copy",
        SAME_TREE.format("copy"),
        files=COPY_TREE,
        on_tree=True,
        at_most={"3": 5.2, "4.2": 4.2},
    ),
    "rsync": Job(
        "`rsync -a` into the share",
        "rsync -a $TREE/ tree",
        SAME_TREE.format("tree"),
        on_tree=True,
    ),
    "git-clone": Job(
        "`git clone` into the share",
        "git clone -q file://$SCRATCH/tree",
        SAME_TREE.format("-x .git tree"),
        inputs=f"{COPY_TREE} && cd tree && {COMMIT}",
        on_tree=True,
        at_most={"3": 3.5, "4.2": 3.5},
    ),
    "git-commit": Job(
        "`git add` and `commit`",
        f"cd tree && {COMMIT}",
        'cd tree && git fsck && test -z "$(git status --porcelain)"',
        files=COPY_TREE,
        on_tree=True,
        at_most={"3": 15, "4.2": 15},
    ),
}
