import pytest
import torch

import loopfold
from loopfold.config.cost import cost
from loopfold.config.presets import PRESETS, preset_training
from loopfold.config.recipe import Budget
from loopfold.config.sizing import Speed, derive_width
from tests.support import model_class

PAPER = {  # MoEUT's parameters, and its dense baseline's parameters and MACs in millions
    "44m": (44_345_792, 44.5, 51.3),
    "126m": (125_669_696, 125.7, 138.4),
    "244m": (243_326_784, 243.6, 264.8),
    "319m": (318_107_456, 319.3, 353.0),
    "728m": (727_424_320, 728.7, 802.2),
    "1040m": (1_040_319_296, 1044.3, 1132.5),
}


@pytest.mark.parametrize("size", PAPER)
def test_sizes_are_the_papers(size):
    sparse, dense, unshared = (
        loopfold.plan(f"{f}-{size}") for f in ("moeut", "dense", "sigma-moe")
    )
    without_head = dense["macs_per_token"] - dense["width"] * 8000
    assert sparse["parameters"] == PAPER[size][0]
    assert (round(dense["parameters"] / 1e6, 1), round(without_head / 1e6, 1)) == PAPER[size][1:]
    assert unshared["parameters"] == pytest.approx(sparse["parameters"], rel=0.01)


def test_the_unshared_baseline():
    configs = [loopfold.preset(f"sigma-moe-{size}") for size in ("44m", "244m")]
    assert [(c.layout, c.stages[0].feed_forward.experts) for c in configs] == [
        ("16e", 17),
        ("18e", 40),
    ]


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_builds_as_planned(name):
    config = loopfold.preset(name)
    with torch.device("meta"):
        model = model_class(config)(config)
    assert sum(weight.numel() for weight in model.parameters()) == cost(model.config).parameters


def test_the_papers_recipe():
    (small, budget), (large, _) = preset_training("moeut-44m"), preset_training("dense-244m")
    assert (budget.steps, small.batch_size, small.clip, large.clip) == (100_000, 64, 0.1, 0.25)
    assert [small.rate_at(0, p) for p in (0, 0.5, 1)] == pytest.approx([2.5e-4, 1.375e-4, 2.5e-5])
    assert large.rate_at(1999, 0.02) == pytest.approx(1.25e-4)


def test_an_unknown_preset_suggests_one():
    with pytest.raises(loopfold.LoopfoldError, match="did you mean moeut-44m"):
        loopfold.preset("moeut44m")


def test_the_derived_width_grows_with_the_budget_but_not_past_the_data():
    def width(minutes, tokens):
        def build(width):
            return loopfold.ModelConfig(layout="4", width=width, vocab_size=4096, context=256)

        return derive_width(build, Budget(minutes=minutes), 16, tokens, Speed.of("cpu", threads=2))

    assert width(1, 10**9) < width(10, 10**9) < width(1000, 10**9)
    assert width(1000, 10**5) == 64
