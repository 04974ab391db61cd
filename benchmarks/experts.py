"""Feed-forward experts against a dense MLP of equal MACs: forward and backward, 4,096 tokens.

Routes come from a fresh router, and their sorting is included. Times are medians of 11 rounds. The
ratio to the MLP on our own kernel is the true cost of routing, and a better guide to other machines
than the ratio to torch's MLP.
"""

from unittest import mock

import torch
import torch.nn.functional as F

import loopfold
from benchmarks.measure import race, set_up
from loopfold.kernels.cpu import native
from loopfold.kernels.dense import NativeProduct
from loopfold.kernels.experts import expert_product
from loopfold.nn.experts import Router
from loopfold.nn.sequence import SequenceInfo

TOKENS = 4096


def contestants(name):
    config = loopfold.preset(name)
    width, moe = config.width, config.stages[0].feed_forward

    def weight(*shape):
        return (torch.randn(shape) / width**0.5).requires_grad_()

    x, upstream = torch.randn(TOKENS, width, requires_grad=True), torch.randn(TOKENS, width)
    frame = SequenceInfo(torch.tensor([0]), torch.tensor([TOKENS]), TOKENS)
    routes = Router(width, 1, moe, scale=1)(x[None], frame)
    chosen, gates = routes.chosen, routes.gates.detach().requires_grad_()
    up, down = weight(moe.experts, width, moe.hidden), weight(moe.experts, moe.hidden, width)
    first, second = weight(moe.active * moe.hidden, width), weight(width, moe.active * moe.hidden)

    def experts():  # sorting the routes is part of the call
        y = expert_product(x, chosen, gates, up, down, TOKENS)
        torch.autograd.grad(y, (x, gates, up, down), upstream)

    def portable_experts():
        with mock.patch.object(native, "kernel", lambda: None):
            experts()

    def mlp(layer):
        y = layer(layer(x, first).relu_(), second)
        torch.autograd.grad(y, (x, first, second), upstream)

    return {
        "experts": experts,
        "portable experts": portable_experts,
        "torch's MLP": lambda: mlp(F.linear),
        "our MLP": lambda: mlp(NativeProduct.apply),
    }


def main():
    set_up()
    for name in ("moeut-44m", "moeut-244m"):
        seconds = race(contestants(name), rounds=11)
        print(name, ", ".join(f"{who} {1000 * took:.0f} ms" for who, took in seconds.items()))
        for peer in ("torch's MLP", "our MLP"):
            print(f"  experts / {peer}: {seconds['experts'] / seconds[peer]:.2f}")


if __name__ == "__main__":
    main()
