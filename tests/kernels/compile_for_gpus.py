"""Compiles every launch that the GPU path makes, without a GPU. `test_triton.py` runs it."""

import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from loopfold.kernels.gpu import experts as gpu
from loopfold.kernels.gpu import launches

TYPES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int64: "i64",
}
SHARED_BYTES = {75: 64 << 10, 80: 99 << 10, 89: 99 << 10, 90: 227 << 10}


def compile_instead(function, *arguments, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    values = dict(zip(function.arg_names, arguments, strict=False)) | named
    fixed = {
        p.name: values[p.name] for p in function.params if p.is_constexpr or values[p.name] is None
    }
    signature = {
        name: "constexpr" if name in fixed else type_of(values[name]) for name in function.arg_names
    }
    aligned = {  # as a real launch declares them, which lets loads be wide and pipelined
        (number,): [["tt.divisibility", 16]]
        for number, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    source = ASTSource(function, signature, fixed, aligned)
    built = triton.compile(source, GPUTarget("cuda", ARCHITECTURE, 32), options)
    assert built.asm["cubin"] and built.metadata.shared <= SHARED_BYTES[ARCHITECTURE]
    print(function.__name__, "mma" in built.asm["ptx"], spilled_bytes(built.asm["cubin"]))
    if function.__name__ == "top_k":
        values["chosen"].zero_()  # the self-check goes on to index with it


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def type_of(value):
    if torch.is_tensor(value):
        return f"*{TYPES[value.dtype]}"
    return "fp32" if isinstance(value, float) else "i32"


if __name__ == "__main__":
    ARCHITECTURE, dtype, cpu = int(sys.argv[1]), getattr(torch, sys.argv[2]), torch.device("cpu")
    with (
        torch.no_grad(),
        mock.patch.object(triton.JITFunction, "run", compile_instead),
        mock.patch.object(launches, "has_large_shared_memory", lambda _: ARCHITECTURE == 90),
    ):
        gpu.experts_agree(cpu, dtype)
