import logging

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from loopfold import LoopfoldError
from loopfold.kernels import dense, reference
from loopfold.kernels.cpu import native
from loopfold.kernels.experts import GradientRelay, expert_product, path_name

CPU = torch.device("cpu")
SHAPES = [  # tokens, width, hidden or head size, experts, active
    (1, 1, 1, 1, 1),
    (3, 412, 5, 9, 2),
    (50, 412, 82, 7, 3),
    (37, 1100, 130, 3, 2),
    (13, 33, 600, 2, 2),
    (900, 70, 17, 2, 1),
]
KINDS = ["feed-forward", "gated", "value", "output"]


@pytest.fixture
def choose_path(monkeypatch):
    def choose(name):
        monkeypatch.setenv("LOOPFOLD_KERNEL", name)
        native.kernel.cache_clear()

    yield choose
    native.kernel.cache_clear()


@pytest.fixture(params=[*native.supported(), "portable"])
def path(request, choose_path):
    choose_path(request.param)
    assert path_name(CPU).endswith(request.param)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def problem(kind, tokens, width, inner, experts, active, dtype=torch.float32):
    def weight(*shape):
        return (torch.randn(shape) / shape[-2] ** 0.5).to(dtype).requires_grad_()

    heads = 2 if kind in ("value", "output") else 1
    gates, chosen = torch.rand(tokens, heads, experts).topk(active)
    chosen = chosen + experts * torch.arange(heads)[:, None]
    inputs, outputs = (inner, width) if kind == "output" else (width, inner)
    x = torch.randn(tokens * (heads if kind == "output" else 1), inputs).to(dtype).requires_grad_()
    second = weight(experts, inner, width) if heads == 1 else None
    rows = tokens * (heads if kind == "value" else 1)
    first = weight(heads * experts, inputs, 2 * outputs if kind == "gated" else outputs)
    return x, chosen, gates.to(dtype).requires_grad_(), first, second, rows


def results(function, arguments):
    y = function(*arguments)
    inputs = [a for a in arguments if torch.is_tensor(a) and a.requires_grad]
    upstream = torch.arange(y.numel()).view(y.shape).sin().to(y)
    return y, *torch.autograd.grad(y, inputs, upstream)


def assert_equals_reference(arguments, tolerance, function=expert_product):
    expected = results(reference.expert_product, arguments)
    for ours, theirs in zip(results(function, arguments), expected, strict=True):
        assert_close(ours, theirs, rtol=0, atol=tolerance * max(1, theirs.abs().max().item()))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_path_equals_the_reference(path, kind, shape):
    assert_equals_reference(problem(kind, *shape), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 5e-2), (torch.float16, 5e-3)]
)
def test_other_precisions(kind, dtype, tolerance):
    assert_equals_reference(problem(kind, 20, 30, 9, 4, 2, dtype), tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_an_idle_expert_gets_zero_gradient_when_another_gets_every_token(path, kind):
    x, chosen, *rest = problem(kind, 40, 30, 9, 4, 2)
    arguments = x, torch.ones_like(chosen), *rest
    assert_equals_reference(arguments, 1e-5)
    first = results(expert_product, arguments)[3]
    assert first[1].any() and not first[0].any() and not first[2:].any()


@pytest.mark.parametrize("kind", KINDS)
def test_no_tokens(path, kind):
    y, _, _, first, *_ = results(expert_product, problem(kind, 0, 30, 9, 4, 2))
    assert len(y) == 0 and not first.any()


@pytest.mark.parametrize("kind", KINDS)
def test_the_thread_count_changes_no_bit(kind, threads):
    arguments = problem(kind, 700, 200, 40, 9, 2)
    threads(1)
    expected = results(expert_product, arguments)
    for count in (2, 3, 8):
        threads(count)
        assert_close(results(expert_product, arguments), expected, rtol=0, atol=0)


def test_nan_reaches_its_own_row_only(path):
    x, *rest = problem("feed-forward", 9, 20, 8, 3, 2)
    y = expert_product(x.detach().index_fill(0, torch.tensor(4), torch.nan), *rest)
    assert y.isnan().any(1).tolist() == [row == 4 for row in range(9)]


def test_strided_inputs(path):
    x, chosen, gates, first, second, rows = problem("feed-forward", 9, 20, 8, 3, 2)
    x, first = (t.mT.contiguous().mT for t in (x, first))
    assert_equals_reference((x, chosen, gates, first, second, rows), 1e-5)


def test_a_relay_gives_the_sum_of_all_visits(path):
    def visits(x, chosen, gates, first, second, rows, product=reference.expert_product):
        y = product(x, chosen, gates, first, second, rows)
        product(y, chosen, gates, first, second, rows)  # one whose result is never used
        return product(y, chosen.flip(0), gates, first, second, rows)

    def relayed(*arguments):
        with GradientRelay() as relay:
            return visits(*arguments, product=lambda *a: expert_product(*a, relay))

    arguments = problem("feed-forward", 30, 20, 8, 5, 2)
    assert_close(results(relayed, arguments), results(visits, arguments))
    loss, first = relayed(*arguments).sum(), arguments[3]
    once, twice = (torch.autograd.grad(loss, first, retain_graph=True) for _ in range(2))
    assert_close(once, twice, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_a_well_formed_operator(kind):
    x, chosen, gates, *rest = problem(kind, 9, 20, 8, 3, 2)
    flat = x, chosen.flatten(), gates.detach().flatten().requires_grad_(), *rest
    assert set(torch.library.opcheck(torch.ops.loopfold.experts, flat).values()) == {"SUCCESS"}
    compiled = torch.compile(expert_product, fullgraph=True, backend="aot_eager")
    assert_equals_reference((x, chosen, gates, *rest), 1e-5, compiled)


def test_flops_are_counted():
    with FlopCounterMode(display=False) as counter:
        results(expert_product, problem("feed-forward", 9, 20, 8, 3, 2))
    assert counter.get_total_flops() == 3 * 2 * (9 * 2) * (2 * 20 * 8)


def test_arguments_that_would_read_out_of_bounds_are_refused():
    x, chosen, gates, first, second, rows = problem("feed-forward", 9, 20, 8, 3, 2)
    for arguments in (
        (x, chosen + 3, gates, first, second, rows),
        (x[:, :5], chosen, gates, first, second, rows),
        (x[:7], chosen, gates, first, second, rows),
        (x, chosen, gates[:3], first, second, rows),
        (x, chosen, gates, first, second[:2], rows),
    ):
        with pytest.raises(LoopfoldError):
            expert_product(*arguments)


def test_routes_times_width_may_pass_two_to_the_31():
    tokens, active, width = 8200, 64, 4096
    x, gates = torch.randn(tokens, width), torch.rand(tokens, active)
    chosen, first = torch.arange(active).expand(tokens, -1), torch.randn(active, width, 1) / 64
    assert tokens * active * width > 2**31
    y = expert_product(x, chosen, gates, first, None, tokens)
    assert_close(y[:, 0], (x @ first[..., 0].T * gates).sum(1), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("fault", ["wrong", "missing"])
def test_a_faulty_kernel_is_dropped_and_that_is_said_once(fault, choose_path, monkeypatch, caplog):
    choose_path("")
    if fault == "wrong":
        monkeypatch.setattr(native.Kernel, "forward", lambda self, given, y: y.zero_())
    else:
        monkeypatch.setattr(native.importlib.util, "find_spec", lambda name: None)
    with caplog.at_level(logging.WARNING, "loopfold"):
        for _ in range(2):
            assert_equals_reference(problem("feed-forward", 9, 20, 8, 3, 2), 1e-5)
    assert len(caplog.messages) == 1
    assert {"wrong": "self-check", "missing": "C++ compiler"}[fault] in caplog.text


def test_an_unknown_kernel_name_is_refused(choose_path):
    choose_path("sse")
    with pytest.raises(LoopfoldError, match="LOOPFOLD_KERNEL"):
        native.kernel()


@pytest.mark.parametrize("shape", [(130, 1, 1), (129, 412, 82), (200, 1030, 300), (600, 17, 1100)])
def test_the_dense_product_equals_torchs(path, shape, monkeypatch, threads):
    monkeypatch.setattr(dense, "beats_blas", lambda: True)
    rows, inputs, outputs = shape
    threads(4)
    shapes = (2, rows, inputs), (outputs, inputs), (outputs,)
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
    expected = results(torch.nn.functional.linear, arguments)
    assert_close(results(dense.linear, arguments), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 7, 200])
def test_an_export_does_at_most_twice_the_arithmetic_however_uneven_the_routes(kind, tokens):
    x, chosen, *rest = problem(kind, tokens, 12, 5, 16, 2, torch.float64)
    for routes in chosen, chosen * 0 + 3, chosen % 2:
        with FlopCounterMode(display=False) as ours:
            found = reference.for_export(x, routes, *rest)
        with FlopCounterMode(display=False) as needed:
            assert_close(found, reference.expert_product(x, routes, *rest))
        assert tokens < 200 or ours.get_total_flops() <= 2 * needed.get_total_flops()
