"""Ways to keep the host from stalling a GPU: non-blocking copies, and CUDA graphs."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device) -> Tensor:
    """Copies values to a device through pinned memory, so as not to wait for a GPU's work."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Graph:
    """Records what `function` launches, without running it. Each call then replays that.

    `function` reads `inputs`, and must have run before, so that all its kernels are loaded.
    Graphs that share a `pool` share their memory, and may not run at the same time.
    """

    def __init__(
        self, function: Callable[[], Tensor], inputs: Sequence[Tensor], pool: Any = None
    ) -> None:
        self.inputs, self.device, self.graph = inputs, inputs[0].device, torch.cuda.CUDAGraph()
        with side_stream(self.device), _own_workspaces():
            self.graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                with waits_forbidden():
                    self.output = function()
            finally:
                self.graph.capture_end()

    def __call__(self, values: Sequence[Tensor]) -> Tensor:
        for static, value in zip(self.inputs, values, strict=True):
            static.copy_(value, non_blocking=True)
        with torch.cuda.device(self.device):
            self.graph.replay()
        return self.output.clone()

    def pool(self) -> Any:
        return self.graph.pool()


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Makes cuBLAS take its scratch memory from the graph's pool, where nothing else frees it."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


_stream = functools.cache(torch.cuda.Stream)  # one for each device, as a pool serves one stream


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """Switches to another CUDA stream, since the default one cannot be captured in a graph."""
    main, side = torch.cuda.current_stream(device), _stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@contextmanager
def waits_forbidden() -> Iterator[None]:
    """Makes a synchronisation with the device raise an error, before it can corrupt a capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
