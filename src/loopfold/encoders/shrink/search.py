"""Searches for a faster shape of an encoder, by a chain of steps that each cut its work.

A step narrows every block, drops one, or folds the sequence. Possible steps are repaired and
scored in brief, and the one that loses least for its gain is taken. The chain ends at the speed
that was asked for, or before the first step that is expected to lose too much.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from random import Random

from loopfold.config.model import ModelConfig
from loopfold.config.options import Result
from loopfold.config.relayout import DROPPED, Strides, plans_for, relayout
from loopfold.config.sizing import DEFAULT_MINUTES
from loopfold.data.tables.rows import Row
from loopfold.encoders.options import Shrink
from loopfold.encoders.shrink.agreement import Agreement
from loopfold.encoders.shrink.judge import Judge, judge_for
from loopfold.encoders.shrink.repair import Calibration
from loopfold.encoders.shrink.runtime import Runtime, Stopwatch
from loopfold.encoders.shrink.texts import Texts
from loopfold.encoders.shrink.work import Shape, Work
from loopfold.errors import require
from loopfold.models.encoder import Encoder
from loopfold.models.relayout import can_pool_by_attention, relaid
from loopfold.progress import ReportProgress, progress

log = logging.getLogger(__name__)

SEARCH_SHARE, MAX_SEARCH_SECONDS = 0.3, 600  # the first is a share of --minutes
CALIBRATION_SHARE, TIMING_SHARE = 0.1, 0.02  # of the search's time
MIN_TOKENS, MAX_TOKENS = 4096, 32_768  # that the original reads, for all repairs
MIN_ROWS = 20
BRIEF = 0.25  # the share of the tokens and rows on which possible steps are compared
FIRST_NARROWING, NARROWING = 0.45, 0.7  # the share of the width that a step keeps
FOLD_PLACES = 1 / 6, 1 / 3, 1 / 2, 2 / 3  # as shares of the depth
DAMPING_STEP, DAMPING_STEPS = 6, 3
LEAST_GAIN = 1.04  # of a step
UNRECOVERED = 0.75  # the share of its changed answers that a repaired model keeps after recovery
LONG_SHOT = 5  # If no candidate fits, the closest within so many limits is still recovered.
MARGIN = 1.06  # aim this far above the requested speed-up, since the final timing is noisy
FALLBACKS, SAFER = 3, 0.5  # A fallback has at most this share of the drop of the one before it.
MAX_STRIDE = 16

Move = tuple[str, int]  # a kind of step, and which of that kind it is


def search(
    runtime: Runtime, texts: Texts, judge: Judge, options: Shrink, keep: Callable[[Encoder], None]
) -> Result:
    """Returns the record of the search, which a resumed run reads.

    `keep` is given the repaired winner, and then the slower models to fall back on. Of the `judge`
    it reads only the original's score.
    """
    if judge.score_name:  # this is part of judging, so it comes before the search's clock starts
        with progress("scoring the original", options.quiet) as judge.report:
            log.info("The original's %s is %.1f%%.", judge.score_name, 100 * judge.original_score)
    with progress("searching", options.quiet) as report:
        state = Search(runtime, texts, judge, options, report)
        chain = state.for_layout(options.layout) if options.layout else state.descend()
        winner, fallbacks = (chain[-1], state.fallbacks(chain)) if chain else (state.original, [])
    for one in (winner, *fallbacks) if chain else ():
        keep(one.model)
    log.info("The search chose %s.", state.work.in_words(winner.shape))
    return winner.shape.as_record() | {
        "fallbacks": [one.shape.as_record() for one in fallbacks],
        "candidates": [state.record(one) | {"chosen": one is winner} for one in state.tried],
        "ran_out": state.ran_out,
        "pool": "attention" if can_pool_by_attention(runtime.teacher.config) else "mean",
        "seconds": time.monotonic() - state.began,
    }


@dataclass
class Candidate:
    """Holds a repaired model, and what has been measured of it on the rows for choosing."""

    shape: Shape
    model: Encoder
    share: float = 1.0  # of the work that narrowing can cut
    brief_loss: float = 0.0
    agreement: float = 1.0
    drop: float = 0.0  # that the judge is expected to find
    drop_if_recovered: float = 0.0  # with a margin for the noise of those rows
    speedup: float | None = None  # once it has been timed


class Search:
    """Repairs and scores candidates in torch. Only a few are timed as they will ship."""

    def __init__(
        self, runtime: Runtime, texts: Texts, judge: Judge, options: Shrink, report: ReportProgress
    ) -> None:
        self.runtime, self.texts, self.judge, self.options = runtime, texts, judge, options
        self.teacher, self.report = runtime.teacher, report
        self.agreement = Agreement(texts.task, judge.agreement.spread)
        minutes, self.began = options.minutes or DEFAULT_MINUTES, time.monotonic()
        self.seconds, self.ran_out = min(60 * minutes * SEARCH_SHARE, MAX_SEARCH_SECONDS), False
        self.stopwatch = Stopwatch(texts.task, [*texts.probe, *texts.recovery], runtime.device)
        self.work = Work(self.teacher.config, self.stopwatch.lengths, runtime.int8)
        self.original = Candidate(self.work.whole, self.teacher)
        self.original.speedup, self.tried = self._timed(self.teacher), [self.original]
        self._brief_losses: dict[tuple[Shape, float], float] = {}  # by shape and damping
        self._slopes: dict[Move, float] = {}  # the loss for its gain, when each was last tried

    def for_layout(self, layout: str) -> list[Candidate]:
        """Chooses which blocks a layout drops. The original's own needs no candidate."""
        plans = plans_for(self.teacher.config, layout)
        if plans == [self.work.whole.plan]:
            return []
        shapes = [self.work.whole._replace(plan=plan) for plan in plans]
        self._choose_damping(shapes[0])
        return [self._candidate(min(shapes, key=self._brief_loss))]

    def descend(self) -> list[Candidate]:
        """Returns the chain of ever faster candidates, of which the last is the winner."""
        goal, limit = self.options.speedup, self.options.drop_limit(bool(self.judge.score_name))
        if goal and self._is_fast_enough(self.original, goal):
            return []
        require(
            not goal or goal <= self._lightest[1],
            f"no shape of this model is {goal or 0:g}× as fast here; the smallest reaches about "
            f"{self._lightest[1]:.1f}×, so ask for less",
        )
        chain, step = [self.original], None
        for _, plan, share in islice(self._moves(self.original, FIRST_NARROWING), 1):
            self._choose_damping(self._shape(plan, share))
        for plan, share in self._narrower(self.original, FIRST_NARROWING):
            shape = self._shape(plan, share)  # Wide models are slow to repair, so it skips them.
            if self._estimated_speed(shape) < (goal or math.inf):
                step = self._candidate(shape, share, self._brief_loss(shape))
                chain += [step] if step.drop_if_recovered <= limit else []
        while (step := self._step(chain[-1])) and step.drop_if_recovered <= limit:
            chain.append(step)
            if goal and self._is_fast_enough(step, goal):
                return chain[1:]
        for plan, share in self._narrower(chain[-1], NARROWING**0.5) if step else ():
            step = self._candidate(self._shape(plan, share), share)  # half a step may still fit
            chain += [step] if step.drop_if_recovered <= limit else []
        near = [one for one in self.tried[1:] if one.drop_if_recovered <= LONG_SHOT * limit]
        return chain[1:] or sorted(near, key=lambda one: one.drop_if_recovered)[:1]

    def fallbacks(self, chain: list[Candidate]) -> list[Candidate]:
        """Returns ever safer candidates. One that is close to a failure would only fail too.

        If the chain began with a leap, the last of them lies halfway back to the original.
        """
        kept = chain[-1:]
        for one in reversed(chain[:-1]):
            kept += [one] if one.drop <= SAFER * kept[-1].drop else []
        if chain[0].share > FIRST_NARROWING:
            return kept[1:][:FALLBACKS]
        share = math.sqrt(FIRST_NARROWING)
        mild = self._candidate(self._shape(self.work.whole.plan, share), share)
        return [*kept[1:FALLBACKS], mild]

    def record(self, one: Candidate) -> Result:
        return {
            "layout": one.model.config.layout,
            "dropped": [at + 1 for at, stride in enumerate(one.shape.plan) if stride == DROPPED],
            "widths": one.shape.as_record()["widths"],
            "speedup": one.speedup or self._estimated_speed(one.shape),
            "agreement": one.agreement,
            "drop": one.drop,
            "rows": 0 if one is self.original else len(self._judges[1].rows),
        }

    def _step(self, last: Candidate) -> Candidate | None:
        """Takes the step with the least loss for its gain, of those that there is time to try.

        A step grows dearer as the model shrinks. So one that was dearer before than the best is
        now, is not tried again. One of each kind comes first, in case the time runs out.
        """
        work, fresh = self.work.of(last.shape), dict[tuple[Shape, float, float], float]()
        moves = sorted(self._moves(last), key=lambda one: (self._slope(one[0]), one[0][1]))
        for move, plan, share in moves:
            shape = self._shape(plan, share)
            if (gain := work / self.work.of(shape)) < LEAST_GAIN:
                continue
            if fresh and self._slope(move) > min(fresh.values()):
                break
            if fresh and self._spent() > 1:
                self.ran_out = True
                break
            loss = self._brief_loss(shape)
            slope = (loss - last.brief_loss) / math.log(gain)
            self._slopes[move] = fresh[shape, share, loss] = slope
        return self._candidate(*min(fresh, key=fresh.__getitem__)) if fresh else None

    def _slope(self, move: Move) -> float:
        return self._slopes.get(move, -math.inf)

    def _moves(
        self, last: Candidate, by: float = NARROWING
    ) -> Iterator[tuple[Move, Strides, float]]:
        plan, options = last.shape.plan, self.options
        yield from ((("narrow", 0), *one) for one in self._narrower(last, by))
        merits = self.work.merits_by_unit(self._calibration.merits)
        plans = {
            "drop": with_a_drop(plan, merits) if options.drops else [],
            "fold": with_a_fold(self.teacher.config, plan)[::-1] if options.folds else [],
        }
        for kind, own in plans.items():
            yield from (((kind, number), one, last.share) for number, one in enumerate(own))

    def _narrower(self, last: Candidate, by: float) -> list[tuple[Strides, float]]:
        can_narrow = self.options.narrow and any(map(any, self.work.whole.widths))
        return [(last.shape.plan, by * last.share)] if can_narrow else []

    def _shape(self, plan: Strides, share: float) -> Shape:
        return self.work.narrowed(plan, share, self._calibration.merits)

    def _brief_loss(self, shape: Shape) -> float:
        self.report(min(self._spent(), 1), relayout(self.teacher.config, shape.plan).config.layout)
        key = shape, self._calibration.damping
        if key not in self._brief_losses:
            judge, model = self._judges[0], self._calibration.repaired(shape, BRIEF)
            self._brief_losses[key] = judge.loss(judge.outputs(model))
        return self._brief_losses[key]

    def _choose_damping(self, shape: Shape) -> None:
        """Raises the damping while that helps. An embedder needs far more than a classifier."""
        for _ in range(DAMPING_STEPS):
            damping, loss = self._calibration.damping, self._brief_loss(shape)
            self._calibration.damping = DAMPING_STEP * damping
            if self._brief_loss(shape) >= loss:
                self._calibration.damping = damping
                return

    def _candidate(self, shape: Shape, share: float = 1.0, brief_loss: float = 0.0) -> Candidate:
        model, judge = self._calibration.repaired(shape), self._judges[1]
        verdict = judge.verdict(judge.outputs(model))
        drops = (expected_drop(verdict, self.judge, recovered) for recovered in (False, True))
        self.tried.append(Candidate(shape, model, share, brief_loss, verdict["agreement"], *drops))
        return self.tried[-1]

    @cached_property
    def _calibration(self) -> Calibration:
        calibration = Calibration(self.teacher, self.agreement, self.options.seed)
        tokens = min(MAX_TOKENS, calibration.most_tokens)
        rows = self.texts.recovery  # among which neighbours may share a passage
        rows = Random(self.options.seed).sample(rows, len(self._first(rows, tokens)))
        examples = self.texts.task.examples(rows)
        deadline = time.monotonic() + CALIBRATION_SHARE * self.seconds
        for _ in calibration.read(examples):
            self.report(min(self._spent(), 1), "reading the original")
            if calibration.tokens >= MIN_TOKENS and time.monotonic() > deadline:
                break
        return calibration

    @cached_property
    def _judges(self) -> tuple[Judge, Judge]:
        """Returns a judge for comparing steps in brief, and one with more rows for those taken."""
        tokens = 2 * self._calibration.tokens
        brief, full = (
            judge_for(self.agreement, self._first(self.texts.probe, share * tokens), self.teacher)
            for share in (BRIEF, 1)
        )
        return brief, full

    def _first(self, rows: list[Row], tokens: float) -> list[Row]:
        return rows[: max(MIN_ROWS, round(tokens / self.texts.row_tokens()))]

    def _spent(self) -> float:
        return (time.monotonic() - self.began) / self.seconds

    def _is_fast_enough(self, one: Candidate, goal: float) -> bool:
        if not one.speedup and self._estimated_speed(one.shape) >= goal:
            one.speedup = self._timed(one.model)
        is_sure = goal == 1 and one is self.original and self.options.int8  # it only quantises
        return is_sure or (one.speedup or 0) >= MARGIN * goal

    def _timed(self, model: Encoder) -> float:
        self.report(min(self._spent(), 1), "timing")
        shipped = self.runtime.shipped(model)
        return self.runtime.speedups(self.stopwatch, [shipped], TIMING_SHARE * self.seconds)[0]

    @cached_property
    def _lightest(self) -> tuple[float, float]:
        """Returns the work and the speed of the smallest shape that the options allow."""
        plan, options = self.work.whole.plan, self.options
        if options.drops:
            plan = (DROPPED,) * (len(plan) - 1) + plan[-1:]
        while options.folds and (folded := with_a_fold(self.teacher.config, plan)):
            plan = folded[0]
        merits = self.work.equal_merits()
        shape = self.work.narrowed(plan, 0 if options.narrow else 1, merits)
        return self.work.of(shape), self._timed(relaid(self.teacher, *shape, merits))

    def _estimated_speed(self, shape: Shape) -> float:
        """Reads a line from work to time, through the original and the smallest shape."""
        assert self.original.speedup
        (least, fastest), most = self._lightest, self.work.of(self.work.whole)
        share = max(0, self.work.of(shape) - least) / max(most - least, 1e-9)
        return 1 / (share / self.original.speedup + (1 - share) / fastest)


def expected_drop(verdict: Result, judge: Judge, recovered: bool) -> float:
    """Returns the drop that the `judge` is likely to find, from a verdict on the rows for choosing.

    A drop in a score is too noisy to choose by, and misleads on rows that the original has learnt.
    So the changed answers are taken for noise that is independent of the original's own errors. If
    `recovered`, a standard error is added to them, and recovery removes a share.
    """

    def points(lost: float, interval: Sequence[float]) -> float:
        return UNRECOVERED * (lost + abs(interval[1] - interval[0]) / 4) if recovered else lost

    if judge.score_name == "recall" and "recall" in verdict:  # which needs no labels
        return points(verdict["drop"], verdict["drop_interval"])
    changed = points(1 - verdict["agreement"], verdict["agreement_interval"])
    if not judge.score_name:
        return 100 * changed
    if judge.score_name == "pearson":
        return 100 * abs(judge.original_score) * (1 - math.sqrt(max(0, 1 - changed)))
    errors = 1 - judge.original_score
    return 100 * (math.hypot(errors, changed) - errors)


def with_a_drop(plan: Strides, merits: Sequence[float]) -> list[Strides]:
    """Returns the plan without its unit of least merit, and without the one below the last."""
    kept = [at for at, stride in enumerate(plan[:-1]) if stride][::-1]
    places = dict.fromkeys([min(kept, key=merits.__getitem__), kept[0]] if kept else [])
    return _valid([(*plan[:at], DROPPED, *plan[at + 1 :]) for at in places])


def with_a_fold(config: ModelConfig, plan: Strides) -> list[Strides]:
    """Returns plans with twice the stride from some unit on. The last unfolds if it has to."""
    assert config.encoder
    encoder, kept = config.encoder, [at for at, stride in enumerate(plan) if stride]
    unfolds = bool(encoder.head and encoder.head.per_token) or not (
        encoder.summarises_first_only or encoder.pools_each_token_once
    )
    places = {kept[at] for share in FOLD_PLACES if (at := round(share * len(kept))) < len(kept) - 1}
    end = len(plan) - unfolds
    return _valid(
        [(*plan[:at], *(2 * one for one in plan[at:end]), *plan[end:]) for at in sorted(places)]
    )


def _valid(plans: list[Strides]) -> list[Strides]:
    return [
        plan
        for plan in plans
        if max(plan) <= MAX_STRIDE
        and all(max(pair) % min(pair) == 0 for pair in pairwise(filter(None, plan)))
    ]
