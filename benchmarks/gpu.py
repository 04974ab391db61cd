"""On a GPU in bfloat16: the expert kernel against two peers, and MoEUT's steps against dense."""

import argparse

import torch
import torch.nn.functional as F

import loopfold
from benchmarks.measure import race
from loopfold.kernels.expert_operator import path_name
from loopfold.kernels.experts import expert_product

SIZES = "44m", "244m"


def timed(work, device):
    def run():
        work()
        torch.get_device_module(device).synchronize()

    return run


def by_grouped_mm(x, chosen, gates, up, down):
    experts, order = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(up), device=x.device), right=True).int()
    tokens = order // chosen.shape[1]
    hidden = F.grouped_mm(x[tokens], up, offs=ends).relu() * gates.flatten()[order, None]
    return torch.zeros_like(x).index_add(0, tokens, F.grouped_mm(hidden, down, offs=ends))


def kernel(size, arguments):
    config, device = loopfold.preset(f"moeut-{size}"), arguments.device
    moe, tokens = config.stages[0].feed_forward, arguments.rows * arguments.context
    width = -(-config.width // 8) * 8  # grouped_mm takes no other

    def drawn(*shape):
        values = torch.randn(shape, device=device, dtype=torch.bfloat16) / shape[-2] ** 0.5
        return values.requires_grad_()

    x, gates = drawn(tokens, width), drawn(tokens, moe.active)
    chosen = torch.rand(tokens, moe.experts, device=device).topk(moe.active).indices
    experts = drawn(moe.experts, width, moe.hidden), drawn(moe.experts, moe.hidden, width)
    up, down = drawn(width, moe.active * moe.hidden), drawn(moe.active * moe.hidden, width)
    forwards = {
        "a dense MLP of equal MACs": (lambda: (x @ up).relu() @ down, (x, up, down)),
        "grouped_mm": (lambda: by_grouped_mm(x, chosen, gates, *experts), (x, gates, *experts)),
        "ours": (lambda: expert_product(x, chosen, gates, *experts, tokens), (x, gates, *experts)),
    }
    runs = {
        name: timed(lambda f=forward, of=inputs: torch.autograd.grad(f(), of, x.detach()), device)
        for name, (forward, inputs) in forwards.items()
    }
    report(f"experts of {size}, forward and backward", race(runs, arguments.rounds))


def step_of(name, arguments):
    device = arguments.device
    with device:
        model = loopfold.LanguageModel(loopfold.preset(name))
        ids = torch.randint(model.config.vocab_size, (arguments.rows, arguments.context + 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=2.5e-4, fused=True)
    for block in model.trunk.stages[0].blocks if arguments.compile else ():
        block.compile()

    def step():
        with torch.autocast(device.type, torch.bfloat16):
            logits, aux_loss = model(ids[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()) + aux_loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return timed(step, device)


def steps(size, arguments):
    runs = {name: step_of(name, arguments) for name in (f"dense-{size}", f"moeut-{size}")}
    report("a training step", race(runs, arguments.rounds))


def report(title, seconds):
    print(f"{title}:")
    for name, took in seconds.items():
        print(f"  {name}: {1000 * took:.2f} ms, {took / next(iter(seconds.values())):.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cuda", 0))
    parser.add_argument("--sizes", nargs="+", default=SIZES)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --device cpu with few --rows only shows that this runs")
    path = path_name(arguments.device, torch.bfloat16)
    print(f"torch {torch.__version__} on {arguments.device}; experts: {path}")
    for size in arguments.sizes:
        kernel(size, arguments)
        steps(size, arguments)


if __name__ == "__main__":
    main()
