"""What a depth costs: the passes that tokens take, and the speed of decoding."""

import random
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from loopfold.config.schedule import Depth
from loopfold.nn.cache import Cache
from loopfold.nn.decoding.causal import CausalModel, evaluating
from loopfold.nn.decoding.generation import next_logits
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
            half, caches = max(1, len(text) // 2), [Cache(len(text)) for _ in depths]
            spent = [0.0] * len(depths)
            for step in [text[:half], *([token] for token in text[half:-1])]:
                shuffle(order)
                for at in order:
                    began = time.perf_counter()
                    next_logits(model, [step], caches[at], depths[at]).max(-1).indices.tolist()
                    spent[at] += time.perf_counter() - began
                tokens += 1
            seconds[number] = torch.tensor(spent)
            report((number + 1) / len(texts))
    shares = (seconds / seconds.sum(1, keepdim=True)).median(0).values
    return (tokens / (shares * seconds.sum())).tolist()
