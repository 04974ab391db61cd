"""The reasoner: reads a prompt, loops until it is done, and gives the whole answer at once.

From a problem's text to its symbols, and what a set of problems says of how to write them.
"""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple, cast

import torch
from torch import Tensor

from loopfold.config.model import MAX_TOKENS, ModelConfig, Unit
from loopfold.config.schedule import Loops, LoopsOrAuto, loop_counts
from loopfold.errors import LoopfoldError, require
from loopfold.models.base import Model
from loopfold.models.inputs import TokenInput, checked_mask
from loopfold.models.language import LanguageOutput
from loopfold.nn.halting import Gated, Halting, Settling
from loopfold.nn.layers import build_head
from loopfold.nn.module_tools import evaluating
from loopfold.nn.stage import Discarded, Stage, Trace
from loopfold.nn.trunk import Trunk


class Problem(NamedTuple):
    prompt: str
    answer: str
    place: str  # for messages


def clean(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def split(text: str, unit: Unit) -> list[str]:
    return text.split() if unit == "words" else list(text)


def joined(symbols: Sequence[str], unit: Unit) -> str:
    return (" " if unit == "words" else "").join(symbols)


def require_size(tokens: int, place: str) -> None:
    require(tokens <= MAX_TOKENS, f"{place}: a problem may have {MAX_TOKENS:,} symbols at most")


THRESHOLD = 0.1
LIMIT_FACTOR, LIMIT_SPARE = 3, 16  # of the passes that a problem of its size had in training
SCORES_AT_ONCE = 1 << 18  # of one head's attention


class Solution(NamedTuple):
    answer: str
    passes: int  # of the last stage that loops; 1 without one
    settled: bool  # False if the limit on passes ended the loop


def matches(problems: Sequence[Problem], solved: Sequence[Solution]) -> list[bool]:
    """Whether each answer is exactly right."""
    return [one.answer == found.answer for one, found in zip(problems, solved, strict=True)]


class Reasoner(Model):
    kind = "reasoner"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        if config.problems is None:
            raise LoopfoldError("a Reasoner's config needs problems")
        self.config, self.problems = config, config.problems
        self.ids = {symbol: number for number, symbol in enumerate(self.problems.symbols)}
        self.looped = [n for n in range(len(config.stages)) if config.has_passes(n)]
        self.input = TokenInput(config)
        self.trunk = Trunk(config)
        self.head = build_head(
            self.input.embedding, config.width, config.tied_head, config.head_bias
        )

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, loops: Loops = None
    ) -> LanguageOutput:
        """The logits at the separator and the blanks are those of the answer."""
        mask = checked_mask(input_ids, attention_mask)
        hidden, aux_loss = self.trunk(self.input(input_ids, mask, None), mask, loops=loops)
        return LanguageOutput(self.head(self.to_read(hidden)), aux_loss)

    def solve(
        self, prompts: Sequence[str], loops: LoopsOrAuto = "auto", threshold: float | None = None
    ) -> list[Solution]:
        """Under auto, each problem gets passes until its states settle or the gate stops them."""
        require(not isinstance(prompts, str), "give a list of prompts")
        numbered = enumerate(prompts, 1)
        problems = [Problem(clean(str(prompt)), "", f"prompt {n}") for n, prompt in numbered]
        return self.solutions(problems, loops, threshold)

    def solutions(
        self, problems: Sequence[Problem], loops: LoopsOrAuto, threshold: float | None = None
    ) -> list[Solution]:
        require(loops == "auto" or threshold is None, "a threshold is for loops auto; give both")
        found: dict[int, Solution] = {}
        with evaluating(self):
            for numbers, ids, room in self.batches(problems):
                found.update(zip(numbers, self._solve(ids, room, loops, threshold), strict=True))
        return [found[number] for number in range(len(problems))]

    def _solve(
        self, ids: Tensor, room: int, loops: LoopsOrAuto, threshold: float | None
    ) -> Iterator[Solution]:
        rules, trace = {}, Trace(Discarded(), Discarded())
        if loops == "auto":
            rules = {n: self._rule(n, room, threshold) for n in self.looped}
            loops = self.limit(ids.shape[1]) if rules else None
        count = (1, *loop_counts(self.config, loops))[-1]
        embedded = self.input(ids, None, None)
        hidden = self.trunk(embedded, loops=loops, halting=rules, trace=trace).hidden
        taken = trace.exits[self.looped[-1]][:, 0].tolist() if rules else [count] * len(ids)
        for answer, passes in zip(self.answers(hidden, room), taken, strict=True):
            yield Solution(answer, passes, not rules or passes < count)

    def _rule(self, stage: int, room: int, threshold: float | None) -> Halting:
        threshold = THRESHOLD if threshold is None else threshold
        gate = cast(Stage, self.trunk.stages[stage]).gate
        return Gated(gate, threshold, slice(-room, None)) if gate else Settling(threshold)

    def limit(self, tokens: int) -> int:
        """The most passes for a problem of so many tokens."""
        usual = max(loop_counts(self.config, None)) * max(1, tokens / self.config.context)
        return LIMIT_FACTOR * math.ceil(usual) + LIMIT_SPARE

    def to_read(self, hidden: Tensor) -> Tensor:
        """What the head reads, with the answer at the separator and the blanks."""
        if self.problems.nested:
            # The whole's value then lies where a part's does, so one rule serves at every depth.
            return hidden.roll(1, 1)
        # With both sides in view, a chain may as well end on the left, so that is read too.
        return hidden + hidden[:, :1] if self.config.encoder else hidden

    def answers(self, hidden: Tensor, room: int) -> list[str]:
        symbols, unit = self.problems.symbols, self.problems.unit
        rows = self.head(self.to_read(hidden)[:, -room:]).argmax(-1).tolist()
        ended = (takewhile(lambda token: token < len(symbols), row) for row in rows)
        return [joined([symbols[token] for token in row], unit) for row in ended]

    def batches(self, problems: Sequence[Problem]) -> Iterator[tuple[list[int], Tensor, int]]:
        """Problems of one size: their numbers, their ids, and the room for their answers."""
        by_size: dict[tuple[int, int], dict[int, list[int]]] = defaultdict(dict)
        for number, problem in enumerate(problems):
            ids, room = self.encode(problem)
            by_size[len(ids), room][number] = ids
        for (size, room), rows in by_size.items():
            numbers, most = list(rows), max(1, SCORES_AT_ONCE // size**2)
            for first in range(0, len(numbers), most):
                some = numbers[first : first + most]
                yield some, torch.tensor([rows[n] for n in some], device=self.device), room

    def encode(self, problem: Problem) -> tuple[list[int], int]:
        """The input's ids, and how many of the last ones hold the answer."""
        require(problem.prompt, f"{problem.place}: the prompt is empty")
        prompt = self.ids_of(problem.prompt, problem.place)
        room = self.problems.room(len(prompt))
        require_size(len(prompt) + room, problem.place)
        opening = [self.problems.separator] if self.config.encoder else []
        blanks = [self.problems.blank] * (room - 1)
        return [*opening, *prompt, self.problems.separator, *blanks], room

    def ids_of(self, text: str, place: str) -> list[int]:
        try:
            return [self.ids[symbol] for symbol in split(text, self.problems.unit)]
        except KeyError as error:
            raise LoopfoldError(
                f"{place}: training never saw the symbol {error.args[0]!r:.40}; the model's "
                f"{self.problems.unit} are {' '.join(self.ids):.200}"
            ) from None


def accuracies(right: Mapping[int, Sequence[bool]], max_length: int) -> dict[str, float]:
    """The accuracy up to the longest training length, and apart from it that of longer problems.

    `right` has the marks at each length. If all problems are longer, the two are the same.
    """
    within = [mark for length, marks in right.items() if length <= max_length for mark in marks]
    longer = [mark for length, marks in right.items() if length > max_length for mark in marks]
    scores = {"accuracy": fmean(within or longer)}
    return scores | {"longer_accuracy": fmean(longer)} if longer else scores
