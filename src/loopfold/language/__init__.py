"""Trains language models, generates with them, and scores them on text and zero-shot tasks."""
