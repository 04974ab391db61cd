"""`pipeline`, and `predict` on the same inputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import loopfold
from loopfold import LoopfoldError
from tests.interop.checkpoints import saved, with_tokenizer
from tests.support import reviews, write_csv, write_jsonl

TEXTS = [text for text, _ in reviews(12, seed=5)]


def imported(folder, head, **settings):
    theirs = saved(folder, "Bert", head, **settings)
    with_tokenizer(folder)
    return theirs, loopfold.pipeline(folder)


def test_every_form_of_input_gets_the_answers_of_a_file(classifier, tmp_path):
    file = write_csv(tmp_path / "texts.csv", [["text"], *([text] for text in TEXTS)])
    expected, classify = loopfold.predict(classifier, file), loopfold.pipeline(classifier)
    frame = pd.DataFrame({"id": range(len(TEXTS)), "review": TEXTS})
    records = frame.to_dict("records")
    for inputs in (TEXTS, tuple(TEXTS), np.array(TEXTS), frame["review"], frame, records):
        found = classify(inputs)
        assert [one["prediction"] for one in found] == expected["predictions"]
        assert [one["confidence"] for one in found] == pytest.approx(expected["confidences"])
        assert loopfold.predict(classifier, inputs) == expected
    (one,) = classify(TEXTS[0])
    assert sum(one["probabilities"].values()) == pytest.approx(1)
    assert one["probabilities"][one["prediction"]] == one["confidence"]
    assert classify.predict(TEXTS[0]) == [one]
    assert classify([]) == classify(frame[:0]) == []


@pytest.mark.parametrize("bad", [None, 3, float("nan"), b"text"], ids=repr)
def test_what_is_no_text_is_named_with_its_place(bad, classifier):
    classify = loopfold.pipeline(classifier)
    for inputs in ([*TEXTS[:2], bad], pd.DataFrame({"text": [*TEXTS[:2], bad]})):
        with pytest.raises(LoopfoldError, match=r"index 2.*is not a text"):
            classify(inputs)


def test_threads_share_one(classifier):
    classify = loopfold.pipeline(classifier)
    batches = [TEXTS[: 1 + number % 12] for number in range(60)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(classify, batches)) == list(map(classify, batches))


def test_entities_and_answers_point_into_the_text_as_typed(tmp_path):
    text = "  The  Café\tcafes 中文 !"
    tags = dict(enumerate(["B-x", "B-y"]))
    _, tag = imported(tmp_path / "tag", "ForTokenClassification", id2label=tags)
    _, answer = imported(tmp_path / "answer", "ForQuestionAnswering")
    spans = [*tag(text)[0]["entities"], *answer(("the cafe", text))]
    assert len(spans) > 4
    assert all(span["text"] == text[span["start"] : span["end"]] != "" for span in spans)


def test_each_of_several_labels_has_its_own_probability(tmp_path):
    settings = {"problem_type": "multi_label_classification", "num_labels": 5}
    theirs, classify = imported(tmp_path, "ForSequenceClassification", **settings)
    expected = theirs(torch.tensor([[2, 5, 6, 3]])).logits[0].sigmoid().tolist()
    (found,) = classify("a cafe")
    assert list(found["probabilities"].values()) == pytest.approx(expected, abs=1e-5)
    assert found["prediction"] == [f"LABEL_{at}" for at, p in enumerate(expected) if p > 0.5]


def test_lists_of_labels_are_learned(encoder, tmp_path):
    rows = [{"text": text, "labels": [label, "any"]} for text, label in reviews(200)]
    data = write_jsonl(tmp_path / "data.jsonl", rows)
    loopfold.finetune(encoder, data=data, out=tmp_path / "out", steps=80, learning_rate=0.004)
    assert loopfold.load(tmp_path / "out").encoder_config.head.multi_label
    assert loopfold.evaluate(tmp_path / "out", data=data)["f1"] > 0.9


def test_embeddings_go_to_arrays_and_are_scored_on_pairs(encoder, tmp_path):
    found = np.array([one["embedding"] for one in loopfold.pipeline(encoder)(TEXTS)], np.float32)
    for name in ("out.npy", "out.parquet"):
        loopfold.predict(encoder, TEXTS, out=tmp_path / name)
    table = pd.read_parquet(tmp_path / "out.parquet")
    assert list(table["text"]) == TEXTS
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), found, atol=1e-6)
    np.testing.assert_allclose(np.stack(table["embedding"]), found, atol=1e-6)

    scores = [0.5, 2.5, 1.5, 4.5, 3.5, 0.0]
    rows = [("sentence1", "sentence2", "score"), *zip(TEXTS[:6], TEXTS[6:], scores, strict=True)]
    result = loopfold.evaluate(encoder, data=write_csv(tmp_path / "pairs.csv", rows))
    cosines = torch.cosine_similarity(*torch.tensor(found).chunk(2))
    assert result["pearson"] == pytest.approx(stats.pearsonr(cosines, scores)[0], abs=1e-3)
