"""Turns files of text, conversations or token ids into one stream of tokens.

Ids may be in a field of Parquet or JSON Lines, in a .npy file, or in a little-endian .bin file,
which is bare, has llm.c's header or has Megatron's index.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, groupby, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from loopfold.data.sources import TOKEN_SUFFIXES, is_parquet
from loopfold.data.tables.names import find_column
from loopfold.data.tables.records import JSON_NAME, json_records
from loopfold.data.text.chats import AnswerMarks, Sample, samples_of, with_start
from loopfold.data.text.documents import DEFAULT_FIELDS, TURNS, TextPiece, read_pieces
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.progress import ReportProgress

LLM_C_HEADER, LLM_C_TYPES = 1024, {20240520: "<u2", 20240801: "<u4"}  # by its magic number
MEGATRON_MAGIC, MEGATRON_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SNIFFED = 1 << 21  # bytes

ID_FIELDS = ("input_ids", "token_ids", "tokens", "ids")
REAL, PLACES, LABELS = "attention_mask", "position_ids", "labels"
LEARNT = "completion_mask", "assistant_masks", "loss_mask"
UNLEARNT_LABEL = -100
CHUNK, ROWS_AT_ONCE = 1 << 20, 256

BATCH_CHARACTERS = 1 << 20
MAX_DECODED = 1 << 22  # tokens that are decoded to count their bytes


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


def dtype_for(tokenizer: Tokenizer) -> str:
    """Returns the narrowest dtype in which a store can hold the tokenizer's ids."""
    return "<u2" if tokenizer.size <= 1 << 16 else "<u4"


def name_files(files: Sequence[Path]) -> str:
    """Names one file or several in a message."""
    return f"{files[0]} and {len(files) - 1} more files" if len(files) > 1 else str(files[0])


def is_token_file(path: Path, field: str | None) -> bool:
    """Returns whether the file holds token ids, and not text."""
    return path.suffix.lower() in TOKEN_SUFFIXES or bool(_id_fields(path, field))


class _Encoded(NamedTuple):
    """A run of ids, with what the progress bar and the store need to know of it."""

    done: float  # the share of the files that is read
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


def _batches(
    files: Iterable[tuple[int, Path]], field: str | None, encoding: str | None
) -> Iterator[tuple[int, list[TextPiece]]]:
    """Yields a file's number with a batch that is large enough to keep the tokenizer busy."""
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
    """Yields a file's ids. The first are decoded, to estimate the bytes of text in the rest."""
    decoded, decoded_bytes, last = 0, 0, tokenizer.end
    for ids, learnt in _read_ids(path, field, tokenizer):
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


class _IdRows(NamedTuple):
    """Some rows of a file of token ids, joined into one array."""

    ids: np.ndarray
    ends: np.ndarray | None = None  # where each row ends among the ids
    learnt: np.ndarray | None = None  # if the file says which ids are
    is_masked: bool = False  # whether the file says where each row ends, by a mask or an index


def _read_ids(
    path: Path, field: str | None, tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yields ids with None for plain documents, or with a loss mask for one row that has one.

    Each row is a document, unless it has no mask and the first chunk has end tokens of its own.
    """
    seen, marks_its_ends, end = 0, None, tokenizer.end
    try:
        for ids, ends, learnt, is_masked in _rows(path, field, tokenizer.size):
            if len(beyond := np.flatnonzero((ids < 0) | (ids >= tokenizer.size))):
                raise LoopfoldError(
                    f"{path}: token {seen + beyond[0] + 1:,} has the id {ids[beyond[0]]}, but the "
                    f"tokenizer's ids go from 0 to {tokenizer.size - 1}; give the --tokenizer that "
                    "made the file"
                )
            seen, ids = seen + len(ids), ids.astype(np.int64)
            marks_its_ends = end in ids if marks_its_ends is None else marks_its_ends
            if ends is not None and learnt is not None:
                for own, marks in zip(np.split(ids, ends), np.split(learnt, ends), strict=True):
                    yield from [(own, marks)] if marks[1:].any() else []
                continue
            if ends is not None and (is_masked or not marks_its_ends):
                ends = np.unique(ends[ends > 0])
                ids = np.insert(ids, ends[ids[ends - 1] != end], end)
            yield ids, None
    except LoopfoldError:
        raise
    except (OSError, ValueError, EOFError, OverflowError, pyarrow.ArrowException) as error:
        raise LoopfoldError(f"cannot read token ids from {path}: {first_line(error)}") from None


def _rows(path: Path, field: str | None, vocabulary: int) -> Iterator[_IdRows]:
    if path.suffix.lower() not in TOKEN_SUFFIXES:
        names = _id_fields(path, field)
        yield from (_masked(batch, names, path) for batch in _record_batches(path, names))
        return
    is_raw = path.suffix.lower() == ".bin"
    ids, ends = (
        _read_raw(path, vocabulary) if is_raw else (np.lib.format.open_memmap(path, "r"), None)
    )
    require(
        ids.dtype.kind in "iu" and ids.ndim in (1, 2) and ids.size,
        f"{path} holds {ids.dtype} of shape {list(ids.shape)}, and token ids are whole numbers in "
        "one or two dimensions",
    )
    width = ids.shape[1] if ids.ndim == 2 else 1
    for first in range(0, len(ids), step := max(1, CHUNK // width)):
        part = ids[first : first + step]
        if ends is not None:
            low, high = ends.searchsorted([first, first + step], "right")
            yield _IdRows(part, ends[low:high] - first, is_masked=True)
        else:
            yield _IdRows(
                part.reshape(-1), width * np.arange(1, len(part) + 1) if width > 1 else None
            )


def _read_raw(path: Path, vocabulary: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the ids, and where each document ends among them if an index says."""
    if (index := path.with_suffix(".idx")).is_file():
        return _indexed(path, index)
    data = np.memmap(path, np.uint8, "r")
    require(len(data) % 2 == 0, f"{path} has an odd number of bytes, so it holds no token ids")
    magic, _, count = data[:12].view("<u4").tolist() if len(data) > LLM_C_HEADER else (0, 0, 0)
    if magic in LLM_C_TYPES:
        ids = data[LLM_C_HEADER:].view(LLM_C_TYPES[magic])
        require(len(ids) >= count, f"{path} is cut off: it has {len(ids):,} of {count:,} ids")
        return ids, None
    # Ids that are stored wider than they need show as zeros in their upper halves.
    for narrow, wide in ("<u4", "<u8"), ("<u2", "<u4"):
        fits = len(data) % np.dtype(wide).itemsize == 0
        if fits and not data[:SNIFFED].view(narrow)[1::2].any():
            return data.view(wide), None
    return data.view("<u4" if vocabulary > 1 << 16 else "<u2"), None


def _indexed(path: Path, index: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads by Megatron's index: sequences' lengths and offsets, then each document's first."""
    data, size = np.memmap(index, np.uint8, "r"), MEGATRON_HEADER.size
    magic, _, code, sequences, documents = MEGATRON_HEADER.unpack(bytes(data[:size]).ljust(size))
    require(
        magic == MEGATRON_MAGIC
        and code in MEGATRON_TYPES
        and len(data) >= size + 12 * sequences + 8 * documents,
        f"{index} is not a whole Megatron index of token ids; restore it, or move it away",
    )
    ends = np.append(0, np.frombuffer(data, "<i4", sequences, size).cumsum(dtype=np.int64))
    firsts = np.frombuffer(data, "<i8", documents, size + 12 * sequences)
    ids = np.memmap(path, MEGATRON_TYPES[code], "r")
    require(
        ends[-1] == len(ids) and ((firsts >= 0) & (firsts <= sequences)).all(),
        f"{index} describes {ends[-1]:,} ids, and {path} has {len(ids):,}; restore them",
    )
    return ids, ends[firsts]


def _record_batches(path: Path, names: list[str]) -> Iterator[Any]:
    if is_parquet(path):
        with pyarrow.parquet.ParquetFile(path) as table:
            is_flat = pyarrow.types.is_integer(table.schema_arrow.field(names[0]).type)
            yield from table.iter_batches(CHUNK if is_flat else ROWS_AT_ONCE, columns=names)
        return
    records = json_records(path)
    while some := list(islice(records, ROWS_AT_ONCE)):
        for place, record in some:
            for name in names:
                is_list = isinstance(record, dict) and isinstance(record.get(name), list)
                require(is_list, f"{path}, {place} has no list of {name!r}, as the first has")
            for name in {REAL, LABELS, *LEARNT}.difference(names):
                is_mask = _are_numbers(record.get(name))
                require(not is_mask, f"{path}, {place} has {name!r}, which the first lacks")
        yield pyarrow.record_batch({name: [one[name] for _, one in some] for name in names})


def _masked(batch: Any, names: list[str], path: Path) -> _IdRows:
    """Converts a batch of Arrow records to ids and a loss mask, without the padding."""
    batch = batch.filter(batch.column(names[0]).is_valid())
    if pyarrow.types.is_integer(batch.column(names[0]).type):
        return _IdRows(batch.column(names[0]).to_numpy())
    lengths, columns = pyarrow.compute.list_value_length(batch.column(names[0])), {}
    for name in names:
        values = batch.column(name).flatten()
        require(
            not values.null_count and (_is_number(values.type) or not len(values)),
            f"{path}: the column {name!r} has gaps among its ids, or values that are none",
        )
        require(
            pyarrow.compute.list_value_length(batch.column(name)).equals(lengths),
            f"{path}: a row's {name!r} is not as long as its {names[0]!r}; join each prompt and "
            "its answer in one row of ids",
        )
        columns[name] = values.cast(pyarrow.int64()).to_numpy()
    ids = columns[names[0]]
    real = columns[REAL] != 0 if REAL in columns else np.ones(len(ids), bool)
    masks = [columns[name] != 0 for name in LEARNT if name in columns]
    if LABELS in columns:
        masks.append(columns[LABELS] != UNLEARNT_LABEL)
        require(
            (columns[LABELS] == ids)[real & masks[-1]].all(),
            f"{path}: its labels are neither {UNLEARNT_LABEL} nor the ids at the same places; give "
            "them unshifted, or leave them out",
        )
    ends = np.append(0, real.cumsum())[lengths.to_numpy().cumsum()]
    if PLACES in columns:  # a row may be packed with several documents
        ends = np.union1d(ends, np.flatnonzero(columns[PLACES][real] == 0))
    learnt = np.all(masks, 0)[real] if masks else None
    is_all_learnt = learnt is None or bool(learnt.all())
    return _IdRows(
        ids[real], ends, None if is_all_learnt else learnt, PLACES in columns or not real.all()
    )


def _id_fields(path: Path, field: str | None) -> list[str]:
    """Returns the field of the ids and then those of their masks, or nothing for a file of text.

    If a file has both, its text is preferred, unless it says which ids are learnt.
    """
    types = _types(path)
    names = list(types)
    masks = [
        name for name in (REAL, PLACES, LABELS, *LEARNT) if _is_list(types.get(name), _is_number)
    ]
    wanted: Sequence[str] = (*DEFAULT_FIELDS, *TURNS, *ID_FIELDS)
    if field or set(masks) - {REAL, PLACES}:
        wanted = (field,) if field else (*ID_FIELDS, *wanted)
    if (at := find_column(names, wanted, path)) is None:
        return []
    kind = types[names[at]]
    if _is_list(kind, pyarrow.types.is_integer):
        return [names[at], *(name for name in masks if name != names[at])]
    is_flat = names[at] in ID_FIELDS and is_parquet(path) and pyarrow.types.is_integer(kind)
    return [names[at]] if is_flat else []


def _types(path: Path) -> dict[str, Any]:
    """Returns the type of each field. For a bad file it is empty, and `read_pieces` explains."""
    try:
        if is_parquet(path):
            return {one.name: one.type for one in pyarrow.parquet.read_schema(path)}
        if not JSON_NAME.search(path.name):
            return {}
        _, first = next(json_records(path), ("", None))
    except (OSError, pyarrow.ArrowException, LoopfoldError):
        return {}
    return {
        name: pyarrow.list_(pyarrow.scalar(value[0]).type)
        if _are_numbers(value)
        else pyarrow.string()
        for name, value in (first.items() if isinstance(first, dict) else ())
    }


def _are_numbers(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, int | float) and abs(first) < 1 << 63


def _is_list(kind: Any, has_type: Callable[[Any], bool]) -> bool:
    is_list = kind is not None and pyarrow.types.is_nested(kind) and hasattr(kind, "value_type")
    return is_list and has_type(kind.value_type)


def _is_number(kind: Any) -> bool:
    types = pyarrow.types
    return types.is_integer(kind) or types.is_boolean(kind) or types.is_floating(kind)
