"""The benchmark's own machinery: its verdicts, its checks and its files. No time is asserted."""

import json
import os
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import chart, manual, report, trees
from bench.row import ROWS, Figures, WrongResult, faster
from lab import namespaces, run


@pytest.mark.parametrize("unit, value, met", [("entries/s", 4, True), ("s", 0.25, False)])
def test_a_verdict_uses_medians_and_knows_which_way_is_faster(unit, value, met):
    figures = Figures()
    for ours, theirs in ((8, 2), (1, 1), (900, 3)):
        figures.record("ours", ours, unit)
        figures.record("theirs", theirs, unit)
    verdict = faster("ours", "theirs", at_least=3).evaluate(figures)
    assert (verdict["value"], verdict["met"]) == (value, met)
    assert ("MISSED" in report.describe_comparison(verdict)) != met


def test_the_manual_shows_only_rows_that_run_by_default():
    cells = [cell for table in manual.TABLES.values() for line in table for cell in line]
    assert all(ROWS[cell[0]].by_default for cell in cells if isinstance(cell, tuple))


def test_one_table_is_written_and_the_others_are_kept(lab):
    def measured(heading, value):
        results = {name: {"figures": {}} for name in manual.rows_in(heading)}
        for result in results.values():
            result.update(date=f"day {value}", machine="a machine", comparisons=[])
        for line in manual.TABLES[heading]:
            for name, label in (cell for cell in line if isinstance(cell, tuple)):
                results[name]["figures"][label] = {"samples": [value], "unit": "s"}
        return results

    page = lab.directory() / "page.md"
    page.write_text(manual.BEGIN + manual.END)
    manual.rewrite_page(page, measured("Listing", 1))
    head, _, rest = page.read_text().partition("### File data\n")
    tail = rest[rest.index("### ") :]
    for value in (2, 3):
        manual.rewrite_page(page, measured("File data", value), keep_others=True)
    text = page.read_text()
    assert text.startswith(head) and text.endswith(tail) and "| 1 s |" in head
    new = text[len(head) : -len(tail)]
    assert "on day 3" in new and new.count(" 3 s |") == 9 and "day 2" not in new
    with pytest.raises(SystemExit, match="fill no table"):
        manual.rewrite_page(page, {"du": measured("Listing", 4)["du"]}, keep_others=True)
    assert page.read_text() == text


def test_wrong_results_are_caught(lab):
    tree = trees.make_flat(lab.directory() / "flat", 3)
    output = run("ls", "-l", tree.path).stdout
    trees.expect_long_listing(output, 3)
    for check in (
        tree.expect_gone,
        lambda: tree.expect_names([]),
        lambda: trees.expect_long_listing(output, 4),
        lambda: trees.expect_long_listing(output.replace("00000002", "00000001"), 3),
    ):
        with pytest.raises(WrongResult):
            check()


@pytest.mark.slow
def test_separate_runs_merge_into_one_page_and_chart(lab):
    saved, page = lab.directory() / "results.json", lab.directory() / "page.md"
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    del environment[namespaces.ROOT_VARIABLE]
    rows = ["create@0ms", "local-ls"]
    for name in reversed(rows):
        options = [f"--build={lab.build}", f"--results={saved}", "--repeat=1"]
        run(sys.executable, "-m", "bench", name, *options, env=environment)
    results = json.loads(saved.read_text())["rows"]
    assert sorted(results) == rows
    assert results["create@0ms"]["figures"]["briskfs"]["calls"][0]["WRITE"] == 40

    page.write_text(f"before\n{manual.BEGIN}outdated\n{manual.END}after\n")
    manual.rewrite_page(page, results)
    text = page.read_text()
    assert text.startswith("before\n") and text.endswith("after\n") and "outdated" not in text
    (measured,) = [line for line in text.splitlines() if "tmpfs: `ls -l`" in line]
    assert measured.count(" s |") == 3 and "| not measured |" in text
    assert "local-ls, against bindfs" in ElementTree.fromstring(chart.draw(results)).itertext()
