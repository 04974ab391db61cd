import csv
import io
import json
import math

import pytest
import torch
from torch.testing import assert_close

import loopfold
from loopfold import LoopfoldError
from loopfold.cli.main import main
from tests.support import TINY_ENCODER, contents, reviews, write_csv, write_jsonl

QUICK = {"steps": 80, "learning_rate": 0.004}


def test_masked_pretraining_learns(encoder):
    result = json.loads((encoder / "run.json").read_text())["result"]
    assert result["loss"] < 0.8 * math.log(340) and result["masked_accuracy"] > 0.1


@pytest.mark.parametrize(
    ("job", "options"),
    [
        ("train_electra", {"layout": "1-1x2e/2-1", "masking": "spans", "min_loops": 1}),
        ("train_electra", {"layout": None, "width": None, "preset": "B1-1H16"}),
        ("train_mlm", {"positions": "learned", "hide_masks": True, "pool": "max", "dropout": 0.1}),
    ],
    ids=range(3),
)
def test_an_interrupted_pretraining_ends_with_the_same_bits(
    job, options, book, tmp_path, fail_at_step
):
    train, options = getattr(loopfold, job), TINY_ENCODER | options | {"steps": 6, "data": book}
    train(out=tmp_path / "whole", **options)
    with fail_at_step(4):
        train(out=tmp_path / "resumed", **options)
    train(out=tmp_path / "resumed", **options)
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()
    assert loopfold.load(tmp_path / "whole").config.shapes[-1].stride == 1


def test_electras_loss_is_the_generators_and_fifty_times_the_detection(book, tmp_path):
    options = TINY_ENCODER | {"learning_rate": 1e-9}
    result = loopfold.train_electra(data=book, out=tmp_path, steps=1, **options)
    assert result["detection_loss"] == pytest.approx(math.log(2), abs=0.1)
    assert result["loss"] - 50 * result["detection_loss"] == pytest.approx(math.log(340), abs=0.8)


def test_a_classifier_learns_and_drops_the_decoder(classifier, tmp_path):
    rows = [("Sentence", "y"), *((t, int(label == "good")) for t, label in reviews(50, seed=1))]
    result = loopfold.evaluate(classifier, data=write_csv(tmp_path / "t.tsv", rows, delimiter="\t"))
    assert (result["accuracy"], result["f1"], result["rows"]) == (1, 1, 50)
    assert loopfold.load(classifier).config.layout == "1-1/2"


def tagged(text):
    words = text.split()
    return {"tokens": words, "tags": ["B-PER" if word == "Zoë" else "O" for word in words]}


TASKS = {
    "regress": (lambda t, good: {"text": t, "score": 1000.5 + 500 * good}, "pearson"),
    "classify": (lambda t, good: {"premise": "Nobody", "hypothesis": t, "label": good}, "accuracy"),
    "tag": (lambda t, good: tagged(t), "f1"),
    "answer": (
        lambda t, good: {"context": t, "question": "What?", "answers": [t.split()[-1][:-1]]},
        "exact_match",
    ),
    "choose": (
        lambda t, good: {
            "question": t,
            "choices": ["Zoë", "boats"][:: 1 - 2 * good],
            "label": +good,
        },
        "accuracy",
    ),
}


@pytest.mark.parametrize("task", TASKS)
def test_every_task_is_learned_scored_and_predicted(task, encoder, tmp_path):
    record, metric = TASKS[task]
    data = write_jsonl(tmp_path / "d.jsonl", [record(t, y == "good") for t, y in reviews(100)])
    out, decoder = tmp_path / "run", task == "classify"
    result = loopfold.finetune(encoder, data=data, out=out, decoder=decoder, **QUICK)
    assert (result["task"], result["layout"].endswith("-1")) == (
        task,
        task not in ("regress", "choose"),
    )
    assert min(result[metric], loopfold.evaluate(out, data=data)[metric]) > 0.9
    loopfold.predict(out, data, out=tmp_path / "out.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8"))))
    assert len(rows) == 100 and all(row["prediction"] for row in rows)
    empty = write_jsonl(
        tmp_path / "e.jsonl", [record("a b", False) | {"text": "", "tokens": [], "context": ""}]
    )
    assert len(loopfold.predict(out, empty)["predictions"]) == 1


def test_fine_tuning_resumes_and_refuses_another_run(encoder, tmp_path, fail_at_step):
    data = write_csv(tmp_path / "d.csv", [("text", "label"), *reviews(40)])
    options = {"data": data, "epochs": 2, "layer_decay": 0.5, "micro_batch": 5}
    assert loopfold.finetune(encoder, out=tmp_path / "whole", **options)["steps"] == 5
    with fail_at_step(3):
        loopfold.finetune(encoder, out=tmp_path / "resumed", **options)
    loopfold.finetune(encoder, out=tmp_path / "resumed", **options)
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()
    before = contents(encoder), contents(tmp_path / "whole")
    for out, more in [(encoder, {}), (tmp_path / "whole", {"decoder": True})]:
        with pytest.raises(LoopfoldError, match="holds a run with another"):
            loopfold.finetune(encoder, out=out, **options | more)
    assert (contents(encoder), contents(tmp_path / "whole")) == before


def test_layer_decay_slows_the_lower_blocks(classifier, tmp_path):
    data = write_csv(tmp_path / "d.csv", [("text", "label"), *reviews(40)])
    loopfold.finetune(classifier, data=data, out=tmp_path / "run", steps=3, layer_decay=0)
    old, new = (loopfold.load(folder).state_dict() for folder in (classifier, tmp_path / "run"))
    moved = {
        name.split(".")[0]
        for name in old
        if "trunk.norm" not in name and not old[name].equal(new[name])
    }
    assert moved == {"head"}
    assert_close(new["head.output.weight"], old["head.output.weight"], atol=0.02, rtol=0)  # kept


def test_predict_keeps_the_order_and_every_row(classifier, tmp_path, capsys, monkeypatch):
    texts = [text * (1 + n % 3) for n, (text, _) in enumerate(reviews(20))]
    texts += ["", "=1+1", 'two\nlines, "quoted"', "Zoë " * 99]
    rows = [("n", "prediction", "review"), *((-n, "old", text) for n, text in enumerate(texts))]
    path = write_csv(tmp_path / "t.csv", rows, delimiter=";")
    alone = [
        loopfold.predict(classifier, write_jsonl(tmp_path / "one.jsonl", [{"text": text}]))
        for text in texts
    ]
    monkeypatch.setattr("loopfold.encoders.tasks.task.ROWS_AT_ONCE", 7)
    assert main(["predict", str(classifier), str(path)]) == 0
    printed = capsys.readouterr()
    header, *found = csv.reader(io.StringIO(printed.out))
    assert header == ["n", "input_prediction", "review", "prediction", "confidence", "cut"]
    assert [row[0] for row in found] == [str(-n) for n in range(24)]
    assert [row[2] for row in found[20:23]] == ["", "'=1+1", texts[22]]
    assert [row[3] for row in found] == [result["predictions"][0] for result in alone]
    assert [float(row[4]) for row in found] == pytest.approx(
        [r["confidences"][0] for r in alone], abs=1e-5
    )
    assert [row[5] for row in found] == [str(r["cut_rows"] == [0]) for r in alone]
    cut = sum(result["cut"] for result in alone)
    assert cut and f"{cut} of 24 rows were too long for 32 tokens" in printed.err


def test_an_encoder_without_a_task_gives_embeddings(encoder, tmp_path):
    (tmp_path / "t.txt").write_text("Nobody watched the harbour.\nZoë mended a letter.\n", "utf-8")
    embeddings = torch.tensor(loopfold.predict(encoder, tmp_path / "t.txt")["embeddings"])
    assert embeddings.shape == (2, 32) and not torch.allclose(*embeddings)
    with pytest.raises(LoopfoldError, match="give it one with finetune"):
        loopfold.evaluate(encoder, data=tmp_path / "t.txt")


@pytest.mark.parametrize(
    ("label", "message"),
    [("", "the label is empty"), ("meh", "'meh' is not one of the model's: bad, good")],
)
def test_a_bad_label_names_its_row(label, message, classifier, tmp_path):
    path = write_csv(tmp_path / "t.csv", [("text", "label"), *reviews(2), ("Zoë ran.", label)])
    with pytest.raises(LoopfoldError, match=f"t.csv, line 4, column 'label': .*{message}"):
        loopfold.evaluate(classifier, data=path)
    with pytest.raises(LoopfoldError, match="would be overwritten"):
        loopfold.predict(classifier, path, out=path)


@pytest.mark.parametrize(
    ("labels", "message"),
    [("0 1 1 n/a", "line 5: 'n/a' is no label"), ("0.5 1 2 ?", "line 5, .* is not a number")],
)
def test_a_gap_among_numbers_does_not_become_a_class(labels, message, encoder, tmp_path):
    rows = [("text", "label"), *(("Zoë ran.", label) for label in labels.split())]
    with pytest.raises(LoopfoldError, match=message):
        loopfold.finetune(encoder, data=write_csv(tmp_path / "t.csv", rows), out=tmp_path / "run")


def test_a_command_refuses_the_wrong_kind_of_model(trained, classifier, book, tmp_path):
    for call, message in [
        (lambda: loopfold.predict(trained, book), "is a language model; give an encoder"),
        (lambda: loopfold.generate(classifier, "It"), "is an encoder; give a language model"),
        (lambda: loopfold.train_lm(data=book, out=tmp_path, preset="L1"), "is an encoder"),
        (lambda: loopfold.train_mlm(data=book, out=tmp_path, preset="dense-44m"), "not an encoder"),
        (lambda: loopfold.train_mlm(data=book, out=tmp_path, layout="1-1/2"), "try 1-1/2-1"),
    ]:
        with pytest.raises(LoopfoldError, match=message):
            call()
