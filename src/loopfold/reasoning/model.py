"""The reasoner reads a prompt, loops until it is done, and gives the whole answer at once."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple, cast

import torch
from torch import Tensor

from loopfold.config.model import MAX_TOKENS, ModelConfig, Problems, Unit
from loopfold.config.schedule import Loops, LoopsOrAuto, loop_counts
from loopfold.errors import LoopfoldError, require
from loopfold.models.base import Model, sequence_ids
from loopfold.models.inputs import TokenInput, checked_mask
from loopfold.models.language import LanguageOutput
from loopfold.nn.halting import Gated, Halting, Settling
from loopfold.nn.layers import build_head
from loopfold.nn.module_tools import evaluating
from loopfold.nn.stage import Discarded, Stage, Trace
from loopfold.nn.trunk import Trunk

THRESHOLD = 0.1  # of loops auto
LIMIT_FACTOR, LIMIT_SPARE = 3, 16  # of the passes that a problem of its size had in training
SCORES_AT_ONCE = 1 << 18  # of one head's attention


class Problem(NamedTuple):
    prompt: str
    answer: str  # empty if it is unknown
    place: str  # where it came from, for messages


class Solution(NamedTuple):
    """A solution is a reasoner's answer to one prompt, and says how its loop ended."""

    answer: str
    passes: int  # of the last stage that loops; 1 without one
    settled: bool  # False if the limit on passes ended the loop


def clean(text: str) -> str:
    """Normalises a text's Unicode and its white space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def split(text: str, unit: Unit) -> list[str]:
    """Splits a text into its symbols."""
    return text.split() if unit == "words" else list(text)


def require_size(tokens: int, place: str) -> None:
    require(tokens <= MAX_TOKENS, f"{place}: a problem may have {MAX_TOKENS:,} symbols at most")


class SymbolTokenizer:
    """Turns a prompt into the ids that a reasoner reads, and ids back into text."""

    def __init__(self, problems: Problems, two_sided: bool) -> None:
        self._problems, self._opening = problems, [problems.separator] if two_sided else []
        self._ids = {symbol: number for number, symbol in enumerate(problems.symbols)}

    def encode(self, text: str, place: str = "the text") -> list[int]:
        """Returns a prompt's ids, followed by the separator and the blanks that hold its answer."""
        require(isinstance(text, str), f"encode takes one text, not a {type(text).__name__}")
        prompt = self.symbol_ids(clean(text), place)
        require(prompt, f"{place}: the prompt is empty")
        room = self._problems.room(len(prompt))
        require_size(len(prompt) + room, place)
        blanks = [self._problems.blank] * (room - 1)
        return [*self._opening, *prompt, self._problems.separator, *blanks]

    def decode(self, ids: Sequence[int] | Tensor) -> str:
        """Returns the text of one sequence, without its separators and blanks."""
        symbols, between = self._problems.symbols, " " if self._problems.unit == "words" else ""
        return between.join(symbols[token] for token in sequence_ids(ids) if token < len(symbols))

    def symbol_ids(self, text: str, place: str) -> list[int]:
        """Returns the ids of the text's symbols alone. An error names the text's `place`."""
        try:
            return [self._ids[symbol] for symbol in split(text, self._problems.unit)]
        except KeyError as error:
            raise LoopfoldError(
                f"{place}: training never saw the symbol {error.args[0]!r:.40}; the model's "
                f"{self._problems.unit} are {' '.join(self._ids):.200}"
            ) from None


class Reasoner(Model):
    """A reasoner is a model that trains on short problems, and solves longer ones by looping more.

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
        return SymbolTokenizer(self.problems, self.config.encoder is not None)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, loops: Loops = None
    ) -> LanguageOutput:
        """Returns the logits [batch, sequence, vocabulary] for ids from `tokenizer.encode`.

        The logits at the last separator and the blanks are those of the answer. `attention_mask`
        marks the real tokens, and `loops` replaces the layout's loop counts.
        """
        mask = checked_mask(input_ids, attention_mask)
        hidden, aux_loss = self.trunk(self.input(input_ids, mask, None), mask, loops=loops)
        return LanguageOutput(self.head(self.to_read(hidden)), aux_loss)

    def solve(
        self, prompts: Sequence[str], loops: LoopsOrAuto = "auto", threshold: float | None = None
    ) -> list[Solution]:
        """Returns each prompt's `answer`, the `passes` that it took, and whether it `settled`.

        Args:
            prompts: Texts that are written as those of training were.
            loops: A loop count, or one for each looped stage, or None for the layout's. With
                "auto", a problem loops until its states settle or the halting gate stops it.
            threshold: With "auto", a higher one leaves the loop sooner. The default is 0.1.
        """
        require(not isinstance(prompts, str), "give a list of prompts")
        problems = [Problem(str(text), "", f"prompt {n}") for n, text in enumerate(prompts, 1)]
        return self.solutions(problems, loops, threshold)

    def solutions(
        self, problems: Sequence[Problem], loops: LoopsOrAuto, threshold: float | None = None
    ) -> list[Solution]:
        """Does what `solve` does, for problems that name their places in a file."""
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
        """Returns the most passes that `loops="auto"` gives a problem of so many tokens."""
        usual = max(loop_counts(self.config, None)) * max(1, tokens / self.config.context)
        return LIMIT_FACTOR * math.ceil(usual) + LIMIT_SPARE

    def to_read(self, hidden: Tensor) -> Tensor:
        """Returns the head's input, in which the answer lies at the separator and the blanks."""
        if self.problems.nested:
            # The whole's value then lies where a part's does, so one rule serves at every depth.
            return hidden.roll(1, 1)
        # With both sides in view, a chain may as well end on the left, so that is read too.
        return hidden + hidden[:, :1] if self.config.encoder else hidden

    def answers(self, hidden: Tensor, room: int) -> list[str]:
        """Reads each row's answer from its last `room` states, up to the first blank."""
        rows = self.head(self.to_read(hidden)[:, -room:]).argmax(-1).tolist()
        ended = (takewhile(lambda token: token < self.problems.separator, row) for row in rows)
        return [self.tokenizer.decode(list(row)) for row in ended]

    def batches(self, problems: Sequence[Problem]) -> Iterator[tuple[list[int], Tensor, int]]:
        """Yields batches of equal-sized problems: their indices, ids and room for an answer."""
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
        """Returns the input's ids, and how many of the last ones hold the answer."""
        ids = self.tokenizer.encode(problem.prompt, problem.place)
        return ids, 1 + ids.count(self.problems.blank)


def matches(problems: Sequence[Problem], solved: Sequence[Solution]) -> list[bool]:
    """Says whether each answer is exactly right."""
    return [one.answer == found.answer for one, found in zip(problems, solved, strict=True)]


def accuracies(right: Mapping[int, Sequence[bool]], max_length: int) -> dict[str, float]:
    """Returns the accuracy up to the longest training length, and that of longer problems.

    `right` has the results of `matches` at each length. If all problems are longer, the two
    accuracies are the same.
    """
    within = [mark for length, marks in right.items() if length <= max_length for mark in marks]
    longer = [mark for length, marks in right.items() if length > max_length for mark in marks]
    scores = {"accuracy": fmean(within or longer)}
    return scores | {"longer_accuracy": fmean(longer)} if longer else scores
