"""Law 5 for decoding: the native visit equals the block, in float32."""

import copy
from collections import OrderedDict
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from loopfold import MLP, Attention, ModelConfig, StageConfig
from loopfold.decoding import native_step
from loopfold.kernels.cpu import native
from loopfold.nn.block import Block
from loopfold.nn.layers import Linear
from tests.support import VOCABULARY, decodable_config, random_ids, randomised

pytestmark = pytest.mark.skipif(native.supported() == ("plain",), reason="no vector build")
WIDE = ModelConfig(layout="1-1x2e/2-1", width=200, vocab_size=VOCABULARY, tied_head=True)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        native_step.kernel_for(torch.zeros(1))  # the self-check runs a block
        yield


def decoded(model, ids, mask=None, edges=(3, 4, 5, 7, 8, 9), cache=None):
    cache, spans = cache or model.new_cache(), zip([0, *edges], [*edges, None], strict=True)
    parts = [(ids[:, a:b], None if mask is None else mask[:, a:b]) for a, b in spans]
    return torch.cat([model(*part, cache=cache).logits for part in parts], 1)


def check(model):
    ids, mask = random_ids(3, 12), torch.arange(12) >= torch.tensor([[0], [2], [5]])
    expected = model(ids, mask).logits[mask]
    with mock.patch.object(Block, "forward", side_effect=AssertionError("not native")):
        found = decoded(model, ids, mask)[mask]
    assert_close(found, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("seed", range(40))
def test_any_model_decodes_natively_as_its_full_pass(seed):
    torch.manual_seed(seed)
    check(randomised(decodable_config(seed), torch.float32).eval())


@pytest.mark.parametrize("activation", ["relu2", "gelu_tanh"])
@pytest.mark.parametrize("instructions", native.supported()[:-1])
def test_each_build_on_several_threads(instructions, activation, monkeypatch):
    kernel = native.Kernel(instructions)
    monkeypatch.setattr(native, "kernel", lambda: kernel)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    native_step.kernel_for(torch.zeros(1))
    stage = StageConfig(feed_forward=MLP(activation=activation))
    check(randomised(replace(WIDE, stages=stage), torch.float32).eval())


def test_weights_that_fit_bfloat16_are_read_in_it_and_no_bit_changes(monkeypatch):
    model, ids = randomised(WIDE, torch.float32).bfloat16().float().eval(), random_ids(2, 12)
    block = model.trunk.stages[0].blocks[0]
    block.attention.key.weight[-1, -1] += 1e-5
    from_copies = decoded(model, ids, cache=(cache := model.new_cache()))
    record, head = (cache.bound[module, None].record for module in (block, model.head))
    assert record.query.halves and head.head.halves and not record.key.halves
    model.train().eval()  # which frees the copies
    monkeypatch.setattr(native_step, "BF16_COPY_AFTER", None)
    assert torch.equal(decoded(model, ids), from_copies)


def test_a_new_cache_sees_changed_weights_and_a_copy_goes_its_own_way():
    model, ids = randomised(WIDE, torch.float32).bfloat16().float().eval(), random_ids(1, 12)
    decoded(model, ids, cache=(cache := model.new_cache()))
    other = copy.deepcopy(cache)
    assert torch.equal(model(ids, cache=other).logits, model(ids, cache=cache).logits)
    model.trunk.stages[0].blocks[0].feed_forward.up.weight.data.mul_(0.5)
    check(model)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Negated(Linear):
    def forward(self, x):
        return -super().forward(x)


def overwrite(weight, values):
    weight.data = values


def move(weight):
    """The storage stays the same object, and its old memory is freed."""
    values = weight.clone()
    weight.untyped_storage().resize_(0)
    weight.untyped_storage().resize_(1 << 20)
    weight.data.copy_(-values)


def prune(part):
    overwrite(part.up.weight, part.up.weight[:5])
    overwrite(part.down.weight, part.down.weight[:, :5])


CHANGES = {
    "moved": lambda model, block: [move(weight) for weight in block.feed_forward.parameters()],
    "new data": lambda model, block: overwrite(model.head.weight, 2 * model.head.weight),
    "transposed": lambda model, block: overwrite(w := block.attention.query.weight, w.T),
    "pruned": lambda model, block: prune(block.feed_forward),
    "one value": lambda model, block: block.attention.output.weight[0, 1].fill_(9),
    "through data": lambda model, block: block.attention.output.weight.data.mul_(3),
    "new weight": lambda model, block: setattr(
        block.attention.key, "weight", nn.Parameter(torch.eye(16))
    ),
    "new bias": lambda model, block: setattr(model.head, "bias", nn.Parameter(torch.ones(1))),
    "norm": lambda model, block: setattr(block, "feed_forward_norm", nn.LayerNorm(16, bias=False)),
    "no norm": lambda model, block: setattr(block, "attention_norm", nn.Identity()),
    "eps": lambda model, block: setattr(block.feed_forward_norm, "eps", 1.0),
    "activation": lambda model, block: setattr(block.feed_forward, "activation", "tanh"),
    "class": lambda model, block: setattr(block.feed_forward.down, "__class__", Negated),
    "method": lambda model, block: setattr(block, "_write", lambda norm, x, update, scale: x),
    "hook": lambda model, block: block.feed_forward.down.register_forward_hook(lambda *a: 0 * a[2]),
    "global hook": lambda model, block: nn.modules.module.register_module_forward_pre_hook(
        lambda module, given: 2 * given[0] if module is block.feed_forward.down else None
    ),
    "parametrized": lambda model, block: nn.utils.parametrize.register_parametrization(
        model.input.embedding, "weight", Doubled()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_cached_calls_is_seen(change, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_forward_pre_hooks", OrderedDict())
    stage = StageConfig(attention=Attention(heads=2, head_size=8))
    config = replace(WIDE, layout="1x2", width=16, stages=stage)
    model, ids = randomised(config, torch.float32).bfloat16().float().eval(), random_ids(1, 12)
    decoded(model, ids, cache=(cache := model.new_cache()))
    before = decoded(model, ids, cache=copy.deepcopy(cache))
    CHANGES[change](model, model.trunk.stages[0].blocks[0])
    with mock.patch.object(native, "kernel", lambda: None):
        expected = decoded(model, ids, cache=copy.deepcopy(cache))
    assert_close(decoded(model, ids, cache=cache), expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(before, expected, atol=1e-2)


def test_a_wrong_kernel_is_noticed_and_left_out(monkeypatch, caplog):
    kernel = native.Kernel(native.supported()[0])
    monkeypatch.setattr(kernel, "visit_block", lambda block, place, x: x)
    monkeypatch.setattr(native, "kernel", lambda: kernel)
    model, ids = randomised(WIDE, torch.float32).eval(), random_ids(1, 12)
    assert_close(decoded(model, ids), model(ids).logits, rtol=1e-3, atol=1e-3)
    assert caplog.text.count("failed a self-check") == 1
