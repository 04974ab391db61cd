"""How likely continuations are. A context that several of them share is read once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from loopfold.config.schedule import Depth
from loopfold.data.batching import Limits, by_length, padded
from loopfold.decoding.interface import CausalModel
from loopfold.decoding.torch_decoder import prefill
from loopfold.kernels.gpu.graphs import to_device
from loopfold.language.scoring import states_at_once
from loopfold.nn.cache import Cache
from loopfold.nn.module_tools import evaluating
from loopfold.progress import ReportProgress

Pair = tuple[list[int], list[int]]  # a context of at least one token, and its continuation


class _Request(NamedTuple):
    pair: int
    inputs: list[int]  # the tokens after the cached context
    targets: list[int]  # what the last len(targets) inputs should predict


def log_likelihoods(
    model: CausalModel, pairs: Sequence[Pair], depth: Depth, report: ReportProgress
) -> list[tuple[float, bool]]:
    """For each pair, the continuation's log-probability, and whether greedy decoding gives it."""
    sums, greedy = [0.0] * len(pairs), [True] * len(pairs)
    groups = _by_context(pairs, model.config.context)
    total, done = sum(map(len, groups.values())), 0
    with evaluating(model):
        for requests, cache in _batches(model, groups, depth):
            scores = _score(model, requests, cache, depth)
            for request, (score, best) in zip(requests, scores, strict=True):
                sums[request.pair] += score
                greedy[request.pair] &= best
            done += len(requests)
            report(done / total, "")
    return list(zip(sums, greedy, strict=True))


def _by_context(pairs: Sequence[Pair], limit: int) -> dict[tuple[int, ...], list[_Request]]:
    """Groups requests by their shared context. Those that share none have the key ().

    A context that is too long for `limit` loses its beginning.
    """
    groups = defaultdict(list)
    for number, (context, continuation) in enumerate(pairs):
        size = limit if len(continuation) <= limit else max(1, limit // 2)
        for first in range(0, len(continuation), size):
            targets = continuation[first : first + size]
            *shared, last = (context + continuation[:first])[-(limit + 1 - len(targets)) :]
            groups[tuple(shared)].append(_Request(number, [last, *targets[:-1]], targets))
    for lone in [shared for shared, requests in groups.items() if shared and len(requests) == 1]:
        (request,) = groups.pop(lone)
        groups[()].append(request._replace(inputs=[*lone, *request.inputs]))
    return groups


def _batches(
    model: CausalModel, groups: dict[tuple[int, ...], list[_Request]], depth: Depth
) -> Iterator[tuple[list[_Request], Cache | None]]:
    device = model.head.weight.device
    limits = Limits.of(device.type, training=True)  # the larger batches are faster here
    alone, contexts = groups.get((), []), [shared for shared in groups if shared]
    for batch in by_length([len(request.inputs) for request in alone], limits):
        yield [alone[index] for index in batch], None
    for batch in by_length([len(shared) for shared in contexts], limits):
        prefixes = [contexts[index] for index in batch]
        requests = [request for shared in prefixes for request in groups[shared]]
        owners = [at for at, shared in enumerate(prefixes) for _ in groups[shared]]
        cache = Cache(len(prefixes[0]))
        prefill(model, prefixes, cache, depth)
        most = max(1, 2 * limits.tokens // len(prefixes[0]))  # each request copies its KV cache
        for some in by_length([len(request.inputs) for request in requests], limits):
            for first in range(0, len(some), most):
                chosen = some[first : first + most]
                selected = cache.selected(torch.tensor([owners[i] for i in chosen], device=device))
                yield [requests[i] for i in chosen], selected


def _score(
    model: CausalModel, requests: list[_Request], cache: Cache | None, depth: Depth
) -> list[tuple[float, bool]]:
    device = model.head.weight.device
    lengths = torch.tensor([len(request.inputs) for request in requests], device=device)
    counts = [len(request.targets) for request in requests]
    ids = to_device(padded([request.inputs for request in requests], int(lengths.max())), device)
    to_end = lengths[:, None] - torch.arange(ids.shape[1], device=device)
    hidden = model.hidden(ids, to_end > 0, depth, cache).hidden
    states = hidden[(to_end > 0) & (to_end <= lengths.new_tensor(counts)[:, None])]
    targets = lengths.new_tensor([token for request in requests for token in request.targets])
    scores, best, size = [], [], states_at_once(model, states)
    for some, wanted in zip(states.split(size), targets.split(size), strict=True):
        logits = model.logits(some).float()
        scores.append(logits.log_softmax(-1).gather(1, wanted[:, None])[:, 0])
        best.append(logits.max(-1).indices == wanted)
    by_request = (torch.cat(parts).cpu().split(counts) for parts in (scores, best))
    return [(float(own.sum()), bool(hits.all())) for own, hits in zip(*by_request, strict=True)]
