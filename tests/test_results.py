"""The manual's figures are those that the benchmarks recorded, and every benchmark imports."""

import importlib
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks import publish
from benchmarks.record import RESULTS, argument_parser, read_runs, record

MODULES = [
    ".".join(path.relative_to(publish.ROOT).with_suffix("").parts)
    for path in sorted(RESULTS.parent.rglob("*.py"))
    if path.stem != "__init__"
]


@pytest.mark.parametrize("page", [publish.README, publish.MANUAL], ids=lambda page: page.stem)
def test_the_tables_are_up_to_date(page):
    assert page.read_text("utf-8") == publish.published(page), "run make results"


def test_every_table_has_its_place():
    marked = publish.MARKED.findall(publish.MANUAL.read_text("utf-8"))
    assert sorted(marked) == sorted(function.__name__ for function in publish.TABLES)


def test_the_prose_has_no_measured_figure():
    prose = publish.MARKED.sub("", publish.MANUAL.read_text("utf-8"))
    assert not re.findall(r"\d\.\d|\d×", prose)


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*.json")), ids=lambda path: path.stem)
def test_a_run_names_its_hardware_and_a_benchmark_that_exists(path):
    for run in read_runs(path.stem):
        assert {"processor", "threads", "torch", "commit", "rows"} <= run.keys()
        module = run["command"].split()[2]
        assert module in MODULES or f"{module}.__main__" in MODULES


@pytest.mark.parametrize("module", MODULES)
def test_a_benchmark_imports(module):
    if module == "benchmarks.gpu.tiles":
        pytest.importorskip("triton")
    importlib.import_module(module)


def test_a_run_replaces_only_its_own_rows_and_records_no_path(tmp_path, monkeypatch):
    words = [f"{tmp_path}/private/", f"--results={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["trial.py", *words])
    monkeypatch.setitem(
        sys.modules, "__main__", SimpleNamespace(__spec__=SimpleNamespace(name="trial"))
    )
    arguments = argument_parser("", data=True).parse_args()
    for rows in {"a": 1, "b": 2}, {"c": 3}, {"b": 4, "c": 5}:
        record("trial", rows, arguments, threads=1)
    runs = json.loads(Path(tmp_path, "trial.json").read_text("utf-8"))
    assert [run["rows"] for run in runs] == [{"a": 1}, {"b": 4, "c": 5}]
    assert runs[-1]["command"] == "python -m trial DATA --results RESULTS"


def test_tied_models_share_their_ranks():
    tables = [{"a": 3, "b": 3, "c": 1}, {"a": 1, "b": 2, "c": 3}]
    assert [publish.mean_rank(tables, name) for name in "abc"] == [2.25, 1.75, 2]
