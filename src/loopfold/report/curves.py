"""From runs' logs to the points of a chart."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median

import numpy as np

MAX_POINTS = 60  # of a curve; more are averaged

Points = Sequence[Sequence[float]]


def curve(log: Sequence[Mapping[str, float]], x: str, y: str) -> Points:
    """The log's finite points of y against x, averaged down to at most MAX_POINTS."""
    entries = [entry for entry in log if y in entry]
    if y == "loss" and entries:
        # A loss that was logged early, at a save, is the mean of few steps and too noisy to show.
        gaps = [b - a for a, b in pairwise([0, *(entry["step"] for entry in entries)])]
        usual = median(gaps)
        entries = [entry for entry, gap in zip(entries, gaps, strict=True) if gap >= usual / 2]
    points = finite([(entry[x], entry[y]) for entry in entries if x in entry])
    size = max(1, math.ceil(len(points) / MAX_POINTS))
    parts = (points[first : first + size] for first in range(0, len(points), size))
    return [[fmean(values) for values in zip(*part, strict=True)] for part in parts]


def finite(points: Points) -> Points:
    return [point for point in points if point[1] is not None and math.isfinite(point[1])]


def over_seeds(curves: Sequence[Points]) -> Points:
    """Each point has x, and the seeds' mean, lowest and highest y, where all of them reach."""
    arrays = [np.array(points, float).T for points in curves if points]
    if len(arrays) < 2:
        return next(filter(None, curves), [])
    first, last = max(xs[0] for xs, _ in arrays), min(xs[-1] for xs, _ in arrays)
    # Runs that never overlap, as with one point each at nearly one time, meet at their mean.
    grid = (
        np.unique(arrays[0][0].clip(first, last))
        if first <= last
        else np.array([(first + last) / 2])
    )
    ys = np.stack([np.interp(grid, *points) for points in arrays])
    return np.stack([grid, ys.mean(0), ys.min(0), ys.max(0)], 1).tolist()
