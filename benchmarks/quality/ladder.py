"""Scores experts and folds against dense, flat models as the budget grows.

A run has 1, 4 or 16 minutes of one core, and a width that is derived for that budget and shared by
all layouts. Learning rates are bracketed on the tuning text in trials of an eighth of the budget.
Those two choices could move a small lead. Every token of the test text is scored. A part resumes
when run again, and leaves a report.html in its folder. The parts are:

- `experts`: three blocks on the Gutenberg books, the first with a convolution and the others with
  dense attention. The greatest budget has `--seeds` seeds, and the others one.
- `many`: the same with twice the experts at half the width, and one seed.
- `folds`: torch's Python source as bytes, split by file, with convolutions in the outer blocks.
- `rows`: the trials that chose the shapes and row lengths of `folds`, on the standard library.
- `shared`: equal parameters and tokens on the books. It favours MoEUT, which takes more time, and
  whose shape alone was tuned, in the ablations of `study`.
- `default`: `train lm` with no flags, on both cores.
"""

import json
import logging
import sysconfig
from pathlib import Path

import torch

import loopfold
from benchmarks.measure import THREADS
from benchmarks.quality.books import held_out_books, token_store
from benchmarks.quality.study import NARROW, by_layout
from benchmarks.record import argument_parser, record

LOCAL = "outer=convolution"
SPARSE = f"1e-2e,{LOCAL},attention=dense,recipe.quick_experts=true"
EXPERTS = {  # the first is the baseline, and the last two are the controls
    "dense": f"1-2,{LOCAL}",
    "2 of 16 experts": f"{SPARSE},experts=16,ff-active=2,expert-width=64",
    "2 of 2 experts": f"{SPARSE},experts=2,ff-active=2,expert-width=64",
    "dense, as narrow": f"1-2,{LOCAL},feed_forward.hidden=128",
}
MANY = {
    "2 of 16 experts": EXPERTS["2 of 16 experts"],
    "4 of 32 experts": f"{SPARSE},experts=32,ff-active=4,expert-width=32",
}
# The row length of the folded model without its fold, the best flat model, and the folded one.
FOLDS = {"1-2-1": 512, "1-1-1": 256, "1-2/4-1": 512}
ROW_LENGTHS = {
    "1-2-1": (128, 256, 1024),
    "1-1-1": (256, 512),
    "1-2/2-1": (256, 1024),
    "1-2/4-1": (256, 512, 1024),
    "1-4/4-1": (256, 512, 2048),
}
SHARED = {"dense": "4", "MoEUT": f"2x2e,{NARROW}", "unshared experts": "4e,attention-experts=1"}
STEP_TOKENS, SHARED_STEPS = 4096, 1200
TUNED = {"tune": 3, "tune_share": 0.125, "workers": 2}


def climb(layouts, arguments, out, seeds, **options):
    """Returns the figures by minutes and layout. Only the greatest budget has all the `seeds`."""
    options |= TUNED
    rungs = loopfold.compare(layouts, out=out, budgets=arguments.budgets, seeds=1, **options)
    *lower, top = rungs["budgets"]
    top |= loopfold.compare(
        layouts, out=out / top["folder"], minutes=top["budget"], seeds=seeds, **options
    )
    return {f"{rung['budget']:g}": by_layout(rung) for rung in (*lower, top)}


def books(arguments):
    store = token_store(arguments.data, arguments.out)
    return {"data": store, "test": held_out_books(arguments.data)}


def source_code(library, out):
    """Returns a store of a library's files as bytes, and the files that are kept for testing."""
    out.mkdir(exist_ok=True)
    store, parts = out / "tokens", ("test", "valid", "data")
    files = {part: out / f"{part}.jsonl" for part in parts}
    if not (store / "store.json").exists():
        paths, held_out = library()
        lines = {part: [] for part in parts}
        for number, path in enumerate(sorted(paths)):
            line = json.dumps({"text": path.read_text("utf-8")}) + "\n"
            lines[parts[min(number % held_out, 2)]].append(line)
        for part in parts:
            files[part].write_text("".join(lines[part]))
        loopfold.prepare(data=files["data"], valid=files["valid"], tokenizer="bytes", out=store)
    return {"data": store, "test": files["test"]}


def standard_library():
    """Returns its files, and among how many of them one is for tuning and one for testing."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [*root.glob("*.py"), *root.glob("*/*.py")]
    return [path for path in paths if path.parent.name not in ("test", "site-packages")], 20


def torch_library():
    return Path(torch.__file__).parent.rglob("*.py"), 50


def in_rows(layout, length):
    return f"{layout},{LOCAL},context={length},batch-size={STEP_TOKENS // length}"


def experts(arguments, out):
    return climb(EXPERTS, arguments, out, arguments.seeds, batch_size=16, **books(arguments))


def many(arguments, out):
    return climb(MANY, arguments, out, seeds=1, batch_size=16, **books(arguments))


def rows(arguments, out):
    layouts = [in_rows(layout, n) for layout, lengths in ROW_LENGTHS.items() for n in lengths]
    store = source_code(standard_library, arguments.out / "python")["data"]
    options = {"data": store, "minutes": 2.5, "width": 128}
    return by_layout(loopfold.compare(layouts, out=out, seeds=1, workers=2, **options))


def folds(arguments, out):
    layouts = {layout: in_rows(layout, length) for layout, length in FOLDS.items()}
    text = source_code(torch_library, arguments.out / "torch")
    return climb(layouts, arguments, out, arguments.seeds, **text)


def shared(arguments, out):
    equal = {"match": "parameters", "steps": SHARED_STEPS, "width": 96, "seeds": arguments.seeds}
    return by_layout(loopfold.compare(SHARED, out=out, **equal, **TUNED, **books(arguments)))


def default(arguments, out):
    text = books(arguments)
    run = loopfold.train_lm(data=text["data"], out=out)
    score = loopfold.evaluate(out, data=text["test"])["bits_per_byte"]
    return {"score": score} | {key: run[key] for key in ("layout", "width", "tokens")}


PARTS = {part.__name__: part for part in (experts, many, rows, folds, shared, default)}


def main():
    parser = argument_parser(__doc__, data=True, out="ladder", only=PARTS)
    parser.add_argument("--budgets", nargs="+", type=float, default=[1, 4, 16])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(THREADS)
    for name in arguments.only:
        row = PARTS[name](arguments, arguments.out / name)
        record("ladder", {name: row}, arguments, threads=THREADS if name == "default" else 1)


if __name__ == "__main__":
    main()
