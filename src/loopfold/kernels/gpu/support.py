"""Whether the Triton kernels may run on a device. They are checked there before their first use."""

import functools
import logging
import os
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import _disable_current_modes

from loopfold.errors import first_line
from loopfold.kernels.gpu import launches
from loopfold.kernels.operators import constant_when_compiled
from loopfold.kernels.self_check import agree

log = logging.getLogger(__name__)

DTYPES = torch.float32, torch.float16, torch.bfloat16
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # then its kernels run on a CPU


@constant_when_compiled
def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the expert product runs on the Triton kernels."""
    fits = (device.type == "cuda" or IS_INTERPRETED) and dtype in DTYPES
    return fits and os.environ.get("LOOPFOLD_KERNEL") != "portable" and experts_work(device, dtype)


def fault_of(check: Callable[[], bool], device: torch.device) -> str | None:
    """Runs a self-check without autograd, autocast or dispatch modes. Returns why it failed."""
    try:
        with _disable_current_modes(), torch.no_grad(), torch.autocast(device.type, enabled=False):
            return None if check() else "it gave wrong results in a self-check"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing Triton, an old GPU or a compiler can raise anything
        return first_line(error)


@functools.cache
def experts_work(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the expert kernels pass their self-check. If not, it warns once."""
    if fault := fault_of(lambda: experts_agree(device, dtype), device):
        log.warning(
            "Using the slower portable expert path for %s on %s, not the Triton kernel: %s.",
            str(dtype).removeprefix("torch."),
            device,
            fault,
        )
    return fault is None


def experts_agree(device: torch.device, dtype: torch.dtype) -> bool:
    """Launches each kernel once, against its definition in float32 on the CPU."""
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random state alone

    def drawn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    rows, experts, active, width, hidden = 70, 3, 2, 144, 32
    x, scores, weights = drawn(rows, width), drawn(rows, experts), drawn(experts, width, hidden)
    chosen = launches.top_k(scores, active)
    plan = launches.plan(chosen, experts)
    up = launches.product(x, weights, plan)
    down = launches.sum_routes(launches.product(up, weights.mT, plan), rows)
    found = scores.gather(1, chosen), up, down, launches.weight_gradient(x, up, plan)

    x, scores, weights, up = (tensor.cpu().float() for tensor in (x, scores, weights, up))
    routes, inputs = chosen.cpu().flatten(), x.repeat_interleave(active, 0)
    expected = (
        scores.topk(active).values,
        torch.einsum("ri,rio->ro", inputs, weights[routes]),
        torch.einsum("ro,rio->ri", up, weights[routes]).view(rows, active, -1).sum(1),
        torch.zeros_like(weights).index_add(0, routes, inputs[:, :, None] * up[:, None]),
    )
    return agree(found, expected, 3e-2)
