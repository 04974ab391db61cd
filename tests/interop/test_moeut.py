"""Against outputs and gradients that the authors' library computed on random weights."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import loopfold
from loopfold import LoopfoldError
from tests.support import FIXTURES

KEYS = {  # the golden name: the library's and the training code's
    "embed": ("embedding.weight", "embedding.weight"),
    "head.weight": ("lm_head.weight", "output.weight"),
    "head.bias": ("lm_head.bias", "output.bias"),
    "final_norm.gain": ("out_norm.weight", "out_norm.weight"),
    "final_norm.bias": ("out_norm.bias", "out_norm.bias"),
    "attn_norm.gain": ("ln1.weight", "self_attn.norm.weight"),
    "attn_norm.bias": ("ln1.bias", "self_attn.norm.bias"),
    "ff_norm.gain": ("ln2.weight", "pkm.norm.weight"),
    "ff_norm.bias": ("ln2.bias", "pkm.norm.bias"),
    "query": ("attention.q.weight", "self_attn.projections.q"),
    "key": ("attention.k.weight", "self_attn.projections.k"),
    "value_experts": ("attention.v", "self_attn.projections.v"),
    "output_experts": ("attention.o", "self_attn.projections.o"),
    "value_router": ("attention.sel_v", "self_attn.selections.v"),
    "output_router": ("attention.sel_o", "self_attn.selections.o"),
    "ff_router": ("ffn.expert_sel", "pkm.expert_sel"),
    "ff_up": ("ffn.keys", "pkm.keys"),
    "ff_down": ("ffn.values", "pkm.values"),
}


def golden(name):
    path = FIXTURES / f"moeut_{name}.safetensors"
    with safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["config"])
    options = {
        "depth": config["n_layers"],
        "ff_active": config["ff_k"],
        "attention_active": config["attn_k"],
    }
    return load_file(path), options


def as_stored(tensors, group="weight.", training=False):
    """Golden tensors under the authors' keys and in their shapes."""
    stored = {}
    for key, value in tensors.items():
        if not key.startswith(group):
            continue
        name, prefix = key.removeprefix(group), ""
        if name.startswith("block"):
            block, name = name.removeprefix("block").split(".", 1)
            prefix = f"{'unique_layers' if training else 'transformer.layers'}.{block}."
        if name in ("query", "key", "value_router", "output_router"):
            value = value.mT.flatten(0, 1)
        elif name in ("ff_router", "head.weight"):
            value = value.T
        elif name.endswith("_experts") and value.shape[1] > 1:
            value = value.flatten(0, 1)
        elif name == "value_experts":
            value = value[:, 0].mT.flatten(0, 1)
        elif name == "output_experts":
            value = value[:, 0].flatten(0, 1).T
        stored[prefix + KEYS[name][training]] = value.contiguous()
    return stored


def imported(folder, stored, options, save=save_file):
    folder.mkdir(exist_ok=True)
    save(stored, folder / "theirs")
    loopfold.import_moeut(file=folder / "theirs", out=folder / "ours", **options)
    return loopfold.load(folder / "ours")


@pytest.mark.parametrize("name", ["tiny", "gated"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 2e-5)])
def test_logits_losses_and_every_gradient(name, dtype, tolerance, tmp_path):
    def close(ours, theirs):
        assert_close(ours.double(), theirs.double(), rtol=tolerance, atol=tolerance)

    tensors, options = golden(name)
    model = imported(tmp_path, as_stored(tensors), options).to(dtype).train()
    logits, aux_loss = model(tensors["input_ids"])
    loss = F.cross_entropy(logits.flatten(0, 1), tensors["target_ids"].flatten())
    close(logits, tensors["logits"])
    close(loss, tensors["ce_loss"])
    close(aux_loss, tensors["reg_loss"])
    close(loss + aux_loss, tensors["total_loss"])

    # The gradients are imported like weights, which brings them into our names and shapes.
    names, weights = zip(*model.named_parameters(), strict=True)
    for group, target in (("grad.", loss + aux_loss), ("reg_grad.", aux_loss)):
        stored = as_stored(tensors) | as_stored(tensors, group)
        expected = imported(tmp_path / group, stored, options).state_dict()
        grads = torch.autograd.grad(target, weights, retain_graph=True, materialize_grads=True)
        for key, grad in zip(names, grads, strict=True):
            if group == "grad.":
                close(grad, expected[key])
            elif "router" in key:
                close(100 * grad, 100 * expected[key])


def test_the_training_codes_layout_in_a_wrapped_torch_file(tmp_path):
    tensors, options = golden("tiny")
    stored = as_stored(tensors, training=True)
    stored["embedding.weight"] = stored["embedding.weight"] / 32**0.5
    stored["unique_layers.0.pkm.iter"] = torch.tensor(7)
    stored["unique_layers.0.pkm.kv_sel_counts_100"] = torch.zeros(6)
    wrapped = {"model": {f"module.{key}": value for key, value in stored.items()}, "step": 3}
    model = imported(tmp_path, wrapped, options, torch.save)
    assert_close(model(tensors["input_ids"]).logits, tensors["logits"].float(), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"depth": 5}, "not a multiple of the 2 blocks"),
        ({}, {"ff_active": 7}, "of 6 experts"),
        ({}, {"tokenizer": "bytes"}, "257 tokens"),
        ({"lm_head.bias": None}, {}, "lacks the key lm_head.bias"),
        ({"extra": torch.ones(1)}, {}, "has the key extra"),
        ({"lm_head.bias": torch.ones(3)}, {}, "head.bias"),
        ({"embedding.weight": torch.ones(3)}, {}, "not its shapes"),
    ],
)
def test_what_does_not_fit_is_refused(changes, options, message, tmp_path):
    tensors, right = golden("tiny")
    stored = {k: v for k, v in (as_stored(tensors) | changes).items() if v is not None}
    with pytest.raises(LoopfoldError, match=message):
        imported(tmp_path, stored, right | options)
    assert not (tmp_path / "ours").exists()


def test_a_pickle_with_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(LoopfoldError, match="more than tensors"):
        imported(tmp_path, {"model": Payload()}, golden("tiny")[1], torch.save)
    assert not (tmp_path / "ran").exists()
