"""Funnel's relative attention. For query i and key j the score, before scaling, is

    (q + a)·k + g [(q + b)·W r(pᵢ − pⱼ) + (q + c)·e]

where r is a sinusoid, e says whether the token types agree, and g is 0 if either is a separate CLS.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from loopfold.config.attention import Relative
from loopfold.config.encoder import CLS_TYPE
from loopfold.kernels.attention import attention
from loopfold.kernels.cpu import native
from loopfold.kernels.operators import is_exporting, is_transformed
from loopfold.nn.attention.softmax import DenseAttention
from loopfold.nn.layers import InitScales, Linear
from loopfold.nn.module_tools import is_plain_linear
from loopfold.nn.sequence import BlockContext, EncoderSequenceInfo

# A block of queries needs only its own distances, about half of them all, and fits a CPU's cache.
QUERIES_AT_ONCE = 128


class RelativeAttention(DenseAttention):
    """An encoder's attention whose scores have terms for distance and for token types."""

    def __init__(self, width: int, config: Relative, scales: InitScales) -> None:
        super().__init__(width, config, scales)
        inner, self.sinusoid_dropout = self.heads * self.size, config.sinusoid_dropout
        self.query = Linear(width, inner, False, scales.inner)
        self.distance = Linear(width, inner, False, scales.inner)
        self.content_bias, self.distance_bias, self.type_bias, self.other_type, self.same_type = (
            nn.Parameter(0.02 * torch.randn(inner)) for _ in range(5)
        )
        self._kept_for: Tensor | None = None  # a copy of the weight, to tell when it has changed
        self._kept: dict[tuple[int, torch.dtype], Tensor] = {}

    def mix(self, q: Tensor, k: Tensor, v: Tensor, scope: BlockContext) -> Tensor:
        queries, keys = scope.queries, scope.keys
        assert isinstance(queries, EncoderSequenceInfo) and isinstance(keys, EncoderSequenceInfo)
        ratio, apart = queries.stride // keys.stride, int(keys.separate_cls)
        # Column ratio × (queries − 1 − i) + j of the table is the distance from key j to query i.
        farthest = ratio * (queries.size - 1 - apart) + apart
        table = self._table(farthest, ratio * queries.size + keys.size, keys, q.dtype)

        factor = (queries.index >= apart).mT.to(q.dtype) * self.size**-0.5  # g, for the queries
        by_distance = (q + self._vector(self.distance_bias, q)) * factor
        types = torch.cat([self._vector(self.same_type, q), self._vector(self.other_type, q)], 1)
        by_type = (q + self._vector(self.type_bias, q)) @ types.mT * factor  # [.., queries, 2]
        differ, dropout = _differ(queries, keys), self.config.dropout if self.training else 0
        q = q + self._vector(self.content_bias, q)
        if not dropout and (kernel := native.for_inference(q, k, v, table)):
            terms = native.RelativeTerms(by_distance, table, by_type, differ, ratio, apart)
            return kernel.full_attention(q, k, v, scope.seen, terms)

        seen = scope.seen[:, None, None]
        gated, floor = seen & (keys.index >= apart), torch.where(seen, 0.0, -torch.inf).to(q.dtype)
        mixed = []
        for first, last in _blocks(queries.size, q):
            own = table.narrow(1, ratio * (queries.size - last), ratio * (last - first) + keys.size)
            same, other = by_type[:, :, first:last].split(1, -1)
            bias = _shifted(_by_head(by_distance[:, :, first:last], own, same), ratio, keys.size)
            if differ is not None:
                bias = bias.addcmul(other - same, differ[:, None, first:last].to(q.dtype))
            mixed.append(attention(q[:, :, first:last], k, v, bias.where(gated, floor), dropout))
        return torch.cat([part.transpose(1, 2) for part in mixed], 1).transpose(1, 2)

    def _vector(self, weight: Tensor, like: Tensor) -> Tensor:
        return weight.view(self.heads, 1, self.size).to(like.dtype)

    def _table(
        self, farthest: int, count: int, keys: EncoderSequenceInfo, dtype: torch.dtype
    ) -> Tensor:
        """Returns the projected sinusoids [heads, count, size] of falling distances.

        Distances are in the keys' strides. In inference on a CPU the table is kept for the next
        call.
        """
        weight = self.distance.weight
        is_fixed = not (self.training or torch.is_grad_enabled() or torch.compiler.is_compiling())
        is_fixed = is_fixed and is_plain_linear(self.distance) and not is_transformed()
        if not (is_fixed and weight.is_cpu):  # comparing weights would wait for a GPU
            return self._project(farthest, count, keys.stride)
        if not _same(self._kept_for, weight):
            self._kept_for, self._kept = weight.clone(), {}
        reach, table = max(farthest, count - farthest), self._kept.get((keys.stride, dtype))
        if table is None or table.shape[1] < 2 * reach + 1:
            reach = -(-reach // 128) * 128
            table = self._project(reach, 2 * reach + 1, keys.stride).contiguous()
            self._kept[keys.stride, dtype] = table
        return table.narrow(1, table.shape[1] // 2 - farthest, count)

    def _project(self, farthest: int, count: int, stride: int) -> Tensor:
        weight = self.distance.weight
        width, device = weight.shape[1], weight.device
        precise = torch.promote_types(weight.dtype, torch.float32)
        distances = (stride * (farthest - torch.arange(count, device=device))).to(precise)
        steps = torch.arange((width + 1) // 2, device=device, dtype=precise)
        angles = distances[:, None] * self.config.rotary_base ** (-2 * steps / width)
        sinusoids = torch.cat([angles.sin(), angles.cos()], 1)[:, :width].to(weight.dtype)
        sinusoids = F.dropout(sinusoids, self.sinusoid_dropout, self.training)
        return self.distance(sinusoids).unflatten(1, (self.heads, self.size)).transpose(0, 1)


def _same(kept: Tensor | None, weight: Tensor) -> bool:
    """Compares by value, since not every way of changing a weight raises its version."""
    if kept is None or (kept.device, kept.dtype) != (weight.device, weight.dtype):
        return False
    return torch.equal(kept, weight)


def _differ(queries: EncoderSequenceInfo, keys: EncoderSequenceInfo) -> Tensor | None:
    """Returns [batch, queries, keys]: whether the two tokens' types differ. CLS matches all."""
    if queries.types is None or keys.types is None:
        return None
    ours, theirs = queries.types[:, :, None], keys.types[:, None]
    return (ours != theirs) & (ours != CLS_TYPE) & (theirs != CLS_TYPE)


def _blocks(size: int, like: Tensor) -> list[tuple[int, int]]:
    if torch.compiler.is_compiling() or not like.is_cpu:
        return [(0, size)]
    count = max(1, round(size / QUERIES_AT_ONCE))
    return [(size * block // count, size * (block + 1) // count) for block in range(count)]


def _by_head(q: Tensor, table: Tensor, plus: Tensor) -> Tensor:
    """Returns plus + q·table as [batch, heads, queries, distances]. All rows share the table."""
    if is_exporting():  # one product for each row, so that its bits depend on no other row
        return plus + q @ table.mT
    q, plus = q.transpose(0, 1), plus.transpose(0, 1)
    scores = torch.baddbmm(plus.flatten(1, 2), q.flatten(1, 2), table.mT)
    return scores.unflatten(1, q.shape[1:3]).transpose(0, 1)


def _shifted(scores: Tensor, ratio: int, keys: int) -> Tensor:
    """Returns each query's own columns, as a view. They begin `ratio` earlier in each row."""
    queries, columns = scores.shape[-2:]
    if torch.compiler.is_compiling():  # where the view's bounds cannot be proved
        firsts = ratio * (queries - 1 - torch.arange(queries, device=scores.device))
        index = firsts[:, None] + torch.arange(keys, device=scores.device)
        return scores.gather(3, index.expand(*scores.shape[:2], -1, -1))
    flat = scores.flatten(2).narrow(2, ratio * (queries - 1), queries * (columns - ratio))
    return flat.unflatten(2, (queries, columns - ratio))[..., :keys]
