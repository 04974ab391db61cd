"""Where experts and folds pay, as the budget grows. Each part is one `compare --budgets`.

The books are those of `benchmarks.study`. A run has 1, 4 or 16 minutes of one core, and a width
derived for that budget. Learning rates are bracketed on the tuning books, and every token of the
validation books is scored. The first layout of a part is its baseline. A part resumes when run
again, and leaves a report.html in its folder.

The part `code` has the standard library of the Python that runs it, split by file. The part
`shared` matches parameters and tokens, so it has one budget. The part `default` is `train lm` with
no flags, on both cores.
"""

import argparse
import json
import logging
import sysconfig
from pathlib import Path

import loopfold
from benchmarks.study import NARROW, tokens

LOCAL = "outer=convolution"
SPARSE = f"1e-2e,{LOCAL},attention=dense,recipe.quick_experts=true"
ROWS = {length: f"context={length},batch-size={4096 // length}" for length in (256, 2048)}
EXPERTS = [
    f"1-2,{LOCAL}",
    f"{SPARSE},experts=16,ff-active=2,expert-width=64",
    f"{SPARSE},experts=32,ff-active=4,expert-width=32",
    # The controls: every expert active, and a dense block with as small an MLP.
    f"{SPARSE},experts=2,ff-active=2,expert-width=64",
    f"1-2,{LOCAL},feed_forward.hidden=128",
]
# The flat model runs at both row lengths, so that it has the better one.
FOLDS = [*(f"1-2-1,{LOCAL},{rows}" for rows in ROWS.values()), f"1-4/4-1,{LOCAL},{ROWS[2048]}"]
SHARED = ["4", f"2x2e,{NARROW}", "4e,attention-experts=1"]  # the last is the control
SHARED_STEPS, HELD_OUT_FILES = 1200, 20  # one file in so many is for tuning, and one for testing


def compared(layouts, out, **options):
    return loopfold.compare(layouts, out=out, tune=3, workers=2, **options)["summary"]


def experts(files, out, **size):
    return compared(EXPERTS, out, data=files["tokens"], test=files["test"], batch_size=16, **size)


def folds(files, out, **size):
    text = {name: files[name] for name in ("data", "valid", "test")}
    return compared(FOLDS, out, tokenizer="bytes", **text, **size)


def code(files, out, **size):
    library = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    paths = [path for path in paths if path.parent.name not in ("test", "site-packages")]
    lines = {"test": [], "valid": [], "data": []}
    for number, path in enumerate(paths):
        part = list(lines)[min(number % HELD_OUT_FILES, 2)]
        lines[part].append(json.dumps({"text": path.read_text("utf-8")}) + "\n")
    for part, own in lines.items():
        (out.parent / f"code-{part}.jsonl").write_text("".join(own))
    return folds({part: out.parent / f"code-{part}.jsonl" for part in lines}, out, **size)


def shared(files, out, seeds, budgets):
    equal = {"match": "parameters", "steps": SHARED_STEPS, "width": 96, "seeds": seeds}
    return compared(SHARED, out, data=files["tokens"], test=files["test"], **equal)


def default(files, out, **_):
    run = loopfold.train_lm(data=files["tokens"], out=out)
    score = loopfold.evaluate(out, data=files["test"])["bits_per_byte"]
    return f"{run['layout']} at width {run['width']}: {score:.3f} bits per byte"


PARTS = {part.__name__: part for part in (experts, folds, code, shared, default)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gutenberg", type=Path, help="a folder with train and valid.jsonl.gz")
    parser.add_argument("out", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--budgets", nargs="+", type=float, default=[1, 4, 16])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    out, books = arguments.out, arguments.gutenberg
    files = {"data": out / "train.jsonl", "valid": out / "tuning.jsonl"}
    files |= {"tokens": tokens(books, out), "test": books / "valid.jsonl.gz"}
    for name in arguments.parts:
        size = {"budgets": arguments.budgets, "seeds": arguments.seeds}
        print(PARTS[name](files, out / name, **size), flush=True)


if __name__ == "__main__":
    main()
