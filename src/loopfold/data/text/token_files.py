"""Token ids that exist already: in a .bin or .npy file, or in a Parquet column."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet

from loopfold.data.files.names import find_column
from loopfold.data.files.sources import TOKEN_SUFFIXES, is_parquet
from loopfold.data.text.documents import DEFAULT_FIELDS
from loopfold.data.text.tokenizer import Tokenizer
from loopfold.errors import LoopfoldError, first_line, require

ID_FIELDS = ("input_ids", "token_ids", "tokens", "ids")
CHUNK = 1 << 20  # ids
LLM_C_MAGIC, LLM_C_HEADER = 20240520, 1024  # llm.c's and modded-nanogpt's files begin so

Rows = tuple[np.ndarray, np.ndarray | None]  # ids, and where each row ends among them


def is_token_file(path: Path, field: str | None) -> bool:
    if path.suffix.lower() in TOKEN_SUFFIXES:
        return True
    return is_parquet(path) and _id_column(path, field) is not None


def read_ids(path: Path, field: str | None, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """In chunks. Each row is a document, unless the first chunk has end tokens of its own."""
    seen, marks_its_ends = 0, None
    try:
        for ids, row_ends in _rows(path, field, tokenizer.size):
            if len(beyond := np.flatnonzero((ids < 0) | (ids >= tokenizer.size))):
                raise LoopfoldError(
                    f"{path}: token {seen + beyond[0] + 1:,} has the id {ids[beyond[0]]}, but the "
                    f"tokenizer's ids go from 0 to {tokenizer.size - 1}; give the --tokenizer that "
                    "made the file"
                )
            seen, ids = seen + len(ids), ids.astype(np.int64)
            marks_its_ends = tokenizer.end in ids if marks_its_ends is None else marks_its_ends
            if row_ends is not None and not marks_its_ends:
                ids = np.insert(ids, np.unique(row_ends), tokenizer.end)
            yield ids
    except LoopfoldError:
        raise
    except (OSError, ValueError, EOFError, pyarrow.ArrowException) as error:
        raise LoopfoldError(f"cannot read token ids from {path}: {first_line(error)}") from None


def _rows(path: Path, field: str | None, vocabulary: int) -> Iterator[Rows]:
    if path.suffix.lower() not in TOKEN_SUFFIXES:
        yield from _parquet_rows(path, field)
        return
    is_raw = path.suffix.lower() == ".bin"
    ids = _raw(path, vocabulary) if is_raw else np.lib.format.open_memmap(path, "r")
    require(
        ids.dtype.kind in "iu" and ids.ndim in (1, 2) and ids.size,
        f"{path} holds {ids.dtype} of shape {list(ids.shape)}, and token ids are whole numbers in "
        "one or two dimensions",
    )
    width = ids.shape[1] if ids.ndim == 2 else 1
    for first in range(0, len(ids), step := max(1, CHUNK // width)):
        part = ids[first : first + step]
        yield part.reshape(-1), width * np.arange(1, len(part) + 1) if width > 1 else None


def _raw(path: Path, vocabulary: int) -> np.ndarray:
    """Little-endian. Ids of 32 bits that would fit in 16 show as a zero in every second place."""
    size = path.stat().st_size
    require(size % 2 == 0, f"{path} has an odd number of bytes, so it holds no token ids")
    halves = np.memmap(path, "<u2", "r")
    if size > LLM_C_HEADER and halves[:2].view("<u4")[0] == LLM_C_MAGIC:
        return halves[LLM_C_HEADER // 2 :]
    is_wide = vocabulary > 1 << 16 or (size % 4 == 0 and not halves[1:CHUNK:2].any())
    return halves.view("<u4") if is_wide else halves


def _parquet_rows(path: Path, field: str | None) -> Iterator[Rows]:
    name = _id_column(path, field)
    with pyarrow.parquet.ParquetFile(path) as table:
        is_flat = pyarrow.types.is_integer(table.schema_arrow.field(name).type)
        for batch in table.iter_batches(CHUNK if is_flat else 256, columns=[name]):
            rows = batch.column(0).drop_null()
            ids = rows if is_flat else rows.flatten()
            require(not ids.null_count, f"{path}: the column {name!r} has gaps among its ids")
            lengths = None if is_flat else pyarrow.compute.list_value_length(rows).to_numpy()
            yield ids.to_numpy(), None if lengths is None else lengths.cumsum()


def _id_column(path: Path, field: str | None) -> str | None:
    """Text goes first, if a file has both."""
    try:
        schema = pyarrow.parquet.read_schema(path)
    except (OSError, pyarrow.ArrowException):
        return None  # the reader of text says what is wrong
    at = find_column(schema.names, (field,) if field else DEFAULT_FIELDS, path)
    if at is None and not field:
        at = find_column(schema.names, ID_FIELDS, path)
    if at is None:
        return None
    kind = schema.types[at]
    is_list = pyarrow.types.is_nested(kind) and hasattr(kind, "value_type")
    is_ids = (is_list or schema.names[at] in ID_FIELDS) and pyarrow.types.is_integer(
        kind.value_type if is_list else kind
    )
    return schema.names[at] if is_ids else None
