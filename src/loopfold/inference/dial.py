"""What a depth costs: the passes that states take, and the speed of decoding."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from loopfold.config.schedule import Depth
from loopfold.inference.causal import CausalModel, evaluating
from loopfold.inference.decoding import next_logits
from loopfold.nn.cache import Cache
from loopfold.nn.stage import Trace


def mean_passes(model: CausalModel, ids: Tensor, depth: Depth) -> float:
    """Under loops auto, over the states of all looped stages."""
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
    """New tokens a second at each depth, as a median over the texts.

    Half of a text is the prompt. Its other half is fed token by token in place of the model's
    own choices, so that every depth decodes the same real text. The depths take turns.
    """
    speeds: list[list[float]] = [[] for _ in depths]
    with evaluating(model):
        for done, text in enumerate([texts[0], *texts]):  # the first turn warms up
            half = max(1, len(text) // 2)
            steps = [text[:half], *([token] for token in text[half:-1])]
            for own, depth in zip(speeds, depths, strict=True):
                began, cache = time.perf_counter(), Cache(len(text))
                for tokens in steps:
                    next_logits(model, [tokens], cache, depth).max(-1).indices.tolist()
                own.append(len(steps) / (time.perf_counter() - began))
            report((done + 1) / (len(texts) + 1))
    return [statistics.median(own[1:]) for own in speeds]
