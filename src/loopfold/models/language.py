"""The causal language model."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from loopfold.config.model import ModelConfig
from loopfold.config.records import MAX_SIZE
from loopfold.config.sampling import Sampling
from loopfold.config.schedule import Auto, Depth, LoopsOrAuto, depth_of, per_row
from loopfold.decoding import native_step
from loopfold.decoding.generation import OnToken, continue_rows
from loopfold.errors import require, require_range
from loopfold.kernels.cpu.memory import forget_copies
from loopfold.models.base import Model
from loopfold.models.inputs import TokenInput, checked_mask
from loopfold.models.int8 import require_floats
from loopfold.nn.cache import Cache
from loopfold.nn.layers import build_head, init_like_bert
from loopfold.nn.module_tools import Outline, first_change, outline
from loopfold.nn.sequence import sequence_info
from loopfold.nn.stage import Trace
from loopfold.nn.trunk import Trunk, TrunkOutput


class LanguageOutput(NamedTuple):
    logits: Tensor  # [batch, sequence, vocabulary]
    aux_loss: Tensor  # the balancing loss, weighted; zero without experts and in eval mode


class LanguageModel(Model):
    kind = "language"
    _built: Outline | None = None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        require(config.vocab_size, "a LanguageModel's config needs a vocab_size, and no prompt")
        require(config.encoder is None, "this config is an encoder's; give it to Encoder")
        self.config = config
        self.input = TokenInput(config)
        self.trunk = Trunk(config)
        self.head = build_head(
            self.input.embedding, config.width, config.tied_head, config.head_bias
        )
        for weight in self.head.parameters():
            nn.init.uniform_(weight, -(config.width**-0.5), config.width**-0.5)
        if config.init == "bert":
            init_like_bert(self)
        self._built, self._structure = outline(self), _structure(config)

    def is_as_built(self) -> bool:
        """Whether it computes just what its config says, so that a kernel may stand in for it."""
        is_ours = type(self) is LanguageModel
        is_same = is_ours and self._built and not first_change(self, self._built)
        return bool(is_same) and self._structure == _structure(self.trunk.config)

    def train(self, mode: bool = True) -> Self:
        if mode:
            require_floats(self, "train")
            forget_copies(self)
        return super().train(mode)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        loops: LoopsOrAuto | Tensor = None,
        cache: Cache | None = None,
        *,
        threshold: float | None = None,
        trace: Trace | None = None,
    ) -> LanguageOutput:
        """The mask marks the real tokens. With a cache it may also cover the earlier calls.

        A tensor of `loops` has a count for each row.
        """
        depth = depth_of(self.config, None if isinstance(loops, Tensor) else loops, threshold)
        if isinstance(loops, Tensor):
            depth = per_row(self.config, loops.tolist())
        hidden, aux_loss = self.hidden(input_ids, attention_mask, depth, cache, trace)
        return LanguageOutput(self.logits(hidden, cache), aux_loss)

    def hidden(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        loops: Depth = None,
        cache: Cache | None = None,
        trace: Trace | None = None,
        document_start: Tensor | None = None,
    ) -> TrunkOutput:
        """The forward pass without the head."""
        mask = checked_mask(ids, mask, may_be_longer=cache is not None)
        x = self.input(ids, mask, cache, document_start=document_start)
        require(
            document_start is None or (mask is None and cache is None),
            "document_start takes no mask and no cache",
        )
        if isinstance(loops, Auto) and cache is None:
            # The states that go on read the keys of those that have left, from a cache.
            cache = native_step.NativeCache(ids.shape[1] + 1)
        info = None if document_start is None else sequence_info(x, None, cache, document_start)
        return self.trunk(x, mask, loops=loops, cache=cache, trace=trace, info=info)

    def logits(self, states: Tensor, cache: Cache | None = None) -> Tensor:
        """The head's logits for any states."""
        return native_step.linear(self.head, states, cache)

    def new_cache(self, tokens: int = 0) -> Cache:
        """With room for this many tokens in each row, and for more when they come."""
        require_range("tokens", tokens, 0, MAX_SIZE)
        return native_step.NativeCache(tokens)

    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int = 50,
        temperature: float = 0.0,
        *,
        attention_mask: Tensor | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_tokens: tuple[int, ...] = (),
        loops: LoopsOrAuto = None,
        threshold: float | None = None,
        on_token: OnToken | None = None,
        drafts: bool = True,
    ) -> Tensor:
        """The prompts and their continuations. A row that ends early repeats its last token.

        `on_token(row, token)` sees each token as it is made, and ends that row by returning True.
        A setting that is None is taken from `config.generation`.
        """
        sampling = Sampling.of(
            self.config.generation,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop_tokens=stop_tokens,
            drafts=drafts,
        )
        mask = checked_mask(input_ids, attention_mask)
        prompts = [
            (ids if mask is None else ids[mask[row]]).tolist() for row, ids in enumerate(input_ids)
        ]
        depth = depth_of(self.config, loops, threshold)
        rows = continue_rows(self, prompts, sampling, depth, on_token)
        longest = max(map(len, rows))
        new = input_ids.new_tensor([row + row[-1:] * (longest - len(row)) for row in rows])
        return torch.cat([input_ids, new], 1)


def _structure(config: ModelConfig) -> object:
    """What the trunk's modules were built for, which is all but the loop counts."""
    return config.width, config.stages, [(shape.blocks, shape.stride) for shape in config.shapes]
