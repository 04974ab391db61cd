"""How fast devices are. The figures are nominal, so a command builds the same model every time."""

import re
from typing import NamedTuple, Self

# Peak TFLOP/s of dense bfloat16 products that are summed in float32. The first match counts.
KNOWN_GPUS = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "L40S": 362,
    "A100": 312,
    "RTX 5090": 210,
    "RTX 4090": 165,
    "A40": 150,
    "A10": 125,
    "L4": 121,
    "RTX 3090": 71,
}
USUAL_SHARE_OF_PEAK = 0.2  # that the small models of a short budget reach
CPU_MACS_PER_THREAD_SECOND = 4e10
ACCELERATOR_MACS_PER_SECOND = 1e13  # of one that is not listed, or that computes in float32


def peak_flops(name: str) -> float | None:
    """In bfloat16, of the GPU that CUDA calls so."""
    for known, teraflops in KNOWN_GPUS.items():
        if re.search(rf"\b{known}\b", name, re.IGNORECASE):
            return 1e12 * teraflops
    return None


class Speed(NamedTuple):
    macs_per_second: float  # of one process
    is_gpu: bool

    @classmethod
    def of(cls, device_type: str, threads: int, peak: float | None = None) -> Self:
        if device_type == "cpu":
            return cls(CPU_MACS_PER_THREAD_SECOND * threads, is_gpu=False)
        rate = USUAL_SHARE_OF_PEAK * peak / 2 if peak else ACCELERATOR_MACS_PER_SECOND
        return cls(rate, is_gpu=device_type == "cuda")
