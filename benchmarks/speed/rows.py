"""Defines a row of the speed table, and measures the machine's limit of arithmetic."""

import functools
from typing import NamedTuple

import torch

from benchmarks.measure import race
from loopfold.kernels.dense import linear

SIZES = {"small": 1, "large": 10}
LIMIT = "limit of arithmetic"


class Row(NamedTuple):
    """Holds our cost and a peer's for the same work."""

    feature: str
    interface: str
    size: str
    ours: float
    peer: str
    theirs: float
    unit: str = "s"
    target: float | None = None  # the least ratio
    note: str = ""

    @property
    def name(self):
        return "; ".join([self.feature, self.interface, self.size, self.peer])

    @property
    def ratio(self):
        return self.theirs / self.ours


def raced(feature, size, runs, rounds=3, warm_up=1, **more):
    """Returns the row of a race. `runs` has ours first, and of the rest the fastest counts."""
    seconds = race(runs, rounds, warm_up)
    ours, *peers = seconds
    peer = min(peers, key=seconds.get)
    return Row(feature, "Python", size, seconds[ours], peer, seconds[peer], **more)


@functools.cache
@torch.no_grad()
def peak_macs():
    """Returns the multiply-adds a second in a large float32 product, by torch or by our kernel."""
    x = torch.randn(2048, 2048)
    return 2048**3 / min(race({"torch": lambda: x @ x, "ours": lambda: linear(x, x)}, 5).values())


def table(rows):
    """Returns the rows in Markdown, with the worst ratio first."""
    lines = ["| Ratio | Feature | Through | Input | Ours | Peer | Its | Target | Note |"]
    lines.append("|---" * 9 + "|")
    for row in sorted(rows, key=lambda row: row.ratio):
        target = ""
        if row.target:
            target = f"≥ {row.target:.3g}×, {'met' if row.ratio >= row.target else 'MISSED'}"
        ours, theirs = (f"{value:.3g} {row.unit}" for value in (row.ours, row.theirs))
        cells = *row[:3], ours, row.peer, theirs, target, row.note
        lines.append(f"| {row.ratio:.2f}× | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"
