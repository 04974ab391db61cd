"""Labelled files that could be misread without any error."""

import json
from unittest import mock

import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.cli.main import main
from loopfold.encoders.options import Shrink
from loopfold.encoders.shrink.texts import split_texts
from loopfold.encoders.tasks import tokens
from tests.support import reviews, write_csv, write_jsonl, write_workbook

WORDS = [("we", "O"), ("sail", "O"), ("to", "O"), ("Oslo", "B-geo")]


@pytest.fixture
def finetune(encoder, tmp_path):
    return lambda data, **options: loopfold.finetune(
        encoder, data=data, out=tmp_path / "run", steps=1, **options
    )


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
@pytest.mark.parametrize("first", [["Excellent"], ["Quality"], ["I liked it", "feedback"]])
def test_the_first_lines_of_a_list_are_answered(first, name, classifier, tmp_path):
    path = write_csv(tmp_path / name, [[text] for text in first + [t for t, _ in reviews(8)]])
    assert loopfold.predict(classifier, path)["rows"] == len(first) + 8
    assert loopfold.predict(classifier, path, text=first[-1])["rows"] == 8


@pytest.mark.parametrize("last", ["Note: it was late", "* not as shown", "Total", "© Acme"])
def test_the_last_row_is_answered(last, classifier, tmp_path):
    rows = [("text", "remark"), *((text, "") for text, _ in reviews(8)), (last, "")]
    assert loopfold.predict(classifier, write_csv(tmp_path / "t.csv", rows))["rows"] == 9


def test_a_formula_without_a_result_is_refused_only_in_a_text(classifier, tmp_path):
    rows = [["text", "size"], ["Zoë ran.", "=LEN(A2)"], ["Nobody ran.", "=LEN(A3)"]]
    path = write_workbook(tmp_path / "t.xlsx", Sheet=rows)
    assert loopfold.predict(classifier, path)["rows"] == 2
    with pytest.raises(LoopfoldError, match="formula in A4"):
        loopfold.predict(classifier, write_workbook(path, Sheet=[*rows, ["=A2&A3"]]))


def test_a_column_for_each_label_is_learnt_and_scored(encoder, tmp_path):
    rows = [(t, int(y == "good"), int("Zoë" in t)) for t, y in reviews(40)]
    path = write_csv(tmp_path / "t.csv", [("text", "good", "named"), *rows])
    out = tmp_path / "run"
    flags = ["--data", str(path), "--out", str(out), "--steps", "1"]
    assert main(["finetune", *flags, "--target", "good", "named", str(encoder)]) == 0
    head = loopfold.load(out).encoder_config.head
    assert (head.labels, head.multi_label) == (("good", "named"), True)
    assert loopfold.evaluate(out, data=path)["rows"] == 40


@pytest.fixture
def split(encoder, tmp_path):
    def texts(rows, **options):
        data = write_csv(tmp_path / "t.csv", [("id", "text", "label"), *rows])
        stop = mock.patch("loopfold.encoders.finetune.FineTuning", side_effect=SystemExit)
        with stop as objective, pytest.raises(SystemExit):
            loopfold.finetune(encoder, data=data, out=tmp_path / "run", **options)
        return [[row.cells[1] for row in part.rows] for part in objective.call_args.args[1:3]]

    return texts


def test_the_copies_of_a_text_stay_on_one_side(split):
    forms = str.lower, str.upper, lambda text: text.replace(" ", "  ")
    train, valid = split([(n, forms[n % 3](f"text {n % 100}"), n % 2) for n in range(200)])
    assert (len(train), len(valid)) == (180, 20)
    assert {text.split()[1] for text in train}.isdisjoint(text.split()[1] for text in valid)


def test_a_validation_file_is_scored_on_its_new_rows(split, tmp_path):
    rows = [(n, f"text {n}", n % 2) for n in range(22)]
    valid = write_csv(tmp_path / "v.csv", [("id", "text", "label"), *rows[10:]])
    train, held = split(rows[:20], valid=valid)
    assert len(train) == 20 and held == ["text 20", "text 21"]
    with pytest.raises(LoopfoldError, match="has a copy in the training data"):
        split(rows, valid=valid)


def test_a_run_that_took_its_labels_as_written_resumes(encoder, tmp_path, monkeypatch):
    labels = ["late", "dear", "late#dear", "-1"]
    rows = [("text", "label"), *((f"text {n}", labels[n % 4]) for n in range(20))]
    options = {"data": write_csv(tmp_path / "t.csv", rows), "out": tmp_path / "run"}
    taken_as_written = mock.Mock(identity={"literal": True})
    with monkeypatch.context() as patch:
        patch.setattr("loopfold.encoders.finetune.RunFolder", lambda out: taken_as_written)
        loopfold.finetune(encoder, steps=1, **options)
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["settings"]["literal"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    assert loopfold.finetune(encoder, steps=2, **options)["steps"] == 2
    assert set(loopfold.load(tmp_path / "run").encoder_config.head.labels) == set(labels)


def test_bare_tags_in_a_tsv_file_get_an_entity_score(finetune, tmp_path):
    (tmp_path / "t.tsv").write_text(
        "".join(f"we\tO\nsail\tO\nno{n}\tB\nboats\tI\n\n" for n in range(20))
    )
    assert "f1" in finetune(tmp_path / "t.tsv")


def test_a_word_in_each_row_is_gathered_into_sentences_or_refused(finetune, tmp_path):
    options = {"task": "tag", "text": ["Word"], "target": "Tag"}
    with pytest.raises(LoopfoldError, match="one word in each row"):
        finetune(write_csv(tmp_path / "bare.csv", [("Word", "Tag"), *WORDS * 20]), **options)
    rows = [(f"Sentence: {n}" * (w == "we"), f"{w}{n}", tag) for n in range(20) for w, tag in WORDS]
    path = write_csv(tmp_path / "t.csv", [("Sentence #", "Word", "Tag"), *rows])
    finetune(path, **options)
    assert [len(tags) for tags in loopfold.predict(tmp_path / "run", path)["predictions"]] == [
        4
    ] * 20


def test_a_huge_text_is_cut_before_it_is_tokenised(classifier, tmp_path):
    text = "Zoë mended a letter. "
    path = write_jsonl(tmp_path / "t.jsonl", [{"text": text * 100}, {"text": text * 700_000}])
    short, long = loopfold.predict(classifier, path)["confidences"]
    assert short == pytest.approx(long)


def test_a_text_that_is_read_whole_has_a_limit(finetune, tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_WHOLE_TEXT", 10)
    path = write_jsonl(
        tmp_path / "t.jsonl",
        [{"tokens": ["Oslofjorden", end], "tags": ["B-X", "O"]} for end in ".!?"],
    )
    with pytest.raises(LoopfoldError, match="split it into several rows"):
        finetune(path)


def test_shrink_judges_no_copy_and_recovers_on_unlabelled_rows(tmp_path):
    rows = [(form(f"text {n}"), n % 2) for n in range(100) for form in (str.lower, str.upper)]
    data = write_csv(tmp_path / "t.csv", [("text", "label"), *rows, ("not rated", -1)])
    options = Shrink(tmp_path, data=data, out=tmp_path / "small")
    texts = split_texts(options, loopfold.Head(task="classify", labels=("0", "1")), None, False)
    parts = [{r.cells[0].lower() for r in p} for p in (texts.recovery, texts.probe, texts.judged)]
    assert sum(map(len, parts)) == len(set.union(*parts)) == 101
    assert "not rated" in parts[0] and texts.judged_task.columns.label == 1
