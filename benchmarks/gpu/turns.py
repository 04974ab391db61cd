"""Runs benchmarks in processes of their own. They compile together, and are timed one by one."""

import logging
import multiprocessing
import os
import pkgutil
import time
import traceback

from benchmarks.gpu.timing import Row


class _Turn:
    """A benchmark calls it once it is ready, and gets the device to itself when that returns."""

    def __init__(self, pipe, started):
        self.pipe, self.started = pipe, started

    def __call__(self):
        print(f"Ready after {time.time() - self.started:.0f} s.", flush=True)
        self.pipe.send(None)
        self.pipe.recv()


def measured(names, data, logs, deadline):
    """Yields the rows of each `module:function`, or one row if it fails or passes the deadline."""
    context, running = multiprocessing.get_context("spawn"), {}
    for name in names:
        ours, theirs = context.Pipe()
        log, turn = logs / f"{name.partition(':')[2]}.log", _Turn(theirs, time.time())
        process = context.Process(target=_work, args=(name, turn, data, log))
        process.start()
        theirs.close()
        running[name] = process, ours, log
    try:
        early = {name: _answer(pipe, log, deadline) for name, (_, pipe, log) in running.items()}
        for name, (process, pipe, log) in running.items():
            if early[name] is None:
                pipe.send(None)
            yield from early[name] or _answer(pipe, log, deadline)
            process.kill()
            process.join()
    finally:
        for process, _, _ in running.values():
            process.kill()


def _answer(pipe, log, deadline):
    """Returns a benchmark's rows, or None if it says that it is ready."""
    try:
        if pipe.poll(max(0, deadline - time.monotonic())):
            return pipe.recv()
        return [Row(log.stem, f"FAILED: out of time; see {log}")]
    except EOFError:
        return [Row(log.stem, f"FAILED: it crashed; see {log}")]


def _work(name, turn, data, log):
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    logging.basicConfig(format="%(relativeCreated)6d ms  %(message)s")
    logging.getLogger("loopfold").setLevel(logging.INFO)
    try:
        rows = pkgutil.resolve_name(name)(turn, data)
    except Exception as error:
        traceback.print_exc()
        rows = [Row(log.stem, f"FAILED: {error!r:.100}; see {log}")]
    print(end="", flush=True)
    turn.pipe.send(rows)
