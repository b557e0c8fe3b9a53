"""What a row of the benchmark is: a workload, the figures it records, and how they compare.

A workload is a generator. Up to its `yield` it makes its files; after it, it measures. The runner
makes the files of every repeat first, and so waits only once for them to have been still.
"""

import operator
import statistics
from dataclasses import dataclass, field
from typing import Callable

USUAL_ROUND_TRIP_MS = 10
EVERY_ROUND_TRIP_MS = (0, 1, 10, 50)

ROWS = {}


class WrongResult(Exception):
    """The work failed or left the wrong thing behind, so its time means nothing."""


class Unavailable(Exception):
    """This machine or build cannot run the row, for the reason given."""


def expect(what, found, wanted):
    if found != wanted:
        raise WrongResult(f"{what}: found {str(found)[:200]}, wanted {str(wanted)[:200]}")


@dataclass
class Comparison:
    """A number made from a row's figures. It is a target if it has a bound.

    A bound holds at the usual round trip, unless it is given as {round trip: bound}.
    """

    text: str
    value: Callable
    at_least: float = None
    at_most: float = None
    peer: str = None  # set when the value is briskfs's speed as a multiple of this peer's

    def evaluate(self, figures, round_trip_ms=None):
        value = self.value(figures)
        result = {"text": self.text, "value": value, "peer": self.peer}
        for kind, meets in (("at_least", operator.ge), ("at_most", operator.le)):
            bounds = getattr(self, kind)
            if not isinstance(bounds, dict):
                bounds = {None: bounds, USUAL_ROUND_TRIP_MS: bounds}
            if (bound := bounds.get(round_trip_ms)) is not None:
                result.update({kind: bound, "met": meets(value, bound)})
        return result


def faster(ours, peer, **bound):
    def speed_ratio(figures):
        ratio = figures[ours] / figures[peer]
        return ratio if figures.unit(ours).endswith("/s") else 1 / ratio

    return Comparison(f"speed of {ours} ÷ {peer}", speed_ratio, peer=peer, **bound)


def ratio(text, top, bottom, **bound):
    return Comparison(text, lambda figures: figures[top] / figures[bottom], **bound)


class Figures:
    """The samples of one row. Indexing gives a figure's median."""

    def __init__(self):
        self.by_label = {}

    def record(self, label, value, unit, calls=None):
        figure = self.by_label.setdefault(label, {"unit": unit, "samples": [], "calls": []})
        figure["samples"].append(value)
        if calls is not None:
            figure["calls"].append(dict(calls))

    def __getitem__(self, label):
        return statistics.median(self.by_label[label]["samples"])

    def unit(self, label):
        return self.by_label[label]["unit"]

    def calls(self, label, *procedures):
        """The most RPCs that any repeat sent: of the given procedures, or of all."""
        return max(
            sum(count for name, count in calls.items() if name in procedures or not procedures)
            for calls in self.by_label[label]["calls"]
        )


@dataclass
class Row:
    name: str
    section: str
    title: str
    workload: Callable
    comparisons: list = field(default_factory=list)
    round_trip_ms: int = None  # None for a local source
    repeats: int = 3
    by_default: bool = True


def row(name, section, title, *comparisons, round_trips=(USUAL_ROUND_TRIP_MS,), **details):
    """Registers a workload once for each round trip: as NAME at the usual one, else NAME@1ms."""

    def register(workload):
        for delay in round_trips or [None]:
            new = Row(name, section, title, workload, list(comparisons), delay, **details)
            if delay not in (None, USUAL_ROUND_TRIP_MS):
                new.name, new.repeats = f"{name}@{delay}ms", 1
            ROWS[new.name] = new
        return workload

    return register
