"""One script for each published figure. Run them as modules: python -m benchmarks.experts"""
