"""Turns files of text, conversations or ids into one stream of tokens."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from loopfold.data.text.answers import AnswerMarks
from loopfold.data.text.documents import TextPiece, read_pieces
from loopfold.data.text.rendering import Sample, samples_of, with_start
from loopfold.data.text.token_files import is_token_file, read_ids
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import require
from loopfold.progress import ReportProgress

BATCH_CHARACTERS = 1 << 20
MAX_DECODED = 1 << 22  # of a file of ids, to count its bytes


def write_tokens(
    file: BinaryIO,
    tokenizer: Tokenizer,
    files: Sequence[Path],
    field: str | None,
    report: ReportProgress,
    encoding: str | None,
    marks: AnswerMarks,
) -> tuple[int, float]:
    """Writes each document between end tokens. Returns the token count, and bytes per token."""
    dtype = dtype_for(tokenizer)
    file.write(np.array([tokenizer.end], dtype).tobytes())
    tokens, ends, text_bytes = 0, 1, 0.0
    for done, ids, size, samples in _encoded(files, tokenizer, field, encoding, marks):
        if samples:
            marks.add(file.tell() // np.dtype(dtype).itemsize, samples)
        file.write(ids.astype(dtype).tobytes())
        learnt = ids[np.concatenate(samples)] if samples else ids
        in_text = int(np.count_nonzero(learnt != tokenizer.end))
        tokens, ends, text_bytes = tokens + in_text, ends + len(ids) - in_text, text_bytes + size
        report(done or None, f"{text_bytes / 1e6:,.0f} MB, {tokens:,} tokens")
    require(tokens, f"{name_files(files)}: there is no text; give a file with text in it")
    return tokens + ends, max(1, text_bytes) / tokens


class _Encoded(NamedTuple):
    done: float  # the share of the files
    ids: np.ndarray
    size: float  # in bytes, of the text that is learnt
    samples: Sequence[Sequence[bool]] = ()  # of one conversation: which of the ids are learnt


def _encoded(
    files: Sequence[Path],
    tokenizer: Tokenizer,
    field: str | None,
    encoding: str | None,
    marks: AnswerMarks,
) -> Iterator[_Encoded]:
    for are_ids, some in groupby(enumerate(files), lambda one: is_token_file(one[1], field)):
        if are_ids:
            for number, path in some:
                yield from _of_ids(path, field, tokenizer, number / len(files))
            continue
        for number, batch in _batches(some, field, encoding):
            for found, pieces in groupby(batch, lambda piece: piece.conversation):
                if found is None:
                    yield _of_texts(list(pieces), tokenizer, number / len(files))
                    continue
                marks.use_template |= bool(tokenizer.chat) or not found.is_pair
                yield _of_samples(samples_of(tokenizer, found), tokenizer, number / len(files))


def _of_texts(pieces: Sequence[TextPiece], tokenizer: Tokenizer, done: float) -> _Encoded:
    flat: list[int] = []
    for piece, own in zip(pieces, tokenizer.encode([p.text for p in pieces]), strict=True):
        flat += [*own, tokenizer.end] if piece.ends_document else own
    return _Encoded(done, np.array(flat, np.int64), sum(len(p.text.encode()) for p in pieces))


def _of_samples(samples: Iterable[Sample], tokenizer: Tokenizer, done: float) -> _Encoded:
    flat: list[int] = []
    marks, size = [], 0
    for ids, learnt in samples:
        is_open = ids[-1] != tokenizer.end
        flat += ids + [tokenizer.end] * is_open
        marks.append([False, *learnt[1:]] + [False] * is_open)
        size += len(tokenizer.decode(list(compress(ids, marks[-1]))).encode())
    return _Encoded(done, np.array(flat, np.int64), size, marks)


def _of_ids(path: Path, field: str | None, tokenizer: Tokenizer, done: float) -> Iterator[_Encoded]:
    """A file's first ids are decoded, and the rest are taken to have as many bytes each."""
    decoded, decoded_bytes, last = 0, 0, tokenizer.end
    for ids, learnt in read_ids(path, field, tokenizer):
        if learnt is not None:
            sample = with_start(tokenizer, Sample(ids.tolist(), learnt.tolist()))
            yield _of_samples([sample], tokenizer, done)
            continue
        text, last = ids[ids != tokenizer.end], ids[-1] if len(ids) else last
        if decoded >= MAX_DECODED:
            yield _Encoded(done, ids, len(text) * decoded_bytes / decoded)
            continue
        size = len(tokenizer.decode(text.tolist()).encode())
        decoded, decoded_bytes = decoded + len(text), decoded_bytes + size
        yield _Encoded(done, ids, size)
    if last != tokenizer.end:
        yield _Encoded(done, np.array([tokenizer.end]), 0)


def name_files(files: Sequence[Path]) -> str:
    return f"{files[0]} and {len(files) - 1} more files" if len(files) > 1 else str(files[0])


def dtype_for(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 1 << 16 else "<u4"


def _batches(
    files: Iterable[tuple[int, Path]], field: str | None, encoding: str | None
) -> Iterator[tuple[int, list[TextPiece]]]:
    """Batches large enough to keep the tokenizer's threads busy, with the file's number."""
    batch: list[TextPiece] = []
    characters = number = 0
    for number, path in files:
        for piece in read_pieces([path], field, encoding):
            batch.append(piece)
            characters += len(piece.text) + 64  # short records cost memory too
            if characters >= BATCH_CHARACTERS:
                yield number, batch
                batch, characters = [], 0
    yield number + 1, batch
