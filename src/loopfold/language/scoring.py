"""The loss of a causal model on text."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Depth
from loopfold.data.text.windows import inputs_of
from loopfold.errors import require
from loopfold.kernels.rowwise import IGNORED, cross_entropy
from loopfold.nn.decoding.causal import CausalModel, evaluating

LOGITS_AT_ONCE = 1 << 21  # few enough to stay in the processor's cache


def states_at_once(model: CausalModel, states: Tensor) -> int:
    """How many hidden states [tokens, width] to put through the head at a time."""
    if states.is_cpu:
        return max(512, LOGITS_AT_ONCE // model.config.vocab_size)
    return max(2048, len(states) // 8)


def summed_loss(model: CausalModel, hidden: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy, in nats, of `targets` [batch, sequence] under the model's head."""
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    if torch.compiler.is_compiling():  # compiled, it needs no float32 copy of the logits
        return cross_entropy(model.head(hidden), targets)
    size = states_at_once(model, hidden)
    losses = [
        cross_entropy(model.head(states), wanted)
        for states, wanted in zip(hidden.split(size), targets.split(size), strict=True)
    ]
    return torch.stack(losses).sum()


def document_starts(config: ModelConfig, ids: Tensor) -> Tensor | None:
    """For each token, the place of the end token that opens its document, or else 0."""
    if not config.document_openers:
        return None
    is_end = torch.stack([ids == end for end in config.document_openers]).any(0)
    places = torch.arange(ids.shape[1], device=ids.device)
    return places.where(is_end, 0).cummax(1).values


def score(
    model: CausalModel, batches: Iterable[Tensor], end: int, loops: Depth
) -> tuple[float, int]:
    """Nats and tokens over batches of windows. The end-of-text token `end` is not scored."""
    nats, tokens = 0.0, 0
    with evaluating(model):
        for windows in batches:
            windows = windows.to(model.head.weight.device)
            inputs, targets = inputs_of(windows), windows[:, 1:]
            targets = targets.masked_fill((targets == end) | (targets < 0), IGNORED)
            begins = document_starts(model.config, inputs)
            hidden = model.hidden(inputs, None, loops, begins=begins).hidden
            nats += float(summed_loss(model, hidden, targets))
            tokens += int((targets != IGNORED).sum())
    return nats, tokens


def text_metrics(nats: float, tokens: int, text_bytes: float) -> dict[str, float]:
    require(tokens, "the held-out text has no token to score; give other text")
    return {
        "bits_per_byte": nats / math.log(2) / text_bytes,
        "perplexity": math.exp(min(nats / tokens, 700)),
        "loss": nats / tokens,
    }
