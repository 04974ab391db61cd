from itertools import product

import pytest
import torch

from loopfold.config.attention import Grid
from loopfold.kernels.shifted import _gathered, shifted_attention
from loopfold.nn.attention.grid import entries_of

CASES = {  # lines, each grid's rows and columns, and the size of a head
    "maze": ((), [(7, 5)], 8),
    "sudoku": (("row", "column", "box"), [(6, 6)], 20),
    "mixed": (("row", "column"), [(4, 3), (5, 6), (2, 2)], 3),
    "one cell": ((), [(1, 1)], 16),
}


def by_cell(config, grid, q, k, v, bias):
    """Attends one cell and one head at a time, straight from the grid's geometry."""
    (rows, columns), out = grid, torch.zeros_like(q)
    cells = list(product(range(rows), range(columns)))
    lines = {"row": lambda r, c: r, "column": lambda r, c: c, "box": lambda r, c: (r // 2, c // 3)}
    for (n, (r, c)), head in product(enumerate(cells), range(4)):
        if head < len(config.lines):
            line, own_bias = lines[config.lines[head]], 0
            read = [None if one == (r, c) else one for one in cells if line(*one) == line(r, c)]
        else:
            read = [(r + i, c + j) for i, j in config.offsets]
            own_bias = bias.view(-1, len(read))[head - len(config.lines)]
        zeros = torch.zeros(q.shape[2])
        keys, values = (
            torch.stack([x[cells.index(one), head] if one in cells else zeros for one in read])
            for x in (k, v)
        )
        out[n, head] = (keys @ q[n, head] / len(zeros) ** 0.5 + own_bias).softmax(0) @ values
    return out[: len(cells)]


@pytest.mark.parametrize(("lines", "grids", "size"), CASES.values(), ids=CASES)
def test_each_head_reads_its_cells_and_the_kernel_has_the_definitions_gradients(lines, grids, size):
    config = Grid(heads=4, head_size=size, lines=lines, diagonals=len(grids) > 1)
    rows, columns = torch.tensor(grids).unbind(1)
    cells, shape = rows * columns, (int(rows.max()), int(columns.max()))
    entries = entries_of(config, int(cells.max()), cells, columns, shape)
    qkv = [torch.randn(3, int(cells.max()), 4, size, requires_grad=True) for _ in range(3)]
    near = torch.randn((4 - len(lines)) * len(config.offsets), requires_grad=True)
    bias = torch.cat([torch.zeros(entries.bounds[-1] - len(near)), near])
    found, defined = shifted_attention(*qkv, bias, entries), _gathered(entries, *qkv, bias)
    torch.testing.assert_close(found, defined)
    grad = torch.randn_like(found)
    grads = (torch.autograd.grad(out, [*qkv, bias], grad) for out in (found, defined))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        for row, grid in enumerate(grids):
            wanted = by_cell(config, grid, *(x[row] for x in qkv), near)
            torch.testing.assert_close(found[row, : len(wanted)], wanted)
