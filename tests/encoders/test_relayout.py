import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import EncoderConfig, Head, LoopfoldError, ModelConfig, StageConfig
from loopfold.config.overrides import ModelOptions
from loopfold.config.relayout import converted, own_plan, plans_for, relayout
from loopfold.encoders.shrink.distillation import unfreeze_changed
from loopfold.encoders.shrink.search import with_a_drop, with_a_fold
from loopfold.models.relayout import relaid, relaid_weights
from tests.support import VOCABULARY, random_encoder_config, random_ids, randomised

CLASSES, TAGS = (Head(task=task, labels=("a", "b")) for task in ("classify", "tag"))


def config_of(layout, head=CLASSES):
    encoder = EncoderConfig(head=head)
    return ModelConfig(layout=layout, width=8, vocab_size=VOCABULARY, encoder=encoder)


@pytest.mark.parametrize("seed", range(24))
def test_any_encoder_keeps_its_outputs_in_its_own_plan_and_runs_in_the_others(seed):
    torch.manual_seed(seed)
    model, ids = randomised(random_encoder_config(seed)).eval(), random_ids(2, 13)
    expected = model(ids)
    assert_close(relaid(model, own_plan(model.config))(ids).hidden, expected.hidden)
    tensors = {weight.data_ptr() for weight in model.parameters()}
    plan, draw = own_plan(model.config), random.Random(seed)
    for _ in range(4):
        drops = with_a_drop(plan, [draw.random() for _ in plan])
        plan = draw.choice([*drops, *with_a_fold(model.config, plan)] or [plan])
        other = relaid(model, plan)
        assert {weight.data_ptr() for weight in other.parameters()} <= tensors
        assert expected.logits is None or other(ids).logits.shape == expected.logits.shape


def test_the_kept_blocks_run_in_their_order_at_their_new_strides():
    model, ids = randomised(config_of("5")).eval(), random_ids(2, 13)
    by_hand = randomised(config_of("1-2/3-1/6")).eval()
    for part in ("input", "head", "trunk.norm"):
        by_hand.get_submodule(part).load_state_dict(model.get_submodule(part).state_dict())
    blocks = [block for stage in by_hand.trunk.stages for block in stage.blocks]
    for block, source in zip(blocks, (0, 1, 3, 4), strict=True):
        block.load_state_dict(model.trunk.stages[0].blocks[source].state_dict())
    assert_close(relaid(model, (1, 3, 0, 3, 6))(ids).logits, by_hand(ids).logits)


def test_a_fold_between_the_passes_of_a_loop_keeps_its_blocks_shared():
    model = randomised(config_of("2x4"))
    folded = relaid(model, plans_for(model.config, "2-4/2")[0])
    assert (folded.config.layout, folded.config.stages[1].shares) == ("2x1-2x2/2", 0)
    assert len(list(folded.parameters())) == len(list(model.parameters()))


def test_too_few_blocks_leave_out_the_top_ones_first_and_never_the_last():
    plans = plans_for(config_of("6"), "2-2/2")
    assert plans[0] == (1, 1, 2, 0, 0, 2) and len(plans) > 1 and all(plan[-1] for plan in plans)


@pytest.mark.parametrize(
    ("own", "head", "layout", "message"),
    [
        ("4", CLASSES, "3-3/2", "not added"),
        ("4", CLASSES, "2x2", "keep their loops"),
        ("2x3", CLASSES, "1-5/2", "no fold goes inside a pass"),
        ("4", TAGS, "2-2/2", "must end at stride 1"),
    ],
)
def test_layouts_that_do_not_fit(own, head, layout, message):
    with pytest.raises(LoopfoldError, match=message):
        plans_for(config_of(own, head), layout)


def test_only_what_follows_a_change_is_trained_and_on_copies():
    teacher, plan = randomised(config_of("5")), (1, 1, 1, 2, 2)
    unfreeze_changed(student := relaid(teacher, plan), unchanged=3)
    blocks = [block for stage in student.trunk.stages for block in stage.blocks]
    assert [b.feed_forward.up.weight.requires_grad for b in blocks] == [False] * 2 + [True] * 3
    theirs = {weight.data_ptr() for weight in teacher.parameters()}
    assert all(w.requires_grad != (w.data_ptr() in theirs) for w in student.parameters())


def test_a_funnel_takes_another_fold():
    config = replace(loopfold.preset("B2-2H16"), vocab_size=VOCABULARY)
    assert relayout(config, plans_for(config, "1-2/2-1/6")[0]).config.layout == "1-1/2-1/2-1/6"


def test_a_stage_whose_owner_is_dropped_holds_the_blocks_itself():
    stages = StageConfig(), StageConfig(), StageConfig(shares=1)
    model = randomised(ModelConfig(layout="1-1-1", width=8, vocab_size=VOCABULARY, stages=stages))
    config, sources = converted(model.config, "1-1", None, ModelOptions())
    name = "trunk.stages.1.blocks.0.feed_forward.up.weight"
    assert config.stages[1].shares is None
    assert relaid_weights(model, config, sources)[name].equal(model.state_dict()[name])
