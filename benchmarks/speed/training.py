"""Times expert layers, MoEUT's training step and LoRA's, and measures a long loop's memory."""

import os
from dataclasses import replace

import torch
import torch.nn.functional as F
import transformers
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

import loopfold
from benchmarks.measure import (
    THREADS,
    RandomTokens,
    in_new_process,
    peak_and_seconds,
    training_step,
)
from benchmarks.speed.inputs import SMOLLM
from benchmarks.speed.rows import Row, raced
from loopfold.hardware import Hardware
from loopfold.kernels.dense import linear
from loopfold.kernels.experts import expert_product
from loopfold.language.convert import Conversion
from loopfold.language.options import TrainLM
from loopfold.language.train import TUNING
from loopfold.nn.layers import InitScales
from loopfold.nn.sequence import BlockContext, SequenceInfo
from loopfold.training.step import Updater

TOKENS = 4096
LORA_RANK, LORA_ROWS, LORA_CONTEXT = 16, 4, 256


def experts(inputs):
    """Times feed-forward experts, forward and backward, against an MLP of equal arithmetic.

    Sorting the routes is included, and the MLP runs on the dense layers that our models use, so
    the ratio is the true cost of routing.
    """
    for name in "moeut-44m", "moeut-244m":
        runs = _experts_and_mlp(loopfold.preset(name))
        yield raced(f"{name}'s expert layer", f"{TOKENS:,} tokens", runs, rounds=11, warm_up=2)
    yield _granite_layer()


def _experts_and_mlp(config):
    width, moe = config.width, config.stages[0].feed_forward

    def weight(*shape):
        return (torch.randn(shape) / width**0.5).requires_grad_()

    x, upstream = torch.randn(TOKENS, width, requires_grad=True), torch.randn(TOKENS, width)
    gates, chosen = torch.rand(TOKENS, moe.experts).topk(moe.active)
    gates.requires_grad_()
    up, down = weight(moe.experts, width, moe.hidden), weight(moe.experts, moe.hidden, width)
    first, second = weight(moe.active * moe.hidden, width), weight(width, moe.active * moe.hidden)

    def sparse():
        y = expert_product(x, chosen, gates, up, down, TOKENS)
        torch.autograd.grad(y, (x, gates, up, down), upstream)

    def dense():
        y = linear(F.relu(linear(x, first), inplace=True), second)
        torch.autograd.grad(y, (x, first, second), upstream)

    return {"ours": sparse, "an MLP of equal arithmetic": dense}


def _granite_layer(tokens=2048, width=1024, hidden=512, experts=32, active=8):
    """Times Granite 1B-A400M's expert layer with its router, on the same random weights.

    transformers runs with grouped_mm. Its batched_mm would copy 100 GB of weights.
    """
    config = loopfold.SoftmaxMoE(experts=experts, active=active, hidden=hidden)
    ours, x = config.build(width, InitScales(1, 1)), torch.randn(1, tokens, width).requires_grad_()
    sequence = SequenceInfo(torch.tensor([0]), torch.tensor([tokens]), tokens)
    theirs = GraniteMoeMoE(
        transformers.GraniteMoeConfig(
            hidden_size=width,
            intermediate_size=hidden,
            num_local_experts=experts,
            num_experts_per_tok=active,
            experts_implementation="grouped_mm",
        )
    )
    weights = {"experts.gate_up_proj": ours.up.mT, "experts.down_proj": ours.down.mT}
    theirs.load_state_dict({"router.weight": ours.router.weight, **weights})

    def gradient(layer, y):
        return torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])[0]

    runs = {
        "ours": lambda: gradient(ours, ours(x, x, BlockContext(sequence, sequence))[0]),
        "transformers": lambda: gradient(theirs, theirs(x)),
    }
    torch.testing.assert_close(runs["ours"](), runs["transformers"](), atol=1e-3, rtol=1e-3)
    return raced("Granite's expert layer", f"{tokens:,} tokens", runs, rounds=5, warm_up=0)


def moeut(inputs):
    """Times MoEUT's training step against its dense baseline's. It needs 13 GB of memory."""
    for size in "44m", "244m":
        yield _moeut_step(size)


def _moeut_step(size):
    windows = torch.randint(8000, (4, 1025))
    sparse, dense = (
        training_step(loopfold.LanguageModel(loopfold.preset(f"{family}-{size}")), windows)
        for family in ("moeut", "dense")
    )
    runs = {"ours": sparse, f"our dense-{size}": dense}
    return raced(f"moeut-{size}'s training step", "4 × 1,024 tokens", runs)


def lora(inputs):
    """Times a step of LoRA on all of SmolLM2's dense layers, and measures all its memory.

    Both sides compute in float32, and take the batch in one piece.
    """
    folder, size = inputs.model(SMOLLM), f"{LORA_ROWS} × {LORA_CONTEXT} tokens"
    makers = {"ours": _our_lora_step, "PEFT": _peft_step}
    yield raced("a LoRA step", size, {n: make(folder) for n, make in makers.items()}, target=1.5)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # as in `loop_memory`
    ours, theirs = (in_new_process(_lora_megabytes, make, folder) for make in makers.values())
    yield Row("a LoRA step's memory", "Python", size, ours, "PEFT", theirs, "MB", target=1)


def _our_lora_step(folder):
    conversion = Conversion(TrainLM(init=folder, lora=LORA_RANK, steps=0, out="unused"))
    model = conversion.model(replace(conversion.config(1), context=LORA_CONTEXT)).train()
    recipe, hardware = replace(TUNING, batch_size=LORA_ROWS), Hardware.choose("cpu")
    updater = Updater(RandomTokens(model), recipe, hardware, LORA_ROWS)
    return lambda: updater.step(0, 2.5e-4)


def _peft_step(folder):
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.config.use_cache = False
    model = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    return training_step(
        model, torch.randint(model.config.vocab_size, (LORA_ROWS, LORA_CONTEXT + 1))
    )


def _lora_megabytes(make, folder):
    import peft  # noqa: F401 (its code is not counted)

    torch.set_num_threads(THREADS)
    return peak_and_seconds(lambda: make(folder)())[0]


def loop_memory(inputs):
    """Measures a training step's peak memory with a gradient window of 4 passes, and without."""
    # Freed tensors go straight back to the system. Left to itself, glibc keeps a share of them
    # that varies by a quarter from run to run, whatever the loop count.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for loops in 8, 32:
        ours, theirs = (in_new_process(_peak_megabytes, loops, window) for window in (4, None))
        yield Row(
            "memory with a window of 4", "Python", f"{loops} loops", ours, "no window", theirs, "MB"
        )


def _peak_megabytes(loops, window):
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    stage = loopfold.StageConfig(loop=loopfold.Loop(inject="add", window=window))
    config = loopfold.ModelConfig(layout=f"2x{loops}e", width=256, vocab_size=256, stages=stage)
    step = training_step(loopfold.LanguageModel(config), torch.randint(256, (4, 1025)))
    return peak_and_seconds(step)[0]
