import pytest
import torch

import loopfold
from loopfold.kernels import gpu, reference
from loopfold.kernels.expert_operator import path_name
from loopfold.kernels.experts import GradientRelay, expert_product
from tests.kernels.test_experts import KINDS, SHAPES, problem, results
from tests.support import TINY

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
FEW_SHAPES = [(1, 1, 1, 1, 1), (40, 131, 17, 2, 1)]  # the interpreter is slow


def on(device, dtype, arguments):
    """In eighths, which every precision holds exactly, so that no ReLU turns on rounding."""

    def moved(value):
        if not torch.is_tensor(value) or not value.is_floating_point():
            return value.to(device) if torch.is_tensor(value) else value
        return ((8 * value.detach()).ceil() / 8).to(device, dtype).requires_grad_()

    return [moved(value) for value in arguments]


def assert_close(found, expected, dtype):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.to(theirs) - theirs).abs().max() <= TOLERANCES[dtype] * theirs.abs().max()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_the_reference(kind, dtype, device):
    if dtype == torch.bfloat16 and device.type == "cpu":
        pytest.skip("the interpreter is wrong in bfloat16")
    assert path_name(device, dtype) == "Triton"
    for shape in SHAPES if device.type == "cuda" else FEW_SHAPES:
        arguments = problem(kind, *shape)
        expected = results(reference.expert_product, on("cpu", torch.float64, arguments))
        assert_close(results(expert_product, on(device, dtype, arguments)), expected, dtype)


def test_visits_add_into_one_gradient(device):
    def twice(product, *relay):
        return lambda x, *rest: product(product(x, *rest, *relay), *rest, *relay)

    arguments = problem("feed-forward", 20, 24, 8, 5, 2)
    with GradientRelay() as relay:
        found = results(twice(expert_product, relay), on(device, torch.float32, arguments))
    expected = results(twice(reference.expert_product), on("cpu", torch.float64, arguments))
    assert_close(found, expected, torch.float32)


def test_a_wrong_kernel_gives_way_with_one_message(device, monkeypatch, caplog):
    monkeypatch.setattr(gpu.GPUKernel, "forward", lambda self, given, y: None)
    gpu.kernel.cache_clear()
    try:
        assert path_name(device) == path_name(device) == "portable"
    finally:
        gpu.kernel.cache_clear()
    assert caplog.text.count("self-check") == 1


@needs_gpu
def test_the_host_never_waits():
    arguments = on("cuda", torch.bfloat16, problem("feed-forward", 500, 128, 64, 16, 2))
    first = expert_product(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = expert_product(*arguments)
        second.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close([second], [first.float()], torch.bfloat16)


@needs_gpu
def test_offsets_beyond_32_bits():
    tokens, width = (1 << 21) + 64, 1024
    if torch.cuda.mem_get_info()[0] < 16 * tokens * width:
        pytest.skip("needs 35 GB")
    x = torch.randn(tokens, width, device="cuda", dtype=torch.float16)
    chosen = torch.randint(4, (tokens, 1), device="cuda")
    rest = torch.randn(4, width, 16).to(x) / 32, torch.randn(4, 16, width).to(x)
    found = expert_product(x, chosen, torch.ones_like(x[:, :1]), *rest, tokens)[-8:]
    expected = reference.expert_product(x[-8:], chosen[-8:], torch.ones_like(x[:8, :1]), *rest, 8)
    assert_close([found], [expected.float()], torch.float16)


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_mixed_layout_learns_in_mixed_precision(book, trained, tmp_path, compiled):
    options = TINY | {"device": "cuda", "compile": compiled}
    result = loopfold.train_lm(data=book, out=tmp_path / "run", steps=60, **options)
    assert result["bits_per_byte"] < 1.2 * loopfold.evaluate(trained, device="cpu")["bits_per_byte"]
