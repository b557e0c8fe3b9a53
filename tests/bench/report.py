"""Turns saved results into text for the terminal. It measures nothing."""

import statistics
from collections import Counter


def number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def title(result):
    delay = result["round_trip_ms"]
    return result["title"] + ("" if delay is None else f", at {delay} ms")


def describe_figure(label, figure):
    samples = figure["samples"]
    text = f"{label}: {number(statistics.median(samples))} {figure['unit']}"
    if len(samples) > 1:
        text += f" ({number(min(samples))} to {number(max(samples))})"
    if figure["calls"]:
        calls = max(map(Counter, figure["calls"]), key=Counter.total)
        text += f", {calls.total():,} RPCs"
        if calls.total():
            text += f" [{', '.join(f'{n} {name}' for name, n in calls.most_common(6) if n)}]"
    return text


def describe_comparison(comparison):
    text = f"{comparison['text']}: {number(comparison['value'])}"
    if "met" in comparison:
        bound = "at_least" if "at_least" in comparison else "at_most"
        text += f" (target {bound.replace('_', ' ')} {number(comparison[bound])}: "
        text += f"{'met' if comparison['met'] else 'MISSED'})"
    return text


def problem(result):
    for kind in ("failed", "skipped"):
        if kind in result:
            return [f"{kind}: {result[kind]}"]
    return []


def for_terminal(name, result):
    lines = [describe_figure(*item) for item in result["figures"].items()]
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
