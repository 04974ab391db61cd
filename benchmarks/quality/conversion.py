"""Scores SmolLM2-135M looped, tied and upcycled, against training it unchanged for as long.

Each trains on the Gutenberg books with one seed, on one core. Half an hour in bfloat16 reads about
300,000 tokens. Three trials of the unchanged model on the tuning books chose the rate and the rows.
The tied model has more to learn, and keeps the default rate. Each is scored before any training and
after its last step, in bits per byte on 6,000 characters from one record of each test book. These
books teach the model nothing new, and text unlike its pretraining is unmeasured. The same command
keeps the rows that are done.

Logits are then compared with transformers': the original's with those at the start, and the trained
looped model's with its plain export's. With --llama-cpp, that export also continues a prompt there.
"""

import gzip
import json
from pathlib import Path

import torch
import transformers

import loopfold
from benchmarks import llama_cpp
from benchmarks.measure import side_by_side
from benchmarks.quality.books import held_out_books, token_store
from benchmarks.record import argument_parser, record

MODEL, CHARACTERS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", 6000, 64
ROWS, GENTLE = {"context": 1024, "batch_size": 2}, {"learning_rate": 4e-5}
LAST_STEP = {"save_every": 10**6}  # a run then validates only its last step, and so keeps it
SAMPLED = 20  # one training record in so many gives more tokens than half an hour reads
CONVERSIONS = {  # the layout, and the recipe
    "unchanged": (None, GENTLE),
    "looped": ("12-6x2-12", GENTLE),
    "upcycled": ("20-10e", GENTLE),
    "tied": ("12-3x2-12", {}),
}
PROMPT = (
    "The history of the printing press begins in the fifteenth century, when a goldsmith in "
    "Mainz joined movable type, oil-based ink and the screw press into one machine. "
)


def write_passages(source, path):
    with gzip.open(source) as file:
        texts = {piece["title"]: piece["text"] for piece in map(json.loads, file)}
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
    run = loopfold.train_lm(
        out=out / name, **files, **options, **ROWS, **LAST_STEP, **recipe, **budget
    )
    row = budget | {key: run[key] for key in ("layout", "parameters", "tokens")}
    for key, model in ("at_the_start", start), ("trained", out / name):
        row[key] = loopfold.evaluate(model, data=out / "test.jsonl")["bits_per_byte"]
    return row


@torch.no_grad()
def logit_difference(ours, theirs):
    ids = transformers.AutoTokenizer.from_pretrained(theirs)(PROMPT * 4, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(theirs, dtype=torch.float32)
    return float((loopfold.load(ours)(ids.input_ids).logits - theirs(**ids).logits).abs().max())


def export_figures(out, checkout):
    """Returns how closely the looped model's plain export follows it in other runtimes."""
    looped, plain = out / "looped", out / "plain"
    loopfold.export(looped, format="plain", out=plain)
    figures = {"export_logit_difference": logit_difference(looped, plain)}
    if checkout:
        prompt, path = PROMPT.strip(), llama_cpp.converted(checkout, plain, out / "gguf", "f32")
        ours = loopfold.generate(looped, prompt=prompt, temperature=0, max_new_tokens=NEW_TOKENS)
        figures["text"] = ours["text"].removeprefix(prompt)
        figures["llama_cpp_text"] = llama_cpp.continued(checkout, path, prompt, NEW_TOKENS)
    return figures


def main():
    parser = argument_parser(__doc__, data=True, out="conversion", only=CONVERSIONS)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--llama-cpp", type=Path, help="a checkout; see benchmarks/llama_cpp.py")
    arguments = parser.parse_args()
    names, out = arguments.only, arguments.out
    token_store(arguments.data, out)
    write_passages(held_out_books(arguments.data), out / "test.jsonl")
    records = (out / "train.jsonl").read_bytes().splitlines(keepends=True)
    (out / "sample.jsonl").write_bytes(b"".join(records[::SAMPLED]))
    budget = {"minutes": arguments.minutes, "precision": arguments.precision}
    found = side_by_side(row_of, [(name, out, budget) for name in names])
    rows = dict(zip(names, found, strict=True))
    for name in rows.keys() & {"looped", "upcycled"}:
        rows[name]["logit_difference"] = logit_difference(out / f"{name} at the start", MODEL)
    if "looped" in rows:
        rows["looped"] |= export_figures(out, arguments.llama_cpp)
    record("conversion", rows, arguments, threads=1)


if __name__ == "__main__":
    main()
