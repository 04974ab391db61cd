"""Builds wheels as a user's pip would, and runs them away from the checkout."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import TINY, flags, python

ROOT = Path(__file__).parents[1]


def train_from_wheel(tmp_path, book, **build_environment):
    ignored = shutil.ignore_patterns("*.so", "*.pyd", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT / "src", tmp_path / "source" / "src", ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    python("-c", build, cwd=tmp_path / "source", env=os.environ | build_environment, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    options = flags(data=book, out=tmp_path / "run", steps=3, **TINY)
    return python("-m", "loopfold", "train", "lm", *options, cwd=tmp_path / "installed", check=True)


def test_a_wheel_runs_on_its_native_kernel(tmp_path, book):
    quick = "-fno-inline -fno-tree-vectorize -fno-peel-loops"  # to compile; it is the same code
    done = train_from_wheel(tmp_path, book, CPPFLAGS=quick)
    assert "float32, native" in done.stderr
    assert (tmp_path / "installed/loopfold/tabular/weights/model.safetensors").is_file()


@pytest.mark.skipif(sys.platform == "win32", reason="MSVC does not heed CC")
def test_without_a_compiler_it_installs_and_says_so_once(tmp_path, book):
    done = train_from_wheel(tmp_path, book, CC="no-such-compiler", CXX="no-such-compiler")
    assert done.stderr.count("C++ compiler") == 1 and "portable kernel" in done.stderr
