"""The laws that apply to encoders, over randomly drawn layouts, parts and heads."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import loopfold
from loopfold.config.cost import cost
from loopfold.kernels import reference
from loopfold.nn import experts
from loopfold.nn.attention import relative
from loopfold.nn.attention import softmax as attention
from tests.support import gradients, random_encoder_config, random_ids, randomised

any_model = pytest.mark.parametrize("seed", range(40))


def build(seed):
    torch.manual_seed(seed)
    return randomised(random_encoder_config(seed))


def same(actual, expected):
    assert_close(actual, expected, rtol=1e-7, atol=1e-9)


def result(out):
    return out.hidden if out.logits is None else out.logits


@any_model
def test_a_row_does_not_depend_on_padding_or_other_rows(seed):
    torch.manual_seed(seed)
    config = random_encoder_config(seed)
    if config.encoder.separate_cls and seed % 2:  # as in an imported Funnel
        config = replace(config, encoder=replace(config.encoder, truncate=True, padding="all"))
    model, ids, types = randomised(config).train(), random_ids(6, 15), torch.randint(3, (6, 15))
    place = torch.arange(15)
    lengths = [place < length for length in (15, 1, 2, 3 + seed % 9)]
    mask = torch.stack([*lengths, place >= 14 - seed % 9, place % 3 != 0])
    batch = model(ids.masked_fill(~mask, -100), mask.long(), types.masked_fill(~mask, 9))
    alone = [model(ids[i, real][None], None, types[i, real][None]) for i, real in enumerate(mask)]
    same(batch.pooled, torch.cat([out.pooled for out in alone]))
    same(batch.aux_loss, torch.stack([out.aux_loss for out in alone]).mean())
    if model.trunk.gives_every_token:
        same(result(batch)[mask], torch.cat([result(out)[0] for out in alone]))


@any_model
def test_computing_only_the_first_state_changes_nothing(seed):
    config, ids = random_encoder_config(seed), random_ids(2, 1 + seed % 11)
    whole, first = (
        randomised(replace(config, encoder=replace(config.encoder, head=head))).eval()
        for head in (None, loopfold.Head(task="regress"))
    )
    first.load_state_dict(whole.state_dict(), strict=False)
    same(first(ids).hidden, whole(ids).hidden[:, :1])
    with torch.no_grad():
        same(first(ids).hidden, whole(ids).hidden[:, :1])


@any_model
def test_recomputing_and_blocks_of_queries_change_no_gradient(seed, monkeypatch):
    model, ids, types = build(seed).train(), random_ids(2, 23), torch.randint(3, (2, 23))
    plain = gradients(model, result(model(ids, None, types)).sin().sum())
    model.trunk.recompute = True
    monkeypatch.setattr(relative, "QUERIES_AT_ONCE", 3)
    same(gradients(model, result(model(ids, None, types)).sin().sum()), plain)


@any_model
def test_a_saved_encoder_gives_the_same_outputs(seed, tmp_path):
    model, ids = build(seed).float().eval(), random_ids(2, 11)
    loopfold.save(model, tmp_path)
    assert torch.equal(result(loopfold.load(tmp_path)(ids)), result(model(ids)))


@any_model
def test_the_plan_counts_the_real_parameters_and_products(seed, monkeypatch):
    config = replace(random_encoder_config(seed), context=23)
    model, planned = randomised(config).eval(), cost(config, loops=2)
    assert planned.parameters == sum(weight.numel() for weight in model.parameters())

    for module in (attention, experts):
        monkeypatch.setattr(module, "expert_product", lambda *a: reference.expert_product(*a[:6]))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(random_ids(1, 23), loops=2)
    assert planned.macs_per_token == pytest.approx(counter.get_total_flops() / 2 / 23, abs=0.51)
