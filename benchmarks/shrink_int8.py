"""ONNX Runtime on an original classifier and on its shrunk form, each in float32 and in int8.

int8 is ONNX Runtime's dynamic quantisation, by channel. The Zen 5 of the published figures has
instructions for it. Their shrunk model is from `shrink --speedup 4 --minutes 6` on SST-2.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import onnxruntime
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

import loopfold
from benchmarks.imported import SENTIMENT
from benchmarks.measure import THREADS, set_up
from loopfold.data.files.rows import RowFile
from loopfold.encoders.pair_tokenizer import PairTokenizer
from loopfold.encoders.shrink.peer import transformers_peer
from loopfold.encoders.shrink.runtime import run_of
from loopfold.encoders.shrink.timing import Stopwatch
from loopfold.encoders.tasks.examples import labelled_task, pieces_of
from loopfold.encoders.tasks.roles import ColumnOverrides, find_columns
from loopfold.encoders.tasks.running import batches

CPU = torch.device("cpu")


def session_run(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    # Its idle threads would take the cores from the other runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)

    def run(ids, mask, types):
        mask = torch.ones_like(ids) if mask is None else mask.long()
        feed = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
        return torch.from_numpy(session.run(None, feed)[0]), 0

    return run


def runs_of(name, model, folder):
    graph = Path(loopfold.export(model, out=folder / name)["out"])
    small = graph.with_name("int8.onnx")
    # Without VNNI, sums of full-range int8 products saturate.
    quantize_dynamic(graph, small, weight_type=QuantType.QInt8, per_channel=True, reduce_range=True)
    return {
        f"{name}, loopfold": run_of(loopfold.load(model)),
        f"{name}, ONNX Runtime": session_run(graph),
        f"{name}, ONNX Runtime in int8": session_run(small),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shrunk", type=Path, help="the result of shrink on DistilBERT for SST-2")
    parser.add_argument("file", type=Path, help="labelled texts")
    arguments = parser.parse_args()
    set_up()
    logging.disable(logging.WARNING)
    original = loopfold.load(SENTIMENT)
    head, file = original.settings.head, RowFile(arguments.file)
    columns = find_columns(file, ColumnOverrides(), head, labelled=True)
    task = labelled_task(columns, head, PairTokenizer(original.tokenizer_json, SENTIMENT, 512))
    examples = task.examples(list(file))
    calls = list(batches(pieces_of(examples), CPU, training=False))
    gold = torch.tensor([task.gold(example.row) for example in examples])
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        runs = runs_of("original", SENTIMENT, Path(folder))
        runs |= runs_of("shrunk", arguments.shrunk, Path(folder))
        peer = transformers_peer(Path(SENTIMENT), original.config, CPU)
        seconds = Stopwatch(examples, CPU).race(runs | {"transformers": peer.run}, 45)
        for name, run in runs.items():
            hits = [run(*inputs)[0].argmax(1) == gold[indices] for indices, inputs in calls]
            accuracy = torch.cat(hits).float().mean()
            print(
                f"{name}: {seconds['transformers'] / seconds[name]:.2f}×, {accuracy:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
