"""How fast devices are. The figures are nominal, so a command builds the same model every time."""

import re
from typing import NamedTuple, Self


class Peak(NamedTuple):
    """A device's TFLOP/s in dense matrix products that are summed in float32."""

    bfloat16: float | None  # None if it has no such instructions
    float32: float


KNOWN_GPUS = {  # the first match counts
    "B200": Peak(2250, 75),
    "H100 PCIe": Peak(756, 51),
    "H100 NVL": Peak(835, 60),
    "H200 NVL": Peak(835, 60),
    "H100": Peak(989, 67),
    "H200": Peak(989, 67),
    "GH200": Peak(989, 67),
    "L40S": Peak(362, 92),
    "A100": Peak(312, 19.5),
    "RTX 5090": Peak(210, 105),
    "RTX 4090": Peak(165, 83),
    "A40": Peak(150, 37),
    "A10": Peak(125, 31),
    "L4": Peak(121, 30),
    "RTX 3090": Peak(71, 36),
    "A10G": Peak(70, 35),
    "V100": Peak(None, 14),
    "P100": Peak(None, 9.3),
    "T4": Peak(None, 8.1),
}
# A device that is not listed counts as a modest one, since too small a model still trains.
OTHER_GPU, OTHER_ACCELERATOR = Peak(25, 8), Peak(None, 2.6)
USUAL_SHARE_OF_PEAK = 0.2  # that the small models of a short budget reach
CPU_MACS_PER_THREAD_SECOND = 4e10


def known_gpu(name: str) -> Peak | None:
    """Returns the peak of the GPU that CUDA calls so, if it is listed."""
    found = (known for known in KNOWN_GPUS if re.search(rf"\b{known}\b", name, re.IGNORECASE))
    return KNOWN_GPUS.get(next(found, ""))


def peak_flops(name: str) -> float | None:
    """Returns a listed GPU's FLOP/s in bfloat16."""
    peak = known_gpu(name)
    return 1e12 * peak.bfloat16 if peak and peak.bfloat16 else None


class Speed(NamedTuple):
    macs_per_second: float  # of one process
    is_gpu: bool

    @classmethod
    def of(cls, device_type: str, threads: int, name: str = "", bfloat16: bool = True) -> Self:
        """`name` is a CUDA device's, and `bfloat16` says that it may multiply in that."""
        if device_type == "cpu":
            return cls(CPU_MACS_PER_THREAD_SECOND * threads, is_gpu=False)
        is_gpu = device_type == "cuda"
        peak = (known_gpu(name) or OTHER_GPU) if is_gpu else OTHER_ACCELERATOR
        teraflops = peak.bfloat16 if bfloat16 and peak.bfloat16 else peak.float32
        return cls(USUAL_SHARE_OF_PEAK * 1e12 * teraflops / 2, is_gpu)
