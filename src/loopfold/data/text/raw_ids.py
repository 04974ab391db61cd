"""A .bin file of little-endian token ids: bare, with llm.c's header, or with Megatron's index."""

import struct
from pathlib import Path

import numpy as np

from loopfold.errors import require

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
