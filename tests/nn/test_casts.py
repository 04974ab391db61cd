import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from loopfold import Loop, ModelConfig, StageConfig
from loopfold.nn.casts import SharedCasts
from loopfold.nn.layers import Linear
from tests.support import VOCABULARY, gradients, loss_of, random_ids, randomised


class Casts(TorchDispatchMode):
    def __init__(self, weight):
        super().__init__()
        self.address, self.count = weight.data_ptr(), 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator is torch.ops.aten._to_copy.default:
            self.count += arguments[0].data_ptr() == self.address
        return operator(*arguments, **keywords or {})


def test_gradients_of_many_visits_are_summed_in_float32():
    layer, casts = Linear(1, 1), SharedCasts(torch.bfloat16)
    inputs = torch.tensor([1.0] * 300 + [512.0] + [1.0] * 300).bfloat16()  # 512 + 1 would round
    sum(casts.visit(layer)(x.view(1, 1)).float().sum() for x in inputs).backward()
    assert layer.weight.grad.item() == 1112


@pytest.mark.parametrize("recompute", [False, True])
def test_a_loop_casts_once_and_keeps_its_gradients(recompute, monkeypatch):
    stage = StageConfig(loop=Loop(window=3))
    config = ModelConfig(layout="1x4", width=16, vocab_size=VOCABULARY, stages=stage)
    model, ids = randomised(config, torch.float32), random_ids(2, 9)
    model.trunk.recompute = recompute

    def run():
        with Casts(model.trunk.stages[0].blocks[0].feed_forward.up.weight) as casts:
            with torch.autocast("cpu", cache_enabled=False):
                loss = loss_of(model(ids))
            return gradients(model, loss), casts.count

    found, count = run()
    monkeypatch.setattr(SharedCasts, "if_mixed", lambda x: None)
    expected, at_each_visit = run()
    assert count == 1 and at_each_visit >= 4
    assert_close(found, expected)
