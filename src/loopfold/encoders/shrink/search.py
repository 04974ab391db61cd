"""Chooses a layout by its speed, and by its agreement with the original before any training."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise

import torch
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.relayout import DROPPED, Strides, own_plan, units, ways_to_keep
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.encoders.options import Shrink
from loopfold.encoders.shrink.agreement import Agreement, ratio
from loopfold.encoders.shrink.runtime import Runnable, Runtime, Stopwatch, forward_of
from loopfold.encoders.shrink.texts import Texts
from loopfold.encoders.tasks.inference import infer
from loopfold.encoders.tasks.task import Example
from loopfold.errors import require
from loopfold.models.encoder import Encoder
from loopfold.models.relayout import can_pool_by_attention, relaid
from loopfold.progress import ReportProgress, progress

log = logging.getLogger(__name__)

FOLDS = ((2,), (3,), (4,), (8,), (2, 4), (3, 6), (2, 8), (4, 8))  # the strides that are tried
MAX_PLACES = 12  # the most positions that are tried for a fold, and the most depths
SEARCH_SHARE, MAX_SEARCH_SECONDS = 0.15, 480  # the first is a share of --minutes
# The search accepts this many times --max-drop, since recovery wins most of it back. With labels it
# accepts more, because a changed answer is right as often as it is wrong.
RECOVERABLE, RECOVERABLE_WITH_LABELS = 2, 5
MARGIN = 1.06  # aim this far above the requested speed-up, since the final timing is noisy
LEVEL = 1.25  # under --max-drop, each speed that is tried is this multiple of the last
RETRY_SHARE = 0.2  # of the time, the least that any choice gets, even past the deadline
MIN_ROWS, MAX_RIVALS = 6, 32
INT8_GAIN = 2  # roughly, over float32; it only shares out the search's time
KEY_SHARE = 1 / 6  # of a block's arithmetic, which goes on its keys and values
INT8_ATTENTION = 4  # times as dear as the rest of a block's arithmetic, since it stays in float32


def search(
    runtime: Runtime, texts: Texts, plans: list[Strides], spread: float, options: Shrink
) -> Result:
    """Chooses a plan, and returns the record of the search, which a resumed run reads."""
    probe, began = texts.task.examples(texts.probe), time.monotonic()
    seconds = min(60 * (options.minutes or DEFAULT_MINUTES) * SEARCH_SHARE, MAX_SEARCH_SECONDS)
    watch = Stopwatch(texts.task, [*texts.probe, *texts.recovery], runtime.device)
    with progress("searching", options.quiet) as report:
        state = Search(runtime, Agreement(texts.task, spread), probe, watch, plans, seconds, report)
        has_score = Agreement(texts.judged_task).score_name is not None
        chosen = state.choose(options.goal_speedup, options.max_drop, has_score)
    candidates = [
        {
            "layout": one.model.config.layout,
            "dropped": [at + 1 for at, stride in enumerate(one.plan) if stride == DROPPED],
            "speedup": state.speedup_of(one),
            "agreement": one.agreement,
            "rows": one.rows,
            "chosen": one is chosen,
        }
        for one in state.candidates.values()
        if one.rows or one is state.original
    ]
    log.info("Of %d layouts, %s is chosen.", len(candidates), chosen.model.config.layout)
    found = {"plan": chosen.plan, "candidates": candidates, "ran_out": state.ran_out}
    pool = "attention" if can_pool_by_attention(runtime.teacher.config) else "mean"
    return found | {"pool": pool, "seconds": time.monotonic() - began}


@dataclass
class Candidate:
    """Holds one untrained layout, and what has been measured of it."""

    plan: Strides
    model: Encoder
    work: float
    rows: int = 0  # that it has been scored on
    seconds: float = 0.0  # that those took
    speedup: float | None = None  # once it has been timed on whole batches
    shipped_agreement: float | None = None  # of its int8 graph
    # Summed over those rows: the agreement's tally, then a·b, a·a and b·b for the cosine.
    sums: Tensor = field(default_factory=lambda: torch.zeros(5, dtype=torch.float64))

    @property
    def agreement(self) -> float:
        if self.shipped_agreement is not None:
            return self.shipped_agreement
        return ratio(*self.sums[:2].tolist())

    @property
    def likeness(self) -> float:
        """Returns the cosine with the original's logits. Training will fix their scale."""
        both, ours, theirs = self.sums[2:].tolist()
        return both / max(math.sqrt(ours * theirs), 1e-30) if math.isfinite(ours) else -1.0


class Search:
    """Chooses among `plans`. Rivals are screened in torch, and finalists run as they will ship."""

    def __init__(
        self,
        runtime: Runtime,
        agreement: Agreement,
        probe: Sequence[Example],
        stopwatch: Stopwatch,
        plans: Sequence[Strides],
        seconds: float,
        report: ReportProgress,
    ) -> None:
        self.runtime, self.agreement, self.probe = runtime, agreement, probe
        self.stopwatch, self.report = stopwatch, report
        self.teacher = teacher = runtime.teacher
        self.ran_out = False  # of time, with faster layouts still to try
        self.seconds, self.deadline = seconds, time.monotonic() + seconds
        self._visits = [unit.visits for unit in units(teacher.config)]
        lengths, states = stopwatch.lengths, teacher.encoder_config.states
        self._shares = {  # of the sequence that is left at each stride
            stride: sum(states(length, stride) for length in lengths) / sum(lengths)
            for stride in {1}.union(own_plan(teacher.config), *plans) - {DROPPED}
        }
        # A token's attention takes 2 × length × width MACs, and its dense layers 12 × width².
        length = sum(length**2 for length in lengths) / sum(lengths)
        self._attention = length / (6 * teacher.config.width)
        self._attention *= INT8_ATTENTION if runtime.int8 else 1
        self.works = {plan: self._work(plan) for plan in plans}
        self.candidates: dict[Strides, Candidate] = {}
        self._targets: list[list[Tensor]] = []  # the original's logits, as far as they are needed
        self._latest: tuple[Candidate, Runnable] | None = None
        self.original = self._candidate(own_plan(teacher.config))
        self._calibrate()

    def choose(self, speedup: float | None, max_drop: float | None, has_score: bool) -> Candidate:
        """Returns the candidate for the speed, or for the allowed drop if that is out of reach."""
        top_speed = self._speed_at(min(self.works.values()))
        if speedup is not None and speedup <= top_speed:
            return self.for_speed(speedup)
        if max_drop is not None:
            allowed = max_drop * (RECOVERABLE_WITH_LABELS if has_score else RECOVERABLE)
            return self.for_agreement(1 - allowed / 100)
        require(
            speedup is None,
            f"no layout of this model is {speedup or 0:g}× as fast here; the smallest reaches "
            f"about {top_speed:.1f}×, so ask for less",
        )
        return self.best_of(list(self.works), 0.2 * self.seconds)

    def for_speed(self, speedup: float) -> Candidate:
        """Returns the layout that is closest to the original, of those that are fast enough."""
        if self._speed_at(self.original.work) >= MARGIN * speedup:
            return self.original
        wanted, least = MARGIN * speedup, RETRY_SHARE * self.seconds
        for share in (0.7, 0.5, 0.5):
            best = self.best_of(self._rivals(wanted), max(share * self._left(), least))
            measured = self._measure(best, max(0.4 * self._left(), 0.05 * self.seconds))
            self._score_as_shipped(best)
            # A hurried second choice would be worse than a first that is only just fast enough.
            if measured >= speedup * ((1 + MARGIN) / 2 if self._left() > 2 * least else 1):
                break
            wanted = self._speed_at(best.work) * MARGIN * speedup / measured
        return best

    def for_agreement(self, least: float) -> Candidate:
        """Returns the fastest layout whose agreement is at least `least`, or else the original."""
        chosen, speed = self.original, self._speed_at(self.original.work)
        while chosen.work > min(self.works.values()):
            if chosen is not self.original and not self._left():  # one speed is always tried
                self.ran_out = True
                break
            speed = max(speed * LEVEL, 1.001 * self._speed_at(chosen.work))
            best = self.best_of(self._rivals(speed), 0.25 * self._left())
            self._score([best], self._affordable([best], 0.2 * self._left()))
            self._score_as_shipped(best)
            if best.agreement < least:
                break
            chosen = best
        return chosen

    def best_of(self, plans: Sequence[Strides], seconds: float) -> Candidate:
        """Chooses by successive halving: the better half goes on to be scored on more rows."""
        per_row = self._row_seconds(max(map(self.works.__getitem__, plans)))
        count = min(len(plans), MAX_RIVALS, max(2, int(seconds / (3 * MIN_ROWS * per_row))))
        rivals = [self._candidate(plans[i * len(plans) // count]) for i in range(count)]
        rounds = max(1, math.ceil(math.log2(count)))
        for _ in range(rounds):
            self._score(rivals, self._affordable(rivals, seconds / rounds))
            rivals = sorted(rivals, key=lambda rival: -rival.likeness)[: -(-len(rivals) // 2)]
        return rivals[0]

    def speedup_of(self, candidate: Candidate) -> float:
        """Returns the measured speed-up, or else an estimate from the time that scoring took."""
        if candidate.speedup:
            return candidate.speedup
        ours, theirs = (
            one.seconds / sum(example.tokens for example in self.probe[: one.rows])
            for one in (candidate, self.original)
        )
        return self._speed_at(self.original.work) * theirs / ours

    def _left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def _work(self, plan: Strides) -> float:
        """Estimates a plan's time, in units of one block's dense layers at full length."""
        encoder, strides = self.teacher.encoder_config, []
        for stride, visits in zip(plan, self._visits, strict=True):
            if stride != DROPPED:
                strides += [stride] * visits
        if encoder.reads_first_only:  # the last visit then computes only one position
            strides = strides[:-1]
        work = 0.0
        for before, stride in pairwise([1, *strides]):
            queries = self._shares[stride]
            keys = self._shares[min(before, stride)] if encoder.query_only else queries
            work += (1 - KEY_SHARE) * queries + KEY_SHARE * keys + self._attention * queries * keys
        return work

    def _candidate(self, plan: Strides) -> Candidate:
        if plan not in self.candidates:
            self.candidates[plan] = Candidate(plan, relaid(self.teacher, plan), self._work(plan))
        return self.candidates[plan]

    def _calibrate(self) -> None:
        """Fits a line from work to time, through the original and the lightest plan."""
        lightest = self._candidate(min(self.works, key=self.works.__getitem__))
        self.report(0, "timing the original")
        runs = {
            "original": forward_of(self.runtime.original),
            "lightest": forward_of(self._shipped(lightest)),
        }
        times = self.runtime.race(self.stopwatch, runs, 0.15 * self.seconds)
        self._baseline_time = times["baseline"]
        self._least_work = lightest.work
        self._least_time = min(times["lightest"], times["original"])
        span = max(self.original.work - lightest.work, 1e-9)
        self._slope = (times["original"] - self._least_time) / span
        self.original.speedup = self._baseline_time / times["original"]

    def _time_at(self, work: float) -> float:
        return self._least_time + self._slope * max(0, work - self._least_work)

    def _speed_at(self, work: float) -> float:
        return self._baseline_time / self._time_at(work)

    def _shipped(self, candidate: Candidate) -> Runnable:
        """Caches only the latest, since each graph holds a copy of the weights."""
        if candidate is self.original:
            return self.runtime.original
        if self._latest is None or self._latest[0] is not candidate:
            self._latest = candidate, self.runtime.shipped(candidate.model)
        return self._latest[1]

    def _score_as_shipped(self, candidate: Candidate) -> None:
        if self.runtime.int8:
            examples = self.probe[: candidate.rows]
            found = infer(self._shipped(candidate), examples)
            targets = ([piece.cpu() for piece in own] for own in self._targets)
            tallies = map(self.agreement.tally, examples, found, targets)
            candidate.shipped_agreement = ratio(*map(sum, zip(*tallies, strict=True)))

    def _measure(self, candidate: Candidate, seconds: float) -> float:
        runs = {"ours": forward_of(self._shipped(candidate))}
        times = self.runtime.race(self.stopwatch, runs, seconds)
        candidate.speedup = times["baseline"] / times["ours"]
        return candidate.speedup

    def _rivals(self, speed: float) -> list[Strides]:
        """Returns the slowest plans that reach `speed`, except those that another dominates."""
        ranked = sorted(self.works, key=lambda plan: -self.works[plan])
        fast = [plan for plan in ranked if self._speed_at(self.works[plan]) >= speed] or ranked[-1:]
        rivals: list[Strides] = []
        for plan in fast:
            if self.works[plan] < 0.85 * self.works[fast[0]] and len(rivals) > 1:
                break
            if not any(_dominates(rival, plan) for rival in rivals):
                rivals.append(plan)
        return rivals

    def _row_seconds(self, work: float) -> float:
        tokens = sum(example.tokens for example in self.probe)
        slower = 1.3 * (INT8_GAIN if self.runtime.int8 else 1)  # batches are small, and in torch
        return slower * self._time_at(work) * tokens / len(self.probe)

    def _affordable(self, rivals: Sequence[Candidate], seconds: float) -> int:
        """Returns how many rows every rival can have been scored on after `seconds` more."""
        each = sum(self._row_seconds(one.work) for one in (*rivals, self.original))
        done = min(rival.rows for rival in rivals)
        rows = max(done + int(seconds / each), MIN_ROWS, *(rival.rows for rival in rivals))
        return min(rows, len(self.probe))

    @torch.no_grad()
    def _score(self, rivals: Sequence[Candidate], rows: int) -> None:
        if rows > len(self._targets):
            self._targets += self._run(self.original, rows)
            self.original.sums[:2] = 1
        for rival in rivals:
            first = rival.rows
            found = self._run(rival, rows) if rows > first else []
            for index, ours in enumerate(found, first):
                example, theirs = self.probe[index], self._targets[index]
                a, b = (self.agreement.direction(example, logits) for logits in (ours, theirs))
                tally = self.agreement.tally(example, ours, theirs)
                rival.sums += torch.tensor([*tally, float(a @ b), float(a @ a), float(b @ b)])
            self.report(1 - self._left() / self.seconds, rival.model.config.layout)

    def _run(self, candidate: Candidate, rows: int) -> list[list[Tensor]]:
        began = time.perf_counter()
        logits = infer(candidate.model, self.probe[candidate.rows : rows])
        candidate.seconds += time.perf_counter() - began
        candidate.rows = rows
        return logits


def _dominates(plan: Strides, other: Strides) -> bool:
    """Tells whether `plan` keeps every unit that `other` keeps, at the same or a smaller stride."""
    return all(b == DROPPED or 0 < a <= b for a, b in zip(plan, other, strict=True))


def all_plans(config: ModelConfig, folds: bool, drops: bool) -> list[Strides]:
    """Returns the plans that a search chooses from, with or without folds and dropped blocks."""
    assert config.encoder
    own, head = own_plan(config), config.encoder.head
    unfolds = bool(head and head.per_token) or not (
        config.encoder.summarises_first_only or config.encoder.pools_each_token_once
    )
    plans = {own: None}
    for count in _thinned(range(1, len(own) + 1)) if drops else [len(own)]:
        for kept in ways_to_keep(len(own), count):
            for strides in _foldings(count, unfolds) if folds else [[1] * count]:
                plan = [DROPPED] * len(own)
                for at, stride in zip(kept, strides, strict=True):
                    plan[at] = max(stride, own[at])
                if all(max(pair) % min(pair) == 0 for pair in pairwise(filter(None, plan))):
                    plans[tuple(plan)] = None
    return list(plans)


def _foldings(count: int, unfolds: bool) -> Iterator[list[int]]:
    """Yields strides for `count` units. A fold just before the last would save nothing."""
    yield [1] * count
    for strides in FOLDS:
        for places in combinations(_thinned(range(count - 1)), len(strides)):
            folded = [(1, *strides)[sum(at >= place for place in places)] for at in range(count)]
            if not unfolds:
                yield folded
                continue
            for tail in (1, 2):
                if count - tail > places[-1]:
                    yield folded[:-tail] + [1] * tail


def _thinned(values: range) -> range:
    """Returns at most MAX_PLACES evenly spaced values, including the last."""
    return values[:: -max(1, -(-len(values) // MAX_PLACES))][::-1]
