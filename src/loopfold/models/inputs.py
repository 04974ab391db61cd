"""The input map for tokens."""

import torch
from torch import Tensor, nn

from loopfold.config.model import ModelConfig
from loopfold.errors import require
from loopfold.nn.cache import Cache
from loopfold.nn.frame import take
from loopfold.nn.layers import Positions
from loopfold.nn.trunk import token_frame


class TokenInput(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.scale = config.embed_scale
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embedding.weight, std=config.width**-0.5)
        self.positions = None
        if config.learned_positions:
            self.positions = Positions(config.context, config.width)

    def forward(self, ids: Tensor, mask: Tensor | None, cache: Cache | None) -> Tensor:
        if mask is not None:
            ids = ids.masked_fill(~mask, 0)  # any id may stand under padding
        if ids.is_cpu and not torch.compiler.is_compiling():  # a GPU would have to be waited for
            low, high = ids.aminmax()
            size = self.embedding.num_embeddings
            require(low >= 0 and high < size, f"token ids must lie between 0 and {size - 1}")
        x = self.embedding(ids) * self.scale
        if self.positions is None:
            return x
        positions = self.positions.of(token_frame(x, mask, cache))  # for the real tokens in turn
        return x + (positions if mask is None else take(positions, mask.cumsum(1) - 1))
