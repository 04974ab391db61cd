import gc
from contextlib import contextmanager
from unittest import mock

import huggingface_hub.constants
import pytest
import torch

import loopfold
from loopfold import user_code
from loopfold.training.step import Updater
from tests.support import TINY, TINY_ENCODER, prose, reviews, shortcuts, training_jobs, write_csv

gc.set_threshold(100_000)  # with torch's many objects alive, collecting takes a tenth of the time


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A name that is no folder would be looked up on the hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def quick(request):
    with shortcuts(draws=request.path.parent.name == "report"):
        yield


@pytest.fixture(autouse=True)
def no_own_parts():
    """What a test registers is forgotten after it."""
    yield
    user_code.OWN_PARTS.clear()
    user_code.PLUGINS.clear()


@pytest.fixture(scope="session")
def book(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text(prose(1500), encoding="utf-8", newline="\n")
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, book):
    """A finished run. Tests that change it work on a copy."""
    out = tmp_path_factory.mktemp("trained") / "run"
    loopfold.train_lm(data=book, out=out, steps=60, **TINY)
    return out


@pytest.fixture(scope="session")
def encoder(tmp_path_factory, book):
    """A pretrained one."""
    out = tmp_path_factory.mktemp("encoder") / "run"
    loopfold.train_mlm(data=book, out=out, steps=80, **TINY_ENCODER)
    return out


@pytest.fixture(scope="session")
def classifier(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("classifier")
    data = write_csv(folder / "train.csv", [("text", "label"), *reviews(200)])
    loopfold.finetune(encoder, data=data, out=folder / "run", steps=80, learning_rate=0.004)
    return folder / "run"


@pytest.fixture(scope="session")
def jobs(tmp_path_factory, book, encoder, classifier):
    return training_jobs(tmp_path_factory.mktemp("jobs"), book, encoder, classifier)


@pytest.fixture
def fail_at_step():
    """A block in which training dies, without a chance to save, as it begins the given step."""

    @contextmanager
    def block(fatal):
        original = Updater.step

        def step(self, number, rate):
            if number == fatal:
                raise SystemError
            return original(self, number, rate)

        with mock.patch.object(Updater, "step", step), pytest.raises(SystemError):
            yield

    return block
