"""A short gated convolution, which takes attention's place where only neighbours matter."""

import torch
from torch import Tensor, nn

from loopfold.config.attention import Convolution
from loopfold.kernels.rowwise import convolve
from loopfold.nn.experts import Routes
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.sequence import BlockContext, take


class GatedConvolution(nn.Module):
    """A causal depthwise convolution, gated by a linear map of each state."""

    def __init__(self, width: int, config: Convolution, scales: InitScales) -> None:
        super().__init__()
        # The first tap weighs the newest state.
        self.taps = nn.Parameter(torch.randn(config.span, width) * config.span**-0.5)
        self.gate = Linear(width, width, False, scales.inner)
        self.output = Linear(width, width, False, scales.output)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, scope: BlockContext
    ) -> tuple[Tensor, dict[str, Routes]]:
        """Mixes the sequence, with the interface of every part in attention's place.

        The inputs are states, [batch, sequence, width], which the part projects itself. With a
        cache they hold only the new positions, and `scope.slot.extend` stores what the part keeps
        of them and returns all that it has kept. It returns what is added to the state, and the
        routes of its routers, if it has any.
        """
        info, kept = scope.keys, values[:, None]
        if scope.slot is None and info.begins is None:
            return self.output(self.gate(queries) * convolve(values, self.taps)), {}
        if scope.slot is not None:
            # All values are kept, as attention's are, so that a state may leave a loop early.
            (kept,) = scope.slot.extend([kept], info.index, info.past + info.size)
        earlier = info.index[..., None] - torch.arange(len(self.taps), device=values.device)
        windows = take(kept[:, 0], earlier.flatten(1)).unflatten(1, earlier.shape[1:])
        unseen = earlier * info.stride < (0 if info.begins is None else info.begins[..., None])
        mixed = (windows.masked_fill(unseen[..., None], 0) * self.taps).sum(2)
        return self.output(self.gate(queries) * mixed), {}
