"""The device and precision to run on, and how much fits there."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from loopfold.config.sizing import Speed, peak_flops
from loopfold.errors import LoopfoldError, first_line, require
from loopfold.launch import launched_rank, on_this_host


@dataclass(frozen=True)
class Hardware:
    """Where and how a model runs."""

    device: torch.device
    dtype: torch.dtype  # of matrix products; weights are always float32
    shard: bool = False
    compile: bool | None = None  # None leaves it to the device and the budget

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        """Resolves --device and --precision, and refuses what this machine does not have."""
        if device == "auto":
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            device = accelerator.type if accelerator else "cpu"
        require(
            not device.startswith("cuda:") or on_this_host()[1] == 1,
            f"every process would take {device}; use --device cuda, and CUDA_VISIBLE_DEVICES",
        )
        require(
            device.partition(":")[0] != "cuda" or torch.cuda.is_available(),
            f"cannot use the device {device!r}: torch {torch.__version__} finds no CUDA GPU; try "
            "--device cpu",
        )
        if device == "cuda" and launched_rank() is not None:
            device = _own_gpu()
        try:
            chosen = torch.zeros(1, device=device).cpu().new_empty(0, device=device).device
        except Exception as error:  # torch raises a different kind for each missing backend
            raise LoopfoldError(
                f"cannot use the device {device!r}: {first_line(error)}; try --device cpu"
            ) from None
        if precision == "auto":
            # A CPU stays in float32, where the native kernel runs.
            precision = "bfloat16" if chosen.type == "cuda" and has_bfloat16(chosen) else "float32"
        elif precision == "bfloat16" and chosen.type == "cuda":
            require(has_bfloat16(chosen), f"{chosen} has no bfloat16; use --precision float32")
        return cls(chosen, getattr(torch, precision))

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    @property
    def peak_flops(self) -> float | None:
        """The device's peak FLOP/s in this precision, if that is known."""
        if self.device.type != "cuda" or self.dtype != torch.bfloat16:
            return None
        return peak_flops(torch.cuda.get_device_name(self.device))

    def speed(self, threads: int | None = None) -> Speed:
        """Returns the nominal speed from which default sizes are derived."""
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else ""
        threads = threads or torch.get_num_threads()
        return Speed.of(self.device.type, threads, name, self.dtype == torch.bfloat16)

    def seed(self, seed: int) -> None:
        """Seeds the CPU and this device. `torch.manual_seed` would seed unused devices too."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def peak_memory(self) -> int | None:
        """Returns the most bytes that this process has held, where that can be told."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        if sys.platform == "win32":
            return None
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    @property
    def memory(self) -> int | None:
        """The bytes that this process may use, where that can be told."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        limits = []
        with suppress(AttributeError, OSError, ValueError):
            limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
            limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))  # a container's
        return min(limits) // on_this_host()[1] if limits else None

    def micro_batch(self, context: int, fixed_bytes: int, bytes_per_token: int) -> int:
        """Returns a number of rows that keeps the device busy and fits in its memory."""
        rows = max(1, (4096 if self.device.type == "cpu" else 32_768) // context)
        if self.memory is None:
            return rows
        row = context * bytes_per_token
        require(
            fixed_bytes + row < self.memory,
            f"training needs about {fixed_bytes / 1e9:,.1f} GB for the weights and "
            f"{row / 1e9:,.1f} GB for one row, and {self.device} has {self.memory / 1e9:,.1f} GB; "
            "use a smaller layout, --width or --context, or --recompute, or --shard under torchrun",
        )
        return max(1, min(rows, (self.memory - fixed_bytes) // (2 * row)))


def _own_gpu() -> str:
    (index, processes), gpus = on_this_host(), torch.cuda.device_count()
    require(
        processes <= gpus,
        f"this host has {gpus} GPUs for {processes} processes; lower --nproc-per-node, or use "
        "--device cpu",
    )
    torch.cuda.set_device(index)
    return f"cuda:{index}"


def is_out_of_memory(error: Exception) -> bool:
    """Returns whether memory ran out, which on a CPU and on MPS is a plain `RuntimeError`."""
    signs = "DefaultCPUAllocator", "MPS backend out of memory", "Invalid buffer size"
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextmanager
def out_of_memory(device: torch.device, size: Callable[[], int]) -> Iterator[None]:
    """Turns running out of memory into advice. `size` returns the current micro-batch size."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        fewer = f"--micro-batch {size() // 2}, " if size() > 1 else ""
        raise LoopfoldError(
            f"{device} ran out of memory; repeat the command with {fewer}--recompute, or --shard "
            "under torchrun, or start a run with a smaller --width or --context. What was saved "
            "is kept"
        ) from None


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether a device has bfloat16 instructions. Emulation can be 100 times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
