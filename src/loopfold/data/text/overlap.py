"""How much of some text a mixture's stores hold already."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from loopfold.data.text.answers import AnswerMarks
from loopfold.data.text.hold_out import Documents
from loopfold.data.text.mixture import Mixture, documents_of
from loopfold.data.text.tokenising import dtype_for, write_tokens
from loopfold.files import writing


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
