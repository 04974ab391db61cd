"""`loopfold eval --tasks`, through lm-evaluation-harness."""
