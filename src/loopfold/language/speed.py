"""What a depth costs: the passes that tokens take, and the speed of decoding."""

import random
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from loopfold.config.schedule import Depth
from loopfold.nn.decoding.causal import CausalModel, evaluating
from loopfold.nn.decoding.generation import decoder_for
from loopfold.nn.decoding.rows import BatchRow
from loopfold.nn.decoding.sampling import likeliest
from loopfold.nn.stage import Trace


def mean_passes(model: CausalModel, ids: Tensor, depth: Depth) -> float:
    """The mean number of passes under `loops="auto"`, over all positions and looped stages."""
    trace = Trace()
    with evaluating(model):
        model.hidden(ids.to(model.head.weight.device), None, depth, None, trace)
    return float(torch.cat([passes.flatten() for passes in trace.exits.values()]).float().mean())


def decoding_speeds(
    model: CausalModel,
    texts: Sequence[Sequence[int]],
    depths: Sequence[Depth],
    report: Callable[[float], None],
) -> list[float]:
    """New tokens a second at each depth.

    Half of a text is the prompt. Its other half is fed token by token in place of the model's
    own choices, so that every depth decodes the same real text. The depths take turns on each
    token, in a changing order. Their shares of the time are medians over the texts, so that a
    pause of the machine does not distort them.
    """
    seconds, tokens = torch.zeros(len(texts), len(depths)), 0
    order, shuffle = list(range(len(depths))), random.Random(0).shuffle
    with evaluating(model):
        for number, text in enumerate(texts):
            row, spent = BatchRow(0, list(text[: max(1, len(text) // 2)])), [0.0] * len(depths)
            decoders = [decoder_for(model, depth, [row], len(text)) for depth in depths]
            for following in text[len(row.tokens) :] or [0]:
                shuffle(order)
                for at in order:
                    began = time.perf_counter()
                    likeliest(decoders[at].logits([row]))
                    spent[at] += time.perf_counter() - began
                row.cached, tokens = len(row.tokens), tokens + 1
                row.tokens.append(following)
            seconds[number] = torch.tensor(spent)
            report((number + 1) / len(texts))
    shares = (seconds / seconds.sum(1, keepdim=True)).median(0).values
    return (tokens / (shares * seconds.sum())).tolist()
