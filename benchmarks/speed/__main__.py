"""Times every feature. It updates benchmarks/results/speed.json, and prints the worst ratio first.

A ratio is the peer's cost over ours, so above 1 we are ahead. Both sides have two threads and the
allocator setting of the `loopfold` command. Each group of rows runs in a process of its own. Models
come from the Hugging Face hub, and all other inputs are made here. It needs 16 GB, and Linux.

Rows that a run does not measure, such as those of llama.cpp, keep their earlier figures and
hardware. On a shared machine ratios vary by 0.1 to 0.2. Decoding is bound by memory, and there its
times drift by a third.
"""

import os
import tempfile
import time
from pathlib import Path

import transformers

from benchmarks.measure import THREADS, in_new_process, set_up
from benchmarks.record import argument_parser, record
from benchmarks.speed.groups import GROUPS, measure
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.rows import table


def main():
    parser = argument_parser(__doc__, out="speed", only=GROUPS)
    parser.add_argument("--llama-cpp", type=Path, help="a checkout; see benchmarks/llama_cpp.py")
    arguments, began = parser.parse_args(), time.perf_counter()
    os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS"], str(THREADS))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    set_up()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), arguments.llama_cpp and arguments.llama_cpp.resolve())
        for name in arguments.only:
            rows += in_new_process(measure, name, inputs)
            figures = {row.name: row._asdict() | {"ratio": row.ratio} for row in rows}
            figures = dict(sorted(figures.items()))
            record("speed", figures, arguments, THREADS, transformers=transformers.__version__)
            (arguments.out / "table.md").write_text(table(rows), "utf-8")
    minutes = (time.perf_counter() - began) / 60
    print(f"\n{table(rows)}\nThat took {minutes:.0f} minutes. The table is in {arguments.out}.")


if __name__ == "__main__":
    main()
