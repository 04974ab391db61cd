"""The token store: one memory-mapped file of tokens, and which spans of it are held out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from loopfold.data.files.sources import fingerprint
from loopfold.data.text.documents import TextPiece, read_pieces
from loopfold.data.text.token_files import is_token_file, read_ids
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
BATCH_CHARACTERS = 1 << 20
MAX_DECODED = 1 << 22  # of a file of ids, to count its bytes

_SPLIT = {"spans": [[int]], "bytes_per_token": int | float}
_SHAPE = {"source": dict, "tokens": int, "train": _SPLIT, "valid": _SPLIT, "checksum?": str}


@dataclass(frozen=True)
class Split:
    tokens: np.ndarray
    spans: list[list[int]]  # start and stop. The first token of a span is read, never predicted
    end: int
    bytes_per_token: float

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
        tokens = np.memmap(folder / TOKENS, dtype=_dtype(tokenizer), mode="r")
        require(len(tokens) == manifest["tokens"], f"{TOKENS} is cut off")
        require(
            manifest.get("checksum") in (None, _checksum(folder)),  # release 1 stored none
            f"{TOKENS} or {TOKENIZER} has changed since it was written",
        )
        train, valid = (Split(tokens, end=tokenizer.end, **manifest[s]) for s in ("train", "valid"))
        for split in (train, valid):
            fits = all(0 <= start < stop <= len(tokens) for start, stop in split.spans)
            require(fits and split and split.bytes_per_token > 0, f"{MANIFEST} has a wrong split")
        return Store(tokenizer, train, valid, manifest["source"], str(manifest.get("name", "")))
    except (OSError, ValueError, KeyError, TypeError) as error:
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
    with atomic(folder / TOKENS) as partial, partial.open("wb") as file:
        size, density = write_tokens(file, tokenizer, train, field, report, encoding)
        require(
            size >= MIN_TOKENS,
            f"{name_files(train)}: {size} tokens are too few to train on; give more text",
        )
        splits = {"train": {"spans": [[0, size]], "bytes_per_token": density}}
        if valid:
            more, density = write_tokens(file, tokenizer, valid, field, report, encoding)
            splits["valid"] = {"spans": [[size, size + more]], "bytes_per_token": density}
            size += more
        else:
            file.flush()
            splits["train"]["spans"], splits["valid"] = _hold_out(partial, size, tokenizer)
    write_text(folder / TOKENIZER, tokenizer.to_json())
    manifest = {"source": source, "tokens": size, "checksum": _checksum(folder), **splits}
    write_record(folder / MANIFEST, manifest | ({"name": name} if name else {}))
    (folder / UNFINISHED).unlink()
    return open_store(folder)


def write_tokens(
    file: BinaryIO,
    tokenizer: Tokenizer,
    files: Sequence[Path],
    field: str | None,
    report: ReportProgress,
    encoding: str | None = None,
) -> tuple[int, float]:
    """Writes each document between end tokens. Returns the token count, and bytes per token."""
    dtype = _dtype(tokenizer)
    file.write(np.array([tokenizer.end], dtype).tobytes())
    tokens, ends, text_bytes = 0, 1, 0.0
    for done, ids, size in _encoded(files, tokenizer, field, encoding):
        file.write(ids.astype(dtype).tobytes())
        in_text = int(np.count_nonzero(ids != tokenizer.end))
        tokens, ends, text_bytes = tokens + in_text, ends + len(ids) - in_text, text_bytes + size
        report(done or None, f"{text_bytes / 1e6:,.0f} MB, {tokens:,} tokens")
    require(tokens, f"{name_files(files)}: there is no text; give a file with text in it")
    return tokens + ends, max(1, text_bytes) / tokens


def _encoded(
    files: Sequence[Path], tokenizer: Tokenizer, field: str | None, encoding: str | None
) -> Iterator[tuple[float, np.ndarray, float]]:
    """The share of the files done, some ids, and the bytes of text that those stand for."""
    numbered = groupby(enumerate(files), lambda one: is_token_file(one[1], field))
    for are_ids, some in numbered:
        if are_ids:
            for number, path in some:
                for ids, size in _with_sizes(read_ids(path, field, tokenizer), tokenizer):
                    yield number / len(files), ids, size
            continue
        for number, batch in _batches(some, field, encoding):
            flat: list[int] = []
            for piece, own in zip(batch, tokenizer.encode([p.text for p in batch]), strict=True):
                flat += [*own, tokenizer.end] if piece.ends_document else own
            size = sum(len(piece.text.encode()) for piece in batch)
            yield number / len(files), np.array(flat, np.int64), size


def _with_sizes(
    chunks: Iterable[np.ndarray], tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, float]]:
    """A file's first ids are decoded, and the rest are taken to have as many bytes each."""
    decoded, decoded_bytes, last = 0, 0, tokenizer.end
    for ids in chunks:
        text, last = ids[ids != tokenizer.end], ids[-1] if len(ids) else last
        if decoded >= MAX_DECODED:
            yield ids, len(text) * decoded_bytes / decoded
            continue
        size = len(tokenizer.decode(text.tolist()).encode())
        decoded, decoded_bytes = decoded + len(text), decoded_bytes + size
        yield ids, size
    if last != tokenizer.end:
        yield np.array([tokenizer.end]), 0


def whole_split(file: BinaryIO, tokenizer: Tokenizer, size: int, bytes_per_token: float) -> Split:
    """All that `write_tokens` wrote to a file."""
    file.flush()
    tokens = np.memmap(file, dtype=_dtype(tokenizer), mode="r")
    return Split(tokens, [[0, size]], tokenizer.end, bytes_per_token)


def name_files(files: Sequence[Path]) -> str:
    return f"{files[0]} and {len(files) - 1} more files" if len(files) > 1 else str(files[0])


def _checksum(folder: Path) -> str:
    return fingerprint([folder / TOKENS, folder / TOKENIZER])


def _dtype(tokenizer: Tokenizer) -> str:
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


def _hold_out(
    path: Path, size: int, tokenizer: Tokenizer
) -> tuple[list[list[int]], dict[str, Any]]:
    """Holds out the end of each of several equal parts, since the corpus may be sorted."""
    held = max(8, min(int(size * HELD_OUT_SHARE), MAX_HELD_OUT))
    parts = max(1, held * MAX_HELD_OUT_SPANS // MAX_HELD_OUT)
    edges = [size * part // parts for part in range(parts + 1)]
    valid = [[stop - held // parts - 1, stop] for stop in edges[1:]]
    train = [[start, span[0] + 1] for start, span in zip(edges, valid, strict=False)]
    tokens = np.memmap(path, dtype=_dtype(tokenizer), mode="r")
    ids = np.concatenate([tokens[start + 1 : stop] for start, stop in valid])
    ids = ids[ids != tokenizer.end]
    density = max(1, len(tokenizer.decode(ids.tolist()).encode())) / len(ids)
    return train, {"spans": valid, "bytes_per_token": density}
