"""The loss of a causal model on text."""

import logging
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Depth
from loopfold.data.text.windows import TextWindows, inputs_of, openings_of, targets_of
from loopfold.decoding.interface import CausalModel
from loopfold.errors import require
from loopfold.kernels.rowwise import IGNORED, cross_entropy
from loopfold.nn.module_tools import evaluating

log = logging.getLogger(__name__)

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


def document_starts(config: ModelConfig, ids: Tensor, opens: Tensor | None = None) -> Tensor | None:
    """For each token, the place of the one that opens its document, or else 0."""
    marks = [ids == end for end in config.document_openers] + ([] if opens is None else [opens])
    if not marks:
        return None
    places = torch.arange(ids.shape[1], device=ids.device)
    return places.where(torch.stack(marks).any(0), 0).cummax(1).values


def model_inputs(
    config: ModelConfig, windows: Tensor, has_edges: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the ids that a model reads in these windows, and its `document_start`."""
    opens = openings_of(windows) if has_edges else None
    return inputs_of(windows, config.start_token), document_starts(
        config, inputs_of(windows), opens
    )


def report_left_out(windows: Iterable[TextWindows], context: int) -> int:
    if count := sum(own.left_out for own in windows):
        log.info("Conversations left out, since they pass %d tokens: %d.", context, count)
    return count


def score(
    model: CausalModel, batches: Iterable[Tensor], end: int, loops: Depth
) -> tuple[float, int]:
    """Nats and tokens over batches of windows. The end-of-text token `end` is not scored."""
    nats, tokens = 0.0, 0
    with evaluating(model):
        for windows in batches:
            windows = _without_padding(windows, end)
            has_edges = bool(openings_of(windows)[:, 1:].any())
            windows = windows.to(model.head.weight.device)
            inputs, document_start = model_inputs(model.config, windows, has_edges)
            targets = targets_of(windows, IGNORED)
            targets = targets.masked_fill(targets == end, IGNORED)
            hidden = model.hidden(inputs, None, loops, document_start=document_start).hidden
            nats += float(summed_loss(model, hidden, targets))
            tokens += int((targets != IGNORED).sum())
    return nats, tokens


def _without_padding(windows: Tensor, end: int) -> Tensor:
    """In a long context, the padding of the last window may cost more than all of the text."""
    is_scored = (targets_of(windows, end) != end).any(0)
    return windows[:, : int((is_scored * torch.arange(len(is_scored))).max()) + 2]


def text_metrics(nats: float, tokens: int, text_bytes: float) -> dict[str, float]:
    require(tokens, "the held-out text has no token to score; give other text")
    return {
        "bits_per_byte": nats / math.log(2) / text_bytes,
        "perplexity": math.exp(min(nats / tokens, 700)),
        "loss": nats / tokens,
    }
