"""Scores what `--lora` gives SmolLM2-135M, and how exactly its conversions start.

`tying` ties six blocks into three, and distils the original on the Gutenberg books: plainly, and
with adapters of rank 32. Each is scored before any training and after its last step, in bits per
byte on 3,000 characters from one record of each test book. Each has its default rate, which beat
another in short trials on the tuning books.

`chains` trains adapters of rank 16 to follow a chain of look-ups, on the unchanged model and on a
looped one, at the default rate. A problem is a ring of six names, as in "Ann calls Bob.", and asks
who is reached after one to three calls. A guess is right one time in five.

Each run has one seed and one core. The same command keeps the rows that are done.

`starts` compares logits with transformers': the original's with those of each addition before any
training, and those of a model with adapters with its plain export's. With --llama-cpp, that export
also continues a prompt there.
"""

import gzip
import json
import random
import shutil
from pathlib import Path

import torch
import transformers

import loopfold
from benchmarks import llama_cpp
from benchmarks.measure import side_by_side
from benchmarks.quality.books import held_out_books, token_store
from benchmarks.record import argument_parser, record

MODEL, CHARACTERS, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", 3000, 64
TIED, LOOPED = "12-3x2-12", "12-6x2-12"
ROWS = {"context": 256, "batch_size": 2}
LAST_STEP = {"save_every": 10**6}  # a run then validates only its last step, and so keeps it
SAMPLED = 60  # one training record in so many gives more tokens than a run reads
TYING = {
    "tied": {"layout": TIED},
    "tied, rank 32": {"layout": TIED, "lora": 32},
}
CHAINS = {"unchanged": {"lora": 16}, "looped": {"layout": LOOPED, "lora": 16}}
NAMES = "Ann Bob Dan Eve Joe Kim Lee Max Pat Ray Sam Tom".split()  # noqa: SIM905
RING, CALLS, LEARNT, SCORED = 6, ("One call", "Two calls", "Three calls"), 12_000, 100
PLUGIN = Path(__file__).parents[2] / "examples/own_loop.py"
ADDITIONS = {
    "add": {"layout": LOOPED, "inject": "add"},
    "multiply": {"layout": LOOPED, "inject": "multiply"},
    "linear, with a window": {"layout": "10-10x4-10", "inject": "linear", "window": 2},
    "halting gate": {"layout": "24-6x2", "halting_gate": True},
    "hyper-connections": {"layout": LOOPED, "loop_part": "hyper", "plugin": PLUGIN},
    "experts": {"layout": "20-10e"},
    "tied, full rank": {"layout": TIED, "lora": 576},
}
PROMPT = (
    "The history of the printing press begins in the fifteenth century, when a goldsmith in "
    "Mainz joined movable type, oil-based ink and the screw press into one machine. "
)


def write_records(path, records):
    path.write_text("".join(json.dumps(one) + "\n" for one in records))
    return path


def kept(function, name, out, budget):
    if not (path := out / f"{name}.json").exists():
        path.write_text(json.dumps(function(name, out, budget)))
    return json.loads(path.read_text())


def trained(name, out, **options):
    """Trains a conversion, and returns its sizes."""
    run = loopfold.train_lm(init=MODEL, out=out / name, quiet=True, **ROWS, **LAST_STEP, **options)
    size = sum(path.stat().st_size for path in (out / name).rglob("*") if path.is_file())
    sizes = {key: run[key] for key in ("layout", "parameters", "steps", "tokens")}
    return sizes | {"minutes": options["minutes"], "folder_bytes": size}


def tying(data, out, budget):
    token_store(data, out)
    with gzip.open(held_out_books(data)) as file:
        texts = {piece["title"]: piece["text"] for piece in map(json.loads, file)}
    write_records(out / "test.jsonl", ({"text": text[:CHARACTERS]} for text in texts.values()))
    records = (out / "train.jsonl").read_bytes().splitlines(keepends=True)
    (out / "sample.jsonl").write_bytes(b"".join(records[::SAMPLED]))
    found = side_by_side(kept, [(tied, name, out, budget) for name in TYING])
    return dict(zip(TYING, found, strict=True)) | {"original": {"bits": bits(MODEL, out)}}


def bits(model, out):
    return loopfold.evaluate(model, data=out / "test.jsonl", quiet=True)["bits_per_byte"]


def tied(name, out, budget):
    options, start = TYING[name], out / f"{name} at the start"
    if not start.exists():
        loopfold.train_lm(init=MODEL, out=start, steps=0, quiet=True, **options)
    files = {"data": out / "sample.jsonl", "valid": out / "tuning.jsonl"}
    row = trained(name, out, **files, **options, **budget)
    return row | {"at_the_start": bits(start, out), "bits": bits(out / name, out)}


def chain(rng, calls):
    """Returns a question and its answer."""
    ring = rng.sample(NAMES, RING)
    facts = [f"{ring[at - 1]} calls {ring[at]}." for at in rng.sample(range(RING), RING)]
    return f"{' '.join(facts)} {CALLS[calls - 1]} from {ring[0]}?", ring[calls]


def chains(data, out, budget):
    rng = random.Random(0)
    pairs = (chain(rng, rng.randint(1, len(CALLS))) for _ in range(LEARNT))
    turns = (zip(("user", "assistant"), pair, strict=True) for pair in pairs)
    chats = ({"messages": [{"role": role, "content": text} for role, text in own]} for own in turns)
    write_records(out / "chains.jsonl", chats)
    found = side_by_side(kept, [(chained, name, out, budget) for name in CHAINS])
    return dict(zip(CHAINS, found, strict=True)) | {"untrained": exact_match(MODEL)}


def chained(name, out, budget):
    row = trained(name, out, data=out / "chains.jsonl", **CHAINS[name], **budget)
    return row | exact_match(out / name)


def exact_match(folder):
    """Returns the share of right names, by the calls. Only the likeliest of the names counts."""
    model, rng, scores = loopfold.load(folder), random.Random(1), []
    names = [model.tokenizer.encode(f" {name}")[-1] for name in NAMES]
    for calls in range(1, len(CALLS) + 1):
        questions, answers = zip(*(chain(rng, calls) for _ in range(SCORED)), strict=True)
        ids = torch.tensor([model.tokenizer.encode(f"User: {q}\nAssistant:") for q in questions])
        with torch.no_grad():
            states = torch.cat([model.hidden(some).hidden[:, -1] for some in ids.split(20)])
            given = model.logits(states)[:, names].argmax(1).tolist()
        scores.append(
            sum(NAMES[at] == one for at, one in zip(given, answers, strict=True)) / SCORED
        )
    return {"exact_match": scores}


@torch.no_grad()
def logit_difference(ours, theirs):
    ids = transformers.AutoTokenizer.from_pretrained(theirs)(PROMPT * 4, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(theirs, dtype=torch.float32)
    return float((loopfold.load(ours)(ids.input_ids).logits - theirs(**ids).logits).abs().max())


def starts(out, checkout):
    """Returns the greatest difference of a logit, for each addition and for a merged export."""
    model, plain, differences = out / "start", out / "plain", {}
    for name, options in [*ADDITIONS.items(), ("merged export", TYING["tied, rank 32"])]:
        shutil.rmtree(model, ignore_errors=True)
        loopfold.train_lm(init=MODEL, out=model, steps=0, quiet=True, **options)
        if name not in ADDITIONS:
            loopfold.export(model, format="plain", out=plain)
        differences[name] = logit_difference(model, MODEL if name in ADDITIONS else plain)
    rows = {"logit differences": differences}
    if checkout:
        prompt, path = PROMPT.strip(), llama_cpp.converted(checkout, plain, out / "gguf", "f32")
        ours = loopfold.generate(model, prompt=prompt, temperature=0, max_new_tokens=NEW_TOKENS)
        theirs = llama_cpp.continued(checkout, path, prompt, NEW_TOKENS)
        rows["texts"] = {"ours": ours["text"].removeprefix(prompt), "llama.cpp": theirs}
    return rows


def main():
    parser = argument_parser(
        __doc__, data=True, out="conversion", only=["starts", "tying", "chains"]
    )
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--llama-cpp", type=Path, help="a checkout; see benchmarks/llama_cpp.py")
    arguments = parser.parse_args()
    out, rows = arguments.out, {}
    out.mkdir(parents=True, exist_ok=True)
    budget = {"minutes": arguments.minutes, "precision": arguments.precision}
    for name in arguments.only:
        if name == "starts":
            rows |= starts(out, arguments.llama_cpp)
        else:
            rows |= {"tying": tying, "chains": chains}[name](arguments.data, out, budget)
        record("conversion", rows, arguments, threads=1)


if __name__ == "__main__":
    main()
