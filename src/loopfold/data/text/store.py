"""Writes and opens token stores, and joins several into one corpus.

A store is a folder with one memory-mapped file of tokens, its tokenizer, and a manifest that says
which spans of the tokens are held out.
"""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np

from loopfold.chat_template import write_template
from loopfold.config.records import Record, from_plain
from loopfold.data.sources import private_mode, sampled_hash
from loopfold.data.text.chats import AnswerMarks, Answers, template_for
from loopfold.data.text.hold_out import CHUNK, Division, Documents, Spans, divide, without_held_out
from loopfold.data.text.tokenising import MAX_DECODED, dtype_for, name_files, write_tokens
from loopfold.data.text.tokenizer import Tokenizer, given_tokenizer
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.files import (
    atomic,
    make_folder,
    read_record,
    remove_partials,
    write_record,
    write_text,
    writing,
)
from loopfold.progress import ReportProgress, progress

MANIFEST, TOKENS, TOKENIZER = "store.json", "tokens.bin", "tokenizer.json"
UNFINISHED = ".unfinished"
MIN_TOKENS = 40


@dataclass(frozen=True)
class _StoredSplit(Record):
    spans: tuple[tuple[int, ...], ...]
    bytes_per_token: float


@dataclass(frozen=True)
class _Manifest(Record):
    """The content of store.json."""

    source: dict[str, Any]
    tokens: int
    train: _StoredSplit
    valid: _StoredSplit
    checksum: str | None = None  # without one, the files are not checked
    has_conversations: bool = False
    name: str = ""


@dataclass(frozen=True)
class Split:
    """The training or the validation part of a store. Its length is its number of targets."""

    tokens: np.ndarray
    spans: list[list[int]]  # start and stop. The first token of a span is read, never predicted
    end: int
    bytes_per_token: float  # of text, for the tokens that are learnt
    answers: Answers | None = None  # if the store has conversations

    def __len__(self) -> int:
        return sum(stop - start - 1 for start, stop in self.spans)


@dataclass(frozen=True)
class Store:
    """An open token store."""

    tokenizer: Tokenizer
    train: Split
    valid: Split
    source: dict[str, Any]  # what it was made from, to tell whether it can be used again
    name: str = ""  # as a source of a mixture, the path that it was made from


def is_store(folder: Path) -> bool:
    """Returns whether the folder holds a complete token store."""
    return (folder / MANIFEST).is_file()


def open_store(folder: Path) -> Store:
    """Opens the store in a folder, and refuses one that is damaged."""
    try:
        manifest = from_plain(_Manifest, read_record(folder / MANIFEST))
        tokenizer = given_tokenizer(str(folder))
        tokens = np.memmap(folder / TOKENS, dtype=dtype_for(tokenizer), mode="r")
        require(len(tokens) == manifest.tokens, f"{TOKENS} is cut off")
        require(
            manifest.checksum in (None, _checksum(folder)),
            f"{TOKENS} or {TOKENIZER} has changed since it was written",
        )
        answers = Answers.read(folder) if manifest.has_conversations else None
        train, valid = (
            Split(tokens, list(map(list, own.spans)), tokenizer.end, own.bytes_per_token, answers)
            for own in (manifest.train, manifest.valid)
        )
        for split in (train, valid):
            fits = all(0 <= start < stop <= len(tokens) for start, stop in split.spans)
            is_whole = fits and split and 0 < split.bytes_per_token < math.inf
            require(is_whole, f"{MANIFEST} has a wrong split")
        return Store(tokenizer, train, valid, manifest.source, manifest.name)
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
    """Tokenises files into a folder that `claim_folder` has marked, and opens the store.

    The manifest is written last, so a store with one is complete.
    """
    marks, dtype, mode = AnswerMarks(), dtype_for(tokenizer), private_mode([*train, *valid])
    with atomic(folder / TOKENS) as partial, partial.open("wb") as file:
        partial.chmod(partial.stat().st_mode & mode)
        size, density = write_tokens(file, tokenizer, train, field, report, encoding, marks)
        require(
            size >= MIN_TOKENS,
            f"{name_files(train)}: {size} tokens are too few to train on; give more text",
        )
        given = (
            write_tokens(file, tokenizer, valid, field, report, encoding, marks) if valid else ()
        )
        file.flush()
        division = divide(
            Documents(np.memmap(partial, dtype, "r"), tokenizer.end, marks.records()), size
        )
        is_as_given = given and division.valid == [[size, size + given[0]]]
        if division.is_scattered:
            division = _gathered(partial, file, tokenizer, division, marks)
        size = file.tell() // np.dtype(dtype).itemsize
        held = given[1] if given and is_as_given else _density(partial, tokenizer, division, marks)
    splits = {
        "train": {"spans": division.train, "bytes_per_token": density},
        "valid": {"spans": division.valid, "bytes_per_token": held},
    }
    write_text(folder / TOKENIZER, tokenizer.to_json())
    (folder / TOKENIZER).chmod((folder / TOKENIZER).stat().st_mode & mode)  # it has their words
    manifest = {"source": source, "tokens": size, "checksum": _checksum(folder), **splits}
    if answers := marks.answers():
        answers.write(folder)
        manifest["has_conversations"] = True
    write_template(template_for(tokenizer) if marks.use_template else None, folder)
    write_record(folder / MANIFEST, manifest | ({"name": name} if name else {}))
    (folder / UNFINISHED).unlink()
    return open_store(folder)


@contextmanager
def temporary_split(
    tokenizer: Tokenizer,
    files: Sequence[Path],
    field: str | None,
    encoding: str | None,
    quiet: bool,
) -> Iterator[Split]:
    """Tokenises files into a temporary one, and yields all of it as one split."""
    marks = AnswerMarks()
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        with progress("tokenising", quiet) as report:
            size, density = write_tokens(file, tokenizer, files, field, report, encoding, marks)
        file.flush()
        # A plain array has no file name, by which Windows could not open this file again.
        tokens = np.asarray(np.memmap(file, dtype_for(tokenizer), "r"))
        yield Split(tokens, [[0, size]], tokenizer.end, density, marks.answers())


def _checksum(folder: Path) -> str:
    return sampled_hash([folder / TOKENS, folder / TOKENIZER])


def _gathered(
    path: Path, file: BinaryIO, tokenizer: Tokenizer, division: Division, marks: AnswerMarks
) -> Division:
    """Rewrites the open file, so that each side is one span. An end token closes every part."""
    tokens = np.memmap(path, dtype_for(tokenizer), "r")
    end, at, places = np.array([tokenizer.end], tokens.dtype), 0, []
    sides: list[Spans] = []
    with tempfile.TemporaryFile(dir=path.parent) as scratch:
        for spans in division.train, division.valid:
            first, at = at, at + scratch.write(end.data) // end.nbytes
            for start, stop in spans:
                places.append(at)
                for part in range(start, stop, CHUNK):
                    scratch.write(tokens[part : min(stop, part + CHUNK)].data)
                if tokens[stop - 1] != tokenizer.end:
                    scratch.write(end.data)
                at = scratch.tell() // end.nbytes
            sides.append([[first, at]])
        scratch.seek(0)
        file.seek(0)
        shutil.copyfileobj(scratch, file)
    file.truncate()
    file.flush()
    marks.move([*division.train, *division.valid], places)
    return Division(sides[0], sides[1])


def _density(path: Path, tokenizer: Tokenizer, division: Division, marks: AnswerMarks) -> float:
    """Returns the bytes in each held-out token that is scored."""
    tokens = np.memmap(path, dtype_for(tokenizer), "r")
    spans = [(start + 1, min(stop, start + MAX_DECODED)) for start, stop in division.valid]
    ids = np.concatenate([tokens[start:stop] for start, stop in spans])
    if answers := marks.answers():
        ids = ids[np.concatenate([answers.learnt(*span) for span in spans])]
    ids = ids[ids != tokenizer.end]
    return max(1, len(tokenizer.decode(ids.tolist()).encode())) / max(1, len(ids))


class Mixture:
    """Several stores with one tokenizer. Each has a share of the rows, by default by its size."""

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
        """Returns the means of `score` by share, and each source's `metric` as `metric/name`."""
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


def _documents_of(split: Split) -> Documents:
    return Documents(split.tokens, split.end, split.answers and split.answers.conversations)


def kept_apart(stores: Sequence[Store], names: Sequence[str]) -> list[Store]:
    """Returns the stores, changed so that none trains on a document that another holds out."""
    texts = [_documents_of(store.train) for store in stores]
    kept = []
    for store, own, name in zip(stores, texts, names, strict=True):
        spans = store.train.spans
        for rival, other in zip(stores, texts, strict=True):
            if rival is not store:
                spans = without_held_out(own, spans, other, rival.valid.spans)
        require(spans, f"all of {name} is held-out text of the other sources; leave it out")
        kept.append(replace(store, train=replace(store.train, spans=spans)))
    return kept


def by_source(scores: dict[str, float], metric: str) -> dict[str, object]:
    """Picks each source's own score out of `Mixture.held_out_scores`, for a run's result."""
    prefix = f"{metric}/"
    own = {key.removeprefix(prefix): v for key, v in scores.items() if key.startswith(prefix)}
    return {f"{metric}_by_source": own} if own else {}


def copied_share(
    mixture: Mixture, files: Sequence[Path], field: str | None, encoding: str | None
) -> float:
    """Returns the share of the files' tokens that are in documents which a store has too."""
    with temporary_split(mixture.tokenizer, files, field, encoding, quiet=True) as split:
        given = _documents_of(split)
        sizes = np.diff(given.edges)
        found = [_documents_of(s.train).copies(range(len(sizes)), given) for s in mixture.stores]
    copied = {number for copies in found for number, places in copies.items() if places}
    return float(sizes[list(copied)].sum() / sizes.sum())
