import json
import pickle
import shutil
import subprocess
import sys

import pytest

import loopfold
from loopfold.report.result import RunResult


def stored_result(folder):
    return json.loads((folder / "run.json").read_text())["result"] | {"out": str(folder)}


def test_it_is_a_dict_in_all_but_its_html(trained):
    plain = stored_result(trained)
    result = RunResult(plain)
    assert result == plain and repr(result) == repr(plain)
    assert json.dumps(result) == json.dumps(plain)
    assert pickle.loads(pickle.dumps(result)) == plain and b"RunResult" not in pickle.dumps(result)


def test_a_run_shows_its_curves_while_it_has_its_folder(trained, tmp_path):
    folder = shutil.copytree(trained, tmp_path / "run")
    result = RunResult(stored_result(folder), summary="<b>")
    html = result._repr_html_()
    assert 'alt="Held-out score"' in html and 'alt="Loss against steps"' in html
    assert "&lt;b&gt;" in html and "<body" not in html and "body {" not in html

    (folder / "metrics.jsonl").write_text("nonsense\n")
    damaged = result._repr_html_()
    shutil.rmtree(folder)
    assert damaged == result._repr_html_() and "bits per byte" in damaged and "<img" not in damaged


@pytest.mark.parametrize(
    ("budget", "chart"),
    [({"steps": 2}, "Held-out score"), ({"budgets": [1, 2], "match": "steps"}, "against budget")],
)
def test_a_study_shows_its_ranking(budget, chart, book, tmp_path):
    options = {"width": 16, "context": 16, "seeds": 1, "tokenizer": "bytes"} | budget
    result = RunResult(loopfold.compare(["1", "1x2"], data=book, out=tmp_path, **options))
    html = result._repr_html_()
    assert "1x2" in html and "has the lowest bits per byte" in html and f'{chart}">' in html


def test_it_needs_no_matplotlib_until_it_is_shown():
    code = "import sys, loopfold.report.result; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
