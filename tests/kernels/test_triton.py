"""The GPU kernel without a GPU. Triton chooses its mode on import, so each test is a process."""

import os
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.version import Version

from tests.support import python

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton is for Linux")
ROOT = Path(__file__).parents[2]


def test_interpreted_it_passes_the_gpu_tests():
    if Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"):
        pytest.skip("this Triton's interpreter needs an older numpy")
    interpreted = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = python("-m", "pytest", "-q", "tests/gpu", cwd=ROOT, env=interpreted)
    assert done.returncode == 0 and "12 passed" in done.stdout, done.stdout


@pytest.mark.parametrize(("architecture", "dtype"), [(90, "bfloat16"), (75, "float32")])
def test_every_kernel_compiles_and_spills_no_register(architecture, dtype, tmp_path):
    arguments = "-m", "tests.kernels.compile_for_gpus", architecture, dtype
    done = python(*arguments, cwd=ROOT, env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    launched = [line.split() for line in done.stdout.splitlines()]
    assert len(launched) == 6 and {spilled for _, _, spilled in launched} == {"0"}
    on_tensor_cores = {name for name, uses_them, _ in launched if uses_them == "True"}
    products = {"product", "widening_product", "weight_gradient"}
    assert on_tensor_cores == (set() if dtype == "float32" else products)
