"""Times what only Python offers, on models that are loaded already."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

import loopfold
from benchmarks.measure import THREADS, race, training_step
from benchmarks.speed.inputs import CLASSIFIER, sentences
from benchmarks.speed.rows import LIMIT, SIZES, Row, peak_macs, raced
from loopfold.config.cost import cost

HEAD = loopfold.Head(task="classify", labels=("no", "yes"), activation="tanh", dropout=0.1)


def pipeline(inputs):
    folder = inputs.model(CLASSIFIER)
    ours, theirs = (
        loopfold.pipeline(folder),
        transformers.pipeline("text-classification", str(folder)),
    )
    for size, times in SIZES.items():
        texts = sentences(times)
        runs = {"ours": lambda: ours(texts), "transformers": lambda: theirs(texts, batch_size=32)}
        yield raced("pipeline", size, runs, rounds=9)


def learner(inputs):
    """Times `Learner.predict` against the arithmetic of reading each example and query once."""
    loopfold.train_icl(steps=1, loops=12, out=inputs.folder / "learner", quiet=True)
    model = loopfold.load(inputs.folder / "learner")
    xs, ys = torch.randn(40, 20), torch.randn(40)
    for size, times in SIZES.items():
        queries = torch.randn(100 * times, 20)
        seconds = race({"": lambda: model.predict(xs, ys, queries)}, 3, 1)[""]
        least = (len(xs) + len(queries)) * cost(model.config).macs_per_token / peak_macs()
        yield Row("Learner.predict", "Python", size, seconds, LIMIT, least)


@torch.no_grad()
def onnx(inputs):
    """Times an exported encoder with experts, against the same model on our kernel."""
    encoder = loopfold.EncoderConfig(head=HEAD)
    config = loopfold.ModelConfig(
        layout="2x2e", width=256, vocab_size=4096, encoder=encoder, init="moeut"
    )
    model, options = loopfold.Encoder(config).eval(), onnxruntime.SessionOptions()
    loopfold.save(model, inputs.folder / "experts")
    loopfold.export(inputs.folder / "experts", out=inputs.folder / "onnx")
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(inputs.folder / "onnx/model.onnx", options)
    for size, times in SIZES.items():
        ids = torch.randint(4096, (times, 128))
        feed = {one.name: np.ones(ids.shape, np.int64) for one in session.get_inputs()}
        feed["input_ids"] = ids.numpy()
        runs = {"ours": lambda: session.run(None, feed), "our own kernel": lambda: model(ids)}
        yield raced("ONNX with experts", size, runs, rounds=9)


def _twin(theirs):
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return loopfold.load(Path(folder))


@torch.no_grad()
def encoders(inputs):
    """Times Funnel B4-4-4 as a classifier, with the same random weights on both sides."""
    theirs = transformers.FunnelForSequenceClassification(transformers.FunnelConfig()).eval()
    ours = _twin(theirs)
    for size, shape in ("small", (1, 256)), ("large", (5, 512)):
        ids, mask = torch.randint(5, 30_000, shape), torch.ones(shape, dtype=torch.long)
        runs = {"ours": lambda: ours(ids, mask), "transformers": lambda: theirs(ids, mask)}
        yield raced("Funnel's inference", size, runs, warm_up=0)


def steps(inputs):
    """Times the training steps of a Llama of width 512, and of a folded and a flat encoder."""
    shape = {"num_hidden_layers": 8, "hidden_size": 512, "num_attention_heads": 8}
    config = transformers.LlamaConfig(
        **shape, intermediate_size=1408, vocab_size=8000, use_cache=False
    )
    theirs, windows = transformers.LlamaForCausalLM(config), torch.randint(8000, (1, 1025))
    models = {"ours": _twin(theirs), "transformers": theirs}
    runs = {name: training_step(model, windows) for name, model in models.items()}
    yield raced("a Llama's training step", "1,024 tokens", runs)
    ids = torch.randint(30_000, (8, 128))
    runs = {"ours": _classifying("B4-4-4", ids), "our flat L12": _classifying("L12", ids)}
    yield raced("Funnel's training step", "8 × 128 tokens", runs, rounds=2)


def _classifying(preset, ids):
    config = loopfold.preset(preset)
    model = loopfold.Encoder(replace(config, encoder=replace(config.encoder, head=HEAD))).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        torch.nn.functional.cross_entropy(model(ids).logits, ids[:, 1] % 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    return step
