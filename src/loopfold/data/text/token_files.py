"""Token ids that exist already: in a .bin or .npy file, or in a field of Parquet or JSON Lines.

A .bin file of little-endian token ids: bare, with llm.c's header, or with Megatron's index.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from loopfold.data.sources import TOKEN_SUFFIXES, is_parquet, open_text
from loopfold.data.tables.names import find_column
from loopfold.data.tables.records import JSON_NAME, json_records
from loopfold.data.text.conversations import TURNS
from loopfold.data.text.documents import DEFAULT_FIELDS
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, first_line, require

LLM_C_HEADER, LLM_C_TYPES = 1024, {20240520: "<u2", 20240801: "<u4"}  # by its magic number
MEGATRON_MAGIC, MEGATRON_HEADER = b"MMIDIDX\0\0", struct.Struct("<9sQBQQ")
MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
SNIFFED = 1 << 21  # bytes


def read_raw(path: Path, vocabulary: int) -> tuple[np.ndarray, np.ndarray | None]:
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
    """The index has each sequence's length and offset, and then each document's first sequence."""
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


ID_FIELDS = ("input_ids", "token_ids", "tokens", "ids")
REAL, PLACES, LABELS = "attention_mask", "position_ids", "labels"
LEARNT = "completion_mask", "assistant_masks", "loss_mask"
UNLEARNT_LABEL = -100
CHUNK, ROWS_AT_ONCE = 1 << 20, 256


class IdRows(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray | None = None  # where each row ends among the ids
    learnt: np.ndarray | None = None  # if the file says which ids are
    is_masked: bool = False  # whether the file says where each row ends, by a mask or an index


def is_token_file(path: Path, field: str | None) -> bool:
    return path.suffix.lower() in TOKEN_SUFFIXES or bool(_id_fields(path, field))


def read_ids(
    path: Path, field: str | None, tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yields chunks of documents with None, and single rows with which of their ids are learnt.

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


def _rows(path: Path, field: str | None, vocabulary: int) -> Iterator[IdRows]:
    if path.suffix.lower() not in TOKEN_SUFFIXES:
        names = _id_fields(path, field)
        yield from (_masked(batch, names, path) for batch in _batches(path, names))
        return
    is_raw = path.suffix.lower() == ".bin"
    ids, ends = (
        read_raw(path, vocabulary) if is_raw else (np.lib.format.open_memmap(path, "r"), None)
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
            yield IdRows(part, ends[low:high] - first, is_masked=True)
        else:
            yield IdRows(
                part.reshape(-1), width * np.arange(1, len(part) + 1) if width > 1 else None
            )


def _batches(path: Path, names: list[str]) -> Iterator[Any]:
    if is_parquet(path):
        with pyarrow.parquet.ParquetFile(path) as table:
            is_flat = pyarrow.types.is_integer(table.schema_arrow.field(names[0]).type)
            yield from table.iter_batches(CHUNK if is_flat else ROWS_AT_ONCE, columns=names)
        return
    with open_text(path) as file:
        records = json_records(file, "", path)
        while some := list(islice(records, ROWS_AT_ONCE)):
            for place, record in some:
                for name in names:
                    is_list = isinstance(record, dict) and isinstance(record.get(name), list)
                    require(is_list, f"{path}, {place} has no list of {name!r}, as the first has")
                for name in {REAL, LABELS, *LEARNT}.difference(names):
                    is_mask = _are_numbers(record.get(name))
                    require(not is_mask, f"{path}, {place} has {name!r}, which the first lacks")
            yield pyarrow.record_batch({name: [one[name] for _, one in some] for name in names})


def _masked(batch: Any, names: list[str], path: Path) -> IdRows:
    """Leaves out the padding."""
    batch = batch.filter(batch.column(names[0]).is_valid())
    if pyarrow.types.is_integer(batch.column(names[0]).type):
        return IdRows(batch.column(names[0]).to_numpy())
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
    return IdRows(
        ids[real], ends, None if is_all_learnt else learnt, PLACES in columns or not real.all()
    )


def _id_fields(path: Path, field: str | None) -> list[str]:
    """Returns that of the ids, and then those of their masks, or nothing for a file of text.

    Text goes first if a file has both, unless the file says which ids are learnt.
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
    """Those of a file's fields. If they cannot be told, the reader of text says what is wrong."""
    try:
        if is_parquet(path):
            return {one.name: one.type for one in pyarrow.parquet.read_schema(path)}
        if not JSON_NAME.search(path.name):
            return {}
        with open_text(path) as file:
            _, first = next(json_records(file, "", path), ("", None))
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
