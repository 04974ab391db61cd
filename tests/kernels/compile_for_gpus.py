"""Compiles every launch that the GPU path makes, without a GPU. `test_triton.py` runs it."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from loopfold.kernels import gpu, self_check, triton_kernels

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int64: "i64"}
SHARED_BYTES = 99 << 10  # the least of the GPUs from sm_80 on


class Compiling:
    def __init__(self, function, architecture):
        self.function, self.target = function, GPUTarget("cuda", architecture, 32)

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_stages, **named):
        values = dict(zip(self.function.arg_names, arguments, strict=False)) | named
        fixed = {p.name for p in self.function.params if p.is_constexpr or values[p.name] is None}
        signature = {
            name: "constexpr" if name in fixed else self.type_of(values[name])
            for name in self.function.arg_names
        }
        source = ASTSource(self.function, signature, {name: values[name] for name in fixed})
        built = triton.compile(source, self.target, {"num_stages": num_stages})
        assert built.asm["cubin"] and built.metadata.shared <= SHARED_BYTES
        print(self.function.__name__, "mma" in built.asm["ptx"])

    def type_of(self, value):
        return f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else "i32"


if __name__ == "__main__":
    architecture, dtype, path = int(sys.argv[1]), getattr(torch, sys.argv[2]), gpu.GPUKernel()
    path.kernels = SimpleNamespace(
        product=Compiling(triton_kernels.product, architecture),
        weight_gradient=Compiling(triton_kernels.weight_gradient, architecture),
    )
    for layers in map(int, sys.argv[3:]):
        self_check._results(path, layers, layers == 2, torch.device("cpu"), dtype)
