"""Runs a table learner on tables of any size, averaging over leaves and sign flips of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import log_expit, softmax
from torch import Tensor
from torch.utils._pytree import tree_leaves

from loopfold.tabular.bases import Array, Scale, expand, moments
from loopfold.tabular.config import LEVELS, NORMAL_QUANTILES
from loopfold.tabular.learner import MAX_COLUMNS_SEEN, ExampleMemory, TableLearner, TableOutput
from loopfold.tabular.leaves import Trees
from loopfold.tabular.target_encoding import TargetEncoding
from loopfold.tabular.unknown import UnknownCategories

MAX_KEPT_BYTES = 512 << 20  # of memories; the examples of further leaves are read on demand
EXAMPLES_FACTOR = 2  # one run reads up to this many times the examples of training
EXAMPLES_AT_ONCE = NEW_ROWS_AT_ONCE = 4096  # summed over the classes of a batch
RARE_SHARE = 1 / 8  # of sampled examples, reserved for the rarer class of a binary target
STRONGEST = 96  # of the sampled columns are those most related to the target
EXACT_UP_TO = 256  # examples; up to here float64 is no slower, and its rounding is negligible
POOLED = 100  # quantiles of each distribution in a mixture
ABSENT = 0.05  # examples that a leaf is taken to have of a class that it lacks


@dataclass(frozen=True)
class Examples:
    """Holds the known rows of a table."""

    x: Array  # [examples, columns]
    y: Array  # [examples]: numbers, or classes from 0
    weights: Array | None  # [examples], all positive
    classes: int  # 0 for numbers
    coded: int  # the last columns, whose numbers stand for categories

    def only(self, rows: np.ndarray) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], weights=weights)


class Settings(NamedTuple):
    """These settings say how an ensemble runs its learner."""

    loops: int | None
    members: int
    seed: int
    leaves: bool  # whether trees may cut the table
    sharpening: float  # the power to which the probabilities of over two classes are raised


@dataclass(eq=False)
class _Batch:
    """A batch is one run of the learner on some examples, with a table for each target."""

    targets: np.ndarray  # the classes that are told from the rest, or [0] for numbers
    rows: np.ndarray
    columns: np.ndarray  # [targets or 1, columns]
    signs: Array  # of the columns
    sign: int  # of the target
    odds: float  # added to the log-odds, to correct for oversampling the rarer class
    memory: ExampleMemory | None = None


class _Leaf(NamedTuple):
    """A leaf answers the new rows that fall into it."""

    constant: Array  # the outputs, wherever no batch gives them
    batches: list[_Batch]
    pair: np.ndarray | None  # if it has two classes, the first's log-odds mirror the second's


def canonical_order(*columns: np.ndarray) -> np.ndarray:
    """Sorts the rows by a hash, so that no sample depends on the order that they came in."""
    bits = np.nan_to_num(np.column_stack(columns) + 0.0, nan=np.inf).view(np.uint64)
    odd = np.random.default_rng(0).integers(1 << 62, size=bits.shape[1], dtype=np.uint64) | 1
    bits ^= bits >> np.uint64(29)
    return np.argsort(bits @ odd, kind="stable")


class Ensemble:
    """An ensemble reads the examples once, and then predicts any new rows from them.

    Each member cuts the table by a tree of its own, but the first reads it whole if it can. Members
    also flip signs in different ways. Predicting changes nothing, so threads may share it.
    """

    def __init__(self, model: TableLearner, examples: Examples, settings: Settings) -> None:
        self.settings, self.classes, self.coded = settings, examples.classes, examples.coded
        self.model = model.to(torch.float64 if len(examples.y) <= EXACT_UP_TO else torch.float32)
        self.plain = examples.x.shape[1] - self.coded
        self.most = EXAMPLES_FACTOR * model.config.context
        self.x, self.y, self.encoding = examples.x, examples.y, None
        self.weights, self.class_weights = _factored(examples)
        if not self.classes:
            column = torch.from_numpy(self.y)[None, :, None]
            self.scale = Scale.of(column)
            self.y = self.scale.standard(column).flatten().numpy()
        self.members: list[dict[int, _Leaf]] = []
        if not len(_varying(self.x)) or self.y.min() == self.y.max():
            return
        self.unknown = UnknownCategories(self.x, self.coded, settings.seed)
        if self.coded:
            targets = self._targets(np.arange(self.classes or 1), np.arange(len(self.y)))
            self.encoding = TargetEncoding(self.x, targets, self.weights, self.coded, settings.seed)
            self.x = self.encoding.examples

        rng = np.random.default_rng(settings.seed)
        order = rng.permutation(len(self.y))
        rows = order if settings.leaves else order[:0]
        whole = int(len(order) <= self.most)
        self.trees = Trees(
            self.x[rows], self.y[rows], bool(self.classes), settings.members, whole, settings.seed
        )
        for number, leaves in enumerate(self.trees.leaves(self.x[order])):
            self.members.append(
                {name: self._leaf(order[own], number, rng) for name, own in leaves.items()}
            )
        self._keep_memories()

    def _keep_memories(self) -> None:
        room = MAX_KEPT_BYTES
        for batch in self.batches():
            memory = self._read(batch)
            room -= sum(part.nbytes for part in tree_leaves(memory) if isinstance(part, Tensor))
            if room < 0:
                break
            batch.memory = memory

    def batches(self) -> Iterator[_Batch]:
        """Yields the runs of the learner, for all leaves of all members."""
        for leaves in self.members:
            for leaf in leaves.values():
                yield from leaf.batches

    def columns_read(self) -> np.ndarray:
        """Returns a mask of the examples' columns that can affect a prediction."""
        read = np.zeros(self.plain + self.coded, bool)
        for batch in self.batches():
            read[batch.columns[batch.columns < self.plain]] = read[self.plain :] = True
        return read

    def probabilities(self, new: Array) -> Array:
        """Returns [new rows, classes]. Each class is told from the rest."""
        if self.members:
            chances = self.unknown.predict(new, self._chances, lambda each: each.mean(1))
        else:
            counts = np.bincount(self.y.astype(int), minlength=self.classes)
            chances = np.tile(counts, (len(new), 1))
        chances = chances * self.class_weights
        return chances / chances.sum(1, keepdims=True)

    def distribution(self, new: Array, levels: Array) -> tuple[Array, Array]:
        """Returns the means [new rows] and the quantiles [new rows, levels]."""
        if self.members:
            out = self.unknown.predict(new, self._average, _mixture)
            out = np.hstack([out[:, :1], _interpolated(np.sort(out[:, 1:]), levels)])
        else:
            out = np.tile(_mean_and_quantiles(self.y, self.weights, levels), (len(new), 1))
        out = np.nan_to_num(self.scale.original(torch.from_numpy(out))[0].numpy())
        return out[:, 0], out[:, 1:]

    def expectations(self, new: Array) -> Array:
        """Returns the probabilities, or the means [new rows, 1] in standard deviations."""
        if self.classes:
            return self.probabilities(new)
        return self._average(new)[:, :1] if self.members else np.zeros((len(new), 1))

    def _chances(self, new: Array) -> Array:
        power = self.settings.sharpening if self.classes > 2 else 1
        return softmax(power * log_expit(self._average(new)), axis=1)

    def _average(self, new: Array) -> Array:
        """Averages the members' log-odds of each class, or their means beside their quantiles."""
        new = self.encoding.encode(new) if self.encoding else new
        reached = [
            (leaves[name], rows)
            for leaves, by_leaf in zip(self.members, self.trees.leaves(new), strict=True)
            for name, rows in by_leaf.items()
        ]
        # For one row, calling the trunk costs more than its arithmetic, so all leaves share a call.
        kept = {one: one.memory for leaf, _ in reached for one in leaf.batches if one.memory}
        ready = self._answers(kept, new) if kept and len(new) == 1 else {}
        total = np.zeros((len(new), self.classes or 1 + len(LEVELS)))
        for leaf, rows in reached:
            total[rows] += self._outputs(leaf, new[rows], ready)
        return total / len(self.members)

    def _outputs(self, leaf: _Leaf, new: Array, ready: dict[_Batch, Array]) -> Array:
        """Returns a leaf's outputs for the new rows, with the answers that are `ready` already."""
        out = np.tile(leaf.constant, (len(new), 1))
        for batch in leaf.batches:
            own = batch.targets if self.classes else slice(None)
            out[:, own] = ready[batch] if batch in ready else self._answer(batch, new)
        if leaf.pair is not None and leaf.batches:
            out[:, leaf.pair[0]] = -out[:, leaf.pair[1]]
        return out

    @torch.inference_mode()
    def _read(self, batch: _Batch) -> ExampleMemory:
        y = batch.sign * np.stack(list(self._targets(batch.targets, batch.rows)))
        y += bool(self.classes) and batch.sign < 0  # a flipped label is 1 - y
        binary = torch.full([len(y)], bool(self.classes))
        weights = None if self.weights is None else torch.from_numpy(self.weights[batch.rows])
        cells = _cells(self.x[batch.rows], batch)
        return self.model.read(cells, torch.from_numpy(y), binary, self.settings.loops, weights)

    def _answer(self, batch: _Batch, new: Array) -> Array:
        memories = {batch: batch.memory or self._read(batch)}
        step = NEW_ROWS_AT_ONCE // len(batch.targets)
        parts = np.split(new, range(step, len(new), step))
        return np.concatenate([self._answers(memories, some)[batch] for some in parts])

    @torch.inference_mode()
    def _answers(self, memories: dict[_Batch, ExampleMemory], new: Array) -> dict[_Batch, Array]:
        """Answers the same new rows from several batches, in one run of the learner."""
        outs = self.model.answer([*memories.values()], [_cells(new, batch) for batch in memories])
        return {one: self._unflipped(one, out) for one, out in zip(memories, outs, strict=True)}

    def _unflipped(self, batch: _Batch, out: TableOutput) -> Array:
        """Returns the log-odds or the mean and quantiles, for the target as it was given."""
        if self.classes:
            return batch.sign * out.log_odds.numpy().T.astype(float) + batch.odds
        quantiles = out.quantiles if batch.sign > 0 else out.quantiles.flip(-1)
        both = torch.cat([out.mean[..., None], quantiles], -1)
        return batch.sign * out.scale.original(both)[0].numpy()

    def _targets(self, targets: np.ndarray, rows: np.ndarray) -> Iterator[Array]:
        y = self.y[rows]
        return ((y == one).astype(float) if self.classes else y for one in targets)

    def _leaf(self, rows: np.ndarray, number: int, rng: np.random.Generator) -> _Leaf:
        """Plans the runs of member `number` on some rows, which are in a random order."""
        y, weights = self.y[rows], None if self.weights is None else self.weights[rows]
        targets, pair = np.zeros(1, int), None
        if self.classes:
            counts = np.bincount(y.astype(int), weights, self.classes)
            counts *= 1 if weights is None else len(y) / weights.sum()
            constant = np.log((counts + ABSENT) / (len(y) - counts + ABSENT))
            targets = np.flatnonzero(counts)
            if len(targets) == 2:
                targets, pair = targets[1:], targets
        else:
            constant = _mean_and_quantiles(y, weights, np.array(LEVELS))
        varying = _varying(self.x[rows])
        if y.min() == y.max() or not len(varying):
            return _Leaf(constant, [], pair)
        return _Leaf(constant, list(self._planned(rows, varying, targets, number, rng)), pair)

    def _planned(
        self,
        rows: np.ndarray,
        varying: np.ndarray,
        targets: np.ndarray,
        number: int,
        rng: np.random.Generator,
    ) -> Iterator[_Batch]:
        """Yields a leaf's batches. The first members flip the target, the columns, both or none."""
        effects = self.x.shape[1] - self.coded * (self.classes or 1)  # where they begin
        shared = varying[varying < effects]
        width, drawn = len(shared) + self.coded, None
        if width > MAX_COLUMNS_SEEN:
            drawn = rng.choice(width - STRONGEST, MAX_COLUMNS_SEEN - STRONGEST, replace=False)
        signs = np.full(min(width, MAX_COLUMNS_SEEN), -1.0 if number in (1, 2) else 1.0)
        signs = signs if number < 4 else rng.choice([-1.0, 1.0], len(signs))

        step = max(1, EXAMPLES_AT_ONCE // len(rows)) if len(rows) <= self.most else 1
        for some in np.split(targets, range(step, len(targets), step)):
            labels = self.y[rows] == some[0] if self.classes else None
            sample, odds = _sampled(rows, labels, self.most, number)
            own = effects + self.coded * some[:, None] + np.arange(self.coded)
            columns = np.hstack([np.tile(shared, (len(some), 1)), own])
            if drawn is not None:
                pairs = zip(columns, self._targets(some, sample), strict=True)
                ranked = np.stack([_by_strength(self.x[sample], *pair) for pair in pairs])
                columns = np.hstack([ranked[:, :STRONGEST], ranked[:, STRONGEST + drawn]])
            columns = columns[:1] if (columns == columns[0]).all() else columns
            yield _Batch(some, sample, columns, signs, (-1) ** number, odds)


def _factored(examples: Examples) -> tuple[Array | None, Array]:
    """Splits the weights into each class's mean, and what is left for each example, if anything.

    A class's mean weight multiplies its odds. That is exact, and leaves the learner even weights.
    """
    weights = np.ones(len(examples.y)) if examples.weights is None else examples.weights
    groups = examples.y.astype(int) if examples.classes else np.zeros(len(weights), int)
    counts = np.bincount(groups, minlength=examples.classes)
    means = np.bincount(groups, weights, examples.classes) / counts.clip(1)
    weights = weights / means[groups]
    return None if np.allclose(weights, 1) else weights, means


def _mean_and_quantiles(y: Array, weights: Array | None, levels: Array) -> Array:
    if weights is None:
        return np.array([y.mean(), *np.quantile(y, levels)])
    quantiles = np.quantile(y, levels, weights=weights, method="inverted_cdf")
    return np.array([np.average(y, weights=weights), *quantiles])


def _interpolated(quantiles: Array, levels: Array) -> Array:
    """Returns the quantiles at other levels, as if normal between the learner's and beyond them."""
    known, asked = np.array(NORMAL_QUANTILES), np.array([NormalDist().inv_cdf(p) for p in levels])
    below = np.searchsorted(known[1:-1], asked)
    slopes = np.diff(quantiles) / np.diff(known)
    return quantiles[:, below] + slopes[:, below] * (asked - known[below])


def _mixture(parts: Array) -> Array:
    """Mixes distributions [rows, parts, outputs] evenly. Each is a mean beside its quantiles."""
    quantiles = np.sort(parts[..., 1:]).reshape(-1, len(LEVELS))
    pooled = _interpolated(quantiles, (np.arange(POOLED) + 0.5) / POOLED).reshape(len(parts), -1)
    return np.column_stack([parts[..., 0].mean(1), *np.quantile(pooled, LEVELS, axis=1)])


def _varying(x: Array) -> np.ndarray:
    gaps = np.isnan(x)
    return np.flatnonzero((np.fmax.reduce(x) > np.fmin.reduce(x)) | (gaps.any(0) & ~gaps.all(0)))


def _cells(x: Array, batch: _Batch) -> Tensor:
    """Returns the rows x as a batch reads them, as [targets or 1, rows, columns]."""
    return torch.from_numpy(x[:, batch.columns] * batch.signs).transpose(0, 1).contiguous()


def _sampled(
    rows: np.ndarray, labels: np.ndarray | None, most: int, number: int
) -> tuple[np.ndarray, float]:
    """Returns a batch's rows and odds. Of too many rows, each member takes the next slice."""

    def part(some: np.ndarray, count: int) -> np.ndarray:
        return some.take(np.arange(count) + number * count, mode="wrap")

    if len(rows) <= most:
        return np.sort(rows), 0.0
    if labels is None:
        return part(rows, most), 0.0
    yes, no = rows[labels], rows[~labels]
    kept = max(1, round(RARE_SHARE * most))
    count = max(round(most * len(yes) / len(rows)), min(len(yes), kept))
    count = min(count, most - min(len(no), kept))
    odds = float(np.log(len(yes) / count * (most - count) / len(no)))
    return np.concatenate([part(yes, count), part(no, most - count)]), odds


def _by_strength(x: Array, columns: np.ndarray, y: Array) -> np.ndarray:
    """Sorts some columns of x, with those most related to y first."""
    target, strengths = torch.from_numpy(y - y.mean())[None], []
    for group in np.array_split(columns, len(columns) // 32):
        bases, _ = expand(torch.from_numpy(x[None, :, group]), len(x), torch.float64)
        strengths.append(moments(bases, target)[0].abs().amax(-1))
    return columns[torch.cat(strengths).argsort(descending=True, stable=True).numpy()]
