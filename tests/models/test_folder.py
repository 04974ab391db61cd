import json
import shutil

import pytest
import torch

import loopfold
from loopfold import LoopfoldError
from tests.support import python, random_config, randomised


def test_a_model_stored_in_half_precision_loads_in_float32_and_eval_mode(tmp_path):
    loopfold.save(randomised(random_config(0), torch.bfloat16), tmp_path)
    model = loopfold.load(tmp_path)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert not model.training and model.tokenizer_json is None


def test_the_tokenizer_travels_with_the_model(trained, tmp_path):
    loopfold.save(loopfold.load(trained), tmp_path)
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        assert (tmp_path / name).read_bytes() == (trained / name).read_bytes()


def edit(**changes):
    return lambda data: json.dumps(json.loads(data) | changes).encode()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-9], "model.safetensors is damaged"),
        ("config.json", lambda data: data[:40], "cannot read .*config.json"),
        ("config.json", lambda data: b"[]", "no format_version"),
        ("config.json", edit(format_version=2), "upgrade"),
        ("config.json", edit(widht=2), "did you mean width"),
        ("config.json", edit(width=64), "does not fit its config"),
        ("config.json", edit(stages=[{"attention": {"kind": "x"}}]), "unknown kind of part 'x'"),
        ("tokenizer.json", lambda data: data[:40], "not a whole tokenizer.json"),
    ],
)
def test_a_damaged_folder_is_named(name, damage, message, trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "copy")
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(LoopfoldError, match=message):
        loopfold.generate(folder, "The")


def test_a_model_needs_no_library_beyond_torch_numpy_and_safetensors(trained):
    script = (
        "import sys, torch, loopfold;"
        f"loopfold.load({str(trained)!r}).generate(torch.tensor([[1]]), 2);"
        "print({'tokenizers', 'pyarrow', 'rich', 'tyro', 'transformers'} & set(sys.modules))"
    )
    assert python("-c", script, check=True).stdout.strip() == "set()"


def test_a_wrapped_model_is_saved_under_its_own_names(tmp_path):
    model = randomised(random_config(0), torch.float32)
    model.head.weight = model.input.embedding.weight
    loopfold.save(torch.nn.DataParallel(torch.compile(model, backend="eager")), tmp_path)
    torch.testing.assert_close(loopfold.load(tmp_path).state_dict(), model.state_dict())
    with pytest.raises(LoopfoldError, match="cannot save a Linear"):
        loopfold.save(torch.nn.Linear(1, 1), tmp_path)


class OwnNorm(torch.nn.LayerNorm):
    pass


class OwnModel(loopfold.LanguageModel):
    def logits(self, states, cache=None):
        return 2 * self.head(states)


@pytest.mark.parametrize(
    ("path", "name", "value", "named"),
    [
        ("trunk", "norm", torch.nn.RMSNorm(8), "trunk.norm"),
        ("trunk.norm", "__class__", OwnNorm, "trunk.norm"),
        ("trunk.norm", "eps", 0.5, "trunk.norm.eps"),
        ("trunk.norm", "forward", torch.tanh, "trunk.norm.forward"),
        ("trunk", "adapter", torch.nn.Tanh(), "trunk.adapter"),
        ("", "head", torch.nn.Linear(8, 3, bias=False), "head.out_features"),
        ("", "__class__", OwnModel, "logits"),
    ],
)
def test_a_model_that_would_load_as_another_is_refused(path, name, value, named, tmp_path):
    norm = loopfold.Norm(kind="layer")
    model = randomised(loopfold.ModelConfig(layout="1", width=8, vocab_size=9, final_norm=norm))
    model.note, model.trunk.recompute = "these do no harm", True
    model.head = torch.nn.Linear(8, 9, bias=False)
    loopfold.save(model, tmp_path / "same")
    setattr(model.get_submodule(path), name, value)
    with pytest.raises(LoopfoldError, match=f"its {named} is not what its config builds"):
        loopfold.save(model, tmp_path / "other")
    assert not (tmp_path / "other").exists()
