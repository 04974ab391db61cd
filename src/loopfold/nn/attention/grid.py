"""Attention on a grid: a cell reads its neighbours, and perhaps its row, column and box."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate, product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.attention import Grid, box_of
from loopfold.kernels.shifted import KEY, SKIPPED, ZEROS, Entries, shifted_attention
from loopfold.nn.attention.softmax import DenseAttention
from loopfold.nn.experts import Routes
from loopfold.nn.layers import InitScales
from loopfold.nn.sequence import BlockContext, EncoderSequenceInfo

FAVOURED = 6.0  # a head's initial bias for its own direction


@dataclass(kw_only=True)
class GridInfo(EncoderSequenceInfo):
    """Describes a batch of grids, each of which is written row by row."""

    columns: Tensor  # [batch or 1]
    shape: tuple[int, int]  # the most rows and the most columns
    entries: dict[Grid, Entries] = field(default_factory=dict)  # made once for all passes

    @classmethod
    def of(cls, info: EncoderSequenceInfo, columns: Tensor, shape: tuple[int, int]) -> "GridInfo":
        own = {one.name: getattr(info, one.name) for one in fields(info)}
        return cls(**own, columns=columns, shape=shape)

    def of_rows(self, rows: Tensor) -> "GridInfo":
        info = super().of_rows(rows)
        info.entries = {}
        return info


class GridAttention(DenseAttention):
    """Attends to a few cells for each head. Past the grid's edge, keys and values are zeros.

    Without a `GridInfo`, a sequence is a grid of one row.
    """

    config: Grid

    def __init__(self, width: int, config: Grid, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        near, offsets = self.heads - len(config.lines), len(config.offsets)
        favoured = torch.eye(offsets)[(torch.arange(near) + 1) % offsets]
        self.bias = nn.Parameter(FAVOURED * favoured.flatten())  # flat, since Muon is not for it

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        q, k, v = (
            x.transpose(1, 2) for x in self.heads_of(queries, keys, self.value(values), scope)
        )
        entries = self._entries(scope)
        bias = F.pad(self.bias, (entries.bounds[-1] - len(self.bias), 0))  # lines have none
        return self.output(shifted_attention(q, k, v, bias, entries).flatten(2)), {}

    def _entries(self, scope: BlockContext) -> Entries:
        info = scope.keys
        if not isinstance(info, GridInfo):
            return entries_of(self.config, info.size, info.count, info.count, (1, info.size))
        if self.config not in info.entries:
            sizes = info.size, info.count, info.columns, info.shape
            info.entries[self.config] = entries_of(self.config, *sizes)
        return info.entries[self.config]


def entries_of(
    config: Grid, size: int, cells: Tensor, columns: Tensor, shape: tuple[int, int]
) -> Entries:
    """Returns what the heads read, in grids with these cells and columns that are padded to `size`.

    The heads for lines come first. Each reads the other cells of its line, and one key of zeros in
    the place of the cell's own, so that it can also read nothing.
    """
    own = torch.arange(size, device=cells.device)
    cells, columns = cells[:, None, None], columns.clamp_min(1)[:, None, None]
    row, column = own // columns, own % columns

    def head(offsets: Sequence[tuple[int, ...]], tile: tuple[int, int] | None) -> list[Tensor]:
        down, right = cells.new_tensor(offsets)[..., None].unbind(1)
        shifts, to_row, to_column = down * columns + right, row + down, column + right
        inside = (to_column >= 0) & (to_column < columns) & (to_row >= 0) & (own + shifts < cells)
        reads = torch.where(inside, KEY, ZEROS)
        if tile:
            shares = (to_row // tile[0] == row // tile[0]) & (
                to_column // tile[1] == column // tile[1]
            )
            reads = reads.where(inside & shares, SKIPPED).where((down != 0) | (right != 0), ZEROS)
        return [shifts[..., 0].clamp(1 - size, size - 1).expand(reads.shape[:2]), reads]

    tiles = {"row": (1, shape[1]), "column": (shape[0], 1), "box": box_of(shape[1])}
    heads = [
        head(list(product(*(range(1 - side, side) for side in tiles[line]))), tiles[line])
        for line in config.lines
    ]
    heads += [head(config.offsets, None)] * (config.shape[0] - len(heads))
    shifts, reads = (torch.cat(parts, 1) for parts in zip(*heads, strict=True))
    return Entries(shifts, reads, (0, *accumulate(one.shape[1] for one, _ in heads)))
