"""Rows as Parquet, and embeddings as .npy. Both are written as they come."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loopfold.files import atomic

ROWS_IN_GROUP = 4096


class ParquetRows:
    """The first row names the columns, and the first group of rows gives them their types."""

    def __init__(self, path: Path) -> None:
        self._path, self._names = path, list[str]()
        self._rows: list[list[Any]] = []
        self._writer: Any = None

    def append(self, cells: list[Any]) -> None:
        if not self._names:
            self._names = cells
            return
        self._rows.append(cells)
        if len(self._rows) == ROWS_IN_GROUP:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self._writer:
            self._writer.close()

    def _flush(self) -> None:
        import pyarrow.parquet  # slow to import

        columns, self._rows = list(zip(*self._rows, strict=True)), []
        if not columns:
            return
        if self._writer is None:
            schema = pyarrow.schema(zip(self._names, map(_type_of, columns), strict=True))
            self._writer = pyarrow.parquet.ParquetWriter(self._path, schema)
        arrays = [
            list(map(str, cells))
            if kind == pyarrow.string()
            else [None if isinstance(c, str) else c for c in cells]
            for cells, kind in zip(columns, self._writer.schema.types, strict=True)
        ]
        self._writer.write_table(pyarrow.table(arrays, schema=self._writer.schema))


def _type_of(cells: Iterable[Any]) -> Any:
    import pyarrow

    kinds = set(map(type, cells))
    if kinds == {list}:
        return pyarrow.list_(pyarrow.float32())
    if kinds <= {int, float}:
        return pyarrow.int64() if kinds == {int} else pyarrow.float64()
    return pyarrow.string()


def write_array(out: Path, vectors: Iterable[Any], count: int) -> None:
    """`count` vectors of float32, as one matrix."""
    from numpy.lib.format import write_array_header_1_0

    with atomic(out) as path, path.open("wb") as file:
        for number, vector in enumerate(vectors):
            if number == 0:
                header = {"descr": "<f4", "fortran_order": False, "shape": (count, len(vector))}
                write_array_header_1_0(file, header)
            file.write(vector.astype("<f4").tobytes())
