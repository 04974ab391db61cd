"""Random models and made-up text for the tests."""

import csv
import json
import random
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import openpyxl
import pytest
import torch

import loopfold
from loopfold import (
    MLP,
    Attention,
    Convolution,
    CopyGate,
    DigitPositions,
    Encoder,
    EncoderConfig,
    Head,
    LanguageModel,
    Learner,
    Loop,
    ModelConfig,
    Norm,
    Relative,
    SigmaMoE,
    SoftmaxMoE,
    StageConfig,
    StickBreaking,
    SwitchHead,
    Window,
)
from loopfold.config.attention import Heads
from loopfold.config.relayout import without_decoder

FIXTURES = Path(__file__).parent / "fixtures"
VOCABULARY = 23
OBJECTIVES = ["lm", "mlm", "electra", "icl", "table", "reasoning", "finetune", "shrink"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TINY = {
    "layout": "1-1x2e/2-1",
    "width": 32,
    "context": 32,
    "experts": 6,
    "batch_size": 4,
    "vocab_size": 300,
    "learning_rate": 0.01,
    "warmup_steps": 2,
    "device": "cpu",
}
TINY_ENCODER = TINY | {"layout": "1-1/2-1", "experts": None, "vocab_size": 340}


def flags(**options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def python(*arguments, **keywords):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def prose(sentences, seed=0):
    draw = random.Random(seed).choice
    who = ["The captain", "A café owner", "Zoë", "The old clock", "Nobody"]
    does = ["watched", "forgot", "mended", "couldn’t find"]
    what = ["the harbour", "a letter", "the naïve plan", "seven boats"]
    return "".join(
        f"{draw(who)} {draw(does)} {draw(what)}.{draw('   ' + chr(10))}" for _ in range(sentences)
    )


def reviews(count, seed=0):
    """Texts with their labels, which one word decides."""
    draw = random.Random(seed).choice
    labels = [draw(["bad", "good"]) for _ in range(count)]
    words = {"good": ["mended", "watched"], "bad": ["forgot", "couldn’t find"]}
    who, what = ["The captain", "Zoë", "Nobody"], ["the harbour", "a letter", "seven boats"]
    return [(f"{draw(who)} {draw(words[label])} {draw(what)}.", label) for label in labels]


def write_csv(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), "utf-8")
    return path


@contextmanager
def shortcuts(draws=False):
    """Without what would take most of a tiny run's time, and has tests of its own."""
    patches = {
        # An untrained reasoner never settles, so each held-out problem costs it many passes.
        "loopfold.reasoning.sources.VALIDATED": 8,
        "loopfold.reasoning.sources.PLOTTED": 1,
        "loopfold.reasoning.model.SPARE_PASSES": 0,
        "loopfold.encoders.shrink.judge.RESAMPLES": 50,
        "loopfold.encoders.shrink.runtime.MODULES": ["absent"],  # only --int8 then exports
        **({} if draws else {"loopfold.report.charts.Chart.image": lambda *_: b"<svg/>"}),
    }
    with ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        yield


def training_jobs(folder, book, encoder, classifier):
    """The keywords of a tiny run for each objective, with its function's name as `job`."""
    labelled = write_csv(folder / "rows.csv", [("text", "label"), *reviews(60)])
    texts = [(f"{text} {n}",) for n, (text, _) in enumerate(reviews(200))]
    texts = write_csv(folder / "texts.csv", [("text",), *texts])
    small = {"batch_size": 4, "device": "cpu"}
    shrink = {"model": classifier, "data": texts, "layout": "1/2", "minutes": 0.01}
    return {
        "lm": TINY | {"job": "train_lm", "data": book},
        "mlm": TINY_ENCODER | {"job": "train_mlm", "data": book},
        "electra": TINY_ENCODER | {"job": "train_electra", "data": book},
        "icl": small | {"job": "train_icl", "dims": 2, "width": 32, "loops": 2},
        "table": small | {"job": "train_table", "layout": "1x2", "width": 16, "examples": 12},
        "reasoning": small
        | {"job": "train_reasoning", "task": "lookup", "max_length": 4, "width": 16},
        "finetune": small | {"job": "finetune", "model": encoder, "data": labelled, "dropout": 0},
        "shrink": small | {"job": "shrink", **shrink},
    }


def run_job(job, **options):
    return getattr(loopfold, job)(**options)


def logged(run, name="loss"):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [entry[name] for entry in map(json.loads, lines) if name in entry]


def random_config(seed, causal=True, fused=False, retrofitted=False):
    """Any layout, with any parts, or with only those that decoding has kernels for."""
    rng = random.Random(seed)
    draw = rng.choice
    strides = [draw([1, 1, 1, 2, 3])]
    for _ in range(draw([0, 1, 2, 3])):
        last = strides[-1]
        strides.append(draw([s for s in (1, 2, 3, 4, 6, 12) if max(s, last) % min(s, last) == 0]))
    strides += [1] * (strides[-1] != 1)

    texts, stages, shapes = [], [], []
    for stride in strides:
        shape, loops = (draw([1, 2]), draw([False, True])), draw([None, 1, 2, 3])
        shares = shapes.index(shape) if shape in shapes and draw([False, True]) else None
        shapes.append(shape)
        texts.append(f"{shape[0]}{f'x{loops}' if loops else ''}{'e' * shape[1]}/{stride}")
        stages.append(_random_stage(rng, shape[1], loops, shares))
    for index, stage in enumerate(stages):
        span = random.Random(100 * seed + index).choice([1, 2, 4, *[None] * 6])
        if causal and span and isinstance(stage.attention, Attention):
            stages[index] = replace(stage, attention=Convolution(span=span))
    later = random.Random(f"parts {seed}")  # its own stream, so that no other draw depends on it
    stages = stages if fused else [_with_reasoning_parts(stage, later) for stage in stages]
    released = random.Random(f"released {seed}")
    stages = [
        _with_released_parts(stage, "x" in text, fused, released)
        for stage, text in zip(stages, texts, strict=True)
    ]
    recipes = random.Random(f"recipes {seed}")
    stages = stages if fused else [_with_recipes(stage, recipes) for stage in stages]
    retrofits = random.Random(f"retrofits {seed}")
    stages = [_with_retrofits(stage, retrofits) for stage in stages] if retrofitted else stages
    digits = DigitPositions(tokens=tuple(range(15)), places=4, most_offset=0)
    return ModelConfig(
        layout="-".join(texts),
        width=draw([7, 12]),
        vocab_size=VOCABULARY,
        context=48,
        stages=stages,
        final_norm=draw([None, Norm(), Norm(kind="layer")]),
        learned_positions=draw([False, True]),
        head_bias=draw([False, True]),
        digit_positions=later.choice([digits, None, None, None]),
        bigrams=later.choice([0, 0, 31]) * causal,
    )


def decodable_config(seed):
    """Any layout, with any of the parts that the native decoder has."""
    config, rng = (
        random_config(seed, fused=True, retrofitted=seed % 2),
        random.Random(f"decodable {seed}"),
    )
    stages = []
    for stage in config.stages:
        stage = replace(_with_reasoning_parts(stage, rng), copy_gate=None)
        stage = replace(_with_recipes(stage, rng), norm=stage.norm)
        stages.append(replace(stage, pool=rng.choice([stage.pool, "max"])))
    return replace(config, stages=stages, digit_positions=None, end_token=None)


def _with_reasoning_parts(stage, rng):
    if isinstance(stage.attention, Attention):
        heads = {"heads": 2, "head_size": 4}
        others = StickBreaking(**heads), Window(span=rng.choice([1, 3]), **heads)
        stage = replace(stage, attention=rng.choice([*others, *[stage.attention] * 3]))
    gates = stage.norm.placement == "post" and rng.random() < 0.4
    return replace(stage, copy_gate=CopyGate(hidden=5) if gates else None)


def _with_released_parts(stage, looped, fused, rng):
    attention, feed_forward, flip = stage.attention, stage.feed_forward, lambda: rng.random() < 0.4
    if isinstance(attention, Attention) and flip():
        norm = {"across_heads": flip(), "eps": stage.norm.eps}
        scaling = {"factor": 3, "context": 20, "low": 0.1, "high": 1}
        attention = replace(
            attention, query_key_norm=False, learned_norm=norm, rotary_scaling=scaling
        )
    if isinstance(feed_forward, SigmaMoE) and stage.norm.placement != "peri" and not flip():
        other = (
            {"activation": "gelu", "gated": flip(), "bias": flip()} if flip() and not fused else {}
        )
        feed_forward = SoftmaxMoE(experts=5, active=2, hidden=5, renormalise=flip(), **other)
    scale = 0.5 if looped and not stage.copy_gate and flip() else None
    loop = replace(stage.loop, repeat_scale=scale if stage.shares is None else None)
    return replace(stage, attention=attention, feed_forward=feed_forward, loop=loop)


def _with_retrofits(stage, rng):
    scale = 0.5 if stage.loop.inject not in (None, "none") and rng.random() < 0.5 else None
    loop = replace(stage.loop, inject_scale=scale)
    return replace(stage, loop=loop, adapter_rank=rng.choice([0, 2, 9]))


def _with_recipes(stage, rng):
    if stage.norm.placement == "pre":
        placement = rng.choice(["pre", "pre", "sandwich", "pre-post"])
        stage = replace(stage, norm=replace(stage.norm, placement=placement))
    if type(stage.feed_forward) is SigmaMoE:
        shared = rng.choice([0, 0, 2])
        stage = replace(stage, feed_forward=replace(stage.feed_forward, shared=shared))
    return stage


def _random_stage(rng, experts, loops, shares):
    draw, flip = rng.choice, lambda: rng.random() < 0.5
    heads = {"head_size": draw([4, 5, 8]), "rotary": draw([0, 0.5, 1]), "query_key_norm": flip()}
    attention = Attention(heads=4, key_heads=draw([1, 2, 4]), bias=flip(), **heads)
    placement = draw(["pre", "post", "peri"])
    gated = flip() and placement != "peri"  # a gate squares the raw state until it overflows
    feed_forward = MLP(
        hidden=9, activation=draw(["relu", "gelu", "silu"]), gated=gated, bias=flip()
    )
    sparse = draw(["attention", "feed-forward", "both"]) if experts else None
    if sparse in ("attention", "both"):
        count, active = draw([(1, 1), (3, 1), (3, 2)])
        routed = count > 1 or flip()
        attention = SwitchHead(heads=2, experts=count, active=active, value_router=routed, **heads)
    if sparse in ("feed-forward", "both"):
        feed_forward = SigmaMoE(experts=5, active=draw([1, 3]), hidden=5)
    loop = Loop(
        inject=draw(["none", "add", "multiply", "linear"]),
        norm=flip(),
        positions=draw([0, 48]),
        damping=draw([0, 0.3]),
    )
    return StageConfig(
        attention=attention,
        feed_forward=feed_forward,
        norm=Norm(kind=draw(["rms", "layer"]), placement=placement),
        loop=Loop(order="aabbcc") if loops and rng.random() < 0.25 else loop,
        pool=draw(["mean", "linear"]),
        shares=shares,
    )


def random_encoder_config(seed):
    """Any layout and parts, under any rule that leaves padding out, with any head."""
    config, draw = random_config(seed, causal=False), random.Random(-seed).choice
    stages = []
    for stage in config.stages:
        if isinstance(stage.attention, Attention) and draw([False, True]):
            stage = replace(stage, attention=Relative(heads=2, head_size=5))
        by_attention = ["attention"] * isinstance(stage.attention, Heads)
        stages.append(replace(stage, pool=draw(["mean", "max", "linear", *by_attention])))
    task = draw([None, "classify", "regress", "tag", "answer", "masked", "replaced"])
    labels = ("a", "b", "c") * (task in ("classify", "tag"))
    encoder = EncoderConfig(
        head=task and Head(task=task, labels=labels, activation=draw(["tanh", "gelu"])),
        separate_cls=draw([False, True]),
        query_only=draw([False, True]),
        embed_width=draw([None, 6]),
        token_types=draw([0, 3]),
        embed_norm=draw([None, Norm(kind="layer")]),
    )
    config = replace(config, stages=stages, encoder=encoder)
    return without_decoder(config) if encoder.reads_first_only and draw([0, 1]) else config


def model_class(config):
    return Learner if config.prompt else Encoder if config.encoder else LanguageModel


def randomised(config, dtype=torch.float64):
    """Every weight is drawn, since a projection that starts at zero would hide faults."""
    model = model_class(config)(config).to(dtype)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm.weight" in name), std=0.2)
    return model


def random_ids(rows, tokens):
    return torch.randint(VOCABULARY, (rows, tokens))


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def loss_of(output):
    return output.logits.sin().sum() + output.aux_loss
