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
from loopfold.nn.module_tools import first_change, outline
from loopfold.nn.sequence import sequence_info
from loopfold.nn.stage import Trace
from loopfold.nn.trunk import Trunk, TrunkOutput


class LanguageOutput(NamedTuple):
    """The result of `LanguageModel.forward`."""

    logits: Tensor  # [batch, sequence, vocabulary]
    aux_loss: Tensor  # the weighted balancing loss, and your own parts' losses; zero in eval mode


class LanguageModel(Model):
    """A causal language model, built from a `ModelConfig` with a `vocab_size`.

    Call it on ids for their logits, or continue them with `generate`. Add `aux_loss` to your own
    loss if the layout has experts, or a part that adds a loss.
    """

    kind = "language"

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
        is_same = type(self) is LanguageModel and not first_change(self, self._built)
        return is_same and self._structure == _structure(self.trunk.config)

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
        """Returns the `logits` [batch, sequence, vocabulary] and the experts' `aux_loss`.

        Args:
            input_ids: [batch, sequence].
            attention_mask: 1 for real tokens and 0 for padding. It may cover cached tokens too.
            loops: one count, one for each looped stage, or a tensor with one for each row. In
                eval mode, "auto" lets each token leave its loop early. The default is the layout's.
            cache: from `new_cache`. It holds the earlier tokens, and is advanced in place.
            threshold: for "auto". With a higher one, tokens leave sooner.
            trace: collects the states after each visit and each pass.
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
        """Runs the model without its head.

        `document_start` [batch, sequence] is the position at which each token's document begins. No
        token then reads any before that.
        """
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
        """Applies the head to states [..., width]."""
        return native_step.linear(self.head, states, cache)

    def new_cache(self, tokens: int = 0) -> Cache:
        """Returns an empty KV cache with room for `tokens` in each row, which grows as needed."""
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
        """Returns `input_ids` [batch, sequence] with a continuation after each row.

        A row that ends early repeats its last token. Where `top_k`, `top_p` or
        `repetition_penalty` is None, it is taken from `config.generation`.

        Args:
            max_new_tokens: the most tokens to add to a row.
            temperature: 0 picks the likeliest token, and more than 0 samples.
            attention_mask: 1 for real tokens and 0 for padding.
            top_k: samples among only this many of the likeliest tokens.
            top_p: samples among the fewest tokens that have this much probability together.
            repetition_penalty: above 1, it lowers the logits of the tokens that a row has.
            seed: fixes the samples.
            stop_tokens: ids that end a row, beside the config's own.
            loops: as in `forward`, but not a tensor. `threshold` is as there too.
            on_token: is called with a row's index and each new token. True ends that row.
            drafts: allows speculative decoding on a CPU, which never changes the text.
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
    """Returns what the trunk's modules were built for, which is all but the loop counts."""
    return config.width, config.stages, [(shape.blocks, shape.stride) for shape in config.shapes]
