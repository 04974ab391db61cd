from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import EncoderConfig, Head, LoopfoldError, ModelConfig, StageConfig
from loopfold.config.cost import cost
from loopfold.config.presets import preset_training
from loopfold.encoders.objectives import generator_of
from loopfold.nn.folds import AttentionPool, EncoderPool, EncoderUnpool, at_each_stride
from loopfold.nn.sequence import encoder_info
from tests.support import VOCABULARY, random_ids, randomised


def folded(values, real, r=2, kind="mean", **rule):
    """Pooled values, their mask and positions, and the values unpooled again."""
    config = ModelConfig(layout=f"1-1/{r}", width=2, vocab_size=2, encoder=EncoderConfig(**rule))
    x, mask = torch.tensor(values).float()[None, :, None], torch.arange(len(values))[None] < real
    fine, coarse = at_each_stride(config, encoder_info(x, mask, config.encoder)).values()
    pooled = EncoderPool(1, r, kind, config.encoder)(x, fine, coarse, None)[0]
    back = EncoderUnpool(1, r, kind, config.encoder)(pooled, coarse, fine, None)[0]
    return [t.flatten().tolist() for t in (pooled, coarse.real.int(), coarse.positions, back)]


def test_the_rules_of_pooling():
    x = [10, 1, 3, 5, 7, 9]
    assert folded(x, 4) == [[10, 2, 5, 0], [1, 1, 1, 0], [0, 1, 3, 5], [10, 2, 2, 5, 5, 0]]
    assert folded(x, 4, kind="max")[0] == [10, 3, 5, 0]
    assert folded(x, 4, padding="any")[:2] == [[10, 2, 6, 9], [1, 1, 1, 0]]
    assert folded(x, 4, padding="all") == folded(x, 4)
    assert folded(x, 4, truncate=True) == [[10, 2, 0], [1, 1, 0], [0, 1, 3], [10, 2, 2, 0, 0, 0]]
    assert folded(x, 6, truncate=True) == [[10, 2, 6], [1, 1, 1], [0, 1, 3], [10, 2, 2, 6, 6, 0]]
    assert folded(x, 6, r=3) == [[10, 3, 8], [1, 1, 1], [0, 1, 4], [10, 3, 3, 3, 8, 8]]
    assert folded(x, 5, separate_cls=False)[::2] == [[5.5, 4, 7], [0, 2, 4]]
    assert folded(x, 4, kind="linear") == folded(x, 4)
    assert folded([10, 1], 2, truncate=True)[0] == [10, 1]


def test_an_attention_pool_weights_members_by_what_cls_pays_them():
    config = ModelConfig(layout="1-1/2", width=6, vocab_size=2, encoder=EncoderConfig())
    x, mask = torch.randn(1, 7, 6), torch.arange(7)[None] < 4
    fine, coarse = at_each_stride(config, encoder_info(x, mask, config.encoder)).values()
    pool, real = AttentionPool(6, 2, config.encoder, heads=2, size=3), x[0, :4]
    scores = (pool.key(real) * pool.query(real[0])).view(4, 2, 3).sum(2) / 3**0.5
    paid = scores.softmax(0).mean(1)[1:3]
    expected = torch.stack([real[0], paid @ real[1:3] / paid.sum(), real[3], torch.zeros(6)])
    assert_close(pool(x, fine, coarse, None)[0][0], expected)


def test_pooling_by_attention_needs_an_encoder_with_heads():
    stage = StageConfig(pool="attention", attention=loopfold.Convolution())
    for encoder, message in ((None, "for encoders"), (EncoderConfig(), "has no heads")):
        with pytest.raises(LoopfoldError, match=message):
            ModelConfig(layout="1-1/2-1", width=8, vocab_size=2, stages=stage, encoder=encoder)


def small(name="B1-2x2-1H16D1", **encoder):
    config = replace(loopfold.preset(name), vocab_size=VOCABULARY)
    return randomised(replace(config, encoder=replace(config.encoder, **encoder)), torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("attention", [loopfold.Relative(), loopfold.Attention()])
def test_a_wholly_masked_row_is_finite_in_half_precision(dtype, attention):
    config = ModelConfig(
        layout="1-1/4-1", width=16, vocab_size=VOCABULARY, stages=StageConfig(attention=attention)
    )
    model = loopfold.Encoder(config).to(dtype).eval()
    out = model(random_ids(2, 7), torch.tensor([[0] * 7, [1] * 7]))
    assert out.hidden.dtype == dtype and out.hidden.isfinite().all()


@pytest.mark.parametrize("layout", ["2", "1-1/2-1", "1-1x3e/2-1/4"])
def test_a_wholly_masked_row_has_finite_gradients_under_float16_autocast(layout):
    config = ModelConfig(
        layout=layout, width=32, vocab_size=VOCABULARY, encoder=loopfold.EncoderConfig()
    )
    model = randomised(config, torch.float32)
    with torch.autocast("cpu", torch.float16):
        out = model(random_ids(3, 9), torch.arange(9) < torch.tensor([[9], [0], [4]]))
    (out.hidden.sum() + out.pooled.sum()).backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_kept_positions_follow_the_weights_and_the_length():
    model = small().eval()
    for tokens in (9, 300, 9):
        ids = random_ids(1, tokens)
        with torch.inference_mode():
            kept = model(ids).hidden
        assert_close(kept, model(ids).hidden)
        model.trunk.stages[0].blocks[0].attention.distance.weight.data.mul_(-1.5)


def test_an_unreadable_token_reaches_no_other():
    model, ids = small("L2H16").eval(), random_ids(1, 6)
    other, readable = ids.clone(), torch.arange(6)[None] != 3
    other[0, 3] = (other[0, 3] + 1) % VOCABULARY
    first, second = (model.encode(row, readable=readable).hidden for row in (ids, other))
    assert_close(first[readable], second[readable])
    assert not torch.allclose(model(ids).hidden[readable], model(other).hidden[readable])


def test_a_mean_summary_leaves_padding_out():
    model, ids = small(summary="mean", unit_summary=True).eval(), random_ids(1, 8)
    mean = model(ids[:, :5]).hidden.mean(1)
    assert_close(model(ids, torch.arange(8)[None] < 5).pooled, mean / mean.norm())


@pytest.mark.parametrize(
    ("name", "layout", "width"),
    [
        ("B6-3x2-3x2H768D2", "6-3x2/2-3x2/4-2", 768),
        ("funnel-b4-4-4", "4-4/2-4/4", 768),
        ("funnel-xlarge", "10-10/2-10/4-2", 1024),
        ("L24", "24", 1024),
        ("b6-6-6h512", "6-6/2-6/4", 512),
    ],
)
def test_the_papers_notation(name, layout, width):
    plan = loopfold.plan(name)
    assert (plan["layout"], plan["width"]) == (layout, width)


def test_the_papers_sizes_and_recipes():
    flat, d = loopfold.plan("L12"), 768
    assert flat["parameters"] == 12 * (13 * d * d + 17 * d) + (30_522 + 2) * d
    for name, parameters, macs in [("B4-4-4", 1, 0.58), ("B6-6-6", 1.39, 0.88)]:
        plan = loopfold.plan(name)
        assert plan["parameters"] / flat["parameters"] == pytest.approx(parameters, abs=0.01)
        assert plan["macs_per_token"] / flat["macs_per_token"] == pytest.approx(macs, abs=0.03)
    (base, _), (large, budget) = preset_training("B10-10-10"), preset_training("funnel-large")
    assert (base.learning_rate, large.batch_size, budget.steps) == (8e-5, 8192, 500_000)

    generator = generator_of(loopfold.preset("funnel-small"))
    stage = generator.stages[0]
    assert (generator.width, stage.attention.shape, stage.feed_forward.hidden) == (
        192,
        (3, 64),
        768,
    )
    assert generator.embed_width == d and cost(generator).parameters < 0.3 * flat["parameters"]


def test_what_does_not_fit_is_refused():
    funnel = loopfold.preset("B1-1H16")
    with pytest.raises(LoopfoldError, match="a head for each token must end at stride 1"):
        replace(funnel, encoder=EncoderConfig(head=Head(task="answer")))
    with pytest.raises(LoopfoldError, match="give it to Encoder"):
        loopfold.LanguageModel(funnel)
    with pytest.raises(LoopfoldError, match="relative attention is for encoders"):
        loopfold.LanguageModel(replace(loopfold.preset("L1H16"), encoder=None))
    with pytest.raises(LoopfoldError, match="token types must lie between 0 and 1"):
        small(token_types=2)(random_ids(1, 3), None, torch.tensor([[0, 1, 2]]))
