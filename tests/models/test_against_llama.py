"""An outside check of the dense parts, and that the benchmark against Llama is like for like."""

import torch
from torch.testing import assert_close

from benchmarks.llama_step import twins


def test_llamas_parts_give_llamas_logits():
    ours, theirs = twins(layers=2, width=32, heads=4, key_heads=2, hidden=48, vocabulary=50)
    ids = torch.randint(50, (2, 13))
    assert_close(ours(ids).logits, theirs(ids).logits)
