"""Each task with made-up logits, so that the right answer is known."""

import pytest
import torch
from torch.testing import assert_close

from loopfold import EncoderConfig, Head, LoopfoldError, ModelConfig
from loopfold.data.batching import Limits, by_length
from loopfold.data.tables.rows import RowFile
from loopfold.data.text.tokenizer import given_tokenizer
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.tasks import labelled_task
from loopfold.encoders.tasks import objective as packing
from loopfold.encoders.tasks.columns import ColumnOverrides, find_columns
from loopfold.encoders.tasks.inference import batches, outputs, read_examples
from loopfold.encoders.tasks.objective import FineTuning, LabelledRows
from loopfold.encoders.tasks.task import Scorer, pieces_of
from loopfold.encoders.tasks.tokens import entities
from tests.support import gradients, randomised, write_jsonl

BYTES = given_tokenizer("bytes").for_encoder(0).json


def task_of(tmp_path, records, head, limit=24):
    file = RowFile(write_jsonl(tmp_path / "t.jsonl", records))
    columns = find_columns(file, ColumnOverrides(), head, labelled=True)
    task = labelled_task(columns, head, PairTokenizer(BYTES, "", limit))
    return task, task.examples(list(file))


def pointing(example, *characters):
    """For each piece [tokens, characters]: high where the token is that character."""
    wanted = torch.tensor(list(map(ord, characters)))
    return [20.0 * (torch.tensor(piece.ids)[:, None] == wanted) for piece in example.pieces]


def test_every_word_of_a_long_sentence_is_tagged_from_its_first_token(tmp_path):
    words = [f"w{'-' * (n % 5)}" for n in range(40)]
    head = Head(task="tag", labels=("O", "B-X"))
    task, (example,) = task_of(tmp_path, [{"tokens": words, "tags": ["B-X"] * 40}], head)
    logits = pointing(example, "-", " ")  # with bytes, a word's first token is its space
    assert len(example.pieces) > 5 and max(len(piece.ids) for piece in example.pieces) == 24
    assert task.answer(example, logits)["prediction"] == ["B-X"] * 40
    assert task.loss(example, logits) == (pytest.approx(0, abs=1e-4), 40)


def test_entities_are_read_as_conlleval_reads_them():
    tags = ["I-A", "I-A", "B-A", "I-B", "O", "I-B", "S-A", "B-A", "E-A", "I-A"]
    assert [span[:2] for span in entities(tags)] == [
        *[(0, 2), (2, 3), (3, 4), (5, 6), (6, 7), (7, 9), (9, 10)]
    ]


@pytest.mark.parametrize("before", [0, 17, 60])
def test_an_answer_is_found_in_whichever_window_holds_it(before, tmp_path):
    context = "é" * before + " Xyz " + "." * (60 - before)
    record = {"context": context, "question": "Who?", "answers": [{"text": "Xyz"}]}
    task, (example,) = task_of(tmp_path, [record], Head(task="answer"))
    logits = pointing(example, "X", "z")
    assert task.answer(example, logits)["prediction"] == "Xyz"
    for piece, own in zip(example.pieces, logits, strict=True):
        own[0] = 40 * (b"Xyz" not in bytes(id_ % 256 for id_ in piece.ids))
    assert task.loss(example, logits)[0] < 1e-4


def test_answers_are_scored_as_squad_scores_them(tmp_path):
    answers = [["the X, yz"], {"text": ["no", "X yz more"], "answer_start": [0, 0]}, []]
    records = [{"context": "X yz", "question": "Who?", "answers": given} for given in answers]
    for abstains, expected in [(False, [1 / 3, 0.6]), (True, [1 / 3, 1 / 3])]:
        task, examples = task_of(tmp_path, records, Head(task="answer", abstains=abstains))
        scorer = Scorer()
        for example in examples:
            logits = pointing(example, "X", "z")
            logits[0][0] = 30
            scorer.add(task, example, logits)
        assert list(scorer.scores(task).values()) == pytest.approx(expected)
    with pytest.raises(LoopfoldError, match=r"line 1, column 'answers': .* not in the context"):
        task.targets(examples[0])


@pytest.mark.parametrize("labels", [[0, 2], [1, 3], ["A", "c"], ["7", "1"]])
def test_a_choice_is_named_by_number_letter_or_text(labels, tmp_path):
    records = [{"question": "Which?", "choices": ["7", "4", "1"], "label": x} for x in labels]
    task, examples = task_of(tmp_path, records, Head(task="choose"))
    assert [task.gold(example.row) for example in examples] == [0, 2]


def test_batches_waste_little_and_lose_nothing():
    lengths = torch.randint(1, 90, (300,)).tolist()
    batches = list(by_length(lengths, Limits(tokens=500, padding=20)))
    assert sorted(index for batch in batches for index in batch) == list(range(300))
    for sizes in ([lengths[index] for index in batch] for batch in batches):
        assert len(sizes) * sizes[0] <= min(500, sum(sizes) + 20)


LABELLED = {
    "classify": lambda n: {"text": "ab " * n, "label": "xyz"[n % 3]},
    "regress": lambda n: {"text": "ab " * n, "label": n / 3},
    "tag": lambda n: {"tokens": ["ab"] * n, "tags": ["xyz"[k % 3] for k in range(n)]},
    "answer": lambda n: {"context": "ab " * n + "Xy", "question": "Who?", "answers": ["Xy"]},
    "choose": lambda n: {"text": "ab " * n, "choices": ["a", "bb", "ccc"][: 2 + n % 2], "label": 1},
}


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("kind", LABELLED)
def test_a_packed_batch_has_the_loss_of_its_examples(kind, is_rounded, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "rounds_shapes", lambda model: is_rounded)
    head = Head(task=kind, labels=tuple("xyz") if kind in ("classify", "tag") else ())
    task, examples = task_of(tmp_path, [LABELLED[kind](n) for n in (1, 2, 5, 30)], head)
    config = ModelConfig(layout="1e", width=8, vocab_size=300, encoder=EncoderConfig(head=head))
    model, part = (
        randomised(config, torch.float32),
        LabelledRows(task, [one.row for one in examples]),
    )
    objective = FineTuning(model, part, part, batch_size=4, seed=0, layer_decay=1)
    found = objective(objective.batch(0, range(4)))

    logits = [[piece.logits for piece in own] for own in read_examples(model, examples)]
    pieces = pieces_of(examples)
    calls = batches(pieces, torch.device("cpu"), training=True)
    aux_loss = sum(outputs(model, *inputs)[1] * len(own) for own, inputs in calls) / len(pieces)
    losses, counts = zip(*map(task.loss, examples, logits), strict=True)
    assert found.count == sum(counts)
    expected = sum(losses) + aux_loss * sum(counts)
    assert_close(found.total + found.penalty, expected)
    assert_close(
        gradients(model, found.total + found.penalty),
        gradients(model, expected),
        rtol=1e-4,
        atol=1e-4,
    )
