"""The angles of rotary positions, on the whole of a head or on its first channels.

Positions that count within each number, so that digits of one place can match.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.attention import Heads
from loopfold.config.model import DigitPositions
from loopfold.kernels.operators import is_exporting
from loopfold.kernels.rowwise import Angles
from loopfold.nn.cache import Cache
from loopfold.nn.sequence import SequenceInfo


def angles_of(frame: SequenceInfo, config: Heads, dtype: torch.dtype) -> Angles | None:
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


def _angles(frame: SequenceInfo, config: Heads) -> Angles:
    positions = frame.positions
    angles = positions[..., None, None] * frequencies(config, positions.device)
    if is_exporting():  # most versions of ONNX Runtime have no cosine in float64
        return (angles + torch.pi / 2).sin(), angles.sin()
    return angles.cos(), angles.sin()


HELD = -1  # the cache keeps each row's count beside the states that the folds hold


class DigitEmbedding(nn.Embedding):
    """In training each row's places are shifted or shuffled, so that all of the table is learnt.

    A digit past the end of the table takes its last place.
    """

    def __init__(self, config: DigitPositions, width: int) -> None:
        super().__init__(config.places, width)
        self.config = config

    def of(self, ids: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
        """[batch, sequence, width], and zero for a token that is no digit."""
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        digit = real & torch.stack([ids == token for token in self.config.tokens]).any(0)
        if self.config.from_end:
            counts = _counts(digit.flip(1), real.flip(1), None).flip(1)
        else:
            counts = _counts(digit, real, cache)
        if self.training and self.config.most_offset:
            counts = counts + torch.randint_like(counts[:, :1], self.config.most_offset + 1)
        places = (counts - 1).clamp(0, self.num_embeddings - 1)
        if self.training and self.config.shuffled:
            order = torch.rand(len(ids), self.num_embeddings, device=ids.device).argsort(1)
            places = order.gather(1, places)
        return F.embedding(places, self.weight).where(digit[..., None], 0)


def _counts(digit: Tensor, real: Tensor, cache: Cache | None) -> Tensor:
    """The digits since the last real token that is none."""
    digits = digit.cumsum(1)
    if cache is not None and HELD in cache.held:
        digits = digits + cache.held[HELD][:, 0]
    counts = digits - digits.where(real & ~digit, 0).cummax(1).values
    if cache is not None:
        cache.held[HELD] = counts[:, -1:, None]
    return counts
