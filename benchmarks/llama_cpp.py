"""llama.cpp as a peer: a model through its own converter, and its own timing of that.

It takes a checkout of llama.cpp, built for this machine in its folder `build`:

    cmake -B build -DGGML_NATIVE=ON && cmake --build build --target llama-bench llama-simple

Its converter needs the package sentencepiece. On the Xeon of the published figures, that build
stops at an illegal instruction in Q8_0. So they are from one with GGML_NATIVE off, and with every
AVX2 and AVX-512 option on (VNNI, VBMI and BF16), which leaves out AMX.
"""

import json
import subprocess
import sys

from benchmarks.measure import THREADS


def converted(checkout, folder, path, kind):
    script = checkout / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder, "--outfile", path, "--outtype", kind]
    subprocess.run(command, capture_output=True, check=True)
    return path


def continued(checkout, path, prompt, tokens):
    """Greedily."""
    command = [checkout / "build/bin/llama-simple", "-m", path, "-n", str(tokens), prompt]
    done = subprocess.run(command, capture_output=True, check=True, text=True)
    return done.stdout.removeprefix(prompt)


def timer(checkout, path, tokens):
    """A function that gives the seconds of a prompt and its continuation, loading left out."""
    flags = f"-t {THREADS} -p 0 -n 0 -pg {tokens},{tokens} -fa 1 -r 1 -o json".split()
    command = [checkout / "build/bin/llama-bench", "-m", path, *flags]

    def seconds():
        done = subprocess.run(command, capture_output=True, check=True)
        return json.loads(done.stdout)[0]["avg_ns"] / 1e9

    return seconds
