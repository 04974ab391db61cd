"""Scores text under a causal model: the loss of windows, and the likelihood of continuations."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from loopfold.config.model import ModelConfig
from loopfold.config.schedule import Depth
from loopfold.data.batching import Limits, by_length, padded
from loopfold.data.text.windows import TextWindows, inputs_of, openings_of, targets_of
from loopfold.decoding.interface import CausalModel
from loopfold.decoding.native_step import NativeCache
from loopfold.decoding.torch_decoder import prefill
from loopfold.errors import require
from loopfold.kernels.gpu.graphs import to_device
from loopfold.kernels.rowwise import IGNORED, cross_entropy
from loopfold.nn.cache import Cache
from loopfold.nn.module_tools import evaluating
from loopfold.nn.stage import Trace
from loopfold.progress import ReportProgress

log = logging.getLogger(__name__)


LOGITS_AT_ONCE = 1 << 21  # few enough to stay in the processor's cache

Pair = tuple[list[int], list[int]]  # a context of at least one token, and its continuation
Likelihood = tuple[float, bool]  # its log-probability, and whether greedy decoding gives it


def states_at_once(model: CausalModel, states: Tensor) -> int:
    """Returns how many hidden states [tokens, width] to put through the head at a time."""
    if states.is_cpu:
        return max(512, LOGITS_AT_ONCE // model.config.vocab_size)
    return max(2048, len(states) // 8)


def is_free_to_read(x: Tensor) -> bool:
    """Whether Python can read x without waiting for a device or breaking a graph."""
    return x.is_cpu and type(x) is Tensor and not torch.compiler.is_compiling()


def learnt_rows(targets: Tensor, *states: Tensor) -> list[Tensor]:
    """Flattens targets and their states. A CPU drops the `IGNORED` ones, to spare the head."""
    columns = [one.flatten(0, 1) for one in (targets, *states)]
    if not is_free_to_read(targets) or (learnt := columns[0] != IGNORED).all():
        return columns
    return [column[learnt] for column in columns]


def summed_loss(model: CausalModel, hidden: Tensor, targets: Tensor) -> Tensor:
    """Returns the cross-entropy, in nats, of `targets` [batch, sequence] under the model's head."""
    targets, hidden = learnt_rows(targets, hidden)
    if torch.compiler.is_compiling():  # compiled, it needs no float32 copy of the logits
        return cross_entropy(model.head(hidden), targets)
    size = states_at_once(model, hidden)
    losses = [
        cross_entropy(model.head(states), wanted)
        for states, wanted in zip(hidden.split(size), targets.split(size), strict=True)
    ]
    return torch.stack(losses).sum()


def document_starts(config: ModelConfig, ids: Tensor, opens: Tensor | None = None) -> Tensor | None:
    """Returns for each token the position of the one that opens its document, or else 0."""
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
    starts = document_starts(config, inputs_of(windows), opens)
    return inputs_of(windows, config.start_token), starts


def report_left_out(windows: Iterable[TextWindows], context: int) -> int:
    """Logs and returns the number of conversations that are too long for a window."""
    if count := sum(own.left_out for own in windows):
        log.info("Conversations left out, since they pass %d tokens: %d.", context, count)
    return count


def score(
    model: CausalModel, batches: Iterable[Tensor], end: int, loops: Depth
) -> tuple[float, int]:
    """Returns the summed loss in nats and its token count. The end token `end` is not scored."""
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
    """Trims the padding, which in a long context may cost more than all of the text."""
    is_scored = (targets_of(windows, end) != end).any(0)
    return windows[:, : int((is_scored * torch.arange(len(is_scored))).max()) + 2]


def mean_passes(model: CausalModel, ids: Tensor, depth: Depth) -> float:
    """Returns the mean passes under `loops="auto"`, over all positions and looped stages."""
    trace = Trace()
    with evaluating(model):
        model.hidden(ids.to(model.head.weight.device), None, depth, None, trace)
    return float(torch.cat([passes.flatten() for passes in trace.exits.values()]).float().mean())


def text_metrics(nats: float, tokens: int, text_bytes: float) -> dict[str, float]:
    """Turns a summed loss into bits per byte, perplexity and the loss per token."""
    require(tokens, "the held-out text has no token to score; give other text")
    return {
        "bits_per_byte": nats / math.log(2) / text_bytes,
        "perplexity": math.exp(min(nats / tokens, 700)),
        "loss": nats / tokens,
    }


class _Request(NamedTuple):
    pair: int
    inputs: list[int]  # the tokens after the cached context
    targets: list[int]  # what the last len(targets) inputs should predict


def log_likelihoods(
    model: CausalModel, pairs: Sequence[Pair], depth: Depth, report: ReportProgress
) -> list[Likelihood]:
    """Returns each continuation's log-probability, and whether greedy decoding gives it.

    A context that several pairs share is read only once.
    """
    sums, greedy = [0.0] * len(pairs), [True] * len(pairs)
    groups = _by_context(pairs, model.config.context)
    total, done = sum(map(len, groups.values())), 0
    with evaluating(model):
        for requests, cache in _request_batches(model, groups, depth):
            scores = _score_requests(model, requests, cache, depth)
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


def _request_batches(
    model: CausalModel, groups: dict[tuple[int, ...], list[_Request]], depth: Depth
) -> Iterator[tuple[list[_Request], Cache | None]]:
    """Yields batches of requests, each with the KV cache of their contexts if they share any."""
    device = model.head.weight.device
    limits = Limits.of(device.type, training=True)  # the larger batches are faster here
    alone, contexts = groups.get((), []), [shared for shared in groups if shared]
    for batch in by_length([len(request.inputs) for request in alone], limits):
        yield [alone[index] for index in batch], None
    for batch in by_length([len(shared) for shared in contexts], limits):
        prefixes = [contexts[index] for index in batch]
        requests = [request for shared in prefixes for request in groups[shared]]
        owners = [at for at, shared in enumerate(prefixes) for _ in groups[shared]]
        cache = NativeCache(len(prefixes[0]))
        prefill(model, prefixes, cache, depth)
        most = max(1, 2 * limits.tokens // len(prefixes[0]))  # each request copies its KV cache
        for some in by_length([len(request.inputs) for request in requests], limits):
            for first in range(0, len(some), most):
                chosen = some[first : first + most]
                selected = cache.selected(torch.tensor([owners[i] for i in chosen], device=device))
                yield [requests[i] for i in chosen], selected


def _score_requests(
    model: CausalModel, requests: list[_Request], cache: Cache | None, depth: Depth
) -> list[Likelihood]:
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
