"""The scripts behind the published figures. Run them as modules: python -m benchmarks.experts"""
