"""Tokens a second at batch 1: 128 prompt tokens and 128 new ones, the prompt's time included.

Our own layouts have random weights, and the folded one and its flat peer have width 512. SmolLM2's
and Granite's weights are stored as bfloat16 and are read as such, while the arithmetic is float32.
Granite needs about 18 GB of memory here, for its four copies.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import torch
import transformers

import loopfold
from benchmarks import llama_cpp
from benchmarks.measure import race, set_up
from loopfold.interop.opening import open_model

TOKENS, LONG_PROMPT = 128, 512
FILES = ["*.json", "merges.txt", "model*.safetensors"]
PROMPT = (
    "The history of the printing press begins in the fifteenth century, when a goldsmith in "
    "Mainz joined movable type, oil-based ink and the screw press into one machine. "
)


def decoder(model, ids):
    model.config = replace(model.config, end_token=None)
    return lambda: model.generate(ids, TOKENS)


def report(seconds, baseline, tokens=TOKENS):
    for name, took in seconds.items():
        print(f"  {name}: {tokens / took:.1f} tokens a second, {seconds[baseline] / took:.2f}×")


def released(name, arguments):
    """It is opened as `loopfold generate` opens it, and also by `loopfold.load`."""
    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder).encode(PROMPT * 20)])
    ours = open_model(folder, to_decode=True)

    def of_theirs(prompt, new):
        return lambda: theirs.generate(
            ids[:, :prompt], max_new_tokens=new, do_sample=False, eos_token_id=None, pad_token_id=0
        )

    runs = {"transformers": of_theirs(TOKENS, TOKENS), "loopfold": decoder(ours, ids[:, :TOKENS])}
    if ours.config.shapes[0].experts:
        runs["loopfold.load"] = decoder(loopfold.load(folder), ids[:, :TOKENS])
    with torch.no_grad():
        difference = (ours(ids[:, :TOKENS]).logits - theirs(ids[:, :TOKENS]).logits).abs().max()
    same = torch.equal(runs["transformers"](), runs["loopfold"]())
    print(f"{name}: the same text: {same}; largest difference in logits {difference:.1e}")
    with tempfile.TemporaryDirectory() as scratch:
        peers, checkout = {}, arguments.llama_cpp
        for kind in ("bf16", "q8_0") if checkout else ():
            path = llama_cpp.converted(checkout, folder, Path(scratch) / f"{kind}.gguf", kind)
            peers[f"llama.cpp {kind}"] = llama_cpp.timer(checkout, path, TOKENS)
        report(race(runs, arguments.rounds, warm_up=0, self_timed=peers), "transformers")
    print(f"A prompt of {LONG_PROMPT} tokens:")
    runs = {
        "transformers": of_theirs(LONG_PROMPT, 1),
        "loopfold": lambda: ours.generate(ids[:, :LONG_PROMPT], 1),
    }
    report(race(runs, arguments.rounds, warm_up=1), "transformers", LONG_PROMPT)


def llama(arguments):
    released("HuggingFaceTB/SmolLM2-135M", arguments)


def granite(arguments):
    released("ibm-granite/granite-3.1-1b-a400m-instruct", arguments)


def pair(baseline, ours, rounds):
    """Every weight is drawn, since outputs that start at zero would send all visits one way."""
    ids, runs = torch.randint(8000, (1, TOKENS)), {}
    for name, config in (baseline, ours):
        runs[name] = decoder(loopfold.LanguageModel(replace(config, init="moeut")).eval(), ids)
    print(f"{ours[0]} against {baseline[0]}:")
    report(race(runs, rounds, warm_up=1), baseline[0])


def experts(arguments):
    pair(
        *((name, loopfold.preset(name)) for name in ("dense-244m", "moeut-244m")), arguments.rounds
    )


def folds(arguments):
    configs = (
        (layout, loopfold.ModelConfig(layout=layout, width=512, vocab_size=8000))
        for layout in ("12", "2-8/4-2")
    )
    pair(*configs, 3 * arguments.rounds)


PARTS = {part.__name__: part for part in (llama, granite, experts, folds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--llama-cpp", type=Path, help="a built checkout; see benchmarks/llama_cpp.py"
    )
    arguments = parser.parse_args()
    set_up()
    transformers.logging.set_verbosity_error()
    for name in arguments.only:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
