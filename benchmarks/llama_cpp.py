"""Runs llama.cpp as a peer, with its own converter and its own timing.

It takes a checkout of llama.cpp, built for this machine in its folder `build`:

    cmake -B build -DGGML_NATIVE=ON && cmake --build build --target llama-batched-bench llama-simple

Its converter needs the package sentencepiece. On a Sapphire Rapids Xeon that build may stop at an
illegal instruction in Q8_0. Then turn GGML_NATIVE off and every AVX option on, to leave out AMX.
"""

import json
import re
import subprocess
import sys

from benchmarks.measure import THREADS


def converted(checkout, folder, path, kind):
    """Writes the model in `folder` as a GGUF file with weights of `kind`, and returns `path`."""
    script = checkout / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder, "--outfile", path, "--outtype", kind]
    subprocess.run(command, capture_output=True, check=True)
    return path


def continued(checkout, path, prompt, tokens):
    """Returns the greedy continuation of `prompt`."""
    command = [checkout / "build/bin/llama-simple", "-m", path, "-n", str(tokens), prompt]
    done = subprocess.run(command, capture_output=True, check=True, text=True)
    return done.stdout.removeprefix(prompt)


def decoding_seconds(checkout, path, rows, prompt, new):
    """Returns its own timing of a batch of prompts and their continuations, without loading."""
    room = rows * (prompt + new) + 256
    flags = f"-t {THREADS} -tb {THREADS} -c {room} -npp {prompt} -ntg {new} -npl {rows} -fa on"
    program = checkout / "build/bin/llama-batched-bench"
    command = [program, "-m", path, *flags.split(), "--output-format", "jsonl"]
    done = subprocess.run(command, capture_output=True, check=True, text=True)
    return json.loads(re.search(r"\{.*\}", done.stdout)[0])["t"]
