"""The loop that continues a batch of prompts, token by token."""

import logging
import time
from collections.abc import Callable, Sequence
from itertools import islice

from loopfold.config.sampling import Sampling
from loopfold.config.schedule import Depth
from loopfold.decoding.drafts import Drafter
from loopfold.decoding.interface import BatchRow, CausalModel
from loopfold.decoding.native_decoder import NativeDecoder
from loopfold.decoding.sampling import Sampler
from loopfold.decoding.torch_decoder import TorchDecoder
from loopfold.errors import require
from loopfold.nn.module_tools import evaluating

log = logging.getLogger(__name__)

OnToken = Callable[[int, int], object]  # is given a row and its new token, and may end that row


def continue_rows(
    model: CausalModel,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    depth: Depth = None,
    on_token: OnToken | None = None,
    keeps_prompt: bool = False,
) -> list[list[int]]:
    """Returns what follows each prompt, with the token that ended it.

    A model reads no more than its context: the end of a longer prompt, and, whenever a row's
    cache is full, that row starts afresh from its last half context of tokens. With
    `keeps_prompt`, that is the whole prompt and half of the room after it.
    """
    require(all(prompts), "a prompt is empty; give at least one token in every row")
    context = model.config.context
    if too_long := sum(len(prompt) > context for prompt in prompts):
        log.warning(
            "%d of the prompts passed the model's context, so it read only the last %d tokens.",
            too_long,
            context,
        )
    rows = [BatchRow(number, list(prompt[-context:])) for number, prompt in enumerate(prompts)]
    for row in rows if keeps_prompt else ():
        row.kept = min(len(row.tokens), context - 1)
    with evaluating(model):
        generation = _Generation(model, rows, sampling, depth, on_token)
        while generation.rows:
            generation.step()
    return [row.new for row in rows]


def decoder_for(
    model: CausalModel, depth: Depth, rows: list[BatchRow], new: int
) -> NativeDecoder | TorchDecoder:
    """Returns the fastest decoder that can add `new` tokens to each row. Call it in eval mode."""
    return NativeDecoder.of(model, depth, new) or TorchDecoder.of(model, depth, rows, new)


def end_tokens(model: CausalModel, sampling: Sampling) -> set[int | None]:
    """Returns the ids that end a row."""
    return {model.config.end_token, *model.config.stop_tokens, *sampling.stop_tokens}


class _Generation:
    """The state of one call of `continue_rows`. Its `rows` are those that have not ended."""

    def __init__(
        self,
        model: CausalModel,
        rows: list[BatchRow],
        sampling: Sampling,
        depth: Depth,
        on_token: OnToken | None,
    ) -> None:
        self.context, self.most = model.config.context, sampling.max_new_tokens
        self.rows, self.on_token = rows if self.most else [], on_token
        self.ends, self.sampler = end_tokens(model, sampling), Sampler(sampling, len(rows))
        self.decoder, self.drafter = decoder_for(model, depth, rows, self.most), None
        if sampling.drafts and isinstance(self.decoder, NativeDecoder):
            self.drafter = Drafter(self.decoder.longest, self.most)

    def step(self) -> None:
        """Gives each row one token, and more for as long as its draft is right."""
        rows, began = self.rows, time.perf_counter()
        if self.drafter:
            self.drafter.propose(rows)
        tokens = iter(self.sampler(self.decoder.logits(rows), rows))
        if self.drafter:
            self.drafter.saw_step(rows, time.perf_counter() - began)
        self.rows = [
            row for row in rows if self._extend(row, [*islice(tokens, len(row.draft) + 1)])
        ]
        if self.rows and self._has_changed():
            assert isinstance(self.decoder, NativeDecoder)
            self.decoder, self.drafter = self.decoder.handed_over(self.rows), None

    def _extend(self, row: BatchRow, tokens: list[int]) -> bool:
        """Appends tokens up to the draft's first mistake. Returns whether the row goes on."""
        draft, row.draft = row.draft, []
        for place, token in enumerate(tokens):
            row.cached = len(row.tokens)
            row.tokens.append(token)
            row.new.append(token)
            is_stopped = self.on_token and self.on_token(row.number, token)
            if is_stopped or token in self.ends or len(row.new) == self.most:
                return False
            if self.drafter:
                self.drafter.saw_token(row, token)
            if place == len(draft) or token != draft[place] or self._has_changed():
                break
        if row.cached >= self.context:
            last = max(1, (self.context - row.kept) // 2)
            row.tokens, row.cached = row.tokens[: row.kept] + row.tokens[-last:], 0
        return True

    def _has_changed(self) -> bool:
        """Whether `on_token` has changed the model, so that the kernel no longer runs it."""
        if self.on_token is None or not isinstance(self.decoder, NativeDecoder):
            return False
        return not self.decoder.binding.holds()
