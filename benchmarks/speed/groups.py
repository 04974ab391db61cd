"""Lists the groups of `make speed`. Each is a function that yields rows."""

import transformers

from benchmarks.measure import set_up
from benchmarks.speed import attention, commands, decoding, library, training

GROUPS = {
    group.__name__: group
    for group in (
        *(commands.start, commands.prepare, commands.train, commands.use, commands.table),
        *(library.pipeline, library.learner, library.onnx, library.encoders, library.steps),
        *(attention.attention, decoding.smollm, decoding.granite, decoding.layouts),
        *(training.experts, training.moeut, training.loop_memory, training.lora),
    )
}


def measure(name, inputs):
    """Returns a group's rows, and prints each as it is measured."""
    set_up(quiet=True)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = []
    for row in GROUPS[name](inputs):
        print(f"{row.ratio:7.2f}×  {row.feature}, {row.interface}, {row.size}", flush=True)
        rows.append(row)
    return rows
