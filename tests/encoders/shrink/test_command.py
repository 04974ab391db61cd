import json
import random
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

import loopfold
from loopfold import EncoderConfig, Head, LoopfoldError, ModelConfig
from loopfold.cli.main import main
from loopfold.encoders.pair_tokenizer import Piece
from loopfold.encoders.refit import relaid
from loopfold.encoders.relayout import plans_for
from loopfold.encoders.shrink import distillation
from loopfold.encoders.shrink.peer import transformers_peer
from loopfold.encoders.shrink.timing import Stopwatch
from loopfold.encoders.tasks.task import Example
from tests.support import contents, prose, randomised, write_csv, write_jsonl

TEXTS = list(dict.fromkeys(prose(2, seed).strip() for seed in range(260)))
QUICK = {"minutes": 0.2, "device": "cpu", "batch_size": 8, "learning_rate": 0.005}
HEADS = {
    "classify": Head(task="classify", labels=("no", "yes")),
    "regress": Head(task="regress"),
    "tag": Head(task="tag", labels=("O", "B-x", "I-x")),
    "answer": Head(task="answer"),
    "choose": Head(task="choose"),
    "embed": None,
}


@pytest.fixture(autouse=True)
def counted_time(monkeypatch):
    """A run takes as long as its states are many, so that no test depends on the clock."""

    def states(self, run, batch):
        shapes = run.args[0].config.shapes
        return sum(shape.blocks / shape.stride for shape in shapes) * batch[0].numel() * 1e-6

    monkeypatch.setattr(Stopwatch, "_time", states)


@pytest.fixture
def source(encoder, tmp_path):
    def build(task="classify"):
        trained = loopfold.load(encoder)
        settings = EncoderConfig(head=HEADS[task], token_types=2)
        config = ModelConfig(
            layout="4", width=16, vocab_size=trained.config.vocab_size, encoder=settings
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
            model, data=data, test=test, out=out, speedup=1.5, steps=30, **QUICK
        )
    assert result["met"] and result["speedup"] >= 1.5 and contents(model) == before
    gains = result["exact_gain"] * result["fold_gain"] * result["drop_gain"]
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


@pytest.mark.parametrize("task", HEADS)
def test_recovery_brings_every_kind_of_head_closer(task, source, tmp_path):
    records = [{"text": text} for text in TEXTS]
    if task == "answer":
        records = [{"question": "Who?", "context": text} for text in TEXTS]
    if task == "choose":
        records = [{"question": text, "choices": ["a letter", "Zoë", "boats"]} for text in TEXTS]
    data, out = write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "small"
    layout = "1-1/2-1" if task in ("tag", "answer") else "1-2/2"
    losses, validate = [], distillation.Distillation.validate

    def noting(self, rows):
        losses.append(validate(self, rows))
        return losses[-1]

    with mock.patch.object(distillation.Distillation, "validate", noting):
        result = loopfold.shrink(
            source(task), data=data, out=out, layout=layout, steps=30, save_every=30, **QUICK
        )
    assert result["layout"] == loopfold.load(out).config.layout == layout
    assert losses[-1]["loss"] < 0.8 * losses[0]["loss"]


def test_an_interrupted_run_resumes_to_the_same_bits(source, texts, tmp_path, fail_at_step):
    options = QUICK | {
        "model": source(),
        "data": texts,
        "layout": "2-2/2",
        "steps": 8,
        "save_every": 4,
    }
    whole = loopfold.shrink(out=tmp_path / "whole", **options)
    with fail_at_step(6):
        loopfold.shrink(out=tmp_path / "resumed", **options)
    with mock.patch(
        "loopfold.encoders.shrink.command.Search", side_effect=AssertionError("searched again")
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


def test_a_missed_goal_is_said_and_exits_1_with_the_model_saved(source, texts, tmp_path, capsys):
    line = (
        f"shrink {source('regress')} --data {texts} --out {tmp_path / 'out'} --max-drop 1 --steps 1"
    )
    with mock.patch("loopfold.encoders.shrink.command.RECOVERABLE", 1e9):
        assert main([*line.split(), "--minutes", "0.5"]) == 1
    assert (
        "MISSED" in capsys.readouterr().out and loopfold.load(tmp_path / "out").config.layout != "4"
    )
    assert main([*line.split(), "--minutes", "0.5", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["met"] is False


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
        "no layout of this model is 500": {"speedup": 500},
        "would be overwritten": {"out": model},
        "holds other files": {"out": tmp_path},
        "is a file": {"out": few},
        "only one of": {"speedup": 2, "layout": "2"},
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
