"""Scores language models on zero-shot tasks, through lm-evaluation-harness."""
