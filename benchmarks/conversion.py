"""SmolLM2-135M looped, tied and upcycled, against training it unchanged for as long.

Each trains on the Gutenberg books of `benchmarks.study` with one seed, on one core. Three trials of
the unchanged model on the tuning books chose the rate and the rows. The tied model has more to
learn, and keeps the default rate. "At the start" is the converted model before any training. Scores
are bits per byte on 6,000 characters from one record of each validation book. Decoding is timed
afterwards, in float32 on two cores and in turns. The same command goes on where it stopped.

Logits are then compared with transformers': the original's with those at the start, and the trained
looped model's with its plain export's. With --llama-cpp, that export also continues a prompt there.
"""

import argparse
import gzip
import json
from dataclasses import replace
from pathlib import Path

import torch
import transformers

import loopfold
from benchmarks import llama_cpp
from benchmarks.measure import race, set_up, side_by_side
from benchmarks.study import tokens
from loopfold.report.text import table

MODEL, CHARACTERS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", 6000, 64
ROWS, GENTLE = {"context": 1024, "batch_size": 2}, {"learning_rate": 4e-5}
SAMPLED = 20  # one training record in so many gives more tokens than half an hour reads
CONVERSIONS = {  # the layout, and the recipe
    "unchanged": (None, GENTLE),
    "looped": ("12-6x2-12", GENTLE),
    "upcycled": ("20-10e", GENTLE),
    "tied": ("12-3x2-12", {}),
}


def write_passages(source, path):
    with gzip.open(source) as file:
        texts = {record["title"]: record["text"] for record in map(json.loads, file)}
    path.write_text("".join(json.dumps({"text": t[:CHARACTERS]}) + "\n" for t in texts.values()))


def row_of(name, out, budget):
    if not (kept := out / f"{name}.json").exists():
        kept.write_text(json.dumps(trained(name, out, budget)))
    return json.loads(kept.read_text())


def trained(name, out, budget):
    layout, recipe = CONVERSIONS[name]
    options = {"init": MODEL, "layout": layout, "quiet": True}
    start = out / f"{name} at the start" if layout else MODEL
    if layout and not start.exists():
        loopfold.train_lm(out=start, steps=0, **options)
    files = {"data": out / "sample.jsonl", "valid": out / "tuning.jsonl"}
    run = loopfold.train_lm(out=out / name, **files, **options, **ROWS, **recipe, **budget)
    scores = (loopfold.evaluate(one, data=out / "test.jsonl") for one in (start, out / name))
    return [name, run["parameters"], run["tokens"], *(one["bits_per_byte"] for one in scores)]


def decoder(folder):
    model, prompt = loopfold.load(folder), torch.arange(100, 116)[None]
    model.config = replace(model.config, end_token=None)
    return lambda: model.generate(prompt, NEW_TOKENS)


@torch.no_grad()
def logit_difference(ours, theirs):
    ids = transformers.AutoTokenizer.from_pretrained(theirs)(PROMPT * 4, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(theirs, dtype=torch.float32)
    return (loopfold.load(ours)(ids.input_ids).logits - theirs(**ids).logits).abs().max()


PROMPT = (
    "The history of the printing press begins in the fifteenth century, when a goldsmith in "
    "Mainz joined movable type, oil-based ink and the screw press into one machine. "
)


def report_exactness(out, checkout):
    looped, plain = out / "looped", out / "plain"
    loopfold.export(looped, format="plain", out=plain)
    pairs = [(out / f"{name} at the start", MODEL) for name in ("looped", "upcycled")]
    for ours, theirs in [*pairs, (looped, plain)]:
        if ours.exists():
            print(f"{ours.name}: largest difference in logits {logit_difference(ours, theirs):.1e}")
    if checkout:
        prompt, path = PROMPT.strip(), llama_cpp.converted(checkout, plain, out / "gguf", "f32")
        ours = loopfold.generate(looped, prompt=prompt, temperature=0, max_new_tokens=NEW_TOKENS)
        print("loopfold:", ours["text"].removeprefix(prompt))
        print("llama.cpp:", llama_cpp.continued(checkout, path, prompt, NEW_TOKENS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train and valid.jsonl.gz")
    parser.add_argument("--out", type=Path, default=Path("runs/conversion"))
    parser.add_argument("--only", nargs="+", choices=CONVERSIONS, default=CONVERSIONS)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--llama-cpp", type=Path, help="see benchmarks/llama_cpp.py")
    arguments = parser.parse_args()
    names, out = arguments.only, arguments.out
    tokens(arguments.gutenberg, out)
    write_passages(arguments.gutenberg / "valid.jsonl.gz", out / "test.jsonl")
    records = (out / "train.jsonl").read_bytes().splitlines(keepends=True)
    (out / "sample.jsonl").write_bytes(b"".join(records[::SAMPLED]))
    budget = {"minutes": arguments.minutes, "precision": arguments.precision}
    rows = side_by_side(row_of, [(name, out, budget) for name in names])
    set_up()
    seconds = race({name: decoder(out / name) for name in names}, 3, warm_up=1)
    heading = ["model", "parameters", "tokens", "at the start", "trained", "tokens a second"]
    print(table([heading, *([*row, NEW_TOKENS / seconds[row[0]]] for row in rows)]))
    if "looped" in names:
        report_exactness(out, arguments.llama_cpp)


if __name__ == "__main__":
    main()
