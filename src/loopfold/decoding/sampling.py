"""Draws tokens from logits."""

import math
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from loopfold.config.sampling import Sampling
from loopfold.decoding.interface import BatchRow
from loopfold.errors import require

FIRST_CANDIDATES = 256  # for top_p alone, since sorting a whole vocabulary is slow


class Sampler:
    """Picks each row's next token, by a random number that the seed fixes for that place.

    So a row's text depends neither on the other rows nor on drafts.
    """

    def __init__(self, sampling: Sampling, rows: int) -> None:
        self.sampling, seed = sampling, sampling.seed
        if sampling.temperature == 0:
            rows = 0
        elif seed is None:
            seed = int(torch.randint(1 << 62, (), device="cpu"))
        self._streams = [random.Random(f"{seed} {row}") for row in range(rows)]
        self._numbers: list[list[float]] = [[] for _ in range(rows)]

    def __call__(self, logits: Tensor, rows: Sequence[BatchRow]) -> list[int]:
        """Returns a token for each row of `logits`, which are in a decoder's order."""
        if self.sampling.repetition_penalty != 1:
            logits = _penalised(logits, rows, self.sampling.repetition_penalty)
        if self.sampling.temperature == 0:
            return likeliest(logits)
        draws: list[float] = []
        for row in rows:
            numbers, end = self._numbers[row.number], len(row.new) + len(row.draft) + 1
            while len(numbers) < end:
                numbers.append(self._streams[row.number].random())
            draws += numbers[len(row.new) : end]
        return drawn(logits, self.sampling, draws)


def _penalised(logits: Tensor, rows: Sequence[BatchRow], penalty: float) -> Tensor:
    """Lowers the logit of each token that a row has, as transformers does."""
    logits = logits.to(torch.float32, copy=True)
    texts = (row.tokens + row.draft[:size] for row in rows for size in range(len(row.draft) + 1))
    for own, text in zip(logits, texts, strict=True):
        seen = torch.tensor([*set(text)], device=own.device)
        own[seen] = torch.where(own[seen] < 0, own[seen] * penalty, own[seen] / penalty)
    return logits


def likeliest(logits: Tensor) -> list[int]:
    """Returns the argmax of each row of logits [rows, vocabulary]. Of equal ones the first wins."""
    if logits.is_cpu and logits.dtype == torch.float32:  # torch's search is not vectorised
        values = logits.numpy()
        tokens = values.argmax(1).tolist()
        best = [values.item(row, token) for row, token in enumerate(tokens)]
    else:
        best, tokens = (part.tolist() for part in logits.max(1))
    _require_numbers(not any(map(math.isnan, best)))
    return tokens


def drawn(logits: Tensor, sampling: Sampling, draws: Sequence[float]) -> list[int]:
    """Returns the tokens at which the cumulative probabilities pass the `draws`, from 0 to 1."""
    scores = (logits - logits.amax(1, keepdim=True)).float().div_(max(sampling.temperature, 1e-30))
    tokens = None
    if sampling.top_k is not None:
        scores, tokens = scores.topk(min(sampling.top_k, scores.shape[1]))
    probabilities = scores.softmax(1)
    if sampling.top_p < 1:
        probabilities *= probabilities >= _least_kept(probabilities, sampling.top_p)
    totals = _cumulative(probabilities)
    marks = totals.new_tensor([[1 - draw] for draw in draws]).mul_(totals[:, -1:])
    _require_numbers(not math.isnan(marks.sum()))
    places = torch.searchsorted(totals, marks)  # no mark is 0, so none falls on an empty place
    return (places if tokens is None else tokens.gather(1, places))[:, 0].tolist()


def _least_kept(probabilities: Tensor, mass: float) -> Tensor:
    """Returns [rows, 1]: the lowest probability among the fewest tokens that hold `mass`."""
    count, size = FIRST_CANDIDATES, probabilities.shape[1]
    while True:
        top = probabilities.topk(min(count, size)).values
        is_short = _cumulative(top) < mass
        if count >= size or not is_short[:, -1].any():
            return top.gather(1, is_short[:, :-1].sum(1, keepdim=True))
        count *= 16


def _cumulative(probabilities: Tensor) -> Tensor:
    """Sums in float64 on CUDA, so that its varying order of summation changes no draw."""
    return probabilities.cumsum(1, dtype=torch.float64 if probabilities.is_cuda else None)


def _require_numbers(condition: bool) -> None:
    require(condition, "the model's output is not a number; its weights diverged")
