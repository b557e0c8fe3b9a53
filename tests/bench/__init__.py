"""The benchmark. tools/bench runs it, and docs/performance.md gives its method."""

import importlib

# This is the order in which the rows run and are shown.
for part in "removal cleanups listing links data nfs4 security local guest day eager scale".split():
    importlib.import_module(f".rows_{part}", __package__)
