from itertools import product

import pytest
import torch

from loopfold.kernels import reference
from loopfold.kernels.experts import expert_product, path_name, top_k
from loopfold.kernels.gpu import experts as gpu
from loopfold.kernels.gpu import launches
from loopfold.kernels.gpu.graphs import waits_forbidden
from tests.kernels.test_experts import KINDS, problem, results
from tests.support import needs_gpu

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# Tokens, width, hidden or head size, experts, active. Each is compiled anew, or slowly interpreted.
SHAPES = [(1, 1, 1, 1, 1), (40, 131, 17, 2, 1)]
GPU_SHAPES = [(300, 412, 82, 7, 3), (2500, 256, 128, 2, 2)]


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
    shapes = SHAPES if device.type == "cpu" else GPU_SHAPES[: 1 + (dtype == torch.bfloat16)]
    for shape in shapes:
        arguments = problem(kind, *shape)
        expected = results(reference.expert_product, on(device, torch.float64, arguments))
        assert_close(results(expert_product, on(device, dtype, arguments)), expected, dtype)


def test_one_expert_takes_every_route_and_the_others_get_zeros(device):
    x, chosen, *rest = problem("feed-forward", 2100, 8, 4, 2, 2)  # in many tiles, and two splits
    arguments = x, torch.ones_like(chosen), *rest
    found = results(expert_product, on(device, torch.float16, arguments))
    expected = results(reference.expert_product, on(device, torch.float64, arguments))
    assert_close(found, expected, torch.float16)
    assert found[3][1].any() and not found[3][0].any()


def test_second_derivatives_equal_the_reference(device):
    def twice(function, dtype):
        x, chosen, gates, first, second, rows = on(device, dtype, arguments)
        y = function(x, chosen, gates, first, second, rows)
        grads = torch.autograd.grad(y.square().sum(), (x, first), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), (x, gates, first, second))

    arguments = problem("feed-forward", 20, 16, 16, 3, 1)
    expected = twice(reference.expert_product, torch.float64)
    assert_close(twice(expert_product, torch.float32), expected, torch.float32)


def test_top_k_finds_the_highest_scores_even_one_bit_apart(device):
    for dtype, (experts, active) in product((torch.float32, torch.float16), [(2, 1), (387, 5)]):
        scores = torch.randn(9, experts + 5).to(device, dtype)[:, :experts]
        scores[0], scores[1, 1:] = -1, -torch.inf
        scores[0, -1] += torch.finfo(dtype).eps
        chosen = top_k(scores, active)
        assert torch.equal(scores.gather(1, chosen), scores.topk(active).values)
        assert (chosen.sort().values.diff() > 0).all()


def test_a_wrong_kernel_gives_way_with_one_message(device, monkeypatch, caplog):
    monkeypatch.setattr(launches, "sum_routes", lambda parts, rows: parts[:rows])
    gpu.experts_work.cache_clear()
    try:
        assert path_name(device, torch.float16) == path_name(device, torch.float16) == "portable"
    finally:
        gpu.experts_work.cache_clear()
    assert caplog.text.count("self-check") == 1


@needs_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_every_run_gives_the_same_bits_and_the_host_never_waits(kind):
    arguments = on("cuda", torch.bfloat16, problem(kind, *GPU_SHAPES[1]))
    inputs = [a for a in arguments if torch.is_tensor(a) and a.requires_grad]

    def both_passes():
        y = expert_product(*arguments)
        return y, *torch.autograd.grad(y, inputs, y.sin())

    first = both_passes()
    with waits_forbidden():
        again = [both_passes() for _ in range(5)]
    assert all(all(map(torch.equal, first, other)) for other in again)


@needs_gpu
def test_offsets_beyond_32_bits():
    tokens, width = (1 << 21) + 64, 1024
    if torch.cuda.mem_get_info()[0] < 6 * tokens * width:
        pytest.skip("needs 13 GB")
    x = torch.randn(tokens, width, device="cuda", dtype=torch.float16)
    chosen = torch.randint(4, (tokens, 1), device="cuda")
    rest = torch.randn(4, width, 16).to(x) / 32, torch.randn(4, 16, width).to(x)
    found = expert_product(x, chosen, torch.ones_like(x[:, :1]), *rest, tokens)[-8:]
    expected = reference.expert_product(x[-8:], chosen[-8:], torch.ones_like(x[:8, :1]), *rest, 8)
    assert_close([found], [expected.float()], torch.float16)
