"""A user's part trains, saves, loads, decodes, is planned and is ranked."""

import json
import os
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import loopfold
from loopfold import LoopfoldError, user_code
from loopfold.cli.main import main
from tests.support import flags, python

EXAMPLES = Path(__file__).parents[1] / "examples"
PLUGIN = EXAMPLES / "own_part.py"
SMALL = {"width": 16, "context": 16, "batch_size": 2, "steps": 2, "vocab_size": 300}


@dataclass(frozen=True, kw_only=True)
class Averaging(loopfold.AttentionPart):
    kind: str = "averaging"


class RunningMean(nn.Module):
    """It knows nothing of the cache, and gives no cost."""

    def __init__(self, width, config, scales):
        super().__init__()
        self.output = nn.Linear(width, width)

    def mixed(self, values):
        return values.cumsum(1) / torch.arange(1, values.shape[1] + 1)[:, None]

    def forward(self, queries, keys, values, scope):
        return self.output(self.mixed(values)), {}


@dataclass(frozen=True, kw_only=True)
class Sine(loopfold.FeedForwardPart):
    kind: str = "sine"


class SineLayer(nn.Module):
    def __init__(self, width, config, scales):
        super().__init__()
        self.up, self.down = nn.Linear(width, 5), nn.Linear(5, width)

    def forward(self, routing, x, scope):
        return self.down(self.up(x).sin()), {}


def test_a_plugins_part_works_in_every_command(book, tmp_path, capsys):
    def run(*words):
        user_code.OWN_PARTS.clear()  # as in a new process
        user_code.PLUGINS.clear()
        status = main([*map(str, words), "--json"])
        out, err = capsys.readouterr()
        return json.loads(out) if status == 0 else err

    out, plugin = tmp_path / "run", f"--plugin={PLUGIN}"
    model = "--attention=tempered", "--set=attention.temperature=2", plugin
    trained = run("train", "lm", "--layout=1x2", *model, *flags(data=book, out=out, **SMALL))
    planned = run("plan", "1x2", *model, "--width=16", "--vocab-size=300")
    weights = sum(weight.numel() for weight in loopfold.load(out).parameters())
    assert planned["parameters"] == trained["parameters"] == weights
    assert loopfold.load(out).config.stages[0].attention.temperature == 2
    assert "own_part" not in (out / "config.json").read_text()
    for command in ("generate", out, "--prompt=The", "--max-new-tokens=3"), ("eval", out):
        assert "kind of part 'tempered'; if it is your own, give its file in --plugin" in run(
            *command
        )
        assert isinstance(run(*command, plugin), dict)
    assert run("report", out, plugin)["report"]


def test_plain_modules_obey_the_laws_and_are_ranked(book, tmp_path):
    loopfold.register_part(Averaging)(RunningMean)
    loopfold.register_part(Sine)(SineLayer)
    loopfold.check_laws(Averaging())
    loopfold.check_laws(Sine())
    layouts = "1,attention=averaging", "1,feed-forward=sine", "1,feed_forward.kind=sine"
    study = loopfold.compare(layouts, data=book, out=tmp_path, seeds=1, **SMALL)
    scores = {row["layout"]: row["score"] for row in study["ranking"]}
    assert scores["1,feed-forward=sine"] == scores["1,feed-forward.kind=sine"] != scores[layouts[0]]


def test_registering_again_replaces_a_part_also_for_earlier_configs():
    def run_cell():
        @dataclass(frozen=True, kw_only=True)
        class Mine(loopfold.MLP):
            kind: str = "mine"

        @loopfold.register_part(Mine)
        class Layer(SineLayer):
            pass

        stage = loopfold.StageConfig(feed_forward=Mine())
        return loopfold.ModelConfig(layout="1", width=8, stages=stage), Layer

    (earlier, _), (later, layer) = run_cell(), run_cell()
    for config in (earlier, later):
        assert layer in map(type, loopfold.Trunk(config).modules())


class Peeking(RunningMean):
    def mixed(self, values):
        return values.roll(-1, 1)


class MixingRows(RunningMean):
    def mixed(self, values):
        return values + values.mean(0)


class Counting(RunningMean):
    _calls = 0

    def mixed(self, values):
        self._calls += 1
        return values * self._calls


class Forgetful(RunningMean):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("scale", torch.ones(()), persistent=False)


class Wasteful(RunningMean):
    def mixed(self, values):
        return values @ torch.ones(32, 999).to(values) @ torch.ones(999, 32).to(values) / 9999


@pytest.mark.parametrize(
    ("module", "law"),
    [
        (Peeking, "a later token never changes"),
        (MixingRows, "no other row"),
        (Counting, "keeps no state"),
        (Forgetful, "scale is not stored"),
    ],
)
def test_the_laws_name_what_a_part_breaks(module, law):
    loopfold.register_part(Averaging)(module)
    with pytest.raises(LoopfoldError, match=law):
        loopfold.check_laws(Averaging())


def test_the_laws_hold_a_part_to_the_macs_that_it_claims(monkeypatch):
    loopfold.register_part(Averaging)(Wasteful)
    loopfold.check_laws(Averaging())
    monkeypatch.setattr(Averaging, "cost", lambda self, width: loopfold.PartCost(33 * 32, 1, 1))
    monkeypatch.setattr(Averaging, "sequence_macs", lambda self, width, reach: 0)
    with pytest.raises(LoopfoldError, match="MACs a token"):
        loopfold.check_laws(Averaging())


@pytest.mark.parametrize("claim", ["keeps_cache", "stops_at_documents"])
def test_the_laws_hold_a_part_to_its_claims(claim, monkeypatch):
    loopfold.register_part(Averaging)(RunningMean)
    monkeypatch.setattr(Averaging, claim, True)
    with pytest.raises(LoopfoldError, match={"k": "cached decoding", "s": "document"}[claim[0]]):
        loopfold.check_laws(Averaging())


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\nimport no_such_module", "line 2: No module named"),
        ("def f(:", "cannot import the plugin .*invalid syntax"),
        ("raise SystemExit", "it exits"),
        (PLUGIN.read_text().replace('"tempered"', '"dense"'), "registered already, by loopfold"),
        (PLUGIN.read_text(), "'tempered' is registered already, by Tempered"),
        (PLUGIN.read_text().replace("@dataclass", "# "), "must be a frozen dataclass"),
    ],
    ids=range(6),
)
def test_a_bad_plugin_is_refused_before_any_training(code, message, book, tmp_path):
    (bad := tmp_path / "bad.py").write_text(code)
    with pytest.raises(LoopfoldError, match=message):
        loopfold.train_lm(data=book, out=tmp_path / "run", plugin=[PLUGIN, PLUGIN, bad], **SMALL)
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_workers_get_the_parts_of_a_plugin_and_of_the_script(book, tmp_path):
    script = PLUGIN.read_text().partition("if __name__")[0].replace('"tempered"', '"scripted"')
    options = SMALL | {"data": str(book), "plugin": str(PLUGIN), "seeds": 1, "workers": 2}
    script += "layouts = '1,attention=tempered', '1,attention=scripted'\n"
    script += f"print(loopfold.compare(layouts, out='study', **{options})['finished'])"
    (tmp_path / "script.py").write_text(script)
    assert python("script.py", cwd=tmp_path).stdout == "True\n"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("own_part", "has the lowest bits"),
        ("own_loop", "loop-part=hyper"),
        ("own_objective", "error is 0.0"),
    ],
)
def test_the_examples_are_short_and_run(name, said, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = (EXAMPLES / f"{name}.py").read_text()
    assert len(code.splitlines()) < 60 and "from loopfold" not in code
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert said in capsys.readouterr().out
