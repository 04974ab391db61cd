"""Times the expert kernels' candidate block sizes, for `launches.TUNED`. `make gpu` leaves it out.

Run it as `python -m benchmarks.gpu.tiles`.
"""

import multiprocessing
import os
from itertools import product
from unittest import mock

import torch
from triton.testing import do_bench

from benchmarks.gpu.experts import TOKENS, problem
from benchmarks.gpu.timing import hardware
from benchmarks.record import argument_parser, record
from loopfold.kernels.gpu import launches
from loopfold.kernels.gpu.launches import Blocks

SIZES = {  # M, N, K, warps and stages, in all their combinations
    "product": [(128, 256), (128,), (32, 64, 128), (4, 8), (3, 4, 5)],
    "widening_product": [(64, 128, 256), (64, 128), (128,), (4, 8), (2, 3)],
    "weight_gradient": [(128, 256), (128,), (32, 64), (4, 8), (3, 5, 7, 9)],
}
MOST_SUMS_FOR_A_WARP = 4096  # more would not fit its registers
CANDIDATES = [
    (kernel, blocks)
    for kernel, sizes in SIZES.items()
    for blocks in map(Blocks._make, product(*sizes))
    if MOST_SUMS_FOR_A_WARP * blocks.num_warps >= blocks.M * blocks.N
]


def uses(tokens):
    """Returns the two launches that each kernel has in MoEUT-244M's expert layer."""
    x, chosen, _, up, down = (tensor.detach() for tensor in problem(tokens))
    plan = launches.plan(chosen, len(up))
    hidden = torch.randn(chosen.numel(), up.shape[2], device=x.device, dtype=x.dtype)
    return {
        "product": [(launches.product, x, weights, plan) for weights in (up, down.mT)],
        "widening_product": [
            (launches.product, hidden, weights, plan) for weights in (down, up.mT)
        ],
        "weight_gradient": [
            (launches.weight_gradient, *pair, plan) for pair in ((x, hidden), (hidden, x))
        ],
    }


def compiles(kernel, blocks):
    with mock.patch.dict(launches.TUNED, {kernel: blocks}):
        try:
            for launch, *arguments in uses(256)[kernel]:
                launch(*arguments)
        except Exception as error:  # such as for too little shared memory
            print(f"{kernel} {blocks}: {error!r:.100}")
            return False
    return True


def main():
    arguments = argument_parser(__doc__).parse_args()
    with multiprocessing.get_context("spawn").Pool(min(6, os.cpu_count())) as pool:
        usable = pool.starmap(compiles, CANDIDATES)  # fills Triton's cache on disk
    by_kernel, results = uses(TOKENS), []
    for (kernel, blocks), is_usable in zip(CANDIDATES, usable, strict=True):
        with mock.patch.dict(launches.TUNED, {kernel: blocks}):
            times = [
                do_bench(lambda use=use: use[0](*use[1:]), 5, 20, return_mode="median")
                for use in by_kernel[kernel] * is_usable
            ]
        results += [(kernel, sum(times), blocks, times)] * is_usable
    rows = {}
    for kernel, _, blocks, times in sorted(results):
        print(kernel, tuple(blocks), *(f"{took:.3f} ms" for took in times))
        rows[f"{kernel} {tuple(blocks)}"] = {"milliseconds": times}
    record("tiles", rows, arguments, torch.get_num_threads(), gpu=hardware())


if __name__ == "__main__":
    main()
