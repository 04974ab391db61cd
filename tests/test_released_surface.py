"""A program written against a release must work with every later one.

Each `released.json` lists the names, keywords and flags that a release added. More may come, but
none may change. What no signature shows is used here as the manual showed it.
"""

import dataclasses
import inspect
import json
import re

import pytest
import torch

import loopfold
from loopfold.cli.main import main
from tests.support import FIXTURES

RELEASES = {
    path.parent.name: json.loads(path.read_text("utf-8"))
    for path in sorted(FIXTURES.glob("*/released.json"))
}
NEW_DEFAULTS = {"compile": "None"}  # still off on a CPU, and by the budget on a GPU
NOW_THE_MODELS = {"generate": "max_new_tokens temperature top_p", "LanguageModel.generate": "top_p"}
NOW_OPTIONAL = [("train_lm", "data"), ("generate", "prompt")]  # to convert, and to converse


def released(section):
    cases = [
        pytest.param(name, then, id=f"{release}-{name}")
        for release, listed in RELEASES.items()
        for name, then in listed[section].items()
    ]
    return pytest.mark.parametrize(("name", "then"), cases)


def signature(name):
    """Each parameter's default, and the parameters that may be given by position."""
    function = loopfold
    for part in name.split("."):
        function = getattr(function, part)
    parameters = inspect.signature(function).parameters.values()
    return {
        "positional": [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD],
        "defaults": {p.name: shown(p) for p in parameters},
    }


def shown(parameter):
    if parameter.default is parameter.empty:
        return "required"
    is_config = dataclasses.is_dataclass(parameter.default) or "Config(" in repr(parameter.default)
    return "a config" if is_config else repr(parameter.default)


def flags_of(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    listed = re.findall(r"^\W{1,4}(--\w[\w-]*)(?:, (--no-[\w-]+))?", capsys.readouterr().out, re.M)
    return {flag for both in listed for flag in both if flag}


def test_every_released_name_is_there():
    names = [name for listed in RELEASES.values() for name in listed["names"]]
    assert set(names) <= set(loopfold.__all__) and all(getattr(loopfold, name) for name in names)


@released("signatures")
def test_functions_methods_and_configs_take_what_they_took(name, then):
    now = signature(name)
    assert now["positional"][: len(then["positional"])] == then["positional"]
    expected = {key: NEW_DEFAULTS.get(key, value) for key, value in then["defaults"].items()}
    expected |= {key: "()" for function, key in NOW_OPTIONAL if function == name}
    expected |= {"data": "None"} if name == "shrink" else {}  # to quantise alone
    expected |= dict.fromkeys(NOW_THE_MODELS.get(name, "").split(), "None")
    assert {key: now["defaults"].get(key) for key in expected} == expected
    listings = [listed["signatures"].get(name, {"defaults": {}}) for listed in RELEASES.values()]
    added = set(now["defaults"]).difference(*(listing["defaults"] for listing in listings))
    assert [key for key in added if now["defaults"][key] == "required"] == []


@released("commands")
def test_commands_take_the_flags_that_they_took(name, then, capsys):
    assert set(then) <= flags_of(name, capsys)


def test_the_names_that_need_an_extra_are_there():
    assert all([loopfold.TransformersConfig, loopfold.TransformersModel, loopfold.SentenceModule])


def test_a_part_is_given_what_the_manual_showed():
    seen = []

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Spy(loopfold.FeedForwardPart):
        kind: str = "spy"

        def cost(self, width):
            return loopfold.PartCost(parameters=1, macs=0, activations=0)._replace(macs=width)

    @loopfold.register_part(Spy)
    class SpyLayer(torch.nn.Module):
        def __init__(self, width, config, scales):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.tensor(scales.inner * scales.output))

        def forward(self, routing, x, scope):
            seen.append(scope)
            return self.gain * routing, {}

    sizes = {"layout": "1x2", "width": 8, "vocab_size": 9}
    sizes["stages"] = loopfold.StageConfig(feed_forward=Spy())
    config = loopfold.ModelConfig(**sizes)
    loopfold.LanguageModel(config)(torch.tensor([[1, 2, 0, 3]]))
    assert [scope.number for scope in seen] == [0, 1]
    assert seen[0].queries.positions.tolist() == [[0, 1, 2, 3]]

    encoder = loopfold.Encoder(loopfold.ModelConfig(encoder=loopfold.EncoderConfig(), **sizes))
    encoder(torch.tensor([[1, 2, 3]]), attention_mask=torch.tensor([[1, 1, 0]]))
    assert seen[-1].seen.flatten().tolist() == [True, True, False]


def test_a_part_may_keep_a_cache_and_stop_at_documents():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mean(loopfold.AttentionPart):
        kind: str = "mean"
        keeps_cache = True
        stops_at_documents = True

    @loopfold.register_part(Mean)
    class MeanLayer(torch.nn.Module):
        def __init__(self, width, config, scales):
            super().__init__()
            self.output = torch.nn.Linear(width, width)

        def forward(self, queries, keys, values, scope):
            info, kept = scope.queries, values[:, None]
            if scope.slot is not None:
                (kept,) = scope.slot.extend([kept], info.index, info.past + info.size)
            places = torch.arange(kept.shape[2])
            read = places <= info.index[..., None]
            if info.begins is not None:
                read = read & (places * info.stride >= info.begins[..., None])
            total = (read[..., None] * kept).sum(2)
            return self.output(total / read.sum(-1, keepdim=True).clamp(min=1)), {}

    loopfold.check_laws(Mean())


def test_a_trunk_a_trace_and_muon_work_as_the_manual_showed():
    trunk, trace = loopfold.Trunk(loopfold.ModelConfig(layout="2x3e", width=8)), loopfold.Trace()
    assert trunk.recompute is False
    hidden, aux_loss = trunk(torch.randn(2, 5, 8), mask=None, loops=None, trace=trace)
    _, state = trace.passes[-1]
    assert torch.equal(trunk.norm(state), hidden) and aux_loss.ndim == 0
    visit = trace.visits[-1]
    assert (visit.step.stage, visit.step.block, visit.step.number) == (0, 1, 2)
    assert visit.state.shape == hidden.shape and visit.routes["feed_forward"].chosen.numel()

    weight = torch.nn.Parameter(torch.ones(4, 4))
    weight.grad = torch.eye(4)
    loopfold.Muon([weight], lr=0.1, weight_decay=0.0).step()
    assert weight[0, 0] < 1


def test_an_objective_has_the_attributes_that_the_manual_showed(tmp_path):
    class Own(loopfold.Objective):
        metric = "error"

        def batch(self, step, indices):
            assert self.seed == 3 and len(self.example_numbers(step, indices)) == len(indices)
            return {"ids": torch.tensor([self.shuffled(step, indices, 9)])}

        def forward(self, batch):
            out = self.model(batch["ids"])
            return loopfold.Loss(out.logits.square().sum(), 1, out.aux_loss)

        def validate(self, micro_batch):
            return {"error": 0.5}

    model = loopfold.LanguageModel(loopfold.ModelConfig(layout="1", width=8, vocab_size=9))
    entries, recipe = [], loopfold.Recipe(batch_size=2)
    run = {"steps": 2, "seed": 3, "micro_batch": 2, "compile": False, "on_log": entries.append}
    result = loopfold.fit(Own(model), out=tmp_path / "run", recipe=recipe, **run)
    assert result["error"] == 0.5 and {"out", "report", "steps", "seconds"} <= result.keys()
    assert entries and (tmp_path / "run/model.safetensors").is_file()


def test_a_pipeline_knows_its_task_and_labels():
    classify = loopfold.pipeline(FIXTURES / "release-2/inputs/classifier")
    assert (classify.task, list(classify.labels)) == ("classify", ["bad", "good"])
    assert {"prediction", "confidence", "probabilities"} <= classify("A letter.")[0].keys()
