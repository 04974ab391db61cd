import pytest
from torch.testing import assert_close

from loopfold import ModelConfig, StageConfig, SwitchHead
from loopfold.nn.attention.softmax import SwitchHeadAttention
from tests.support import VOCABULARY, gradients, loss_of, random_ids, randomised


@pytest.mark.parametrize("value_router", [False, True])
def test_one_expert_for_each_head_is_one_dense_product(value_router, monkeypatch):
    attention = SwitchHead(heads=3, head_size=4, experts=1, value_router=value_router)
    stage = StageConfig(attention=attention)
    model = randomised(ModelConfig(layout="1e", width=10, vocab_size=VOCABULARY, stages=stage))
    ids = random_ids(2, 7)
    routed = model(ids)
    monkeypatch.setattr(SwitchHeadAttention, "_is_dense", lambda self, x: True)
    dense = model(ids)
    assert_close(dense, routed)
    assert_close(gradients(model, loss_of(dense)), gradients(model, loss_of(routed)))
