"""The in-context learner reads examples of a function, and predicts it at the next input."""

from __future__ import annotations  # so that help() shows the aliases' names

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from loopfold.config.model import ModelConfig
from loopfold.config.presets import ends_in_loop, with_last_loop
from loopfold.config.schedule import Loops, LoopsOrAuto, loop_counts
from loopfold.decoding.native_step import NativeCache
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.icl.cells import CellInput, PromptInfo, x_scale
from loopfold.kernels.rowwise import normalised
from loopfold.models.base import Model
from loopfold.nn.halting import Halting, Select, Watching
from loopfold.nn.module_tools import evaluating, is_hooked
from loopfold.nn.sequence import sequence_info
from loopfold.nn.trunk import Trunk

TOKENS_AT_ONCE, QUERIES_AT_ONCE = 4096, 32
CELLS_A_TOKEN = 6  # So many cells take about the memory of a dense learner's token.
MAX_EXAMPLES, MAX_CELLS = 8192, 1 << 20  # in the prompt of a learner with cells
TOLERANCE = 0.005  # of y's scale; a prediction that moves by less in a pass is calm
CALM_PASSES, MAX_PASSES = 2, 100

Numbers = Tensor | ArrayLike


class LearnerOutput(NamedTuple):
    """`Learner.forward` returns this."""

    predictions: Tensor  # [batch, points]: entry k has seen k examples. Log-odds, if y is binary.
    aux_loss: Tensor


class SettledPredictions(Halting):
    """Halts `loops="auto"`: a prediction is final once two passes in a row barely move it."""

    def __init__(self, readout: Callable[[Tensor], Tensor], ys: Tensor) -> None:
        self.readout = readout
        self.predictions, self.passes = torch.full_like(ys, torch.inf), torch.zeros_like(ys)
        self._calm = torch.zeros_like(ys)  # of the prompts that are still looping
        self._rows = torch.arange(len(ys), device=ys.device)

    def stops(self, passes: int, before: Tensor, after: Tensor) -> Tensor:
        old, new = self.predictions[self._rows], self.readout(after)
        moving = self._calm < CALM_PASSES
        calm = (new - old).abs() <= TOLERANCE
        self._calm = torch.where(moving, (self._calm + 1).where(calm, 0), self._calm)
        self.predictions[self._rows] = torch.where(moving, new, old)
        self.passes[self._rows] += moving
        return (self._calm >= CALM_PASSES).all(1, keepdim=True)

    def keep(self, select: Select) -> None:
        self._calm, self._rows = select(self._calm), select(self._rows)


class Learner(Model):
    """A learner predicts a function from examples in its prompt, with no change of its weights.

    `loopfold.load` gives one for a run of `train icl`, and `predict` applies it to your examples. A
    new one needs a `config` with a `prompt`, such as `loopfold.preset("looped-linear")`.
    """

    kind = "learner"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.prompt is None:
            raise LoopfoldError("a Learner's config needs a prompt, in place of a vocab_size")
        self.config, self.prompt = config, config.prompt
        self.input: nn.Module
        if config.has_cells:
            self.input = CellInput(config.width, self.prompt.frequencies)
        else:
            self.input = nn.Linear(self.prompt.inputs, config.width)
        self.trunk = Trunk(config)
        self.head = nn.Linear(config.width, self.prompt.outputs, config.head_bias)
        if config.init == "zero-output":
            if isinstance(self.input, nn.Linear):
                nn.init.normal_(self.input.weight, std=self.prompt.inputs**-0.5)
            nn.init.zeros_(self.head.weight)

    @property
    def ends_in_loop(self) -> bool:
        """Says whether the last stage is looped."""
        return ends_in_loop(self.config)

    def set_loop(self, loops: int, window: int | None) -> None:
        """Rewrites the last stage's count and window, neither of which any weight depends on."""
        self.config = self.trunk.config = with_last_loop(self.config, loops, window)

    def forward(
        self,
        xs: Tensor,
        ys: Tensor,
        loops: Loops = None,
        *,
        watch: Callable[[Tensor], bool | None] | None = None,
    ) -> LearnerOutput:
        """Predicts each of ys [batch, points] from its x and the examples before it.

        xs is [batch, points, dims], and the last y is never read. `loops` replaces the layout's
        loop counts. Entry k of the result's `predictions` [batch, points] has seen k examples.
        `watch` is shown the last stage's state after each pass, and may stop it with True.

        A learner with cells runs once for each k. `predict` runs once in all.
        """
        self._require_fit(xs, ys)
        rule = Watching(watch) if watch else None
        if not self.config.has_cells:
            return self.unchecked(xs, ys, loops, rule)
        runs = [
            self.unchecked(xs[:, :points], ys[:, :points], loops, rule)
            for points in range(1, xs.shape[1] + 1)
        ]
        return LearnerOutput(torch.cat([run.predictions for run in runs], 1), runs[-1].aux_loss)

    def unchecked(
        self, xs: Tensor, ys: Tensor, loops: Loops, rule: Halting | None, queries: int = 1
    ) -> LearnerOutput:
        """Runs the model once, without the checks that read values. `rule` sees the last stage.

        A causal learner predicts every point. One with cells predicts the last `queries` points,
        from all the others.
        """
        xs, ys = xs.to(self.head.weight.dtype), ys.to(self.head.weight.dtype)
        halting = {len(self.config.stages) - 1: rule} if rule else None
        unit, info = self.y_unit(ys, queries), None
        if self.config.has_cells:
            examples = xs.shape[1] - queries
            known = 2 * ys - 1 if self.prompt.binary else ys / unit.where(unit > 0, 1)
            embedded = self.input(xs / x_scale(xs[:, :examples]), known[:, :examples])
            tokens = sequence_info(embedded)
            info = PromptInfo(tokens.start, tokens.count, tokens.size, examples=examples)
        else:
            embedded = self.input(self._tokens(xs, ys))
        hidden, aux_loss = self.trunk(embedded, loops=loops, info=info, halting=halting)
        return LearnerOutput(self._head(hidden, queries) * unit, aux_loss)

    def y_unit(self, ys: Tensor, queries: int = 1) -> Tensor:
        """Returns the unit [batch, 1] in which the model reads and predicts each prompt's y.

        With cells it is the root mean square of the examples' y, so that any scale of y serves.
        """
        if self.prompt.binary or not self.config.has_cells:
            return ys.new_full([len(ys), 1], 1 if self.prompt.binary else self.prompt.scale)
        known = ys[:, :-queries]
        largest = F.pad(known.abs(), (0, 1), value=1e-30).amax(1, keepdim=True)  # against overflow
        return (
            (known / largest).norm(dim=1, keepdim=True) * max(1, known.shape[1]) ** -0.5 * largest
        )

    def readout(self, state: Tensor, queries: int = 1) -> Tensor:
        """Returns the predictions that a state of the last stage stands for, in units of y."""
        return self._head(self.trunk.norm(state), queries)

    def answer(
        self, xs: Tensor, ys: Tensor, loops: LoopsOrAuto = None, queries: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Returns `unchecked`'s predictions, computed in batches, and their passes under "auto"."""
        require(
            loops != "auto" or self.ends_in_loop,
            f"loops auto needs a last stage with x, and the layout is {self.config.layout!r}",
        )
        answers = []
        with evaluating(self):
            for x, y in self._batches(xs, ys):
                if loops == "auto":
                    asked = y[:, -queries:] if self.config.has_cells else y
                    rule = SettledPredictions(partial(self.readout, queries=queries), asked)
                    most = max(MAX_PASSES, self.config.shapes[-1].loops)
                    self._run_until(x, y, most, rule, queries)
                    answers.append((rule.predictions * self.y_unit(y, queries), rule.passes))
                    continue
                if self.config.has_cells:
                    self._require_fit(x, y, queries)
                    found = self.unchecked(x, y, loops, None, queries).predictions
                else:
                    found = self(x, y, loops).predictions
                answers.append((found, torch.zeros_like(found)))
        predictions, passes = (torch.cat(parts).cpu() for parts in zip(*answers, strict=True))
        return predictions, passes

    def by_pass(
        self, xs: Tensor, ys: Tensor, passes: int | None = None, queries: int = 1
    ) -> Tensor:
        """Returns the predictions [passes, batch, points] after each pass of the last stage."""
        if not self.ends_in_loop:
            return self.answer(xs, ys, None, queries)[0][None]
        batches = []
        with evaluating(self):
            for x, y in self._batches(xs, ys):
                found: list[Tensor] = []
                rule = Watching(lambda state, to=found: to.append(self.readout(state, queries)))  # type: ignore[misc]
                self._run_until(x, y, passes, rule, queries)
                batches.append(torch.stack(found) * self.y_unit(y, queries))
        return torch.cat(batches, 1).cpu()

    def _run_until(
        self, xs: Tensor, ys: Tensor, passes: int | None, rule: Halting, queries: int = 1
    ) -> None:
        """Shows `rule` each pass of the last stage, of which there are `passes` at most."""
        self._require_fit(xs, ys, queries)
        loops = (*loop_counts(self.config, None)[:-1], passes) if passes else None
        self.unchecked(xs, ys, loops, rule, queries)

    def _batches(self, xs: Tensor, ys: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Splits prompts into batches that stay in a processor's cache, on the model's device."""
        weight = self.head.weight
        tokens = xs.shape[1] * (xs.shape[2] / CELLS_A_TOKEN if self.config.has_cells else 1)
        rows = max(1, int(TOKENS_AT_ONCE * (1 if weight.is_cpu else 32) / max(1, tokens)))
        return list(zip(xs.to(weight).split(rows), ys.to(weight).split(rows), strict=True))

    def predict(
        self, xs: Numbers, ys: Numbers, queries: Numbers, loops: LoopsOrAuto = None
    ) -> Tensor | np.ndarray:
        """Predicts y at each query, from examples of one function.

        The default learner takes any number of examples and dimensions, at any scale.

        Args:
            xs: The examples' inputs [examples, dims], as a tensor, an array or lists.
            ys: Their outputs [examples].
            queries: The inputs to predict at, [queries, dims].
            loops: Replaces the layout's loop counts. "auto" loops until the predictions settle.

        Returns:
            The predictions [queries]: a tensor if `queries` is one, and otherwise an array. A
            learner of two classes gives the probability of 1.
        """
        x, y, asked = _numbers("xs", xs), _numbers("ys", ys), _numbers("queries", queries)
        x = x.view(0, asked.shape[-1]) if x.shape == (0,) and asked.ndim else x
        require(
            x.ndim == 2 and y.shape == x.shape[:1] and asked.shape[-1:] == x.shape[1:],
            "xs, ys and queries must have the shapes [examples, dims], [examples] and "
            f"[queries, dims], not {list(x.shape)}, {list(y.shape)} and {list(asked.shape)}",
        )
        require(
            not self.prompt.binary or bool(((y == 0) | (y == 1)).all()),
            "this learner was trained on two classes, so ys must hold only 0 and 1",
        )
        self._require_size(*x.shape)
        flat = asked.reshape(-1, x.shape[1])
        is_plain = type(self) is Learner and not is_hooked(self)  # or `forward` must be called
        if self.config.has_cells:
            result = self._in_one_prompt(x, y, flat, loops)
        elif is_plain and loops != "auto" and len(x) and len(flat) > 1:
            result = self._from_cache(x, y, flat, loops)
        else:
            result = self._by_prompts(x, y, flat, loops)
        require(result.isfinite().all(), "the values are too large to compute with; rescale them")
        result = (result.sigmoid() if self.prompt.binary else result).view(asked.shape[:-1])
        return result.to(queries.device) if isinstance(queries, Tensor) else result.numpy()

    def _in_one_prompt(self, x: Tensor, y: Tensor, queries: Tensor, loops: LoopsOrAuto) -> Tensor:
        """Puts the queries after the examples: all of them, or thousands at a time."""
        answers = [x.new_zeros(0)]
        at_once = max(len(x), TOKENS_AT_ONCE * CELLS_A_TOKEN // x.shape[1])
        for some in queries.split(at_once) if len(queries) else ():
            xs, ys = torch.cat([x, some])[None], F.pad(y, (0, len(some)))[None]
            answers.append(self.answer(xs, ys, loops, len(some))[0][0])
        return torch.cat(answers)

    def _by_prompts(self, x: Tensor, y: Tensor, queries: Tensor, loops: LoopsOrAuto) -> Tensor:
        """Gives each query a whole prompt of its own."""
        answers = [x.new_zeros(0)]
        for some in queries.split(TOKENS_AT_ONCE) if len(queries) else ():
            prompts = torch.cat([x.expand(len(some), -1, -1), some[:, None]], 1)
            predictions, _ = self.answer(prompts, F.pad(y, (0, 1)).expand(len(some), -1), loops)
            answers.append(predictions[:, -1])
        return torch.cat(answers)

    def _from_cache(self, x: Tensor, y: Tensor, queries: Tensor, loops: Loops) -> Tensor:
        """Reads the examples once. Each row of a batch then answers one query after another."""
        x, y, queries = (given.to(self.head.weight) for given in (x, F.pad(y, (0, 1)), queries))
        examples = self._tokens(F.pad(x, (0, 0, 0, 1))[None], y[None])[:, :-1]
        # A query's token holds at most the example before it.
        pairs = torch.stack([x[-1].expand_as(queries), queries], 1)
        asked = self._tokens(pairs, y[-2:].expand(len(queries), -1))[:, -1:]
        rows = min(len(asked), QUERIES_AT_ONCE * (1 if x.is_cpu else 32))
        cache, answers = NativeCache(examples.shape[1] + 1), []
        with evaluating(self):
            self.trunk(self.input(examples), loops=loops, cache=cache)
            cache = cache.selected(x.new_zeros(rows, dtype=torch.long))
            lengths, held = cache.lengths, cache.held
            for some in F.pad(asked, (0, 0, 0, 0, 0, -len(asked) % rows)).split(rows):
                cache.lengths, cache.held = lengths, dict(held)
                answers.append(self._head(self.trunk(self.input(some), cache=cache).hidden))
        return (torch.cat(answers)[: len(asked), 0] * self.y_unit(y[None])[0]).cpu()

    def _require_fit(self, xs: Tensor, ys: Tensor, queries: int = 1) -> None:
        require(
            xs.ndim == 3 and xs.shape[:2] == ys.shape and ys.numel(),
            "xs and ys must have the shapes [batch, points, dims] and [batch, points], not "
            f"{list(xs.shape)} and {list(ys.shape)}",
        )
        self._require_size(xs.shape[1] - queries, xs.shape[2])
        if xs.is_cpu and not torch.compiler.is_compiling():  # a GPU would have to be waited for
            finite = xs.isfinite().all() and ys[:, :-queries].isfinite().all()
            require(finite, "xs and ys must be finite; drop or replace NaN and infinity")

    def _require_size(self, examples: int, dims: int) -> None:
        prompt = self.prompt
        if self.config.has_cells:
            require(
                examples <= MAX_EXAMPLES and dims > 0 and max(1, examples) * dims <= MAX_CELLS,
                f"a learner takes up to {MAX_EXAMPLES:,} examples with from 1 dimension to "
                f"{MAX_CELLS:,} numbers in all, not {examples:,} of {dims:,}; for a large table, "
                "use LoopedRegressor",
            )
            return
        require(
            examples <= prompt.examples,
            f"this learner takes at most {prompt.examples} examples, not {examples:,}; give "
            "fewer, or train one with more --examples",
        )
        require(
            0 < dims <= prompt.dims,
            f"this learner takes inputs of 1 to {prompt.dims} dimensions, not {dims:,}; train one "
            "with the --dims that you need",
        )

    def _tokens(self, xs: Tensor, ys: Tensor) -> Tensor:
        prompt, spare = self.prompt, self.prompt.dims - xs.shape[2]
        xs = F.pad(xs, (spare, 0) if prompt.binary else (0, spare))  # tables are padded in front
        ys = ys[..., None] / prompt.scale
        if prompt.tokens == "interleaved":  # x, then (y, 0, ..., 0)
            return torch.stack([xs, F.pad(ys, (0, prompt.dims - 1))], 2).flatten(1, 2)[:, :-1]
        # Each x beside the whole example before it: half the tokens, and no positions to learn.
        examples = torch.cat([xs, xs * ys, ys, torch.ones_like(ys)], -1)
        return torch.cat([xs, F.pad(examples[:, :-1], (0, 0, 1, 0))], -1)

    def _head(self, hidden: Tensor, queries: int = 1) -> Tensor:
        if self.config.has_cells:
            hidden = normalised(hidden[:, -queries:, : self.config.width])
        out = self.head(hidden[:, ::2] if self.prompt.tokens == "interleaved" else hidden)
        return out[..., 1] - out[..., 0] if self.prompt.binary else out[..., 0]


def _numbers(name: str, values: Numbers) -> Tensor:
    try:
        plain = values.detach() if isinstance(values, Tensor) else np.array(values, float)
        numbers = torch.as_tensor(plain).to("cpu", torch.float32)
    except (TypeError, ValueError) as error:
        raise LoopfoldError(f"{name} must be an array of numbers: {first_line(error)}") from None
    if not numbers.isfinite().all():
        place = (~numbers.isfinite()).nonzero()[0].tolist()
        raise LoopfoldError(f"{name}{place} is not a finite float32; drop or replace it")
    return numbers
