"""Times training steps of 32,768 random tokens, as `train lm` takes them, optimiser included."""

import gc
from dataclasses import replace

import torch
import torch.nn.functional as F

import loopfold
from benchmarks.gpu.timing import DEVICE, at_least, at_most, print_profile, race
from benchmarks.measure import RandomTokens
from loopfold.config.cost import cost
from loopfold.config.presets import preset_training
from loopfold.config.recipe import Recipe
from loopfold.hardware import Hardware
from loopfold.training.fast_path import CHECKED_STEPS
from loopfold.training.step import Updater

TOKENS = 32_768
LLAMA_HIDDEN = 2688  # three such matrices are a little less work than our two of 4,096


def reserved_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def our_step(config, recipe):
    """Returns the step, and the bytes that it holds: weights, optimiser and the graph's pool."""
    before, rows = reserved_bytes(), TOKENS // config.context
    with DEVICE:
        objective = RandomTokens(loopfold.LanguageModel(config))
    hardware = replace(Hardware.choose("cuda"), compile=True)
    updater = Updater(objective, replace(recipe, batch_size=rows), hardware, rows)
    for number in range(CHECKED_STEPS):
        updater.step(number, 1e-5)
    assert updater.fast_path.compiled and updater.fast_path.replays, (
        "the step fell back to the eager one"
    )
    return (lambda: updater.step(0, 1e-5)), reserved_bytes() - before


def llama_step(config, layers, compiled):
    import transformers

    shape = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=config.width,
        num_attention_heads=config.stages[0].attention.heads,
        intermediate_size=LLAMA_HIDDEN,
        vocab_size=config.vocab_size,
        use_cache=False,
    )
    with DEVICE:
        model = transformers.LlamaForCausalLM(shape).train()
        ids = torch.randint(config.vocab_size, (TOKENS // config.context, config.context + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def head_loss(hidden, targets):
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1), targets.flatten())

    if compiled:
        head_loss = torch.compile(head_loss, dynamic=False)
        for part in (*model.model.layers, model.model.norm):
            part.compile(dynamic=False)

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = head_loss(model.model(ids[:, :-1]).last_hidden_state, ids[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()

    return step


def dense_244m():
    """Returns the preset with a hidden size of 4,096, since the paper's 4,110 slows cuBLAS."""
    config = loopfold.preset("dense-244m")
    (stage,) = config.stages
    return replace(
        config, stages=(replace(stage, feed_forward=replace(stage.feed_forward, hidden=4096)),)
    )


def moeut(wait_for_turn, data):
    sparse, dense = loopfold.preset("moeut-244m"), dense_244m()
    recipe, _ = preset_training("moeut-244m")
    # Blocks of one shape share their code, so a shallow twin compiles it in little memory.
    our_step(replace(sparse, layout="1x2e"), recipe)
    our_step(replace(dense, layout="1"), recipe)
    reserved_bytes()
    wait_for_turn()
    (sparse_step, sparse_bytes), (dense_step, dense_bytes) = (
        our_step(config, recipe) for config in (sparse, dense)
    )
    runs = {"moeut-244m": sparse_step, "dense-244m": dense_step}
    ours, theirs = race(runs, rounds=5, repeats=3).values()
    for name, step in runs.items():
        print_profile(name, step)
    title = "MoEUT-244M's step against dense-244m's"
    times = f", {1000 * ours:.1f} ms against {1000 * theirs:.1f} ms"
    sizes = f", {sparse_bytes / 1e9:.1f} GB against {dense_bytes / 1e9:.1f} GB"
    return [
        at_most(f"{title}, time", ours / theirs, 1.25, "{:.2f}×", times),
        at_most(f"{title}, memory", sparse_bytes / dense_bytes, 1, "{:.2f}×", sizes),
    ]


def dense(wait_for_turn, data):
    config, (recipe, _) = dense_244m(), preset_training("dense-244m")
    our_step(replace(config, layout="1"), recipe)
    llama_step(config, layers=2, compiled=True)()
    reserved_bytes()
    wait_for_turn()
    runs = {
        "dense-244m": our_step(config, recipe)[0],
        "Llama, compiled": llama_step(config, config.shapes[0].blocks, compiled=True),
    }
    ours, theirs = race(runs, rounds=5, repeats=3).values()
    times = f", {1000 * ours:.1f} ms against {1000 * theirs:.1f} ms"
    title = "dense-244m's step against transformers' Llama, compiled"
    rows = [at_most(title, ours / theirs, 1, "{:.2f}×", times)]
    if peak := Hardware.choose("cuda").peak_flops:
        flops = 6 * TOKENS * cost(config).macs_per_token / ours
        title, detail = "dense-244m's step, share of peak", f", {flops / 1e12:.0f} TFLOP/s"
        rows.append(at_least(title, flops / peak, 0.4, "{:.0%}", detail))
    return rows


def folds(wait_for_turn, data):
    def config(layout):
        return loopfold.ModelConfig(
            layout=layout, width=1024, vocab_size=8000, context=2048, init="moeut"
        )

    our_step(config("1-1/4-1"), Recipe())
    reserved_bytes()
    wait_for_turn()
    runs = {layout: our_step(config(layout), Recipe())[0] for layout in ("2-8/4-2", "12")}
    folded, flat = race(runs, rounds=5, repeats=3).values()
    print_profile("2-8/4-2", runs["2-8/4-2"])
    times = f", {1000 * folded:.1f} ms against {1000 * flat:.1f} ms"
    return [at_most("A step of `2-8/4-2` against `12`", folded / flat, 0.65, "{:.2f}×", times)]
