"""Times every feature, and writes speed.json and table.md with the worst ratio first.

A ratio is the peer's cost over ours, so above 1 we are ahead. Both sides have two threads and the
allocator setting of the `loopfold` command. Each group of rows runs in a process of its own. Models
come from the Hugging Face hub, and all other inputs are made here. It needs 16 GB, and Linux.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.measure import THREADS, in_new_process, set_up
from benchmarks.speed.groups import GROUPS, measure
from benchmarks.speed.inputs import Inputs
from benchmarks.speed.rows import table


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--llama-cpp", type=Path, help="see benchmarks/llama_cpp.py")
    parser.add_argument("--out", type=Path, default=Path("runs/speed"))
    arguments, began = parser.parse_args(), time.perf_counter()
    os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS"], str(THREADS))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    set_up()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(Path(folder), arguments.llama_cpp and arguments.llama_cpp.resolve())
        for name in arguments.only:
            rows = sorted(rows + in_new_process(measure, name, inputs), key=lambda row: row.ratio)
            record = {
                "torch": torch.__version__,
                "transformers": transformers.__version__,
                "processor": torch.cpu.get_capabilities().get("cpu_name"),
                "seconds": time.perf_counter() - began,
                "rows": [row._asdict() | {"ratio": row.ratio} for row in rows],
            }
            (arguments.out / "speed.json").write_text(json.dumps(record, indent=1))
            (arguments.out / "table.md").write_text(table(rows), "utf-8")
    print(f"\n{table(rows)}\nThat took {record['seconds'] / 60:.0f} minutes. See {arguments.out}.")


if __name__ == "__main__":
    main()
