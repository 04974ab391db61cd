import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import MLP, EncoderConfig, Head, ModelConfig, StageConfig
from loopfold.config.relayout import Width
from loopfold.encoders.pair_tokenizer import Piece
from loopfold.encoders.shrink.repair import Calibration
from loopfold.encoders.shrink.search import with_a_drop, with_a_fold
from loopfold.encoders.shrink.work import Shape, Work
from loopfold.encoders.tasks.inference import infer
from loopfold.encoders.tasks.task import Example
from loopfold.models.relayout import relaid
from tests.support import VOCABULARY, random_encoder_config, random_ids, randomised


class SquaredError:
    """Stands in for a task's agreement, and suits any head."""

    def loss(self, example, ours, theirs):
        return sum((a - b).square().sum() for a, b in zip(ours, theirs, strict=True))


def examples(count, seed):
    rng = random.Random(seed)
    texts = (rng.choices(range(VOCABULARY), k=rng.randint(9, 12)) for _ in range(count))
    return [Example(None, [Piece(ids, None, 1)]) for ids in texts]


def calibrated(model, count=300):
    calibration = Calibration(model, SquaredError(), seed=0)
    list(calibration.read(examples(count, 0)))
    return calibration, Work(model.config, [10], int8=False)


def tagger(layout="3", placement="post"):
    attention, mlp = loopfold.Attention(heads=4, bias=True), MLP(activation="gelu", bias=True)
    norm = loopfold.Norm(placement=placement)
    config = ModelConfig(
        layout=layout,
        width=16,
        vocab_size=VOCABULARY,
        encoder=EncoderConfig(head=Head(task="tag", labels=("a", "b", "c"))),
        stages=StageConfig(attention=attention, feed_forward=mlp, norm=norm),
    )
    torch.manual_seed(0)
    return randomised(config, torch.float32).eval().requires_grad_(False)


def error(model, original):
    ours, theirs = (infer(one, examples(60, 1)) for one in (model, original))
    return sum(float((a[0] - b[0])[:9].square().sum()) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("placement", ["post", "pre"])
@pytest.mark.parametrize(
    ("layout", "plan", "share"),
    [("3", (1, 1, 1), 0.4), ("3", (1, 0, 1), 1), ("3", (1, 2, 1), 1), ("1x3", (1, 1, 1), 0.4)],
    ids=["narrowed", "dropped", "folded", "shared"],
)
def test_repair_brings_a_candidate_closer_and_leaves_the_original(layout, plan, share, placement):
    model = tagger(layout, placement)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    calibration, work = calibrated(model)
    shape = work.narrowed(plan, share, calibration.merits)
    damaged = relaid(model, *shape, calibration.merits)
    assert error(calibration.repaired(shape), model) < 0.8 * error(damaged, model)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in model.modules())


def test_damping_keeps_a_fit_near_the_old_weights():
    model = tagger()
    calibration, work = calibrated(model, 40)
    shape = work.narrowed((1, 1, 1), 0.4, calibration.merits)
    damaged, free = relaid(model, *shape, calibration.merits), calibration.repaired(shape)
    calibration.damping = 100
    assert error(calibration.repaired(shape), damaged) < 0.05 * error(free, damaged)


def test_the_heads_and_units_that_do_nothing_are_cut_first():
    model = tagger("2")
    first, second = model.trunk.stages[0].blocks
    first.attention.output.weight[:, 4:12] = 0
    second.feed_forward.down.weight[:, ::2] = 0
    calibration, work = calibrated(model, 40)
    idle = Shape((1, 1), (Width(2, 64), Width(4, 32)))
    assert error(relaid(model, *idle, calibration.merits), model) < 1e-6
    nearly = work.narrowed((1, 1), 0.8, calibration.merits).widths
    assert nearly[0].hidden == 64 and nearly[1].heads == 4 and nearly != work.whole.widths


@pytest.mark.parametrize("seed", range(24))
def test_any_encoder_can_be_narrowed_folded_repaired_and_stored(seed, tmp_path):
    torch.manual_seed(seed)
    model = randomised(random_encoder_config(seed), torch.float32).eval().requires_grad_(False)
    (calibration, work), ids = calibrated(model, 12), random_ids(2, 13)
    own, merits = work.whole.plan, calibration.merits
    plans = own, *with_a_fold(model.config, own), *with_a_drop(own, work.merits_by_unit(merits))
    shape = work.narrowed(random.Random(seed).choice(plans), 0.5, merits)
    assert work.of(shape) < work.of(work.whole) or not any(map(any, work.whole.widths))
    loopfold.save(small := calibration.repaired(shape), tmp_path)
    assert_close(loopfold.load(tmp_path)(ids).pooled, small(ids).pooled)
    assert small(ids).pooled.isfinite().all()


def test_a_head_for_each_token_gets_only_folds_that_unfold():
    config = tagger("6").config
    assert with_a_fold(config, (1,) * 6)[1] == (1, 1, 2, 2, 2, 1)
    classifier = replace(config, encoder=EncoderConfig(head=Head(task="regress")))
    assert with_a_fold(classifier, (1, 1, 0, 2, 2, 2))[-1] == (1, 1, 0, 2, 4, 4)
