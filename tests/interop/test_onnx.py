from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from tokenizers import Tokenizer
from torch.testing import assert_close

import loopfold
from loopfold import EncoderConfig, Head, LoopfoldError, ModelConfig
from loopfold.encoders.int8_graph import Int8Graph
from loopfold.encoders.pair_tokenizer import Piece
from loopfold.encoders.tasks.inference import outputs
from loopfold.encoders.tasks.task import Example
from loopfold.interop.export.onnx import write_int8
from loopfold.models.relayout import refitted
from loopfold.nn.experts import DenseFeedForward
from loopfold.nn.layers import Linear
from tests.interop.checkpoints import TEXTS, saved, with_tokenizer
from tests.support import VOCABULARY, contents, random_ids, randomised, write_jsonl

FUNNEL = replace(loopfold.preset("B1-1-1H16D1"), vocab_size=VOCABULARY)
CLASSES = Head(task="classify", labels=("a", "b", "c"), activation="tanh")
CONFIGS = {
    "imported funnel": replace(FUNNEL, encoder=EncoderConfig(truncate=True, padding="all")),
    "experts": ModelConfig(
        layout="1-1x2e/3",
        width=16,
        vocab_size=VOCABULARY,
        learned_positions=True,
        encoder=EncoderConfig(head=CLASSES, token_types=2),
    ),
}
EMBEDDER = EncoderConfig(summary="mean", more_summaries="last", summary_layers={"width": 8})
NARROW = ModelConfig(
    layout="1-1/3",
    width=16,
    vocab_size=VOCABULARY,
    stages={"pool": "attention", "attention": {"kind": "dense", "heads": 2}},
    encoder=EncoderConfig(head=CLASSES),
)


@pytest.mark.parametrize("name", CONFIGS)
def test_an_export_runs_at_any_batch_size_and_length(name, tmp_path):
    model = randomised(CONFIGS[name], torch.float32).eval()
    loopfold.save(model, tmp_path / "model")
    session = onnxruntime.InferenceSession(loopfold.export(tmp_path / "model", out=tmp_path)["out"])
    assert_has_no_paths(tmp_path / "model.onnx")
    for rows, tokens in [(1, 1), (2, 2), (1, 3), (3, 4), (5, 17), (2, 300)]:
        ids, types = random_ids(rows, tokens), torch.randint(2, (rows, tokens))
        mask = (torch.arange(tokens) < tokens - 2 * torch.arange(rows)[:, None]).long()
        feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        found = session.run(None, {key: value.numpy() for key, value in feed.items()})
        for output, value in zip(session.get_outputs(), found, strict=True):
            expected = getattr(model(**feed), output.name)
            assert_close(torch.from_numpy(value), expected, atol=1e-4, rtol=0)


@torch.no_grad()
def test_in_int8_a_huge_activation_at_one_token_spares_the_others(tmp_path):
    config = ModelConfig(layout="1", width=32, vocab_size=VOCABULARY, encoder=EncoderConfig())
    model = randomised(config, torch.float32).eval()
    mlp = next(part for part in model.modules() if isinstance(part, DenseFeedForward))
    ids, seen = torch.arange(8)[:, None], []
    with mlp.up.register_forward_pre_hook(lambda _, given: seen.append(given[0][:, 0])):
        model(ids)
    wanted = torch.tensor([-1e4] * 7 + [1e4])  # so that the unit fires in the last row alone
    mlp.up.weight[0] = torch.linalg.pinv(seen[0]) @ wanted
    mlp.down.weight[:, 0] = 0
    write_int8(model, tmp_path / "graph")
    found = torch.from_numpy(Int8Graph(tmp_path / "graph")(ids, None, None))[:-1]
    expected = model(ids).pooled[:-1]
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert type(mlp.down) is Linear


@pytest.mark.parametrize("name", ["narrow with an attention pool", "embedder"])
@torch.no_grad()
def test_an_int8_answer_depends_on_its_own_text_alone(name, tmp_path):
    model = randomised(
        replace(NARROW, encoder=EMBEDDER) if name == "embedder" else NARROW, torch.float32
    ).eval()
    model.trunk.stages[1].fold.query.weight *= 50  # so that some windows get no attention at all
    write_int8(model, tmp_path / "graph")
    assert_has_no_paths(tmp_path / "graph")
    texts = [random_ids(1, 1 + number % 23) for number in range(70)]
    examples = [Example(None, [Piece(ids[0].tolist(), None, 0)]) for ids in texts]
    session = Int8Graph(tmp_path / "graph")
    together = torch.tensor(np.array(session.run_examples(examples)))[:, 0]
    alone = torch.tensor(np.array([session.run_examples([one]) for one in examples]))[:, 0, 0]
    assert_close(together, alone, atol=1e-6, rtol=0)
    exact = torch.cat([outputs(model, ids, None, None)[0] for ids in texts])
    assert (together - exact).norm() < 0.15 * exact.norm()


def test_a_graph_with_one_scale_for_a_batch_answers_each_text_alone(tmp_path):
    """Its answer is the largest id in the batch."""
    header = '<ir_version: 10, opset_import: ["": 20]>'
    graph = """g (int64[rows, tokens] input_ids) => (int64[rows, tokens] logits) {
        largest = ReduceMax(input_ids)
        logits = Max(input_ids, largest)
    }"""
    onnx.save(onnx.parser.parse_model(header + graph), tmp_path / "graph")
    examples = [Example(None, [Piece([number], None, 0)]) for number in (3, 9, 5)]
    assert np.ravel(Int8Graph(tmp_path / "graph").run_examples(examples)).tolist() == [3, 9, 5]


def assert_has_no_paths(graph):
    stored = graph.read_bytes()
    for path in (graph.parent, Path(loopfold.__file__).parent, Path(torch.__file__).parent):
        assert bytes(path) not in stored


def test_an_export_embeds_a_text_as_predict_does(tmp_path):
    saved(tmp_path, head="Model", num_hidden_layers=1)
    with_tokenizer(tmp_path)
    model = loopfold.load(tmp_path)
    settings = replace(model.encoder_config, summary="max", text_prefix="query: ", max_length=12)
    ours = refitted(model, replace(model.config, encoder=settings), keep_head=False)
    stale = Tokenizer.from_str(ours.tokenizer_json)
    stale.enable_truncation(5)
    stale.enable_padding(length=5)
    ours.tokenizer_json = stale.to_str()
    loopfold.save(ours, folder := tmp_path / "ours")
    texts = [*TEXTS, "a [SEP] a"]
    rows = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    expected, before = loopfold.predict(folder, rows)["embeddings"], contents(folder)

    session = onnxruntime.InferenceSession(loopfold.export(folder, out=folder)["out"])
    assert before.items() <= contents(folder).items()
    found = Tokenizer.from_file(str(folder / "onnx_tokenizer.json")).encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {name: [getattr(one, field) for one in found] for name, field in fields.items()}
    assert_close(session.run(["pooled"], feed)[0].tolist(), expected, atol=1e-4, rtol=0)


def test_only_encoders_export_and_nothing_is_overwritten(trained, classifier, tmp_path):
    with pytest.raises(LoopfoldError, match="is a language model; give an encoder"):
        loopfold.export(trained, out=tmp_path, format="onnx")
    with pytest.raises(LoopfoldError, match="another model's tokenizer"):
        loopfold.export(classifier, out=trained)
