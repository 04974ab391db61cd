import os
import shutil

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import LoopfoldError
from tests.support import contents, python, random_config, random_ids, randomised

SEEDS = range(6)
SCRIPT = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

ids, mask = torch.load("inputs.pt")
results = {}
for name in sorted(__import__("os").listdir("exports")):
    model = AutoModelForCausalLM.from_pretrained(f"exports/{name}", trust_remote_code=True)
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda m, given, x: sizes.append(x.shape[1]))
    run = lambda **more: model.generate(ids, attention_mask=mask, max_new_tokens=6, **more)
    results[name] = {"greedy": run(), "sizes": sizes.copy(), "logits": model(ids, mask).logits}
    results[name]["beams"] = [run(num_beams=3, use_cache=cached) for cached in (True, False)]
results["auto"] = run(loops="auto", threshold=3.0)
results["loss"] = model(ids, labels=ids).loss
tokenizer = AutoTokenizer.from_pretrained("exports/trained", trust_remote_code=True)
texts = pipeline("text-generation", model, tokenizer=tokenizer)
results["text"] = texts("The captain", max_new_tokens=7, do_sample=False)[0]["generated_text"]
model.save_pretrained("again")
torch.save(results, "results.pt")
"""


def test_transformers_loads_any_layout_and_generates_from_it_in_a_new_process(trained, tmp_path):
    models = {str(seed): randomised(random_config(seed), torch.float32).eval() for seed in SEEDS}
    models["trained"] = ours = loopfold.load(trained)
    for name, model in models.items():
        loopfold.save(model, tmp_path / name)
        loopfold.export(tmp_path / name, out=tmp_path / "exports" / name, format="transformers")
    ids, mask = random_ids(2, 7), (torch.arange(7) >= torch.tensor([[0], [3]])).long()
    torch.save([ids, mask], tmp_path / "inputs.pt")
    done = python("-c", SCRIPT, cwd=tmp_path, env=os.environ | {"HF_HOME": str(tmp_path / "hf")})
    assert done.returncode == 0, done.stderr
    results = torch.load(tmp_path / "results.pt")
    for name, model in models.items():
        found = results[name]
        assert_close(found["logits"], model(ids, mask).logits, atol=1e-4, rtol=1e-4)
        assert torch.equal(found["greedy"], model.generate(ids, 6, attention_mask=mask))
        assert found["sizes"] == [7, 1, 1, 1, 1, 1] and torch.equal(*found["beams"])
    assert torch.equal(results["auto"], ours.generate(ids, 6, attention_mask=mask, loops=1))
    logits = ours(ids).logits[:, :-1].flatten(0, 1)
    assert_close(results["loss"], torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten()))
    greedy = {"temperature": 0, "max_new_tokens": 7}
    assert results["text"] == loopfold.generate(trained, "The captain", **greedy)["text"]
    assert_close(loopfold.load(tmp_path / "again").state_dict(), ours.state_dict())
    with pytest.raises(LoopfoldError, match="would be overwritten"):
        loopfold.export(trained, out=tmp_path / "again")


def test_an_export_replaces_only_an_export(trained, classifier, tmp_path):
    for _ in range(2):
        assert loopfold.export(trained, out=tmp_path / "out") == {"out": str(tmp_path / "out")}
    assert loopfold.load(tmp_path / "out").config == loopfold.load(trained).config
    run = shutil.copytree(trained, tmp_path / "run")
    before = contents(run)
    with pytest.raises(LoopfoldError, match="would be overwritten"):
        loopfold.export(run, out=run)
    with pytest.raises(LoopfoldError, match="has no plain form"):
        loopfold.export(classifier, out=tmp_path / "other", format="transformers")
    assert contents(run) == before


def test_an_argument_is_honoured_or_refused(trained, tmp_path):
    loopfold.export(trained, out=tmp_path)
    model, ids = loopfold.TransformersModel.from_pretrained(tmp_path), random_ids(2, 4)
    mask = torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])
    usual = {"position_ids": (mask.cumsum(1) - 1).clamp_min(0), "output_attentions": False}
    (logits,) = model(ids, mask, return_dict=False, inputs_embeds=None, **usual)
    assert torch.equal(logits, model(ids, mask).logits)
    for arguments, message in [
        ({"loop": 1}, "'loop'; did you mean loops"),
        ({"output_hidden_states": True}, "does not support output_hidden_states"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]])}, "packing"),
    ]:
        with pytest.raises(LoopfoldError, match=message):
            model(ids, **arguments)
    with pytest.raises(ValueError, match="'loop'"):
        model.generate(ids, max_new_tokens=1, loop=1)
