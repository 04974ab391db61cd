"""A reasoner's tokenizer, which turns problems into ids, and ids into text."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from loopfold.config.attention import Grid
from loopfold.config.model import MAX_CELLS, MAX_CELLS_IN_LINES, MAX_TOKENS, ModelConfig
from loopfold.errors import LoopfoldError, require
from loopfold.models.base import sequence_ids
from loopfold.reasoning.files import Text, as_written
from loopfold.reasoning.notation import VISIBLE_SPACE, Notation, Problem


class Encoded(NamedTuple):
    """A problem as the model reads it."""

    ids: list[int]
    room: int  # how many of the last ids hold the answer
    columns: int  # of its grid; a sequence is one row

    @property
    def size(self) -> tuple[int, int, int]:
        """What problems must have alike to share a batch without padding."""
        return len(self.ids), self.room, self.columns


class SymbolTokenizer:
    """Turns a prompt into the ids that a reasoner reads, and ids back into text."""

    def __init__(self, config: ModelConfig) -> None:
        assert config.problems
        self._problems, self.notation = config.problems, Notation.of(config.problems)
        self._opening = [config.problems.separator] if config.encoder else []
        self._ids = {symbol: number for number, symbol in enumerate(config.problems.symbols)}
        self._most = min(_most_tokens(stage.attention) for stage in config.stages)

    def encode(self, text: Text) -> list[int]:
        """Returns a prompt's ids. Unless answers are aligned, a separator and blanks follow."""
        return self.prompt(self.notation.read(as_written(text, None, "the text"))).ids

    def decode(self, ids: Sequence[int] | Tensor, columns: int | None = None) -> str:
        """Returns a sequence's text without separators and blanks, in rows of any `columns`."""
        symbols = self._problems.symbols
        known = [symbols[token] for token in sequence_ids(ids) if token < len(symbols)]
        return self.notation.joined(known, columns)

    def prompt(self, problem: Problem) -> Encoded:
        """Returns the model's input for a problem."""
        problems, ids = self._problems, self._symbol_ids(problem.prompt, problem.place)
        if problems.aligned:
            require_size(len(ids), problem.place, self._most)
            return Encoded(ids, len(ids), self.notation.shape(problem.prompt)[1])
        room = problems.room(len(ids))
        require_size(len(ids) + room, problem.place, MAX_TOKENS)
        ids = [*self._opening, *ids, problems.separator, *[problems.blank] * (room - 1)]
        return Encoded(ids, room, len(ids))

    def answer(self, problem: Problem, room: int) -> list[int]:
        """Returns the ids of a problem's answer, with blanks in the `room` that it leaves."""
        ids = self._symbol_ids(problem.answer, problem.place)
        return ids + [self._problems.blank] * (room - len(ids))

    def _symbol_ids(self, text: str, place: str) -> list[int]:
        try:
            return [self._ids[symbol] for symbol in self.notation.split(text)]
        except KeyError as error:
            raise LoopfoldError(
                f"{place}: training never saw the symbol {error.args[0]!r:.40}; the model's "
                f"{self._problems.unit} are {listed(self._problems.symbols)}"
            ) from None


def require_size(tokens: int, place: str, most: int) -> None:
    require(tokens <= most, f"{place}: a problem may have {most:,} symbols at most, not {tokens:,}")


def listed(symbols: Sequence[str], most: int = 40) -> str:
    """Returns the first symbols for a message, with a space made visible."""
    shown = [symbol.replace(" ", VISIBLE_SPACE) for symbol in symbols[:most]]
    return " ".join(shown + ["…"] * (len(symbols) > most))


def _most_tokens(attention: object) -> int:
    if not isinstance(attention, Grid):
        return MAX_TOKENS
    return MAX_CELLS_IN_LINES if attention.lines else MAX_CELLS
