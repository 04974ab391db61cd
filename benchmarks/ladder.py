"""Where experts and folds pay, as the budget grows.

The books are those of `benchmarks.study`. A run has 1, 4 or 16 minutes of one core, and a width
derived for that budget. The greatest budget has `--seeds` seeds, and the others one. Learning rates
are bracketed on the tuning text in trials of an eighth of the budget, and every token of the test
text is scored. The first layout of a part is its baseline. A part resumes when run again, and
leaves a report.html in its folder.

The part `many` halves the experts' width and doubles their number, with one seed. The part `folds`
reads torch's Python source as bytes, split by file. The part `rows` chooses its shapes and row
lengths on other code, the standard library. The part `shared` matches parameters and tokens, so it
has one budget, and its MoEUT has the best settings of the study's ablations. The part `default` is
`train lm` with no flags, on both cores.
"""

import argparse
import json
import logging
import sysconfig
from pathlib import Path

import torch

import loopfold
from benchmarks.study import NARROW, tokens

LOCAL = "outer=convolution"
SPARSE = f"1e-2e,{LOCAL},attention=dense,recipe.quick_experts=true"
WIDE = f"{SPARSE},experts=16,ff-active=2,expert-width=64"
MANY = f"{SPARSE},experts=32,ff-active=4,expert-width=32"
EXPERTS = [
    f"1-2,{LOCAL}",
    WIDE,
    # The controls: every expert active, and a dense block with as small an MLP.
    f"{SPARSE},experts=2,ff-active=2,expert-width=64",
    f"1-2,{LOCAL},feed_forward.hidden=128",
]
# The controls are the folded model without its fold, which has one seed, and the best flat model.
FOLDS = {"1-2-1": 512, "1-1-1": 256, "1-2/4-1": 512}
ROW_LENGTHS = {
    "1-2-1": (128, 256, 1024),
    "1-1-1": (256, 512),
    "1-2/2-1": (256, 1024),
    "1-2/4-1": (256, 512, 1024),
    "1-4/4-1": (256, 512, 2048),
}
SHARED = ["4", f"2x2e,{NARROW}", "4e,attention-experts=1"]  # the last is the control
STEP_TOKENS, SHARED_STEPS = 4096, 1200
TUNED = {"tune": 3, "tune_share": 0.125, "workers": 2}


def climb(layouts, finalists, arguments, out, **options):
    """The ladder has one seed, and on its top rung the finalists then get the others."""
    options |= TUNED
    ladder = loopfold.compare(layouts, out=out, budgets=arguments.budgets, seeds=1, **options)
    top = ladder["budgets"][-1]
    options |= {"minutes": top["budget"], "seeds": arguments.seeds}
    final = loopfold.compare(finalists, out=out / top["folder"], **options)
    return f"{ladder['summary']}\n\n{final['summary']}"


def books(arguments):
    store = tokens(arguments.gutenberg, arguments.out)
    return {"data": store, "test": arguments.gutenberg / "valid.jsonl.gz"}


def source_code(library, out):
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
    """Its files, and of how many files one is for tuning and one for testing."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [*root.glob("*.py"), *root.glob("*/*.py")]
    return [path for path in paths if path.parent.name not in ("test", "site-packages")], 20


def torch_library():
    return Path(torch.__file__).parent.rglob("*.py"), 50


def in_rows(layout, length):
    return f"{layout},{LOCAL},context={length},batch-size={STEP_TOKENS // length}"


def experts(arguments, out):
    return climb(EXPERTS, EXPERTS, arguments, out, batch_size=16, **books(arguments))


def many(arguments, out):
    ladder = {"budgets": arguments.budgets, "seeds": 1, "batch_size": 16}
    return loopfold.compare([WIDE, MANY], out=out, **ladder, **TUNED, **books(arguments))["summary"]


def rows(arguments, out):
    layouts = [in_rows(layout, n) for layout, lengths in ROW_LENGTHS.items() for n in lengths]
    store = source_code(standard_library, arguments.out / "python")["data"]
    options = {"data": store, "minutes": 2.5, "width": 128}
    return loopfold.compare(layouts, out=out, seeds=1, workers=2, **options)["summary"]


def folds(arguments, out):
    layouts = [in_rows(*one) for one in FOLDS.items()]
    text = source_code(torch_library, arguments.out / "torch")
    return climb(layouts, layouts[1:], arguments, out, **text)


def shared(arguments, out):
    equal = {"match": "parameters", "steps": SHARED_STEPS, "width": 96, "seeds": arguments.seeds}
    return loopfold.compare(SHARED, out=out, **equal, **TUNED, **books(arguments))["summary"]


def default(arguments, out):
    text = books(arguments)
    run = loopfold.train_lm(data=text["data"], out=out)
    score = loopfold.evaluate(out, data=text["test"])["bits_per_byte"]
    return f"{run['layout']} at width {run['width']}: {score:.3f} bits per byte"


PARTS = {part.__name__: part for part in (experts, many, rows, folds, shared, default)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train and valid.jsonl.gz")
    parser.add_argument("out", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--budgets", nargs="+", type=float, default=[1, 4, 16])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts:
        print(PARTS[name](arguments, arguments.out / name), flush=True)


if __name__ == "__main__":
    main()
