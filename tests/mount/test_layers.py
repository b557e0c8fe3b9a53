"""Each rule of `tools/lint layers` can fail: a small project that passes is broken in one way."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

CHECKER = Path(__file__).resolve().parents[2] / "tools/lib/layers.py"


def function(name, *callees):
    declarations = "".join(f"void {callee}(void);\n" for callee in callees)
    return f"{declarations}void {name}(void) {{ {''.join(f'{c}();' for c in callees)} }}\n"


def ring(directory, size):
    return {f"{directory}/r{i}.c": function(f"r{i}", f"r{(i + 1) % size}") for i in range(size)}


SOUND = {
    "include/briskfs/core.h": '#include "briskfs/loop.h"\nstruct core;\nstruct loop;\n',
    "include/briskfs/local.h": "struct local_config { int a; };\n",
    "include/briskfs/loop.h": "struct loop_timer { int a; }; /* not struct timer { */\n",
    "src/cli/main.c": '#include "briskfs/local.h"\n' + function("start", "serve", "store"),
    "src/fuse/serve.c": '#include "briskfs/core.h"\n' + function("serve", "enter"),
    "src/core/core.c": "struct core { int a; };\n" + function("enter", "step"),
    "src/core/ops/step.h": "struct core_step { int a; };\n",
    "src/core/ops/step.c": '#include "step.h"\n#include "cache/node.h"\n'
    + function("step", "find"),
    "src/core/cache/node.h": '#include "briskfs/core.h"\n',
    "src/core/cache/node.c": "struct unshared { int a; };\n" + function("find", "wait_once"),
    "src/backend/local/store.h": "",
    "src/backend/local/store.c": function("store", "wait_once"),
    "src/backend/local/a.c": function("a", "namesake"),
    "src/backend/local/b.c": function("namesake"),
    "src/control/tool.c": function("namesake"),
    "src/base/loop.c": "struct loop { int a; };\n" + function("wait_once"),
    **ring("src/control", 3),
}


def check(checkout, files):
    build = checkout / "build"
    build.mkdir()
    for name, text in files.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text)
    commands = []
    for number, name in enumerate(name for name in files if name.endswith(".c")):
        words = ["cc", "-I../include", "-I../src/core", "-c", f"../{name}", "-o", f"{number}.o"]
        subprocess.run(words, cwd=build, check=True)
        command = {"command": shlex.join(words), "file": f"../{name}", "output": f"{number}.o"}
        commands.append({"directory": str(build), **command})
    (build / "compile_commands.json").write_text(json.dumps(commands))
    result = subprocess.run(
        [sys.executable, CHECKER, checkout, build], capture_output=True, text=True
    )
    assert result.stderr == ""
    return result.returncode, result.stdout


def test_a_sound_project_passes(tmp_path):
    assert check(tmp_path, SOUND) == (0, "")


FAULTS = {
    "upward include": (
        {"src/base/x.h": '#include "briskfs/local.h"\n'},
        "src/base/x.h includes include/briskfs/local.h: src/backend is above src/base",
    ),
    "upward include in the core": (
        {"src/core/cache/x.c": '#include "ops/step.h"\n'},
        "src/core/ops is above src/core/cache",
    ),
    "upward call": (
        {"src/fuse/x.c": function("x", "start")},
        "src/fuse/x.c calls src/cli/main.c (start): src/cli is above src/fuse",
    ),
    "upward call in the core": (
        {"src/core/calls/x.c": function("x", "enter")},
        "src/core is above src/core/calls",
    ),
    "private header of the core": (
        {"src/fuse/x.c": '#include "../core/ops/step.h"\n'},
        "private to the core",
    ),
    "private header in a public one": (
        {"include/briskfs/frontend.h": '#include "../../src/core/ops/step.h"\n'},
        "private to the core",
    ),
    "libfuse in the core": ({"src/core/x.h": "#include <fuse_lowlevel.h>\n"}, "neither libfuse"),
    "libnfs in the core": ({"src/core/x.h": "#include <nfsc/libnfs.h>\n"}, "nor libnfs"),
    "a backend's header in the core": (
        {"src/core/x.c": '#include "../backend/local/store.h"\n'},
        "only through backend.h",
    ),
    "a backend's function in the core": (
        {"src/core/x.c": function("x", "store")},
        "only through backend.h",
    ),
    "cycle": (ring("src/control", 4), "src/control/r3.c calls src/control/r0.c (r0)"),
    "no prefix": ({"src/backend/nfs3/x.h": "enum nfs3x { A };\n"}, "needs the prefix nfs3_"),
    "another part's prefix": ({"src/fuse/x.h": "union core_x { int a; };\n"}, "prefix frontend_"),
    "no prefix in the base": ({"include/briskfs/log.h": "struct x { int a; };\n"}, "prefix log_"),
    "no prefix on an opaque type": ({"src/core/x.h": "struct unshared;\n"}, "prefix core_"),
    "defined twice": ({"src/cli/x.c": "struct unshared { int a; };\n"}, "more than once"),
    "unknown directory": ({"src/extra/x.c": function("x")}, "src/extra/x.c is in no layer"),
    "unknown public header": ({"include/briskfs/x.h": ""}, "x.h is in no layer"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found(tmp_path, fault):
    files, complaint = FAULTS[fault]
    status, output = check(tmp_path, SOUND | files)
    assert status == 1 and complaint in output
    assert len([line for line in output.splitlines() if not line.startswith(" ")]) == 1
