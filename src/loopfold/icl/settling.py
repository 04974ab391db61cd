"""The rule of `loops="auto"`: a prediction is final once two passes in a row barely move it."""

from collections.abc import Callable

import torch
from torch import Tensor

TOLERANCE = 0.005  # of y's scale
CALM_PASSES, MOST_PASSES = 2, 100


class Settling:
    """Watches one forward call. No answer depends on the others, which may need more passes."""

    def __init__(self, readout: Callable[[Tensor], Tensor], scale: float, ys: Tensor) -> None:
        self.readout, self.tolerance = readout, TOLERANCE * scale
        self.predictions = torch.full_like(ys, torch.inf)
        self.passes = self._calm = torch.zeros_like(ys)

    def __call__(self, state: Tensor) -> bool:
        predictions, moving = self.readout(state), self._calm < CALM_PASSES
        calm = (predictions - self.predictions).abs() <= self.tolerance
        self._calm = torch.where(moving, (self._calm + 1) * calm, self._calm)
        self.predictions = torch.where(moving, predictions, self.predictions)
        self.passes = self.passes + moving
        return bool((self._calm >= CALM_PASSES).all())
