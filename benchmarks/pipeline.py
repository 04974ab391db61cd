"""What `pipeline` adds to ONNX Runtime's own call on one short text."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import loopfold
from benchmarks.measure import THREADS

TEXT, CALLS = "A warm and funny film, and far better than its trailer.", 2000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a result of shrink --int8")
    folder = parser.parse_args().folder
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / "model.int8.onnx", options)
    ids = np.array([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    feed = {one.name: feed[one.name] for one in session.get_inputs()}
    pipeline = loopfold.pipeline(folder, int8=True, threads=THREADS)
    runs = {"ONNX Runtime": lambda: session.run(None, feed), "pipeline": lambda: pipeline(TEXT)}
    times = {name: [] for name in runs}
    for _ in range(CALLS):
        for name, run in runs.items():
            began = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - began)
    for name, seconds in times.items():
        print(f"{name}: {1000 * statistics.median(seconds):.2f} ms")


if __name__ == "__main__":
    main()
