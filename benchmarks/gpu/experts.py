"""Times MoEUT-244M's expert layer, forward and backward, from routes that each side must sort."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F

import loopfold
from benchmarks.gpu.timing import DEVICE, Row, at_least, print_profile, race
from loopfold.kernels.experts import expert_product

TOKENS = 32_768


def ours(x, chosen, gates, up, down):
    return expert_product(x, chosen, gates, up, down, x.shape[0])


def by_grouped_mm(x, chosen, gates, up, down):
    experts, order = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(up), device=x.device), right=True).int()
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    rows = _Gather.apply(x, order // chosen.shape[1], places.view_as(chosen))
    hidden = F.grouped_mm(rows, up, offs=ends).relu() * gates.flatten()[order, None]
    results = F.grouped_mm(hidden, down, offs=ends)
    return _Sum.apply(results, order // chosen.shape[1], places.view_as(chosen))


class _Gather(torch.autograd.Function):
    """Gathers rows. Its gradient is `_Sum`, since autograd's own adds atomically, and slowly."""

    @staticmethod
    def forward(ctx, x, tokens, places):
        ctx.save_for_backward(places)
        return x[tokens]

    @staticmethod
    def backward(ctx, grad):
        return grad[ctx.saved_tensors[0]].sum(1), None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, tokens, places):
        ctx.save_for_backward(tokens)
        return rows[places].sum(1)

    @staticmethod
    def backward(ctx, grad):
        return grad[ctx.saved_tensors[0]], None, None


def by_scattermoe(x, chosen, gates, up, down):
    from scattermoe.parallel_experts import flatten_sort_count, parallel_linear

    routes = flatten_sort_count(chosen, num_experts=len(up))
    hidden = parallel_linear(x, up, chosen.shape[1], *routes, grouped_out=True).relu()
    return parallel_linear(hidden, down, 1, *routes, gates=gates, grouped_in=True)


def problem(tokens=TOKENS):
    config = loopfold.preset("moeut-244m")
    moe, width = config.stages[0].feed_forward, config.width

    def drawn(*shape, scale=1.0):
        return (scale * torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)).requires_grad_()

    chosen = torch.rand(tokens, moe.experts, device=DEVICE).topk(moe.active).indices
    up = drawn(moe.experts, width, moe.hidden, scale=width**-0.5)
    down = drawn(moe.experts, moe.hidden, width, scale=moe.hidden**-0.5)
    return drawn(tokens, width), chosen, drawn(tokens, moe.active), up, down


def experts(wait_for_turn, data):
    x, chosen, gates, up, down = inputs = problem()
    upstream, sides = torch.randn_like(x), {"ours": ours, "grouped_mm": by_grouped_mm}
    if find_spec("scattermoe"):
        sides["ScatterMoE"] = by_scattermoe

    def both_passes(forward):
        return lambda: torch.autograd.grad(forward(*inputs), (x, gates, up, down), upstream)

    runs, expected = {}, both_passes(ours)()
    for name, forward in sides.items():
        for mode, function in (("eager", forward), ("compiled", torch.compile(forward))):
            try:
                pairs = zip(both_passes(function)(), expected, strict=True)
                assert all((a - b).float().norm() < 0.05 * b.float().norm() for a, b in pairs)
                runs[name, mode] = both_passes(function)
            except Exception as error:  # a peer may not run on this GPU, or not compile
                print(f"{name}, {mode}, is left out: {error!r:.300}")
    torch.cuda.empty_cache()
    wait_for_turn()
    seconds = race(runs, rounds=9, repeats=10)
    print_profile("ours", runs["ours", "compiled"])

    def best(side):
        return min((took for (name, _), took in seconds.items() if name == side), default=None)

    flops, own = 3 * 2 * chosen.numel() * (up[0].numel() + down[0].numel()), best("ours")
    title = "MoEUT-244M's expert layer"
    rows = [at_least(title, flops / own / 1e12, 200, "{:.0f} TFLOP/s", f", {1000 * own:.2f} ms")]
    for peer, target in (("ScatterMoE", 1.3), ("grouped_mm", 1.5)):
        if took := best(peer):
            detail = f" as fast as its {1000 * took:.2f} ms"
            rows.append(at_least(f"{title} against {peer}", took / own, target, "{:.2f}×", detail))
        else:
            rows.append(Row(f"{title} against {peer}", "not installed, or it does not run here"))
    return rows
