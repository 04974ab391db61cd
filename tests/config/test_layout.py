import pytest

from loopfold import Loop, LoopfoldError, ModelConfig, SigmaMoE, StageConfig
from loopfold.config.records import from_plain, to_plain
from loopfold.config.schedule import Visit, draw_loops, loop_counts, schedule
from loopfold.config.stage import parse_layout
from tests.support import random_config


def config(layout, **stage):
    return ModelConfig(layout=layout, width=8, vocab_size=9, stages=StageConfig(**stage))


def spelled(layout, loops=None, **loop):
    return " ".join(
        "ABC"[step.block] if isinstance(step, Visit) else type(step).__name__.lower()
        for step in schedule(config(layout, loop=Loop(**loop)), loops)
    )


def test_the_grammar():
    assert [tuple(stage) for stage in parse_layout("1-2x4e/2-3x1")] == [
        (1, 1, False, False, 1),
        (2, 4, True, True, 2),
        (3, 1, True, False, 1),
    ]
    assert config(" 1 \N{EN DASH} 2×4E/2-1/1").layout == "1-2x4e/2-1"


@pytest.mark.parametrize(
    "layout",
    [
        *("", "-", "2-", "x2", "2x", "2ex2", "2/2e", "2.5", "1 2", "٣", "0", "2x0", "2/0"),
        *("1/2-1/3", "9999", "1x99999", "1/2048", "1000x1000", "9" * 5000, "1-" * 100 + "1"),
    ],
)
def test_bad_layouts_get_one_short_line(layout):
    with pytest.raises(LoopfoldError, match=r"^layout .{1,300}$"):
        parse_layout(layout)


def test_schedules():
    assert spelled("1-2x2/2-1") == "A endpass pool A B endpass A B endpass unpool A endpass"
    assert spelled("3x2", order="aabbcc") == "A A B B C C"
    assert spelled("2x9", loops=2, inject="add") == "inject A B endpass inject A B endpass"
    assert spelled("2", inject="add") == "inject A inject B endpass"


def test_every_visit_has_its_own_slot():
    steps = schedule(config("1-2x3/2-1x2"))
    assert len({(s.stage, s.block, s.number) for s in steps if isinstance(s, Visit)}) == 9


def test_loop_counts():
    two = config("1x2-1-1x3")
    assert [loop_counts(two, n) for n in (None, 5, (4, 1))] == [(2, 3), (5, 5), (4, 1)]
    for bad in (0, 2.5, (1, 2, 3), "2", 10**6):
        with pytest.raises(LoopfoldError):
            loop_counts(two, bad)


def test_drawn_counts_cover_their_range_and_depend_on_the_seed_alone():
    drawn = config("1-1x5-1", loop=Loop(min_loops=2))
    counts = [draw_loops(drawn, seed) for seed in range(50)]
    assert set(counts) == {(2,), (3,), (4,), (5,)}
    assert counts == [draw_loops(drawn, seed) for seed in range(50)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Loop(window=2, inject="none"), "needs injection"),
        (lambda: Loop(order="aabbcc", window=2), "no passes"),
        (lambda: Loop(inject="concat"), "inject must be 'none' or 'add'"),
        (lambda: config("2", loop=Loop(window=2)), "has no loop"),
        (lambda: config("1x2", loop=Loop(min_loops=3)), "between 1 and 2"),
        (lambda: config("2", feed_forward=SigmaMoE()), "marks it with e"),
        (lambda: config("2", shares=0), "shares"),
        (lambda: SigmaMoE(experts=2, active=3), "between 1 and 2"),
        (lambda: ModelConfig(layout="2", width="8", vocab_size=9), "width must be a whole number"),
        (lambda: ModelConfig(layout="2", width=10**9, vocab_size=9), "width must be between"),
    ],
)
def test_bad_configs(make, message):
    with pytest.raises(LoopfoldError, match=message):
        make()


@pytest.mark.parametrize("seed", range(10))
def test_a_stored_config_comes_back_equal(seed):
    original = random_config(seed)
    assert from_plain(ModelConfig, to_plain(original)) == original


def test_one_stage_config_for_all_reaches_the_stages_that_it_suits():
    stages = config("1-2x4e/2-1", feed_forward=SigmaMoE(experts=5), loop=Loop(window=2)).stages
    assert [stage.feed_forward.kind for stage in stages] == ["mlp", "sigma-moe", "mlp"]
    assert [stage.loop.window for stage in stages] == [None, 2, None]
    assert stages[1].feed_forward.experts == 5
