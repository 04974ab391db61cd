"""Labelled files that could be misread without any error."""

import pytest

import loopfold
from loopfold import LoopfoldError
from loopfold.encoders.tasks import task
from tests.support import reviews, write_csv, write_jsonl

WORDS = [("we", "O"), ("sail", "O"), ("to", "O"), ("Oslo", "B-geo")]


@pytest.fixture
def finetune(encoder, tmp_path):
    return lambda data, **options: loopfold.finetune(
        encoder, data=data, out=tmp_path / "run", steps=1, **options
    )


def test_a_first_review_of_one_word_is_answered_or_named(classifier, tmp_path, caplog):
    path = write_csv(tmp_path / "t.csv", [["Excellent"], *([text] for text, _ in reviews(20))])
    assert loopfold.predict(classifier, path)["rows"] == 21 or "--no-header" in caplog.text
    assert loopfold.predict(classifier, path, header=False)["rows"] == 21


@pytest.mark.parametrize(("labels", "warns"), [((0, 1, 2, -1), True), ((1, -1), False)])
def test_a_mark_of_unlabelled_rows_is_named(labels, warns, finetune, tmp_path, caplog):
    rows = [(text, labels[n % len(labels)]) for n, (text, _) in enumerate(reviews(40))]
    finetune(write_csv(tmp_path / "t.csv", [("text", "label"), *rows]))
    assert ("unlabelled rows: '-1'" in caplog.text) == warns


def test_bare_tags_in_a_tsv_file_get_an_entity_score(finetune, tmp_path):
    (tmp_path / "t.tsv").write_text("we\tO\nsail\tO\nlong\tB\nboats\tI\n\n" * 20)
    assert "f1" in finetune(tmp_path / "t.tsv")


def test_a_word_in_each_row_is_gathered_into_sentences_or_refused(finetune, tmp_path):
    options = {"task": "tag", "text": ["Word"], "target": "Tag"}
    with pytest.raises(LoopfoldError, match="one word in each row"):
        finetune(write_csv(tmp_path / "bare.csv", [("Word", "Tag"), *WORDS * 20]), **options)
    rows = [(f"Sentence: {n}" * (w == "we"), w, tag) for n in range(20) for w, tag in WORDS]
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
    monkeypatch.setattr(task, "MAX_WHOLE_TEXT", 10)
    path = write_jsonl(
        tmp_path / "t.jsonl", [{"tokens": ["Oslofjorden", "."], "tags": ["B-X", "O"]}] * 20
    )
    with pytest.raises(LoopfoldError, match="split it into several rows"):
        finetune(path)
