"""Tokens a second at batch 1: 128 prompt tokens and 128 new ones, the prompt's time included.

Our own layouts have random weights, and the folded one and its flat peer have width 512. SmolLM2's
weights are stored as bfloat16 and are read as such, while the arithmetic is float32.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import loopfold
from benchmarks import llama_cpp
from benchmarks.measure import race, set_up

TOKENS = 128
LLAMA = "HuggingFaceTB/SmolLM2-135M"
PROMPT = (
    "The history of the printing press begins in the fifteenth century, when a goldsmith in "
    "Mainz joined movable type, oil-based ink and the screw press into one machine. "
)


def decoder(model, ids):
    model.config = replace(model.config, end_token=None)
    return lambda: model.generate(ids, TOKENS)


def report(seconds, baseline):
    for name, took in seconds.items():
        print(f"  {name}: {TOKENS / took:.1f} tokens a second, {seconds[baseline] / took:.2f}×")


def llama(arguments):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.float32)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(LLAMA).encode(PROMPT * 5)])
    ids, ours = ids[:, :TOKENS], loopfold.load(LLAMA)
    runs = {
        "transformers": lambda: theirs.generate(
            ids, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None, pad_token_id=0
        ),
        "loopfold": decoder(ours, ids),
    }
    with torch.no_grad():
        difference = (ours(ids).logits - theirs(ids).logits).abs().max()
    same = torch.equal(runs["transformers"](), runs["loopfold"]())
    print(f"{LLAMA}: the same text: {same}; largest difference in logits {difference:.1e}")
    with tempfile.TemporaryDirectory() as folder:
        peers = {}
        for kind in ("F32", "BF16", "Q8_0") if arguments.llama_bench else ():
            path = llama_cpp.write_gguf(theirs, LLAMA, Path(folder) / f"{kind}.gguf", kind)
            peers[f"llama.cpp {kind}"] = llama_cpp.timer(arguments.llama_bench, path, TOKENS)
        report(race(runs, arguments.rounds, warm_up=0, self_timed=peers), "transformers")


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


PARTS = {part.__name__: part for part in (llama, experts, folds)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--llama-bench", help="llama.cpp's program; needs `pip install gguf`")
    arguments = parser.parse_args()
    set_up()
    transformers.logging.set_verbosity_error()
    for name in arguments.only:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
