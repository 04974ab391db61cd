"""The measurements behind docs/results.md.

`speed` times the CPU path, `quality` scores models, and `gpu` tests and times the GPU path. Run one
as a module, such as `python -m benchmarks.quality.reasoning`. It writes its figures to `results`,
and `publish` makes the manual's tables from those.
"""
