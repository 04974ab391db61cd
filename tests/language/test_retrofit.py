"""`train lm --init` with new weights, and with adapters."""

import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import loopfold
from loopfold import MLP, Attention, Loop, LoopfoldError, ModelConfig, Norm, StageConfig
from loopfold.config.recipe import Recipe
from loopfold.decoding.native_decoder import NativeDecoder
from loopfold.kernels.cpu import native
from loopfold.language.options import TrainLM
from loopfold.training.setup import Setup
from tests.support import logged

EXAMPLES = Path(__file__).parents[2] / "examples"
IDS = torch.arange(24).view(2, 12)
SHORT = {"context": 16, "batch_size": 2}
SWIGLU = MLP(hidden=24, activation="silu", gated=True)
LLAMA = StageConfig(
    attention=Attention(heads=2, key_heads=1, query_key_norm=False), feed_forward=SWIGLU
)
WITH_VECTORS = StageConfig(
    attention=Attention(heads=2, bias=True, query_key_norm=False, learned_norm={}),
    feed_forward=MLP(hidden=24, activation="gelu", bias=True),
    norm=Norm(kind="layer"),
)


def same_logits(model, other):
    assert_close(model(IDS).logits, other(IDS).logits, atol=1e-4, rtol=1e-4)


def settings(run):
    return json.loads((run / "run.json").read_text())["settings"]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("1-2x3-1", {"set": "loop.inject=add"}),
        ("1-2x3-1", {"inject": "multiply", "window": 1}),
        ("1-2x3-1", {"inject": "linear", "window": 2}),
        ("1-2x3-1", {"set": ["loop.noise=0.5", "loop.positions=32"]}),
        ("1-2x3-1", {"set": "loop.poisson=0.5"}),
        ("4", {"inject": "linear", "set": ["bigrams=8", "attention.bias=true"]}),
        ("2-2x3", {"halting_gate": True}),
        ("1-2x3-1", {"loop_part": "hyper", "inject": "add"}),
        ("1-2x3-1", {"loop_part": "hyper", "window": 2}),
        ("1-1x2-1", {"lora": 16}),
        ("1-2x3-1", {"attention": "tempered"}),
        ("1-2x3-1", {"inject": "linear", "lora": 2}),
    ],
    ids=str,
)
def test_an_addition_starts_as_the_original_and_then_learns(
    layout, options, convert, book, tmp_path
):
    for name in "own_loop.py", "own_part.py":
        runpy.run_path(str(EXAMPLES / name))
    same_logits(first := convert("4", layout, out="first", **options), convert.source)
    trained = convert("4", layout, data=book, steps=3, **SHORT, **options).state_dict()
    assert not settings(tmp_path / "new")["distill"]
    new = {n: w for n, w in first.state_dict().items() if ".blocks." not in n and "stages" in n}
    assert any(not trained[name].equal(weight) for name, weight in new.items())


def test_a_loop_that_was_trained_takes_an_injection_unharmed(convert):
    for inject in "add", "linear":
        same_logits(convert("1-1x3", "1-1x3", inject=inject, out=inject), convert.source)


def test_a_change_that_damages_says_so_and_distils(convert, book, tmp_path, caplog):
    with caplog.at_level("INFO"):
        convert("2", "1x2-1", data=book, steps=1, set="loop.norm=true", **SHORT)
    assert "does not start as the original" in caplog.text and settings(tmp_path / "new")["distill"]


def test_a_distilled_model_learns_the_answers_of_conversations(convert, tmp_path):
    pairs = [{"prompt": f"Who is {n}?", "completion": " the end"} for n in range(40)]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    convert("4", "2x2", data=data, steps=30, learning_rate=0.02, batch_size=2)
    assert settings(tmp_path / "new")["distill"]
    said = loopfold.generate(tmp_path / "new", prompt="Who is 50?", temperature=0)["text"]
    assert said.endswith("? the end")


def test_a_large_model_is_tuned_on_few_tokens_at_a_time():
    config = ModelConfig(layout="30", width=576, context=256, vocab_size=256)
    setup = Setup(TrainLM(data="books", out="run", device="cpu"), config, Recipe(), {})
    assert setup.micro_batch() > replace(setup, is_tuning=True).micro_batch() >= 2


def test_a_run_that_began_with_a_bare_injection_resumes_with_it(convert, book):
    options = SHORT | {"data": book, "set": "loop.inject=add"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("loopfold.language.convert.Conversion._starting_as_laid", lambda *a: a[2])
        convert("2", "1-1x2", steps=1, distill=False, **options)
    assert convert("2", "1-1x2", steps=2, **options).config.stages[1].loop.inject_scale is None


@pytest.mark.parametrize("stage", [LLAMA, WITH_VECTORS], ids=["llama", "vectors"])
@pytest.mark.parametrize("options", [{}, {"tie": "spaced"}, {"dtype": torch.bfloat16}], ids=str)
def test_tied_blocks_at_full_rank_are_the_original(stage, options, convert):
    model = convert("7", "1-2x3", stage, lora=999, **options)
    same_logits(model, convert.source)
    assert model.trunk.stages[1].adapters[2][1]["up"].down.shape == (16, 16)
    assert convert.result["parameters"] == sum(weight.numel() for weight in model.parameters())


def test_an_adapter_starts_as_the_best_of_its_rank(convert):
    stage = convert("4", "2x2", lora=3).trunk.stages[0]
    adapter, original = stage.adapters[1][0]["up"], convert.source.trunk.stages[0].blocks[2]
    lost = original.feed_forward.up.weight - stage.blocks[0].feed_forward.up.weight
    rest = torch.linalg.svdvals(lost)[3:].norm()
    assert_close((lost - adapter.up @ adapter.down).norm(), rest)


@pytest.mark.parametrize("layout", ["2", "1e-1e"])
def test_frozen_weights_in_16_bits_train_as_in_float32(layout, convert, book, tmp_path):
    options = SHORT | {"data": book, "steps": 4, "lora": 2, "log_every": 1}
    convert(layout, layout, StageConfig(), dtype=torch.bfloat16, **options)
    loopfold.train_lm(init=convert.source, out=tmp_path / "floats", **options)
    assert logged(tmp_path / "new") == pytest.approx(logged(tmp_path / "floats"), rel=1e-4)
    old, new = (load_file(tmp_path / name / "model.safetensors") for name in ("old", "new"))
    assert all(new[name].equal(weight.to(new[name])) for name, weight in old.items())
    assert all(new[name].dtype == torch.bfloat16 for name in old if old[name].ndim == 3)
    assert new["input.embedding.weight"].dtype == new["head.weight"].dtype == torch.bfloat16


def test_checkpoints_hold_what_trains_and_resume_exactly(convert, book, tmp_path, fail_at_step):
    options = SHORT | {"data": book, "steps": 10, "lora": 2, "dtype": torch.bfloat16}
    whole = convert("4", "2x2", **options)
    with fail_at_step(7):
        convert("4", "2x2", out="resumed", **options)
    stored = torch.load(max((tmp_path / "resumed/checkpoints").glob("step-*")))["objective"]
    stored |= load_file(tmp_path / "resumed/checkpoints/best/model.safetensors")
    assert stored and all(".adapters." in name for name in stored)
    assert loopfold.load(tmp_path / "resumed")(IDS).logits.isfinite().all()
    assert convert("4", "2x2", out="resumed", **options)(IDS).logits.equal(whole(IDS).logits)
    assert not (tmp_path / "resumed/checkpoints").exists()


def test_a_finished_run_goes_on_from_its_adapters(convert, book, tmp_path):
    options = SHORT | {"data": book, "lora": 2}
    first, score = convert("2", "2", steps=8, **options), convert.result["bits_per_byte"]
    further = convert("2", "2", steps=9, **options)
    assert convert.result["steps"] == 9 and convert.result["bits_per_byte"] <= score
    before, after = (m.trunk.stages[0].adapters[0][0]["up"].up for m in (first, further))
    assert (after - before).norm() < 0.3 * before.norm()
    loopfold.train_lm(init=tmp_path / "new", lora=2, steps=0, out=tmp_path / "again")
    same_logits(loopfold.load(tmp_path / "again"), further)
    with pytest.raises(LoopfoldError, match="has adapters of rank 2"):
        loopfold.train_lm(init=tmp_path / "new", layout="1x2", steps=0, out=tmp_path / "tied")


def test_adapters_decode_natively_and_merge_into_a_plain_export(convert, tmp_path):
    model = convert("5", "1-2x2", LLAMA, lora=3)
    with torch.no_grad():
        assert (NativeDecoder.of(model, None, 1) is None) == (native.kernel() is None)
    for loops in None, 3:
        ids = model.generate(IDS, 8, loops=loops)
        assert model(ids, loops=loops).logits[:, 11:-1].argmax(2).equal(ids[:, 12:])
    for precision, tolerance in ("float32", 1e-4), ("bfloat16", 0.1):
        loopfold.export(model, format="plain", precision=precision, out=tmp_path / precision)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / precision)
        assert theirs.dtype == getattr(torch, precision)
        assert_close(theirs.float()(IDS).logits, model(IDS).logits, atol=tolerance, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_adapters_and_scaled_injections_keep_the_laws(seed):
    stage = StageConfig(
        adapter_rank=2, loop=Loop(inject=["add", "linear", "multiply"][seed], inject_scale=0)
    )
    loopfold.check_laws(ModelConfig(layout="1-1x2/2-1", width=8, vocab_size=9, stages=stage))


def test_a_study_ranks_conversions(convert, book, tmp_path):
    convert("4", "4")
    options = SHORT | {"data": book, "steps": 2, "seeds": 1, "out": tmp_path / "study"}
    layouts = ["4", "2x2,lora=2", "1-2x2-1,inject=linear"]
    study = loopfold.compare(layouts, init=tmp_path / "old", **options)
    assert {row["layout"] for row in study["ranking"] if row["score"]} == set(layouts)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"lora": 0}, "lora must be"), ({"lora": 2, "layout": "2e"}, "experts get no adapters")],
)
def test_bad_adapters_are_refused(options, message, convert, book, tmp_path):
    with pytest.raises(LoopfoldError, match=message):
        convert("2", options.pop("layout", "2"), **options)
    with pytest.raises(LoopfoldError, match="give one in --init"):
        loopfold.train_lm(data=book, lora=2, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()
