"""The angles of rotary positions, on the whole of a head or on its first channels."""

import torch
from torch import Tensor

from loopfold.config.attention import Heads
from loopfold.kernels.operators import is_exporting
from loopfold.kernels.rowwise import Angles
from loopfold.nn.frame import Frame


def angles_of(frame: Frame, config: Heads, dtype: torch.dtype) -> Angles | None:
    """They are made once for all visits of a call."""
    if config.rotated_pairs == 0:
        return None
    key = config.rotated_pairs, config.rotary_base, config.rotary_scaling
    if torch.compiler.is_compiling():  # it stores none, so that all visits are one graph
        cos, sin = frame.angles.get((*key, torch.float32)) or _angles(frame, config)
        return cos.to(dtype), sin.to(dtype)
    if (*key, dtype) not in frame.angles:
        cos, sin = _angles(frame, config)
        frame.angles[*key, dtype] = cos.to(dtype), sin.to(dtype)
    return frame.angles[*key, dtype]


def frequencies(config: Heads, device: torch.device) -> Tensor:
    """[pairs]: the angle by which each turns from one position to the next."""
    precise = torch.float32 if device.type == "mps" else torch.float64
    steps = torch.arange(config.rotated_pairs, device=device, dtype=precise)
    plain = config.rotary_base ** (-steps / config.rotated_pairs)
    if (scaling := config.rotary_scaling) is None:
        return plain
    turns = scaling.context * plain / (2 * torch.pi)
    kept = ((turns - scaling.low) / (scaling.high - scaling.low)).clamp(0, 1)
    return plain * (kept + (1 - kept) / scaling.factor)


def _angles(frame: Frame, config: Heads) -> Angles:
    positions = frame.positions
    angles = positions[..., None, None] * frequencies(config, positions.device)
    if is_exporting():  # most versions of ONNX Runtime have no cosine in float64
        return (angles + torch.pi / 2).sin(), angles.sin()
    return angles.cos(), angles.sin()
