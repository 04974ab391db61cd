"""The token store: one memory-mapped file of tokens, and which spans of it are held out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np

from loopfold.chat_template import write_template
from loopfold.data.files.sources import fingerprint
from loopfold.data.text.answers import AnswerMarks, Answers
from loopfold.data.text.conversations import template_for
from loopfold.data.text.tokenising import dtype_for, name_files, write_tokens
from loopfold.data.text.tokenizer import Tokenizer, given_tokenizer
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import (
    atomic,
    make_folder,
    read_record,
    remove_partials,
    write_record,
    write_text,
)
from loopfold.progress import ReportProgress

MANIFEST, TOKENS, TOKENIZER = "store.json", "tokens.bin", "tokenizer.json"
UNFINISHED = ".unfinished"
MIN_TOKENS = 40
HELD_OUT_SHARE, MAX_HELD_OUT, MAX_HELD_OUT_SPANS = 0.05, 1 << 16, 16

_SPLIT = {"spans": [[int]], "bytes_per_token": int | float}
_SHAPE = {"source": dict, "tokens": int, "train": _SPLIT, "valid": _SPLIT, "checksum?": str}


@dataclass(frozen=True)
class Split:
    tokens: np.ndarray
    spans: list[list[int]]  # start and stop. The first token of a span is read, never predicted
    end: int
    bytes_per_token: float  # of those that are learnt
    answers: Answers | None = None  # if the store has conversations

    def __len__(self) -> int:
        return sum(stop - start - 1 for start, stop in self.spans)


@dataclass(frozen=True)
class Store:
    tokenizer: Tokenizer
    train: Split
    valid: Split
    source: dict[str, Any]  # what it was made from, to tell whether it can be used again
    name: str = ""  # as a source of a mixture, the path that it was made from


def is_store(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def open_store(folder: Path) -> Store:
    try:
        manifest, tokenizer = read_record(folder / MANIFEST, _SHAPE), given_tokenizer(str(folder))
        tokens = np.memmap(folder / TOKENS, dtype=dtype_for(tokenizer), mode="r")
        require(len(tokens) == manifest["tokens"], f"{TOKENS} is cut off")
        require(
            manifest.get("checksum") in (None, _checksum(folder)),  # release 1 stored none
            f"{TOKENS} or {TOKENIZER} has changed since it was written",
        )
        answers = Answers.read(folder) if manifest.get("has_conversations") else None
        train, valid = (
            Split(tokens, end=tokenizer.end, answers=answers, **manifest[s])
            for s in ("train", "valid")
        )
        for split in (train, valid):
            fits = all(0 <= start < stop <= len(tokens) for start, stop in split.spans)
            require(fits and split and split.bytes_per_token > 0, f"{MANIFEST} has a wrong split")
        return Store(tokenizer, train, valid, manifest["source"], str(manifest.get("name", "")))
    except (OSError, ValueError, KeyError, TypeError, BadZipFile) as error:
        cause = first_line(error).partition(";")[0]
        raise LoopfoldError(
            f"the token store {folder} is damaged ({cause}); delete it and run again"
        ) from None


def claim_folder(folder: Path) -> None:
    """Marks a folder as an unfinished store, whose files a later attempt may overwrite."""
    make_folder(folder)
    for name in (TOKENS, TOKENIZER):
        require(
            (folder / UNFINISHED).exists() or not (folder / name).exists(),
            f"{folder} has a {name}, which would be overwritten; use another --out",
        )
    write_text(folder / UNFINISHED, "")
    remove_partials(folder, TOKENS, TOKENIZER, MANIFEST)


def build_store(
    folder: Path,
    tokenizer: Tokenizer,
    train: Sequence[Path],
    valid: Sequence[Path],
    field: str | None,
    source: dict[str, Any],
    report: ReportProgress,
    encoding: str | None = None,
    name: str = "",
) -> Store:
    """Fills a claimed folder. The manifest is written last, so a store with one is complete."""
    marks = AnswerMarks()
    with atomic(folder / TOKENS) as partial, partial.open("wb") as file:
        size, density = write_tokens(file, tokenizer, train, field, report, encoding, marks)
        require(
            size >= MIN_TOKENS,
            f"{name_files(train)}: {size} tokens are too few to train on; give more text",
        )
        splits = {"train": {"spans": [[0, size]], "bytes_per_token": density}}
        if valid:
            more, density = write_tokens(file, tokenizer, valid, field, report, encoding, marks)
            splits["valid"] = {"spans": [[size, size + more]], "bytes_per_token": density}
            size += more
        else:
            file.flush()
            splits["train"]["spans"], splits["valid"] = _hold_out(
                partial, size, tokenizer, marks.answers()
            )
    write_text(folder / TOKENIZER, tokenizer.to_json())
    manifest = {"source": source, "tokens": size, "checksum": _checksum(folder), **splits}
    if answers := marks.answers():
        answers.write(folder)
        manifest["has_conversations"] = True
    write_template(template_for(tokenizer) if marks.use_template else None, folder)
    write_record(folder / MANIFEST, manifest | ({"name": name} if name else {}))
    (folder / UNFINISHED).unlink()
    return open_store(folder)


def whole_split(
    file: BinaryIO, tokenizer: Tokenizer, size: int, bytes_per_token: float, marks: AnswerMarks
) -> Split:
    """All that `write_tokens` wrote to a file."""
    file.flush()
    tokens = np.memmap(file, dtype=dtype_for(tokenizer), mode="r")
    return Split(tokens, [[0, size]], tokenizer.end, bytes_per_token, marks.answers())


def _checksum(folder: Path) -> str:
    return fingerprint([folder / TOKENS, folder / TOKENIZER])


def _hold_out(
    path: Path, size: int, tokenizer: Tokenizer, answers: Answers | None
) -> tuple[list[list[int]], dict[str, Any]]:
    """Holds out the end of each of several equal parts, since the corpus may be sorted."""
    held = max(8, min(int(size * HELD_OUT_SHARE), MAX_HELD_OUT))
    parts = max(1, held * MAX_HELD_OUT_SPANS // MAX_HELD_OUT)
    edges = [size * part // parts for part in range(parts + 1)]
    valid = [[stop - held // parts - 1, stop] for stop in edges[1:]]
    train = [[start, span[0] + 1] for start, span in zip(edges, valid, strict=False)]
    if answers:
        train, valid = _whole_conversations(valid, size, answers)
    tokens = np.memmap(path, dtype=dtype_for(tokenizer), mode="r")
    ids = np.concatenate([tokens[start + 1 : stop] for start, stop in valid])
    if answers:
        ids = ids[np.concatenate([answers.learnt(start + 1, stop) for start, stop in valid])]
    ids = ids[ids != tokenizer.end]
    density = max(1, len(tokenizer.decode(ids.tolist()).encode())) / max(1, len(ids))
    return train, {"spans": valid, "bytes_per_token": density}


def _whole_conversations(
    spans: list[list[int]], size: int, answers: Answers
) -> tuple[list[list[int]], list[list[int]]]:
    """The spans to train on and to hold out, with `spans` moved so as to cut no conversation."""

    def before(place: int) -> int:
        at = answers.conversations[:, 0].searchsorted(place, "right") - 1
        start, stop = answers.conversations[at].tolist()
        return start if start <= place < stop else place

    valid = [[before(start), before(stop)] for start, stop in spans]
    valid = [[start, stop] for start, stop in valid if stop - start > 1]
    edges = [0, *(edge for span in valid for edge in span), size]
    train = [[a, b] for a, b in zip(edges[::2], edges[1::2], strict=True) if b - a > 1]
    require(
        train and valid, "there are too few conversations to hold some out; give more, or --valid"
    )
    return train, valid
