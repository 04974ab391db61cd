"""Cached, batched generation."""

import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from loopfold.config.sampling import Sampling
from loopfold.config.schedule import Depth
from loopfold.errors import require
from loopfold.nn.cache import Cache
from loopfold.nn.decoding.causal import CausalModel, evaluating
from loopfold.nn.decoding.replay import Replay, can_replay

log = logging.getLogger(__name__)

OnToken = Callable[[int, int], object]  # is given a row and its new token, and may end that row

TOKENS_AT_ONCE = 1024  # of a prompt, over all rows, so that a long one takes little memory
MAX_RESERVED = 4096  # new tokens, since most texts end long before a huge limit


def continue_rows(
    model: CausalModel,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    depth: Depth = None,
    on_token: OnToken | None = None,
) -> list[list[int]]:
    """What follows each prompt, with the token that ended it.

    A model reads no more than its context: the end of a longer prompt, and, whenever a row's
    cache is full, that row starts afresh from its last half context of tokens.
    """
    require(all(prompts), "a prompt is empty; give at least one token in every row")
    context, device = model.config.context, model.head.weight.device
    if too_long := sum(len(prompt) > context for prompt in prompts):
        log.warning(
            "%d of the prompts passed the model's context, so it read only the last %d tokens.",
            too_long,
            context,
        )
    ends = end_tokens(model, sampling)
    generator = None
    if sampling.seed is not None:
        generator = torch.Generator(device).manual_seed(sampling.seed)
    texts = [list(prompt) for prompt in prompts]
    unread = {row: text[-context:] for row, text in enumerate(texts)}  # of the rows that go on
    cached = dict.fromkeys(unread, 0)
    longest = max(map(len, prompts)) + min(sampling.max_new_tokens, MAX_RESERVED)
    replay = Replay(model, depth) if can_replay(model, depth) else None
    cache = Cache(min(longest, context) + (replay.spare if replay else 0))
    with evaluating(model):
        for _ in range(sampling.max_new_tokens):
            rows, new, going = list(unread), list(unread.values()), []
            logits = (
                replay.next_logits(new, [cached[row] for row in rows], cache) if replay else None
            )
            if logits is None:
                logits = next_logits(model, new, cache, depth)
            for place, token in enumerate(choose(logits, sampling, generator).tolist()):
                row = rows[place]
                texts[row].append(token)
                cached[row] += len(unread.pop(row))
                if not ((on_token and on_token(row, token)) or token in ends):
                    going.append(place)
                    unread[row] = [token]
            if not going:
                break
            if len(going) < len(rows):
                cache = cache.selected(torch.tensor(going, device=device))
            if full := [row for row in unread if cached[row] >= context]:
                cache.forget(torch.tensor([row in full for row in unread], device=device))
                for row in full:
                    unread[row], cached[row] = texts[row][-max(1, context // 2) :], 0
    return [text[len(prompt) :] for text, prompt in zip(texts, prompts, strict=True)]


def end_tokens(model: CausalModel, sampling: Sampling) -> set[int | None]:
    return {model.config.end_token, *model.config.stop_tokens, *sampling.stop_tokens}


def next_logits(
    model: CausalModel, rows: Sequence[Sequence[int]], cache: Cache, depth: Depth
) -> Tensor:
    """Reads more tokens into each row of the cache, and gives the logits after them."""
    return model.logits(prefill(model, rows, cache, depth), cache)


def prefill(
    model: CausalModel, rows: Sequence[Sequence[int]], cache: Cache, depth: Depth
) -> Tensor:
    """Reads more tokens into the cache, and gives each row's last hidden state."""
    ids, mask = left_padded(rows, model.head.weight.device)
    size = max(1, TOKENS_AT_ONCE // len(rows))
    for first in range(0, ids.shape[1], size):
        chunk = slice(first, first + size)
        real = None if mask is None or mask[:, first].all() else mask[:, chunk]
        hidden = model.hidden(ids[:, chunk], real, depth, cache).hidden
    return hidden[:, -1]


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator | None) -> Tensor:
    """One token for each row of logits [batch, vocabulary]."""
    best, tokens = logits.max(-1)
    require(
        not any(map(math.isnan, best.tolist())),
        "the model's output is not a number; its weights diverged",
    )
    if sampling.temperature == 0:
        return tokens
    logits = (logits - best[:, None]).float() / max(sampling.temperature, 1e-30)
    if sampling.top_k is None and sampling.top_p == 1:  # sorting a vocabulary is slow
        return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]
    top, tokens = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = top.softmax(-1)
    if sampling.top_p < 1:
        before = probabilities.cumsum(-1) - probabilities
        probabilities[:, 1:] *= before[:, 1:] < sampling.top_p
    return tokens.gather(1, torch.multinomial(probabilities, 1, generator=generator))[:, 0]


def left_padded(
    rows: Sequence[Sequence[int]], device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Ids, and their mask unless all rows are as long."""
    size = max(map(len, rows))
    gaps = [size - len(row) for row in rows]
    padded = [[0] * gap + list(row) for gap, row in zip(gaps, rows, strict=True)]
    ids = torch.tensor(padded, device=device)
    if not any(gaps):
        return ids, None
    return ids, torch.arange(size, device=device) >= torch.tensor(gaps, device=device)[:, None]
