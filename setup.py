"""Builds the native kernel: one source, one shared library for each instruction set.

Separate libraries keep wide instructions out of any code that an older CPU runs. Each is
optional, so that the package installs without a compiler.
"""

import copy
import platform
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("src/loopfold/kernels/cpu/csrc")
AVX2, AVX512 = ["-mavx2", "-mfma"], ["-mavx512f", "-mavx512bw", "-mfma"]
GCC_FLAGS = {
    "plain": [],
    "avx2": AVX2,
    "avx2vnni": [*AVX2, "-mavxvnni"],
    "avx512": AVX512,
    "avx512vnni": [*AVX512, "-mavx512vnni"],
}
MSVC_FLAGS = {
    "plain": [],
    "avx2": ["/arch:AVX2"],
    "avx2vnni": ["/arch:AVX2", "/D__AVXVNNI__"],
    "avx512": ["/arch:AVX512"],
    "avx512vnni": ["/arch:AVX512", "/D__AVX512VNNI__"],
}


class BuildKernel(build_ext):
    def initialize_options(self):
        super().initialize_options()
        self.parallel = True

    def build_extension(self, ext):
        instructions = ext.name.rpartition("_")[2]
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = ["/O2", "/std:c++17", *MSVC_FLAGS[instructions]]
        else:
            # On Linux torch has loaded libgomp already, so the kernel shares its threads.
            # Elsewhere a second OpenMP runtime would clash with torch's.
            threads = ["-fopenmp" if sys.platform == "linux" else "-pthread"]
            ext.extra_compile_args = ["-O3", "-g0", "-std=c++17", *threads]
            ext.extra_compile_args += GCC_FLAGS[instructions]
            ext.extra_link_args = threads
        own = copy.copy(self)  # The libraries are built at once, so their object files stay apart.
        own.build_temp = str(Path(self.build_temp, instructions))
        build_ext.build_extension(own, ext)

    def get_export_symbols(self, ext):
        return []  # loaded by ctypes, so there is no PyInit function


is_x86 = platform.machine().lower() in ("x86_64", "amd64")
setup(
    cmdclass={"build_ext": BuildKernel},
    ext_modules=[
        Extension(
            f"loopfold.kernels.cpu._native_{instructions}",
            sources=[(SOURCES / "kernel.cpp").as_posix()],
            depends=[header.as_posix() for header in SOURCES.glob("*.h")],
            language="c++",
            optional=True,
        )
        for instructions in (GCC_FLAGS if is_x86 else ["plain"])
    ],
)
