"""The GPU test set. `tests/kernels/test_triton.py` runs a part of it in Triton's interpreter."""

import os

import pytest
import torch


@pytest.fixture
def device():
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs a GPU")
    return torch.device("cpu")
