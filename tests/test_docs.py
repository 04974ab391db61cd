"""The manual's examples run on stand-ins and pass the type checker, and its links hold."""

import os
import re
import shlex
import shutil
from pathlib import Path
from random import Random

import pandas
import pytest
import torch

import loopfold
from loopfold.cli.flags import parse
from loopfold.cli.main import COMMANDS, main
from loopfold.config.recipe import Budget
from loopfold.encoders.shrink import verdict
from loopfold.icl import evaluate
from loopfold.reasoning.puzzles import sudoku
from loopfold.tabular import objective
from tests.support import prose, python, reviews, write_csv, write_jsonl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need several processes, a download, a foreign file or long, so only their flags are checked.
NOT_RUN = re.compile(
    r"torchrun|google-bert|--format onnx|--format sentence|--tasks|--workers|--lengths|"
    r"--init.*--layout|compare.*--init|--format plain|--chat|import moeut|simple_evaluate|"
    r"AutoModel|--int8 --out"
)

# What the examples use without defining it, as `placeholders` does for running them.
STAND_INS = """
import lm_eval as lm_eval
import numpy
import torch as torch
import torch.nn.functional
from transformers import AutoModelForCausalLM as AutoModelForCausalLM

import loopfold as loopfold

F = torch.nn.functional
input_ids = targets = xs = ys = queries = torch.zeros(1)
X = y = X_new = numpy.zeros(1)
"""
# Examples carry no annotations and reuse names, but the bodies of their functions are checked.
AS_A_USER = "# mypy: allow-untyped-defs, check-untyped-defs, allow-redefinition"


def examples(page):
    """Each Python block, and each command of the other blocks."""
    for language, block in re.findall(
        r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S
    ):
        if language == "python":
            yield "python", block
        else:
            lines = block.replace("\\\n", " ").splitlines()
            yield from (("shell", line) for line in lines if re.search(r"(^|\s)loopfold \w", line))


def write_files(text):
    for folder in ("books", "corpus", "notes", "tables"):
        Path(folder).mkdir()
    for name in ("books/a.txt", "corpus/a.txt", "notes/a.txt", "held-out.txt"):
        Path(name).write_text(prose(300, len(name)), "utf-8")
    rows = [("text", "label"), *reviews(120)]
    rows[1:] = [(f"{text} {n}", label) for n, (text, label) in enumerate(rows[1:])]
    for name in ("train.csv", "reviews.csv", "new-reviews.csv", "train.tsv", "dev.tsv"):
        write_csv(Path(name), rows, delimiter="\t" if name.endswith("tsv") else ",")
    write_jsonl(Path("new.jsonl"), [{"text": row[0]} for row in rows])
    sums = [{"prompt": f"{n:b}", "completion": n.bit_count() % 2} for n in range(64)]
    write_jsonl(Path("pairs.jsonl"), sums)
    write_jsonl(Path("longer.jsonl"), sums[-3:])
    if "sudoku.csv" in text:
        puzzles = ([grid.replace("\n", "") for grid in sudoku(60, Random(n))] for n in range(60))
        write_csv(Path("sudoku.csv"), [("puzzle", "solution"), *puzzles])
    table = pandas.DataFrame(torch.randn(1000, 2).numpy(), columns=["age", "spend"])
    table["churned"] = (table["age"] > 0).astype(int)
    table[:5].drop(columns="churned").to_csv("new.csv", index=False)
    for name in ("abalone", "other"):
        table.to_csv(f"tables/{name}.csv", index=False)
    if "xlsx" in text:
        table[:60].to_excel("customers.xlsx", index=False)
        pandas.DataFrame(rows[1:], columns=rows[0]).to_excel("dev.xlsx", index=False)


def placeholders():
    ids, xs, ys = torch.randint(100, (2, 9)), torch.randn(16, 3), torch.arange(16.0) % 2
    names = {"input_ids": ids, "targets": ids, "xs": xs, "ys": ys, "queries": xs[:2]}
    names |= {"X": xs.numpy(), "y": ys.numpy(), "X_new": xs[:2].numpy()}
    return names | {
        "__name__": __name__,
        "loopfold": loopfold,
        "torch": torch,
        "F": torch.nn.functional,
    }


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.stem)
def test_the_examples_run(page, trained, classifier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Budget, "progress", lambda self, step, seconds: float(step > 0))
    monkeypatch.setattr(verdict, "MAX_SECONDS", 0.1)
    monkeypatch.setattr(evaluate, "PROMPTS", 8)
    monkeypatch.setattr(objective, "VALIDATED", 1)
    text, names = page.read_text("utf-8"), placeholders()
    write_files(text)
    hub = set(re.findall(r"(?:generate|--init|finetune|shrink) ([\w-]+/[\w.-]+)", text))
    for name in hub | {"run", "classifier"}:
        if not re.search(rf'(--out |out="){name}\b', text):
            shutil.copytree(trained if name == "run" or "LM" in name else classifier, name)

    for language, example in examples(page):
        if language == "python":
            code = compile(example, page.name, "exec")
            if not NOT_RUN.search(example):
                exec(code, names)
            continue
        words = shlex.split(example.partition("loopfold ")[2].partition(" > ")[0], comments=True)
        if NOT_RUN.search(example):
            name = next(name for name in COMMANDS if words[: len(name.split())] == name.split())
            options = COMMANDS[name].options
            options(**parse(options, name, words[len(name.split()) :])[0])
        else:
            assert main(words) in (0, int(words[0] == "shrink")), example  # it may miss its goal


def as_module(page):
    """Returns the page's Python blocks, each on the lines that it has in the page."""
    lines, inside = [], False
    for line in page.read_text("utf-8").splitlines():
        lines.append(line if inside and line != "```" else "")
        inside = line == "```python" or (inside and line != "```")
    return "\n".join(["from stand_ins import *", *lines[1:]])


def test_the_examples_pass_the_type_checker(tmp_path):
    pages = [page for page in PAGES if "```python" in page.read_text("utf-8")]
    sources = {f"{page.stem.replace('-', '_')}_md": as_module(page) for page in pages}
    sources |= {path.stem: path.read_text("utf-8") for path in ROOT.glob("examples/*.py")}
    for name, source in (sources | {"stand_ins": STAND_INS}).items():
        (tmp_path / f"{name}.py").write_text(f"{source}\n{AS_A_USER}\n", "utf-8")
    source_tree = {"MYPYPATH": str(ROOT / "src")}
    done = python("-m", "mypy", *tmp_path.glob("*.py"), cwd=ROOT, env=os.environ | source_tree)
    assert done.returncode == 0, done.stdout + done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_named_tests_exist(page):
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), f"{target}#{anchor}"
    for words, target in re.findall(r"\[([^]]+)\]\((\.\./tests/[^)]+\.py)\)", text):
        assert re.sub(r"\W+", "_", words.replace("'", "").lower()) in (
            page.parent / target
        ).read_text("utf-8")
