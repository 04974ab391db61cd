"""The angles of rotary positions, on the whole of a head or on its first channels."""

import torch

from loopfold.config.attention import Heads
from loopfold.kernels.rowwise import Angles
from loopfold.nn.frame import Frame


def angles_of(frame: Frame, config: Heads, dtype: torch.dtype) -> Angles | None:
    """They are made once for all visits of a call."""
    half, base = config.rotated_pairs, config.rotary_base
    if half == 0:
        return None
    if torch.compiler.is_compiling():  # it stores none, so that all visits are one graph
        cos, sin = frame.angles.get((half, base, torch.float32)) or _angles(frame, half, base)
        return cos.to(dtype), sin.to(dtype)
    if (half, base, dtype) not in frame.angles:
        cos, sin = _angles(frame, half, base)
        frame.angles[half, base, dtype] = cos.to(dtype), sin.to(dtype)
    return frame.angles[half, base, dtype]


def _angles(frame: Frame, half: int, base: float) -> Angles:
    positions = frame.positions
    precise = torch.float32 if positions.is_mps else torch.float64
    steps = torch.arange(half, device=positions.device, dtype=precise)
    angles = positions[..., None, None] * base ** (-steps / half)
    if torch.compiler.is_exporting():  # most versions of ONNX Runtime have no cosine in float64
        return (angles + torch.pi / 2).sin(), angles.sin()
    return angles.cos(), angles.sin()
