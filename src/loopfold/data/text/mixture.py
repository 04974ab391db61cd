"""Several token stores as one corpus, each with its share of the rows.

How much of some text a mixture's stores hold already.
"""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from loopfold.data.text.answers import AnswerMarks
from loopfold.data.text.hold_out import Documents, without_held_out
from loopfold.data.text.store import Split, Store
from loopfold.data.text.tokenising import dtype_for, write_tokens
from loopfold.data.text.windows import Windows
from loopfold.errors import require
from loopfold.files import writing

W = TypeVar("W", bound=Windows)


class Mixture:
    """Without weights, each store's share is its size. All have one tokenizer."""

    def __init__(
        self, stores: Sequence[Store], names: Sequence[str] = (), weights: Sequence[float] = ()
    ) -> None:
        self.stores, self.names, self.tokenizer = stores, names, stores[0].tokenizer
        sizes = [len(store.train) for store in stores]
        exact = [Fraction(str(weight)) for weight in weights or sizes]
        self.shares, self.train_tokens = [one / sum(exact) for one in exact], sum(sizes)

    def held_out_scores(
        self, score: Callable[[Split], dict[str, float]], metric: str
    ) -> dict[str, float]:
        """The means by share, and each source's own `metric` as `metric/name`."""
        each = [score(store.valid) for store in self.stores]
        if len(each) == 1:
            return each[0]
        means = {
            key: sum(share * own[key] for share, own in zip(self.shares, each, strict=True))
            for key in each[0]
        }
        if "perplexity" in means:
            means["perplexity"] = math.exp(min(means["loss"], 700))
        return means | {
            f"{metric}/{n}": own[metric] for n, own in zip(self.names, each, strict=True)
        }


def documents_of(store: Store) -> Documents:
    split = store.train
    return Documents(split.tokens, split.end, split.answers and split.answers.conversations)


def kept_apart(stores: Sequence[Store], names: Sequence[str]) -> list[Store]:
    """Returns the stores, of which none trains on a document that another holds out."""
    texts = list(map(documents_of, stores))
    kept = []
    for store, own, name in zip(stores, texts, names, strict=True):
        spans = store.train.spans
        for rival, other in zip(stores, texts, strict=True):
            if rival is not store:
                spans = without_held_out(own, spans, other, rival.valid.spans)
        require(spans, f"all of {name} is held-out text of the other sources; leave it out")
        kept.append(replace(store, train=replace(store.train, spans=spans)))
    return kept


class MixedWindows(Generic[W]):
    """Training rows. Which source a row comes from depends on its number alone."""

    def __init__(self, mixture: Mixture, context: int, cut: Callable[[Split, int], W]) -> None:
        self.shares = mixture.shares
        self.sources = [cut(store.train, context) for store in mixture.stores]
        for name, windows in zip(mixture.names, self.sources, strict=False):
            require(
                len(self.sources) == 1 or windows.context == context,
                f"{name} is too short for one row of {context} tokens; give a smaller --context",
            )

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def shuffled(self, seed: int, rows: range) -> Tensor:
        if len(self.sources) == 1:
            return self.sources[0].shuffled(seed, rows)
        places = map(self._locate, rows)
        return torch.cat([self.sources[at].shuffled(seed, range(n, n + 1)) for at, n in places])

    def _locate(self, row: int) -> tuple[int, int]:
        """The source, and the row's number in it. Each takes evenly from what the earlier leave."""
        left = Fraction(1)
        for source, share in enumerate(self.shares[:-1]):
            taken = math.floor(row * share / left)
            if math.floor((row + 1) * share / left) > taken:
                return source, taken
            row, left = row - taken, left - share
        return len(self.shares) - 1, row


def by_source(scores: dict[str, float], metric: str) -> dict[str, object]:
    """For a result: the sources' own scores among those of `Mixture.held_out_scores`."""
    prefix = f"{metric}/"
    own = {key.removeprefix(prefix): v for key, v in scores.items() if key.startswith(prefix)}
    return {f"{metric}_by_source": own} if own else {}


def copied_share(
    mixture: Mixture, files: Sequence[Path], field: str | None, encoding: str | None
) -> float:
    """Returns the share of the files' tokens that are in documents which a store has too."""
    tokenizer, marks = mixture.tokenizer, AnswerMarks()
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "tokens")).open("wb") as file:
            write_tokens(file, tokenizer, files, field, lambda *_: None, encoding, marks)
        answers = marks.answers()
        chats = answers.conversations if answers else None
        given = Documents(np.memmap(path, dtype_for(tokenizer), "r"), tokenizer.end, chats)
        sizes = np.diff(given.edges)
        found = [documents_of(store).copies(range(len(sizes)), given) for store in mixture.stores]
        del given  # Windows cannot remove a file that is mapped
    copied = {number for copies in found for number, places in copies.items() if places}
    return float(sizes[list(copied)].sum() / sizes.sum())
