import copy
import importlib.metadata
import json
import logging
import random
import re
import shutil
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import ndcg_score

import loopfold
from loopfold import EncoderConfig, Head, LoopfoldError, ModelConfig, Recipe
from loopfold.cli.main import main
from loopfold.config.relayout import plans_for
from loopfold.encoders.int8_graph import Int8Graph
from loopfold.encoders.pair_tokenizer import Piece
from loopfold.encoders.shrink import distillation, runtime
from loopfold.encoders.shrink.runtime import Stopwatch, transformers_peer
from loopfold.encoders.shrink.search import expected_drop
from loopfold.encoders.tasks.task import Example
from loopfold.models.relayout import relaid
from tests.support import contents, prose, python, randomised, write_csv, write_jsonl

TEXTS = list(dict.fromkeys(prose(2, seed).strip() for seed in range(260)))
QUICK = {"minutes": 0.2, "device": "cpu", "batch_size": 8, "learning_rate": 0.005}
HEADS = {
    "classify": Head(task="classify", labels=("no", "yes")),
    "several": Head(task="classify", labels=("a", "b", "c"), multi_label=True),
    "regress": Head(task="regress"),
    "tag": Head(task="tag", labels=("O", "B-x", "I-x")),
    "answer": Head(task="answer"),
    "choose": Head(task="choose"),
    "embed": None,
}


@pytest.fixture(autouse=True)
def counted_time(monkeypatch):
    """A run takes as long as it has work, so that no test depends on the clock."""

    def states(self, run, batch):
        if isinstance(run, Int8Graph):
            return 1e-6 * batch[0].numel()
        config = run.args[0].config
        weights = (
            shape.blocks / shape.stride * sum(part.cost(config.width).macs for part in stage.parts)
            for shape, stage in zip(config.shapes, config.stages, strict=True)
        )
        return (200 + sum(weights)) * batch[0].numel() * 1e-9

    monkeypatch.setattr(Stopwatch, "_time", states)


@pytest.fixture
def source(encoder, tmp_path):
    def build(task="classify", blocks=4, **fields):
        trained = loopfold.load(encoder)
        settings, size = EncoderConfig(head=HEADS[task], token_types=2), trained.config.vocab_size
        config = ModelConfig(
            layout=str(blocks), width=16, vocab_size=size, encoder=settings, **fields
        )
        model = randomised(config, torch.float32)
        model.tokenizer_json = trained.tokenizer_json
        loopfold.save(model, tmp_path / task)
        return tmp_path / task

    return build


@pytest.fixture
def texts(tmp_path):
    return write_csv(tmp_path / "texts.csv", [["text"], *([text] for text in TEXTS)])


def test_the_result_is_fast_enough_honestly_judged_and_an_ordinary_model(source, tmp_path):
    model, out, flip = source(), tmp_path / "small", random.Random(0).choice
    rows = [(text, flip(["no", "yes"])) for text in TEXTS]
    data = write_csv(tmp_path / "data.csv", [("text", "label"), *rows, *rows])
    test = write_csv(tmp_path / "test.csv", [("text", "label"), *rows[:60]])
    before, seen, original = contents(model), set(), distillation.read_examples

    def read(model, examples, visits):
        seen.update(example.row.cells[0] for example in examples)
        return original(model, examples, visits)

    with mock.patch.object(distillation, "read_examples", read):
        result = loopfold.shrink(
            model, data=data, test=test, out=out, speedup=1.5, max_drop=50, steps=30, **QUICK
        )
    assert result["met"] and result["speedup"] >= 1.5 and contents(model) == before
    gains = np.prod([result[f"{name}_gain"] for name in ("exact", "fold", "drop", "narrow")])
    assert gains == pytest.approx(result["speedup"]) and "loopfold" in result["baseline"]
    assert len(seen) > 100 and not seen & set(TEXTS[:60])

    ours, theirs = (loopfold.predict(one, test)["predictions"] for one in (out, model))
    assert result["agreement"] == pytest.approx(sum(map(str.__eq__, ours, theirs)) / 60)
    scores = [loopfold.evaluate(one, data=test)["accuracy"] for one in (out, model)]
    assert [result["accuracy"], result["original_accuracy"]] == pytest.approx(scores)
    low, high = result["accuracy_interval"]
    assert low < result["accuracy"] < high and 0.15 < high - low < 0.35
    assert (out / "shrink.png").read_bytes().startswith(b"\x89PNG") and len(
        result["candidates"]
    ) > 2
    tuned = loopfold.finetune(out, data=test, out=tmp_path / "tuned", steps=1)
    assert tuned["layout"] == result["layout"]


def test_steps_share_out_rows_by_length_and_lose_none(source, texts, tmp_path):
    steps, original = [], distillation.Distillation.batch

    def batch(self, step, indices):
        found = original(self, step, indices)
        halves = (original(self, step, part).examples for part in (indices[:3], indices[3:]))
        assert [one.row for half in halves for one in half] == [one.row for one in found.examples]
        steps.append((step, found.examples))
        return found

    count, out = distillation.SORTED_STEPS, tmp_path / "out"
    with mock.patch.object(distillation.Distillation, "batch", batch):
        loopfold.shrink(source(), data=texts, out=out, layout="2-2/2", steps=count, **QUICK)
    drawn = dict(steps).values()
    assert len({one.row.place for own in drawn for one in own}) == count * QUICK["batch_size"]
    lengths = [[one.tokens for one in own] for own in drawn]
    in_order = [length for own in sorted(lengths) for length in own]
    assert in_order == sorted(in_order) and lengths != sorted(lengths)


@pytest.mark.parametrize("task", HEADS)
def test_recovery_brings_every_kind_of_head_closer(task, source, tmp_path):
    records = [{"text": text} for text in TEXTS]
    if task == "answer":
        records = [{"question": "Who?", "context": text} for text in TEXTS]
    if task == "choose":
        records = [{"question": text, "choices": ["a letter", "Zoë", "boats"]} for text in TEXTS]
    data, out = write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "small"
    layout = "1-1/2-1" if task in ("tag", "answer") else "1-2/2"
    losses, score = [], distillation.Distillation.score

    def noting(self, model):
        losses.append(score(self, model))
        return losses[-1]

    options = QUICK | {"steps": 30, "save_every": 30, "learning_rate": 0.001}
    with mock.patch.object(distillation.Distillation, "score", noting):
        result = loopfold.shrink(source(task), data=data, out=out, layout=layout, **options)
    assert result["layout"] == loopfold.load(out).config.layout == layout
    assert distillation.whole_loss(losses[-1]) < 0.98 * distillation.whole_loss(losses[0])
    assert losses[-1]["state_loss"] < losses[0]["state_loss"]


@pytest.mark.parametrize(
    ("last", "kept"), [((0.5, 5.0), "best"), ((2.0, 3.0), "last"), ((2.0, 5.0), "best")]
)
def test_the_model_with_the_lowest_loss_of_logits_and_states_is_kept(
    last, kept, source, texts, tmp_path
):
    losses, weights, out = iter([(1.0, 5.0), (0.1, 5.0), last]), [], tmp_path / "out"

    def score(self, model):
        weights.append(copy.deepcopy(model.state_dict()))
        of_logits, of_states = next(losses, last)
        return {"loss": of_logits, "state_loss": of_states, "agreement": 1.0}

    with mock.patch.object(distillation.Distillation, "score", score):
        loopfold.shrink(
            source(), data=texts, out=out, layout="2-2/2", steps=4, save_every=2, **QUICK
        )
    wanted = weights[{"best": 1, "last": 2}[kept]]
    torch.testing.assert_close(loopfold.load(out).state_dict(), wanted, rtol=0, atol=0)
    assert str(tmp_path) not in (out / "report.html").read_text("utf-8")


def test_an_interrupted_run_resumes_to_the_same_bits(source, texts, tmp_path, fail_at_step):
    options = QUICK | {
        "model": source(),
        "data": texts,
        "max_drop": 50,
        "steps": 8,
        "save_every": 4,
    }
    whole = loopfold.shrink(out=tmp_path / "whole", **options)
    with fail_at_step(6):
        loopfold.shrink(out=tmp_path / "resumed", **options)
    with mock.patch(
        "loopfold.encoders.shrink.search.Search", side_effect=AssertionError("searched again")
    ):
        loopfold.shrink(out=tmp_path / "resumed", **options)
    first, second = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert first.read_bytes() == second.read_bytes()
    before = contents(tmp_path / "whole")
    assert loopfold.shrink(out=tmp_path / "whole", **options) == whole
    assert contents(tmp_path / "whole") == before


def test_the_teacher_reads_a_row_once(source, texts, tmp_path):
    rows, original = [], distillation.read_examples

    def read(model, examples, visits):
        rows.extend(one.row.place for one in examples if model.config.layout == "4")
        return original(model, examples, visits)

    with mock.patch.object(distillation, "read_examples", read):
        loopfold.shrink(
            source(), data=texts, out=tmp_path / "out", layout="2-2/2", steps=50, **QUICK
        )
    assert 100 < len(rows) == len(set(rows)) < 50 * 8


def test_only_an_explicit_layout_is_saved_past_the_limit(source, texts, tmp_path, capsys):
    line = f"shrink {source('regress')} --data {texts} --out {tmp_path / 'out'} --layout 1/2"
    assert main([*line.split(), "--steps", "1"]) == 1
    assert "at most 5 points is MISSED" in capsys.readouterr().out
    assert loopfold.load(tmp_path / "out").config.layout == "1/2"
    assert main([*line.split(), "--steps", "1", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["met"] is False


@pytest.mark.parametrize("task", ["regress", "tag"])
def test_a_winner_past_the_limit_never_enters_the_folder(task, source, texts, tmp_path):
    model, out, score = source(task), tmp_path / "out", distillation.Distillation.score
    options = QUICK | {"data": texts, "out": out, "max_drop": 3, "save_every": 1}

    def scored_with_an_empty_folder(self, model):
        assert not (out / "model.safetensors").exists()
        return score(self, model)

    with (
        mock.patch("loopfold.encoders.shrink.search.UNRECOVERED", 0.2),
        mock.patch.object(distillation.Distillation, "score", scored_with_an_empty_folder),
    ):
        result = loopfold.shrink(model, steps=2, **options)
    assert result["rejected"][0]["drop"] > 3 >= result["drop"] and result["met"]
    assert "Not saved" in result["summary"]
    assert loopfold.load(out).config.layout == result["layout"]
    again = loopfold.shrink(model, steps=4, **options)
    assert again["steps"] == 4 and again["drop"] <= 3


def test_the_last_fallback_is_milder_than_the_first_leap(source, texts, tmp_path):
    out, options = tmp_path / "out", {"max_drop": 60, "steps": 1, "folds": False, "drops": False}
    result = loopfold.shrink(source("regress"), data=texts, out=out, **options, **QUICK)
    fallbacks = json.loads((out / "run.json").read_text())["search"]["fallbacks"]
    first = result["candidates"][1]
    drops = {str(one["widths"]): one["drop"] for one in result["candidates"]}
    in_turn = [drops[str(one["widths"])] for one in (result, *fallbacks)]
    assert all(safer <= before / 2 for before, safer in pairwise(in_turn[:-1]))
    assert in_turn[-1] < first["drop"] and np.sum(fallbacks[-1]["widths"]) > np.sum(first["widths"])


def test_a_classifier_learns_more_slowly_from_few_rows(source, texts, tmp_path):
    def rate(task, out, **options):
        options = {"layout": "3", "steps": 1, "batch_size": 4, "out": tmp_path / out} | options
        loopfold.shrink(models[task], data=texts, **options)
        settings = json.loads((tmp_path / out / "run.json").read_text())["settings"]
        return settings["recipe"]["learning_rate"]

    models = {task: source(task, init="bert") for task in ("classify", "embed")}
    assert rate("classify", "few") == pytest.approx(rate("embed", "other") / 4)
    assert rate("classify", "own", learning_rate=0.5e-3) == rate("classify", "own", steps=2)


def test_it_narrows_as_far_as_the_default_limit_allows(source, texts, tmp_path, caplog):
    model, options = source("regress"), QUICK | {"data": texts, "steps": 2}
    result = loopfold.shrink(model, out=tmp_path / "out", folds=False, drops=False, **options)
    assert result["met"] and result["drop"] <= result["max_drop"] == 5 and result["narrow_gain"] > 1
    assert "of their hidden units" in result["summary"] and "That takes 100 in" in caplog.text
    wide = loopfold.shrink(model, out=tmp_path / "wide", narrow=False, max_drop=60, **options)
    assert wide["narrow_gain"] == 1 < wide["speedup"]


def test_quantising_alone_needs_no_data_and_exports_once(source, tmp_path):
    model, out = source(blocks=1), tmp_path / "out"
    with mock.patch.object(runtime, "write_int8", wraps=runtime.write_int8) as export:
        for _ in range(2):
            assert loopfold.shrink(model, out=out, int8=True, speedup=1)["met"]
    assert export.call_count == 1
    small, exact = (loopfold.predict(out, TEXTS[:9], int8=int8) for int8 in (True, False))
    assert small["confidences"] == pytest.approx(exact["confidences"], abs=0.02)
    assert small["confidences"] != exact["confidences"]


def test_with_no_drop_allowed_the_original_layout_stays(source, texts, tmp_path):
    result = loopfold.shrink(
        source("regress"), data=texts, out=tmp_path / "out", max_drop=0, **QUICK
    )
    assert (result["layout"], result["steps"], result["agreement"], result["met"]) == (
        "4",
        0,
        1,
        True,
    )


def test_labels_that_are_not_the_models_are_left_out_with_a_note(source, tmp_path, caplog):
    data = write_csv(
        tmp_path / "data.csv", [("text", "label"), *((text, "maybe") for text in TEXTS)]
    )
    options = QUICK | {"model": source(), "data": data, "layout": "4", "out": tmp_path / "out"}
    with pytest.raises(LoopfoldError, match="not one of the model's"):
        loopfold.shrink(**options, target="label")
    assert "accuracy" not in loopfold.shrink(**options) and "left out" in caplog.text


def test_what_is_refused_before_any_work(source, trained, texts, tmp_path):
    model, out = source(), tmp_path / "out"
    few = write_csv(tmp_path / "few.csv", [["text"], *([text] for text in TEXTS[:30] * 9)])
    refused = {
        "30 different texts": {"data": few},
        "is a language model": {"model": trained},
        "no shape of this model is 500": {"speedup": 500},
        "would be overwritten": {"out": model},
        "holds other files": {"out": tmp_path},
        "is a file": {"out": few},
        "give --data": {"data": None},
        "takes no --speedup": {"speedup": 2, "layout": "2"},
    }
    before = contents(tmp_path)
    for message, changes in refused.items():
        with pytest.raises(LoopfoldError, match=message):
            loopfold.shrink(**{"model": model, "data": texts, "out": out} | changes)
    assert contents(tmp_path) == before and not out.exists()


def test_finetune_folds_first(source, tmp_path):
    model, rows = source("embed"), [(text, "ab"[len(text) % 2]) for text in TEXTS[:20]]
    data = write_csv(tmp_path / "data.csv", [("text", "label"), *rows])
    loopfold.finetune(
        model, data=data, out=tmp_path / "out", layout="1-2/2", steps=1, learning_rate=1e-12
    )
    folded, old = loopfold.load(tmp_path / "out"), loopfold.load(model).trunk.stages[0].blocks
    assert folded.config.layout == "1-2/2"
    torch.testing.assert_close(folded.trunk.stages[1].blocks[1].state_dict(), old[3].state_dict())


def test_the_peer_is_the_checkpoint_or_a_bert_of_its_sizes(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 9}
    theirs = transformers.BertForTokenClassification(transformers.BertConfig(**sizes))
    theirs.save_pretrained(tmp_path / "theirs")
    loopfold.save(model := loopfold.load(tmp_path / "theirs"), tmp_path / "ours")
    ids, cpu = torch.randint(9, (2, 5)), torch.device("cpu")
    same = transformers_peer(tmp_path / "theirs", model.config, cpu)
    torch.testing.assert_close(same.run(ids, None, None).logits, model(ids).logits)
    twin = transformers_peer(tmp_path / "ours", model.config, cpu)
    assert "same sizes" in twin.name and twin.run(ids, None, None)[0].shape == (2, 5, 8)
    assert transformers_peer(tmp_path / "ours", replace(model.config, layout="3/2-1"), cpu) is None


@pytest.mark.parametrize(("layout", "sizes"), [("2-2/2", [5, 1]), ("3-1/2", [1]), ("1-2/2-1", [1])])
def test_states_are_matched_only_where_they_stand_for_the_same_tokens(layout, sizes, source):
    teacher = loopfold.load(source())
    student = relaid(teacher, plans_for(teacher.config, layout)[0])
    examples = [Example(None, [Piece(list(range(9)), None, 1)])]
    (theirs,), (ours,) = (
        (guide := distillation.Teacher(teacher, student)).read([0], examples)[0],
        distillation.read_examples(student, examples, guide.visits)[0],
    )
    assert [len(one) for one in theirs.states] == [len(one) for one in ours.states] == sizes


def test_a_finished_run_keeps_no_checkpoints_and_still_goes_on(source, texts, tmp_path):
    out = tmp_path / "out"
    options = QUICK | {"model": source(), "data": texts, "layout": "2-2/2", "out": out}
    loopfold.shrink(steps=20, **options)
    assert not (out / "checkpoints").exists()
    before = loopfold.load(out).state_dict()
    with mock.patch.object(Recipe, "rate_at", return_value=0.0):
        assert loopfold.shrink(steps=22, **options)["steps"] == 22
    torch.testing.assert_close(loopfold.load(out).state_dict(), before)
    assert not (out / "checkpoints").exists()


def test_the_limit_binds_a_speed_too(source, texts, tmp_path):
    options = QUICK | {"data": texts, "out": tmp_path / "out", "steps": 1}
    result = loopfold.shrink(source("regress"), speedup=8, **options)
    assert not result["met"] and result["drop"] <= 5
    assert re.search("8× as fast is MISSED.*5 points is met", result["summary"], re.S)


def test_changed_answers_cost_a_weak_model_fewer_points_than_a_strong_one():
    verdict = {"agreement": 0.95, "agreement_interval": [0.93, 0.97]}
    drops = [
        expected_drop(verdict, mock.Mock(score_name=name, original_score=score), recovered=False)
        for name, score in [("accuracy", 1), ("accuracy", 0.88), (None, None)]
    ]
    assert drops == pytest.approx([5, 1, 5])


def test_a_search_with_no_time_takes_its_first_steps_and_says_so(source, texts, tmp_path):
    options = QUICK | {"data": texts, "out": tmp_path / "out", "steps": 1, "minutes": 1e-5}
    result = loopfold.shrink(source(), max_drop=100, **options)
    assert result["speedup"] > 1.2 and "search ran out of time" in result["summary"]


def test_a_bert_recovers_with_attention_pools_unless_it_gains_nothing(source, texts, tmp_path):
    attention = loopfold.Attention(rotary=0, query_key_norm=False, bias=True)
    bert = loopfold.StageConfig(attention=attention, norm=loopfold.Norm(placement="post"))
    model = source(blocks=2, stages=bert)

    def pool_after(steps, out, **options):
        loopfold.shrink(model, data=texts, out=out, layout="2/2", steps=steps, **QUICK | options)
        return loopfold.load(out).config.stages[0].pool

    assert pool_after(20, tmp_path / "recovered") == "attention"
    for steps in (1, 2):  # the second goes on from the saved model
        assert pool_after(steps, tmp_path / "ruined", learning_rate=10.0) == "mean"


def served_with_few_packages(model, text, site):
    """Serves from the files, and with only the packages, that the manual names."""
    manual = (Path(__file__).parents[3] / "docs/encoders.md").read_text("utf-8")
    (site / "model").mkdir(parents=True)
    for name in "model.int8.onnx", "config.json", "tokenizer.json":
        shutil.copy(model / name, site / "model")
    (site / "loopfold").symlink_to(Path(loopfold.__file__).parent)
    for name in re.search(r"pip install --no-deps \. (.*)", manual)[1].split():
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {".."}:
            (site / top).symlink_to(package.locate_file(top))
    script = f"import loopfold; print(loopfold.pipeline('model')({text!r})[0]['prediction'])"
    return float(python("-S", "-E", "-c", script, cwd=site, check=True).stdout)


def test_the_verdict_is_on_the_int8_file_and_names_a_better_choice(source, texts, tmp_path):
    model, out = source("regress", blocks=2), tmp_path / "out"
    test = write_csv(
        tmp_path / "test.csv", [("text", "label"), *zip(TEXTS, range(60), strict=False)]
    )
    with mock.patch.object(logging.root, "handlers", []):
        result = loopfold.shrink(
            model, data=texts, test=test, out=out, layout="2/2", int8=True, steps=1, **QUICK
        )
        assert not logging.root.handlers  # one there would print each later message twice
    scores = [loopfold.evaluate(out, data=test, int8=int8)["pearson"] for int8 in (True, False)]
    assert result["pearson"] == pytest.approx(scores[0], abs=1e-9) != scores[1]
    assert 0.9 < result["int8_alone"]["agreement"] < 1
    assert (
        result["int8_gain"] == result["int8_alone"]["speedup"] == pytest.approx(result["speedup"])
    )
    assert ("the better choice" in result["summary"]) == (
        result["int8_alone"]["drop"] <= result["drop"]
    )

    served = served_with_few_packages(out, "a boat", tmp_path / "service")
    assert [served] == pytest.approx(loopfold.predict(out, ["a boat"], int8=True)["predictions"])

    shutil.copy(source() / "model.safetensors", out)
    with pytest.raises(LoopfoldError, match="made from other weights"):
        loopfold.pipeline(out, int8=True)


def test_int8_without_its_extra_is_refused_first(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(LoopfoldError, match=r"--int8 needs more packages.*\[onnx\]"):
        loopfold.shrink("nothing", data="nowhere", out=tmp_path, int8=True)


@pytest.mark.parametrize(("task", "score"), [("embed", "recall"), ("regress", "ndcg")])
def test_queries_and_passages_are_judged_by_retrieval(task, score, source, tmp_path):
    passages = TEXTS[:100]
    rows = [(f"{word} {text[::2]}", text) for text in passages for word in ("who", "why")]
    data = write_csv(tmp_path / "pairs.csv", [("query", "passage"), *rows])
    seen, original = set(), distillation.read_examples

    def read(model, examples, visits):
        for example in examples:
            cell = example.row.cells[1]
            seen.update([cell] if task == "embed" else cell)
        return original(model, examples, visits)

    with mock.patch.object(distillation, "read_examples", read):
        result = loopfold.shrink(
            source(task), data=data, out=tmp_path / "out", layout="2-2/2", steps=40, **QUICK
        )
    assert result["rows"] == 40 and 70 < len(seen) <= 80
    assert result["score_is"] == ("recall at 1" if task == "embed" else "NDCG at 10")
    assert 0 < result[score] < 1 and 0.3 < result["agreement"] < 1
    assert result["drop"] == pytest.approx(100 * (result[f"original_{score}"] - result[score]))


def test_a_files_own_groups_are_ranked_as_scikit_learn_scores_them(source, tmp_path):
    rows = [(f"query {at // 6}", text, at % 3) for at, text in enumerate(TEXTS[:240])]
    data, test = (
        write_csv(tmp_path / name, [("query", "passage", "label"), *part])
        for name, part in (("data.csv", rows[60:]), ("test.csv", rows[:60]))
    )
    model = source("regress")
    result = loopfold.shrink(model, data=data, test=test, out=tmp_path / "out", layout="4", **QUICK)
    scores = np.reshape(loopfold.predict(model, test)["predictions"], (10, 6))
    assert result["rows"] == 10 and result["agreement"] == 1
    assert result["ndcg"] == pytest.approx(ndcg_score([[0, 1, 2] * 2] * 10, scores, k=10))
