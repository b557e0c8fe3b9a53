"""Turns saved results into text for the terminal and tables for the manual. It measures nothing."""

import statistics
from collections import Counter

BEGIN = "<!-- Written by `tools/bench --docs` from here on. -->\n"
END = "<!-- End of what tools/bench writes. -->\n"


def number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def title(result):
    delay = result["round_trip_ms"]
    return result["title"] + ("" if delay is None else f", at {delay} ms")


def describe_figure(label, figure, by_procedure=False):
    samples = figure["samples"]
    text = f"{label}: {number(statistics.median(samples))} {figure['unit']}"
    if len(samples) > 1:
        text += f" ({number(min(samples))} to {number(max(samples))})"
    if figure["calls"]:
        calls = max(map(Counter, figure["calls"]), key=Counter.total)
        text += f", {calls.total():,} RPCs"
        if by_procedure and calls.total():
            text += f" [{', '.join(f'{n} {name}' for name, n in calls.most_common(6) if n)}]"
    return text


def describe_comparison(comparison, missed="MISSED"):
    text = f"{comparison['text']}: {number(comparison['value'])}"
    if "met" in comparison:
        bound = "at_least" if "at_least" in comparison else "at_most"
        text += f" (target {bound.replace('_', ' ')} {number(comparison[bound])}: "
        text += f"{'met' if comparison['met'] else missed})"
    return text


def problem(result):
    for kind in ("failed", "skipped"):
        if kind in result:
            return [f"{kind}: {result[kind]}"]
    return []


def for_terminal(name, result):
    lines = [describe_figure(*item, by_procedure=True) for item in result["figures"].items()]
    lines += [f"=> {describe_comparison(comparison)}" for comparison in result["comparisons"]]
    heading = f"{name}: {title(result)}".replace("`", "")
    return "\n    ".join([heading, *lines, *problem(result)])


def summary(results):
    def names_where(test):
        names = [name for name, result in results.items() if test(result)]
        return f" ({', '.join(names)})" if names else ""

    def verdicts(result):
        return [each["met"] for each in result["comparisons"] if "met" in each]

    everything = [verdict for result in results.values() for verdict in verdicts(result)]
    text = f"{everything.count(True)} targets met, {everything.count(False)} missed"
    text += names_where(lambda result: False in verdicts(result))
    for kind in ("failed", "skipped"):
        count = sum(kind in result for result in results.values())
        text += f"; {count} rows {kind}{names_where(lambda result: kind in result)}"
    return text


def cell(lines):
    return "<br>".join(" ".join(line.split()).replace("|", "\\|") for line in lines)


def for_manual(results, chart_name):
    machines = sorted({result["machine"] for result in results.values()})
    dates = sorted({result["date"] for result in results.values()})
    lines = [f"Measured on {', '.join(dates)}, on {' and on '.join(machines)}.", ""]
    lines += [f"{summary(results)}.", "", f"![Speed as a multiple of each peer's]({chart_name})"]
    for section in dict.fromkeys(result["section"] for result in results.values()):
        lines += ["", f"### {section}", ""]
        lines += ["| Row | Median (least to most) | Compared |", "|---|---|---|"]
        for name, result in results.items():
            if result["section"] == section:
                figures = [describe_figure(*item) for item in result["figures"].items()]
                verdicts = [describe_comparison(c, "**missed**") for c in result["comparisons"]]
                columns = ([f"`{name}`", title(result)], figures + problem(result), verdicts)
                lines.append(f"| {' | '.join(map(cell, columns))} |")
    return "\n".join(lines) + "\n"


def rewrite_page(page, results, chart_name):
    before, begin, rest = page.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{page} lacks the two lines that mark the results:\n{BEGIN}{END}")
    page.write_text(f"{before}{begin}\n{for_manual(results, chart_name)}\n{end}{after}")
