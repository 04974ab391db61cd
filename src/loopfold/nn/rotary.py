"""Rotary positions, on the whole of a head or on its first channels."""

import torch
from torch import Tensor

from loopfold.config.parts import Heads
from loopfold.nn.frame import Frame


def rotate(x: Tensor, frame: Frame, config: Heads) -> Tensor:
    """Turns channels j and j + r/2 of x [rows, states, heads, size] as a pair, for j < r/2."""
    half = config.rotated_pairs
    if half == 0:
        return x
    cos, sin = (table.to(x.dtype) for table in _angles(frame, half, config.rotary_base))
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def _angles(frame: Frame, half: int, base: float) -> tuple[Tensor, Tensor]:
    """Cosines and sines, [rows or 1, states, 1, half], made once for all visits of a call."""
    known = {} if torch.compiler.is_compiling() else frame.angles  # so all visits are one graph
    if (half, base) not in known:
        positions = frame.positions
        precise = torch.float32 if positions.is_mps else torch.float64
        steps = torch.arange(half, device=positions.device, dtype=precise)
        angles = positions[..., None, None] * base ** (-steps / half)
        known[half, base] = angles.cos(), angles.sin()
    return known[half, base]
