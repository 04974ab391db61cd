"""Cached, batched generation."""

import torch
from torch import Tensor

from loopfold.config.sampling import Sampling
from loopfold.config.schedule import Loops
from loopfold.errors import require
from loopfold.inference.causal import CausalModel, evaluating
from loopfold.nn.cache import Cache


def continue_rows(
    model: CausalModel, ids: Tensor, mask: Tensor, sampling: Sampling, loops: Loops
) -> Tensor:
    """`ids` [rows, tokens] and what follows them.

    A model reads no more than its context: the end of a longer prompt, and, whenever a row's
    cache is full, that row starts afresh from its last half context of tokens.
    """
    require(mask.any(1).all(), "a prompt is empty; give at least one token in every row")
    context, end = model.config.context, model.config.end_token
    generator = None
    if sampling.seed is not None:
        generator = torch.Generator(ids.device).manual_seed(sampling.seed)
    cache = Cache()
    unread = mask.sum(1).clamp(max=context)  # [rows] last tokens that are not in the cache
    ended = torch.zeros_like(unread, dtype=torch.bool)
    with evaluating(model):
        for _ in range(sampling.max_new_tokens):
            logits = _next_logits(model, ids, mask, unread, cache, loops)
            new = choose(logits, sampling, generator)
            if end is not None:
                new = new.masked_fill(ended, end)
                ended = new == end
            ids = torch.cat([ids, new[:, None].to(ids.dtype)], dim=1)
            mask = torch.cat([mask, mask.new_ones(len(mask), 1)], dim=1)
            if ended.all():
                break
            full = cache.start(len(ids), ids.device) >= context
            unread = torch.where(full, max(1, context // 2), 1)
            if full.any():
                cache.forget(full)
    return ids


def _next_logits(
    model: CausalModel, ids: Tensor, mask: Tensor, unread: Tensor, cache: Cache, loops: Loops
) -> Tensor:
    """Reads the last `unread` real tokens of each row, and gives the logits after them."""
    wanted = mask & (mask.cumsum(1) > (mask.sum(1) - unread)[:, None])
    columns = wanted.any(0)
    ids, wanted = ids[:, columns], wanted[:, columns]
    hidden = model.hidden(ids, None if wanted.all() else wanted, loops, cache).hidden
    last = wanted.cumsum(1).argmax(1)
    return model.head(hidden[torch.arange(len(ids)), last])


def choose(logits: Tensor, sampling: Sampling, generator: torch.Generator | None) -> Tensor:
    """One token for each row of logits [rows, vocabulary]."""
    require(not logits.isnan().any(), "the model's output is not a number; its weights diverged")
    if sampling.temperature == 0:
        return logits.argmax(-1)
    logits = (logits - logits.amax(-1, keepdim=True)).float() / max(sampling.temperature, 1e-30)
    top, tokens = logits.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    probabilities = top.softmax(-1)
    if sampling.top_p < 1:
        before = probabilities.cumsum(-1) - probabilities
        probabilities[:, 1:] *= before[:, 1:] < sampling.top_p
    return tokens.gather(1, torch.multinomial(probabilities, 1, generator=generator))[:, 0]
