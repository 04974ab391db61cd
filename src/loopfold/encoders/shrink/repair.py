"""Repairs a narrowed, folded or shortened encoder by least squares, without training it.

The method is K-prune's (Park, Choi and Kang, 2024). The original reads some texts once. That gives
the merit of each head and hidden unit, and what the state is after each sublayer. A candidate then
reads the same texts, while the matrix that writes each sublayer's update is fitted to restore that
state. Each fit thus also repairs the damage below it.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.relayout import Place, unchanged_visits, units, width_of
from loopfold.config.schedule import Visit, schedule
from loopfold.data.batching import Limits, by_length
from loopfold.encoders.shrink.agreement import Agreement
from loopfold.encoders.shrink.work import Shape
from loopfold.encoders.tasks.inference import Inputs, batches, outputs
from loopfold.encoders.tasks.task import Example, by_example, pieces_of
from loopfold.models.encoder import Encoder
from loopfold.models.relayout import relaid
from loopfold.nn.folds import EncoderPool
from loopfold.nn.sequence import EncoderSequenceInfo

BATCH = Limits(tokens=1024, padding=64)
MAX_BYTES = 1 << 30  # of the original's states
LEAST_DAMPING = 0.03
MOST_WEIGHT = 20  # of one state in a fit, as a multiple of the mean
GROWTH = 1.5  # a matrix is fitted again once it has seen this many times as many batches


class Sublayer(NamedTuple):
    """Holds what one sublayer computes for a batch, in one visit."""

    visit: int
    kind: int  # 0 for attention, and 1 for the MLP
    info: EncoderSequenceInfo
    matrix: nn.Linear  # that maps the units to the update
    state: Tensor  # to which the update is added
    units: Tensor  # the heads side by side, or the MLP's hidden layer
    update: Tensor


class Wanted(NamedTuple):
    """Holds the original's state after a sublayer, and how much its answer hangs on each token."""

    info: EncoderSequenceInfo
    state: Tensor  # [batch, sequence, width]
    weight: Tensor  # [batch, sequence, 1]


class Calibration:
    """Keeps what the original computes for some examples, and builds repaired candidates from it.

    `merits` are the squared effects on the answer of replacing each head or unit by its mean.
    `damping` pulls a fit on all the examples towards the old weights. It is a share of the mean of
    the Gram matrix's diagonal.
    """

    def __init__(self, teacher: Encoder, agreement: Agreement, seed: int) -> None:
        self.teacher, self.agreement, self.tokens = teacher, agreement, 0
        self.merits: dict[tuple[Place, int], Tensor] = {}
        self.damping = LEAST_DAMPING
        self._batches: list[tuple[Inputs, dict[tuple[int, int], Wanted]]] = []
        self._random, self._noise = random.Random(seed), torch.Generator().manual_seed(seed)

    @property
    def most_tokens(self) -> int:
        """How many tokens' states fit in MAX_BYTES, at two sublayers a visit and two bytes each."""
        return MAX_BYTES // (4 * len(_visits(self.teacher)) * self.teacher.config.width)

    def read(self, examples: Sequence[Example]) -> Iterator[None]:
        """Reads the examples in random batches, and yields after each so that it can be stopped."""
        groups = list(by_length([example.tokens for example in examples], BATCH))
        for group in self._random.sample(groups, len(groups)):
            self._read([examples[index] for index in group])
            self.tokens += sum(examples[index].tokens for index in group)
            yield

    @torch.no_grad()
    def repaired(self, shape: Shape, share: float = 1.0) -> Encoder:
        """Returns the original in this shape, as fitted on a `share` of what has been read."""
        config, student = self.teacher.config, relaid(self.teacher, *shape, self.merits)
        changed = _blocks_visited(student)[unchanged_visits(config, *shape) :]
        strides = (
            new
            for unit, new in zip(units(config), shape.plan, strict=True)
            for _ in range(unit.visits)
        )
        theirs = [visit for visit, stride in enumerate(strides) if stride]
        fits: dict[nn.Linear, _Fit] = {}

        def fit(one: Sublayer) -> Tensor | None:
            target = targets.get((theirs[one.visit], one.kind))
            if target is None or one.info.stride % target.info.stride:
                return None
            own = fits[one.matrix] = fits.get(one.matrix) or _Fit(one.matrix)
            own.add(one, _pooled(target, one.info, config.encoder))
            return own.solve(one.units, self.damping / share) if is_due else None

        some, due = self._batches[: math.ceil(share * len(self._batches))], 1.0
        for count, (inputs, targets) in enumerate(some, 1):  # noqa: B007 (`fit` reads it)
            if is_due := count >= due or count == len(some):
                due = GROWTH * count
            with _watching(student, fit, changed):
                outputs(student, *inputs)
        return student

    @torch.enable_grad()
    def _read(self, examples: Sequence[Example]) -> None:
        teacher, logits, seen = self.teacher, dict[int, Tensor](), list[tuple[Inputs, list]]()
        for indices, inputs in batches(pieces_of(examples), teacher.device, training=True):
            sublayers: list[Sublayer] = []
            seen.append((inputs, sublayers))
            with _watching(teacher, sublayers.append, _blocks_visited(teacher)):
                logits.update(zip(indices, outputs(teacher, *inputs)[0], strict=True))
        answer = sum(map(self._projected, examples, by_example(examples, logits)), torch.zeros(()))
        wanted = [part for _, own in seen for one in own for part in (one.units, one.update)]
        gradients = iter(torch.autograd.grad(answer, wanted) if wanted else ())
        with torch.no_grad():
            for inputs, sublayers in seen:
                targets = {}
                for one in sublayers:
                    self._add_merits(one, next(gradients))
                    state, weight = (
                        one.state + one.update,
                        next(gradients).norm(dim=2, keepdim=True),
                    )
                    targets[one.visit, one.kind] = Wanted(one.info, state.bfloat16(), weight)
                self._batches.append((inputs, targets))

    def _projected(self, example: Example, logits: list[Tensor]) -> Tensor:
        """Returns the logits along a random direction of length 1 that would change the answer."""
        fixed = [one.detach().requires_grad_() for one in logits]
        moved = [
            one.detach() + 0.1 * one.detach().abs().mean().clamp_min(1e-3) * self._normal(one)
            for one in logits
        ]
        loss = self.agreement.loss(example, fixed, moved)
        pull = torch.cat([one.flatten() for one in torch.autograd.grad(loss, fixed)])
        return torch.cat([one.flatten() for one in logits]) @ F.normalize(pull, dim=0, eps=1e-30)

    def _normal(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._noise).to(like)

    def _add_merits(self, one: Sublayer, gradient: Tensor) -> None:
        config = self.teacher.config
        step = _visits(self.teacher)[one.visit]
        count = width_of(config, step.stage)[one.kind]
        mean = one.units[one.info.real.expand(len(gradient), -1)].mean(0)
        effects = (gradient * (one.units - mean)).sum(1).unflatten(1, (count, -1)).sum(2)
        key = (config.owner(step.stage), step.block), one.kind
        self.merits[key] = self.merits.get(key, 0) + effects.square().sum(0)


class _Fit:
    """Collects the weighted normal equations of one matrix, from every visit that uses it."""

    def __init__(self, matrix: nn.Linear) -> None:
        self.matrix = matrix
        parts = [matrix.weight.T] if matrix.bias is None else [matrix.weight.T, matrix.bias[None]]
        self.start = torch.cat(parts)
        self.gram: Any = 0
        self.moments: Any = 0

    def add(self, one: Sublayer, target: Wanted) -> None:
        size = min(one.units.shape[1], target.state.shape[1])  # two truncations may differ by one
        real = one.info.real.expand(len(one.units), -1)[:, :size]
        inputs, state, wanted, weight = (
            part[:, :size][real] for part in (one.units, one.state, target.state, target.weight)
        )
        inputs = inputs if self.matrix.bias is None else F.pad(inputs, (0, 1), value=1)
        weighted = (inputs * weight.clamp_max(MOST_WEIGHT * weight.mean())).T
        self.gram += weighted @ inputs
        self.moments += weighted @ (wanted - state)

    def solve(self, units: Tensor, damping: float) -> Tensor:
        """Gives the matrix its best weights so far, and returns its update for `units`."""
        damped = self.gram.clone()
        damped.diagonal().add_(damping * self.gram.diagonal().mean() + 1e-30)
        errors = self.moments - self.gram @ self.start
        best = self.start + torch.cholesky_solve(errors, torch.linalg.cholesky(damped))
        matrix, inputs = self.matrix, self.matrix.in_features
        matrix.weight = nn.Parameter(best[:inputs].T.contiguous(), requires_grad=False)
        if matrix.bias is not None:
            matrix.bias = nn.Parameter(best[inputs].clone(), requires_grad=False)
        return matrix.forward(units)


def _pooled(target: Wanted, info: EncoderSequenceInfo, encoder: Any) -> Wanted:
    """Returns the target at the stride of `info`."""
    ratio = info.stride // target.info.stride
    if ratio == 1 or target.info.size == 1:
        return target
    pool = EncoderPool(0, ratio, "mean", encoder)
    state, weight = (pool(part.float(), target.info, info, None)[0] for part in target[1:])
    return Wanted(info, state, weight)


def _visits(model: Encoder) -> list[Visit]:
    return [step for step in schedule(model.config) if isinstance(step, Visit)]


def _blocks_visited(model: Encoder) -> list[Any]:
    stages: Any = model.trunk.stages
    return [stages[model.config.owner(one.stage)].blocks[one.block] for one in _visits(model)]


@contextmanager
def _watching(
    model: Encoder, see: Callable[[Sublayer], Tensor | None], blocks: Sequence[nn.Module]
) -> Iterator[None]:
    """Shows `see` the sublayers of `blocks` in one forward call. It may return another update."""
    visit, state, info = -1, torch.zeros(()), None

    def begin_visit(_: nn.Module, given: tuple[Any, ...]) -> None:
        nonlocal visit, state, info
        visit, state, info = visit + 1, given[0], given[1].queries
        if torch.is_grad_enabled() and not state.requires_grad:
            state.requires_grad_()

    def begin_mlp(_: nn.Module, given: tuple[Any, ...]) -> None:
        nonlocal state
        state = given[0]

    def end(index: int, matrix: Any, given: tuple[Any, ...], update: Tensor) -> Tensor | None:
        assert info
        return see(Sublayer(visit, index, info, matrix, state, given[0], update))

    widths = {
        block: width_of(model.config, step.stage)
        for block, step in zip(_blocks_visited(model), _visits(model), strict=True)
    }
    with ExitStack() as hooks:
        for block, width in widths.items():
            hooks.enter_context(block.register_forward_pre_hook(begin_visit))
            reader = block.feed_forward if block.placement == "post" else block.feed_forward_norm
            hooks.enter_context(reader.register_forward_pre_hook(begin_mlp))
            for index, count in enumerate(width if block in blocks else ()):
                if count:
                    matrix = block.feed_forward.down if index else block.attention.output
                    hooks.enter_context(matrix.register_forward_hook(partial(end, index)))
        yield
