"""The GPU kernel without a GPU. Triton chooses its mode on import, so each test is a process."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import python

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is for Linux")
ROOT = Path(__file__).parents[2]


def test_interpreted_it_passes_the_gpu_tests():
    interpreted = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = python("-m", "pytest", "-q", "tests/gpu", cwd=ROOT, env=interpreted)
    assert done.returncode == 0 and "8 passed" in done.stdout, done.stdout


@pytest.mark.parametrize(
    ("architecture", "dtype", "layers", "launches"),
    [(90, "bfloat16", "12", 9), (80, "float16", "12", 9), (80, "float32", "1", 3)],
)
def test_it_compiles(architecture, dtype, layers, launches, tmp_path):
    arguments = "-m", "tests.kernels.compile_for_gpus", architecture, dtype, *layers
    done = python(*arguments, cwd=ROOT, env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    on_tensor_cores = [line.endswith("True") for line in done.stdout.splitlines()]
    assert on_tensor_cores == [dtype != "float32"] * launches
