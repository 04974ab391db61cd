"""`make gpu` runs these tests and benchmarks, in the order that `__main__` gives."""
