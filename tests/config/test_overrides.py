import json
import shlex
from dataclasses import replace

import pytest

import loopfold
from loopfold import LoopfoldError, ModelConfig, StageConfig
from loopfold.cli.main import main
from loopfold.config.overrides import ModelOptions, from_layout, override_model
from tests.support import TINY, run_job


def built(layout, *texts, **flags):
    options = ModelOptions(set=texts, **flags)
    return override_model(from_layout(layout, options, 64, 50), options.overrides)


def test_a_path_goes_to_the_stages_that_have_it_unless_it_names_one():
    texts = "loop.damping=0.3", "feed-forward.experts=6", "dropout=.1", "stages.0.dropout=0"
    config = built("1-1x2e-1x3", *texts, "tied_head=true", "final_norm=none")
    assert [stage.loop.damping for stage in config.stages] == [0, 0.3, 0.3]
    assert [stage.dropout for stage in config.stages] == [0, 0.1, 0.1]
    assert config.stages[1].feed_forward.experts == 6
    assert config.tied_head and config.final_norm is None


def test_it_equals_the_flag_and_open_sizes_follow():
    assert built("1x2", "attention.heads=4", "loop.window=1") == built("1x2", heads=4, window=1)
    assert built("1x2", "loop.gate.entropy=0.05") == built("1x2", halting_gate=True)
    assert built("1", "attention.kind=window", "attention.span=2") == built(
        "1", attention="window", span=2
    )
    assert built("1", "feed_forward.gated=true").stages[0].feed_forward.hidden == 8 * 64 // 3
    assert built("1x2", "loop.inject=none").stages[0].loop.inject == "none"
    assert ModelOptions(set={"loop": {"norm": True}, "init": "gpt2"}).set == (
        "loop.norm=true",
        "init=gpt2",
    )


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("loop.dampng=0.3", r"no loop\.dampng; did you mean loop\.damping\?"),
        ("damping=0.3", r"did you mean loop\.damping\?"),
        ("recipes.clip=1", r"did you mean recipe\.clip\?"),
        ("stages.1.norm.eps2=1", r"did you mean stages\.1\.norm\.eps\?"),
        ("stages.2.dropout=0", "the stages 0 to 1"),
        ("attention.span=2", r"no attention\.span"),
        ("dropout.x=2", "did you mean dropout"),
        ("loop.damping=high", "damping must be a number"),
        ("loop.damping=2", "from 0 to below 1"),
        ("loop.damping", "a path and a value"),
        ("dropout=0 dropout=0.1", "twice"),
        ("loop={} loop.norm=true", "both whole and field by field"),
        ("width=8", "give --width"),
        ("attention.kind=mlp", "attention must be"),
        ("attention.kind=windw", "did you mean window"),
        ("loop.min_loops=1 loop.poisson=0.5", "give one"),
    ],
)
def test_bad_settings_are_refused(texts, message):
    with pytest.raises(LoopfoldError, match=message):
        built("1-1x2", *texts.split())


@pytest.mark.parametrize("name", ["lm", "mlm", "electra", "icl", "table", "reasoning"])
def test_every_train_command_takes_it(name, jobs, tmp_path):
    out = tmp_path / "run"
    run_job(**jobs[name], out=out, steps=1, set=["norm.eps=0.001", "recipe.betas=[0.8,0.9]"])
    record = json.loads((out / "run.json").read_text())
    assert {stage.norm.eps for stage in loopfold.load(out).config.stages} == {0.001}
    assert record["settings"]["recipe"]["betas"] == [0.8, 0.9]
    assert main(shlex.split(record["command"])[1:]) == 0  # it is the same run


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("icl", "loop.window=1", "the curriculum sets"),
        ("icl", "loop.pass_loss=true", "takes no halting gate or pass_loss"),
        ("reasoning", "loop.poisson=0.5", "follow its problems"),
        ("mlm", "separate_documents=true", "for language models"),
        ("lm", "recipe.clipp=1", r"did you mean recipe\.clip"),
    ],
)
def test_what_a_command_would_not_honour_is_refused(name, text, message, jobs, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        run_job(**jobs[name], out=tmp_path / "run", steps=1, set=text)
    assert not (tmp_path / "run").exists()


def test_train_and_compare_take_configs(book, tmp_path):
    stage = StageConfig(loop=loopfold.Loop(damping=0.2))
    config = ModelConfig(layout="1x2", width=16, vocab_size=300, context=16, stages=stage)
    options = {"data": book, "steps": 2, "batch_size": 2}
    alone = loopfold.train_lm(config=config, out=tmp_path / "run", **options)
    assert replace(loopfold.load(tmp_path / "run").config, end_token=None) == config
    layouts = {"Mine!": config, "typed": "1x2,loop.damping=0.2", "..": "1x2", "flat": "1"}
    study = loopfold.compare(
        layouts, out=tmp_path / "study", seeds=1, set="loop.damping=0.2", **options
    )
    scores = {row["layout"]: row["score"] for row in study["ranking"]}
    assert scores.pop("flat") != alone["bits_per_byte"]
    assert list(scores.values()) == [alone["bits_per_byte"]] * 3
    assert len(list((tmp_path / "study/runs").iterdir())) == 4
    with pytest.raises(LoopfoldError, match="leave out the layout"):
        loopfold.train_lm(config=config, data=book, out=tmp_path / "other", **TINY)
