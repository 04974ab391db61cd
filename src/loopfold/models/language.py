"""The causal language model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from loopfold.config.model import ModelConfig
from loopfold.config.sampling import Sampling
from loopfold.config.schedule import Loops
from loopfold.errors import require
from loopfold.inference.decoding import continue_rows
from loopfold.models.inputs import TokenInput, checked_mask
from loopfold.nn.cache import Cache
from loopfold.nn.layers import Linear
from loopfold.nn.stage import Trace
from loopfold.nn.trunk import Trunk, TrunkOutput


class LanguageOutput(NamedTuple):
    logits: Tensor  # [rows, tokens, vocabulary]
    aux_loss: Tensor  # the balancing loss, weighted; zero without experts and in eval mode


class LanguageModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        require(config.vocab_size, "a LanguageModel's config needs a vocab_size, not a prompt")
        require(config.encoder is None, "this config is an encoder's; give it to Encoder")
        self.config = config
        self.tokenizer_json: str | None = None  # travels with the model through load and save
        self.input = TokenInput(config)
        self.trunk = Trunk(config)
        self.head = Linear(config.width, config.vocab_size, config.head_bias)
        for weight in self.head.parameters():
            nn.init.uniform_(weight, -(config.width**-0.5), config.width**-0.5)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        loops: Loops = None,
        cache: Cache | None = None,
        *,
        trace: Trace | None = None,
    ) -> LanguageOutput:
        """The mask marks the real tokens. With a cache it may also cover the earlier calls."""
        hidden, aux_loss = self.hidden(input_ids, attention_mask, loops, cache, trace)
        return LanguageOutput(self.head(hidden), aux_loss)

    def hidden(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        loops: Loops = None,
        cache: Cache | None = None,
        trace: Trace | None = None,
    ) -> TrunkOutput:
        """The forward pass short of the head."""
        mask = checked_mask(ids, mask, may_be_longer=cache is not None)
        return self.trunk(self.input(ids, mask, cache), mask, loops, cache, trace)

    def new_cache(self) -> Cache:
        return Cache()

    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int = 50,
        temperature: float = 0.0,
        *,
        attention_mask: Tensor | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        loops: Loops = None,
    ) -> Tensor:
        """The prompts and their continuations. A row that ends early repeats the end token."""
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        mask = checked_mask(input_ids, attention_mask)
        if mask is None:
            mask = torch.ones_like(input_ids, dtype=torch.bool)
        return continue_rows(self, input_ids, mask, sampling, loops)
