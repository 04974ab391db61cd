"""The angles of rotary positions, on the whole of a head or on its first channels."""

import torch

from loopfold.config.parts import Heads
from loopfold.kernels.rowwise import Angles
from loopfold.nn.frame import Frame


def angles_of(frame: Frame, config: Heads, dtype: torch.dtype) -> Angles | None:
    """They are made once for all visits of a call."""
    half, base = config.rotated_pairs, config.rotary_base
    if half == 0:
        return None
    known = {} if torch.compiler.is_compiling() else frame.angles  # so all visits are one graph
    if (half, base, dtype) not in known:
        positions = frame.positions
        precise = torch.float32 if positions.is_mps else torch.float64
        steps = torch.arange(half, device=positions.device, dtype=precise)
        angles = positions[..., None, None] * base ** (-steps / half)
        known[half, base, dtype] = angles.cos().to(dtype), angles.sin().to(dtype)
    return known[half, base, dtype]
