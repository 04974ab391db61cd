"""Checks on random weights that a part or a config keeps the laws of the trunk."""

import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from loopfold.config.cost import cost
from loopfold.config.model import ModelConfig
from loopfold.config.parts import (
    PART_BASES,
    AttentionPart,
    FeedForwardPart,
    FoldPart,
    HaltingPart,
    LoopPart,
    Part,
)
from loopfold.config.stage import Loop, StageConfig
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.models.folder import read_model, save
from loopfold.models.language import LanguageModel

VOCABULARY, TOKENS, CUTS = 23, 24, (1, 4, 1, 1, 8, 9)
MACS_TOLERANCE = 0.05


def check_laws(subject: Part | ModelConfig, width: int = 32) -> None:
    """Tests a part of your own, or a language model's config, on random weights.

    `subject` is the config of a part, such as `Mine()`, or a `ModelConfig`. A part is tried in a
    looped and in a folded language model of the given `width`.

    It raises a `LoopfoldError` that names each law that is broken, and how. The laws are: no state
    between calls, exact cached decoding, causality, independent rows, document edges,
    recomputation, saving, and the planned size.
    """
    require(
        isinstance(subject, (*PART_BASES, ModelConfig)),
        "check_laws takes the config of a part, such as Mine(), or a ModelConfig",
    )
    configs = [subject] if isinstance(subject, ModelConfig) else _around(subject, width)
    broken: dict[str, str] = {}
    for config in configs:
        require(config.kind == "language", "check_laws takes the config of a language model")
        for law, check in LAWS.items():
            with torch.random.fork_rng([]), torch.device("cpu"):
                torch.default_generator.manual_seed(0)
                try:
                    check(_randomised(config), torch.randint(config.vocab_size, (3, TOKENS)))
                except LoopfoldError as error:
                    broken.setdefault(law, f"in {config.layout}, {first_line(error)}")
    require(not broken, "\n".join(f"Broken: {law}; {how}." for law, how in broken.items()))


def _around(part: Part, width: int) -> list[ModelConfig]:
    mark = "e" if part.has_experts else ""
    layouts = [f"2x2{mark}", f"1{mark}-1x2{mark}/3-1{mark}"]
    if isinstance(part, AttentionPart):
        stage = StageConfig(attention=part)
    elif isinstance(part, FeedForwardPart):
        stage = StageConfig(feed_forward=part)
    elif isinstance(part, FoldPart):
        stage, layouts = StageConfig(pool=part), ["1-1/2-1", "1-1x2/3-1/6-1"]
    elif isinstance(part, LoopPart):
        stage, layouts = StageConfig(loop=Loop(part=part)), ["2x3", "1-1x3/3-1"]
    else:
        stage, layouts = StageConfig(loop=Loop(gate=cast(HaltingPart, part))), ["2x3", "1-1/3-1x4"]
    return [
        ModelConfig(layout=layout, width=width, vocab_size=VOCABULARY, stages=(stage,))
        for layout in layouts
    ]


def _depths(model: LanguageModel) -> list[Any]:
    """Returns the values of `loops` to try, with "auto" if a user's part takes part in it."""
    loops = [stage.loop for stage in model.config.stages]
    return [None, "auto"] if any(loop.part or loop.gate for loop in loops) else [None]


def _randomised(config: ModelConfig) -> LanguageModel:
    """Draws every weight, since zeros hide faults, and in float64, since rounding flips routes."""
    model = LanguageModel(config).double().eval()
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm.weight" in name), std=0.2)
    return model


def _same(found: Tensor, expected: Tensor, what: str) -> None:
    if not torch.allclose(found, expected, rtol=1e-6, atol=1e-8):
        raise LoopfoldError(f"{what} differ by {(found - expected).abs().max():.2g}")


@torch.no_grad()
def _keeps_no_state(model: LanguageModel, ids: Tensor) -> None:
    first = model(ids).logits
    model(ids.flip(1))
    _same(model(ids).logits, first, "the logits of two calls")


@torch.no_grad()
def _decodes(model: LanguageModel, ids: Tensor) -> None:
    left_padded = torch.arange(TOKENS) >= torch.tensor([[0], [3], [10]])
    for mask, loops in product([torch.ones_like(left_padded), left_padded], _depths(model)):
        cache, parts = model.new_cache(), zip(ids.split(CUTS, 1), mask.split(CUTS, 1), strict=True)
        decoded = torch.cat([model(*part, loops, cache).logits for part in parts], 1)
        _same(decoded[mask], model(ids, mask, loops).logits[mask], "the logits")


@torch.no_grad()
def _is_causal(model: LanguageModel, ids: Tensor) -> None:
    variants = ids[:1].repeat(TOKENS, 1)
    variants.diagonal().add_(1).remainder_(model.config.vocab_size)  # row t differs at token t
    earlier = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril(-1)
    for loops in _depths(model):
        base = model(ids[:1].repeat(TOKENS, 1), loops=loops).logits
        _same(model(variants, loops=loops).logits[earlier], base[earlier], "earlier logits")


@torch.no_grad()
def _keeps_documents_apart(model: LanguageModel, ids: Tensor) -> None:
    if all(stage.parts[0].stops_at_documents for stage in model.config.stages):
        edge = 7
        document_start = torch.where(torch.arange(TOKENS) < edge, 0, edge).expand_as(ids)
        other = torch.cat([ids[:, :edge].roll(1, 0), ids[:, edge:]], 1)
        one, two = (
            model.hidden(rows, document_start=document_start).hidden[:, edge:]
            for rows in (ids, other)
        )
        _same(one, two, "a later document's states")


@torch.no_grad()
def _keeps_rows_apart(model: LanguageModel, ids: Tensor) -> None:
    place = torch.arange(TOKENS)
    mask = torch.stack([place < 7, place >= 10, place % 3 != 0])
    for loops in _depths(model):
        rows = (row[real][None] for row, real in zip(ids, mask, strict=True))
        alone = [model(row, loops=loops).logits[0] for row in rows]
        _same(model(ids, mask, loops).logits[mask], torch.cat(alone), "the logits")


def _recomputes(model: LanguageModel, ids: Tensor) -> None:
    def gradients(recompute: bool) -> Tensor:
        torch.default_generator.manual_seed(0)
        model.train().trunk.recompute = recompute
        logits, aux_loss = model(ids)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        found = torch.autograd.grad(logits.sin().sum() + aux_loss, weights, materialize_grads=True)
        return torch.cat([gradient.flatten() for gradient in found])

    _same(gradients(True), gradients(False), "the gradients")


@torch.no_grad()
def _survives_saving(model: LanguageModel, ids: Tensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save(model.float(), folder)
        loaded = read_model(Path(folder))
    if unset := [name for name, buffer in loaded.named_buffers() if buffer.is_meta]:
        raise LoopfoldError(f"the buffer {unset[0]} is not stored; make it persistent")
    _same(loaded(ids).logits, model(ids).logits, "the logits")


@torch.no_grad()
def _is_planned(model: LanguageModel, ids: Tensor) -> None:
    planned, cache = cost(model.config, length=TOKENS), model.new_cache()
    parameters = sum(weight.numel() for weight in model.parameters())
    require(
        planned.parameters == parameters,
        f"cost() gives {planned.parameters:,} parameters, and there are {parameters:,}",
    )
    model(ids[:1], cache=cache)
    stored = (store.data for store in cache.stores.values() if store.data is not None)
    size = 4 * sum(data.numel() for data in stored) / TOKENS
    if abs(planned.cache_bytes_per_token - size) > 1:
        raise LoopfoldError(
            f"cached_numbers() gives {planned.cache_bytes_per_token:,} bytes a token, and the "
            f"cache has {size:,.0f}"
        )
    if any(shape.experts for shape in model.config.shapes):
        return  # torch cannot count the experts' kernel
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(ids[:1])
    macs = counter.get_total_flops() / 2 / TOKENS
    if abs(planned.macs_per_token - macs) > MACS_TOLERANCE * macs:
        raise LoopfoldError(
            f"cost() and sequence_macs() give {planned.macs_per_token:,} MACs a token, and torch "
            f"counts {macs:,.0f}"
        )


LAWS: dict[str, Callable[[LanguageModel, Tensor], None]] = {
    "a module keeps no state between calls": _keeps_no_state,
    "cached decoding equals the full pass": _decodes,
    "a later token never changes an earlier output": _is_causal,
    "a row depends on no padding and no other row": _keeps_rows_apart,
    "a part that says so stops at a document's edge": _keeps_documents_apart,
    "recomputation gives the same gradients": _recomputes,
    "a saved model gives the same outputs": _survives_saving,
    "the planned size is the real one": _is_planned,
}
