"""The reasoner reads a prompt, loops until it is done, and gives the whole answer at once."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple, cast

import torch
from torch import Tensor

from loopfold.config.attention import Grid
from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Loops, LoopsOrAuto, loop_counts
from loopfold.errors import LoopfoldError, require, require_range
from loopfold.models.base import Model
from loopfold.models.inputs import TokenInput, checked_mask
from loopfold.models.language import LanguageOutput
from loopfold.nn.attention.grid import GridInfo
from loopfold.nn.halting import Gated, Halting, Settling, turn
from loopfold.nn.layers import build_head
from loopfold.nn.module_tools import evaluating
from loopfold.nn.sequence import encoder_info
from loopfold.nn.stage import Discarded, Stage, Trace
from loopfold.nn.trunk import Trunk
from loopfold.reasoning.files import Text, Written, as_written
from loopfold.reasoning.notation import Notation, Problem, parse_grid
from loopfold.reasoning.tokenizer import Encoded, SymbolTokenizer

THRESHOLD = 0.1  # of loops auto
LIMIT_FACTOR, LIMIT_SPARE = 3, 16  # of the passes that a problem of its size had in training
PASSES_A_CELL, SPARE_PASSES = 2, 500  # the limit for an aligned answer
PATIENCE = 100  # passes beyond its cells, for which an answer must stand
SCORES_AT_ONCE = 1 << 18  # of one head's attention
CELLS_AT_ONCE = 1 << 13  # with attention on a grid, so that a batch stays in a processor's cache


class Solution(NamedTuple):
    """A solution is a reasoner's answer to one prompt, and says how its loop ended."""

    answer: str
    passes: int  # of the last stage that loops; 1 without one
    settled: bool  # False if the limit on passes ended the loop


class Batch(NamedTuple):
    """Problems of one size, which need no padding."""

    numbers: list[int]  # their places among those that were given
    ids: Tensor  # [batch, sequence]
    room: int  # how many of the last positions hold the answer
    columns: int


class Attempt(NamedTuple):
    """What the model makes of a batch."""

    logits: Tensor  # [batch, room, vocabulary]
    passes: list[int]
    settled: list[bool]


class Reasoner(Model):
    """A reasoner is a model that trains on small problems, and solves larger ones by looping more.

    `loopfold.load` gives one for a run of `train reasoning`, and `solve` answers prompts with it.
    Its `config` must have `problems`, which lists the symbols that it knows.
    """

    kind = "reasoner"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.problems is None:
            raise LoopfoldError("a Reasoner's config needs problems")
        self.config, self.problems = config, config.problems
        self.looped = [n for n in range(len(config.stages)) if config.has_passes(n)]
        self.input = TokenInput(config)
        self.trunk = Trunk(config)
        self.head = build_head(
            self.input.embedding, config.width, config.tied_head, config.head_bias
        )

    @cached_property
    def tokenizer(self) -> SymbolTokenizer:
        """The tokenizer of the model's symbols, with `encode` and `decode`."""
        return SymbolTokenizer(self.config)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        loops: Loops = None,
        columns: int | None = None,
    ) -> LanguageOutput:
        """Returns the logits [batch, sequence, vocabulary] for ids from `tokenizer.encode`.

        Those of an aligned answer are at the prompt's symbols, and those of a short one at the last
        separator and the blanks. `attention_mask` marks the real tokens, `loops` replaces the
        layout's loop counts, and a grid needs its number of `columns`.
        """
        mask = checked_mask(input_ids, attention_mask)
        require(columns or not self.problems.is_grid, "this model reads grids; give their columns")
        x = self.input(input_ids, mask, None)
        info = self.describe(x, mask, columns or x.shape[1])
        hidden, aux_loss = self.trunk(x, mask, loops=loops, info=info)
        return LanguageOutput(self.head(self.to_read(hidden)), aux_loss)

    def solve(
        self,
        prompts: Sequence[Text],
        loops: LoopsOrAuto = "auto",
        threshold: float | None = None,
        grid: str | None = None,
    ) -> list[Solution]:
        """Returns each prompt's `answer`, the `passes` that it took, and whether it `settled`.

        Args:
            prompts: Texts or lists of symbols, written as those of training were.
            loops: A loop count, or one for each looped stage, or None for the layout's. With
                "auto", a problem loops until it settles or the halting gate stops it.
            threshold: With "auto", a higher one leaves the loop sooner. The default is 0.1.
            grid: The shape of grids that are written on one line, such as "9x9", if it is not that
                of training.
        """
        require(not isinstance(prompts, str), "give a list of prompts")
        written = [as_written(text, None, f"prompt {n}") for n, text in enumerate(prompts, 1)]
        return self.solve_written(written, self.notation(grid), loops, threshold)

    def solve_written(
        self,
        written: Sequence[Written],
        notation: Notation,
        loops: LoopsOrAuto,
        threshold: float | None = None,
    ) -> list[Solution]:
        """Does what `solve` does, for problems that know their places in a file."""
        found = self.solutions(list(map(notation.read, written)), loops, threshold)
        return [
            one._replace(answer=notation.like(one.answer, given.prompt))
            for one, given in zip(found, written, strict=True)
        ]

    def by_pass(
        self, prompt: Text, passes: int | None = None, grid: str | None = None
    ) -> list[str]:
        """Returns the answer to one prompt after each pass, until it settles or for so many."""
        problem = self.notation(grid).read(as_written(prompt, None, "the prompt"))
        passes = passes or self.solutions([problem], "auto")[0].passes
        (batch,) = self.batches([problem])
        return [self.answers(one, batch)[0] for one in self.logits_by_pass(batch, passes)]

    def notation(self, grid: str | None = None) -> Notation:
        """Returns how the model's problems are written, with any other shape for a flat grid."""
        require(
            grid is None or self.problems.is_grid,
            "the model was trained on sequences, so it takes no --grid",
        )
        return self.tokenizer.notation._replace(grid=parse_grid(grid) or self.problems.grid)

    def solutions(
        self, problems: Sequence[Problem], loops: LoopsOrAuto, threshold: float | None = None
    ) -> list[Solution]:
        """Does what `solve` does, for problems in their plain form."""
        found: dict[int, Solution] = {}
        for batch in self.batches(problems):
            logits, passes, settled = self.attempt(batch, loops, threshold)
            solved = map(Solution, self.answers(logits, batch), passes, settled)
            found.update(zip(batch.numbers, solved, strict=True))
        return [found[number] for number in range(len(problems))]

    def batches(self, problems: Sequence[Problem]) -> Iterator[Batch]:
        """Groups problems by their sizes. A bad one is refused before the first batch."""
        by_size: dict[tuple[int, int, int], dict[int, Encoded]] = defaultdict(dict)
        for number, encoded in enumerate(map(self.tokenizer.prompt, problems)):
            by_size[encoded.size][number] = encoded
        is_linear = all(isinstance(stage.attention, Grid) for stage in self.config.stages)
        for (size, room, columns), rows in by_size.items():
            most = CELLS_AT_ONCE // size if is_linear else SCORES_AT_ONCE // size**2
            numbers, most = list(rows), max(1, most) * (32 if self.device.type == "cuda" else 1)
            for first in range(0, len(numbers), most):
                some = numbers[first : first + most]
                ids = torch.tensor([rows[n].ids for n in some], device=self.device)
                yield Batch(some, ids, room, columns)

    def attempt(self, batch: Batch, loops: LoopsOrAuto, threshold: float | None = None) -> Attempt:
        """Runs a batch for so many passes, or with "auto" until each problem has settled."""
        require(loops == "auto" or threshold is None, "a threshold is for loops auto; give both")
        require_range("threshold", threshold, 0)
        threshold = THRESHOLD if threshold is None else threshold
        with evaluating(self):
            x = self.input(batch.ids, None, None)
            if loops == "auto" and self.problems.aligned and self.config.can_go_on:
                return self._in_rounds(x, batch.columns, threshold)
            rules, trace = {}, Trace(Discarded(), Discarded())
            if loops == "auto":
                rules = {n: self._rule(n, batch.room, threshold) for n in self.looped}
                loops = self.limit(x.shape[1]) if rules else None
            count = (1, *loop_counts(self.config, loops))[-1]
            info = self.describe(x, None, batch.columns)
            hidden = self.trunk(x, loops=loops, info=info, halting=rules, trace=trace).hidden
            taken = trace.exits[self.looped[-1]][:, 0].tolist() if rules else [count] * len(x)
            settled = [not rules or passes < count for passes in taken]
            return Attempt(self._logits(hidden, batch.room), taken, settled)

    def _rule(self, stage: int, room: int, threshold: float) -> Halting:
        own = cast(Stage, self.trunk.stages[stage])
        return Gated(own.odds, threshold, slice(-room, None)) if own.gate else Settling(threshold)

    def _in_rounds(self, x: Tensor, columns: int, threshold: float) -> Attempt:
        """Repeats the layout's passes, and after each round takes out the problems that are done.

        A problem has settled if a round turns none of its states by the threshold. It has also if
        its answer has stood for as long as a signal would need to pass through all its cells.
        """
        (count, cells), each_round = x.shape[:2], loop_counts(self.config, None)[-1]
        info, patience = self.describe(x, None, columns), cells + PATIENCE
        logits = x.new_empty(count, cells, self.config.vocab_size)
        passes, changed_at = x.new_zeros(2, count, dtype=torch.long)
        rows, state = torch.arange(count, device=x.device), None
        for made in range(each_round, self.limit(cells) + each_round, each_round):
            output, new_state = self.trunk.go_on(x, state, info=info)
            new = self._logits(output.hidden, cells).to(logits.dtype)
            goes_on = torch.ones_like(rows, dtype=torch.bool)
            if state is not None:
                changed_at[rows[(new.argmax(-1) != logits[rows].argmax(-1)).any(1)]] = made
                is_moving = turn(state, new_state).amax(1) >= threshold
                goes_on = is_moving & (made - changed_at[rows] < patience)
            logits[rows], passes[rows] = new, made
            rows, x, state = rows[goes_on], x[goes_on], new_state[goes_on]
            if not len(rows):
                break
        settled = torch.ones_like(passes, dtype=torch.bool).index_fill(0, rows, False)
        return Attempt(logits, passes.tolist(), settled.tolist())

    def logits_by_pass(self, batch: Batch, passes: int) -> Iterator[Tensor]:
        """Yields the answers' logits after each of so many passes of the last loop."""
        require(self.looped, f"the layout {self.config.layout!r} has no loop")
        earlier, state = loop_counts(self.config, None)[:-1], None
        for made in range(1, passes + 1):
            if not self.config.can_go_on:
                yield self.attempt(batch, (*earlier, made)).logits
                continue
            with evaluating(self):
                if state is None:
                    x = self.input(batch.ids, None, None)
                    info = self.describe(x, None, batch.columns)
                output, state = self.trunk.go_on(x, state, info=info, loops=(*earlier, 1))
                logits = self._logits(output.hidden, batch.room)
            yield logits

    def limit(self, tokens: int) -> int:
        """Returns the most passes that `loops="auto"` gives a problem of so many tokens."""
        if self.problems.aligned and self.config.can_go_on:
            return PASSES_A_CELL * tokens + SPARE_PASSES
        usual = max(loop_counts(self.config, None)) * max(1, tokens / self.config.context)
        return LIMIT_FACTOR * math.ceil(usual) + LIMIT_SPARE

    def describe(self, x: Tensor, mask: Tensor | None, *columns: int) -> GridInfo | None:
        """Describes grids with so many columns: one number for all of them, or one for each."""
        if not (self.problems.aligned and self.config.encoder):
            return None
        shape = -(-x.shape[1] // min(columns)), max(columns)
        info = encoder_info(x, mask, self.config.encoder)
        return GridInfo.of(info, torch.tensor(columns, device=x.device), shape)

    def to_read(self, hidden: Tensor) -> Tensor:
        """Returns the head's input, in which the answer lies in the last positions."""
        if self.problems.nested:
            # The whole's value then lies where a part's does, so one rule serves at every depth.
            return hidden.roll(1, 1)
        # With both sides in view, a chain may as well end on the left, so that is read too.
        reads_both_ends = self.config.encoder and not self.problems.aligned
        return hidden + hidden[:, :1] if reads_both_ends else hidden

    def _logits(self, hidden: Tensor, room: int) -> Tensor:
        return self.head(self.to_read(hidden)[:, -room:])

    def answers(self, logits: Tensor, batch: Batch) -> list[str]:
        """Reads each row's answer from its logits. A short one ends at the first blank."""
        end = self.problems.separator
        if self.problems.aligned:
            rows = logits[..., :end].argmax(-1).tolist()
            return [self.tokenizer.decode(row, batch.columns) for row in rows]
        ended = (takewhile(lambda token: token < end, row) for row in logits.argmax(-1).tolist())
        return [self.tokenizer.decode(list(row)) for row in ended]
