"""An objective with its command takes new files and one line of the registry."""

import ast
import json
import sys
import types
from collections import Counter
from pathlib import Path

import pytest
import torch

import loopfold
from loopfold import ModelConfig, registry
from loopfold.cli.main import main
from loopfold.config.options import option, takes
from loopfold.config.recipe import Recipe
from loopfold.training.fit import fit_job
from loopfold.training.job import Job
from loopfold.training.objective import Loss, Objective
from loopfold.training.options import RunOptions


class Copying(Objective):
    def batch(self, step, indices):
        return torch.tensor([[n % 7] * 4 for n in self.example_numbers(step, indices)])

    def forward(self, batch):
        logits = self.model(batch).logits.flatten(0, 1)
        total = torch.nn.functional.cross_entropy(logits, batch.flatten(), reduction="sum")
        return Loss(total, batch.numel(), torch.zeros(()))

    def validate(self, micro_batch):
        assert not self.model.training and not torch.is_grad_enabled()
        loss = self(self.batch(0, range(7)))
        return {"loss": float(loss.total / loss.count)}


class TrainCopy(RunOptions):
    """Learn to copy."""

    layout: str = option("", "1")
    flavour: str = option("", "plain")


class CopyJob(Job):
    def __init__(self, options):
        super().__init__(options)
        self.config = ModelConfig(layout=options.layout, width=16, vocab_size=7, context=4)
        self.recipe = self.with_flags(Recipe(learning_rate=0.05, warmup_steps=0))
        self.choices = {"flavour": options.flavour}

    def objective(self):
        model = loopfold.LanguageModel(self.config)
        return Copying(model, self.recipe.batch_size, self.options.seed)

    def describe(self):
        return f"Training {self.model_name} to copy"


@takes(TrainCopy)
def train_copy(options):
    return fit_job(CopyJob(options))


@pytest.fixture
def as_new_folder(monkeypatch):
    """This file stands in for the modules of a folder `toy` in the package."""
    module = types.ModuleType("toy")
    vars(module).update(globals())
    for name in ("toy", "toy.options", "toy.train"):
        monkeypatch.setitem(sys.modules, f"loopfold.{name}", module)


def test_a_new_objective_trains_resumes_and_reports(as_new_folder, monkeypatch, tmp_path, capsys):
    command = registry.Command("toy.train:train_copy", "TrainCopy", "CopyJob")
    monkeypatch.setitem(registry.COMMANDS, "train copy", command)

    def train(*flags):
        status = main(["train", "copy", "--out", str(tmp_path), "--json", *flags])
        out, err = capsys.readouterr()
        return json.loads(out or "{}") | {"status": status, "err": err}

    first, again, longer = train("--steps=4"), train("--steps=4"), train("--steps=20")
    assert "finished already" in again["err"] and "Resuming from step 4" in longer["err"]
    assert longer["loss"] < first["loss"] == again["loss"] and (tmp_path / "report.html").exists()
    assert "another model.layout" in train("--layout=2")["err"]
    assert "another flavour" in train("--flavour=other")["err"]


def test_every_place_exists():
    places = [*registry.MODELS.values(), *(p for both in registry.PARTS.values() for p in both)]
    for kind in map(registry.find, registry.MODELS.values()):
        places += filter(None, [kind.model, kind.evaluate, kind.predict])
    assert all(callable(registry.find(place)) for place in places)
    assert [registry.find(config).kind for config, _ in registry.PARTS.values()] == [
        *registry.PARTS
    ]
    for name, kind in registry.MODELS.items():
        place = registry.find(kind).model
        assert name == (registry.find(place).kind if place else "trunk")


def test_no_two_classes_share_a_name():
    files = Path(loopfold.__file__).parent.rglob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text("utf-8"))))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []
