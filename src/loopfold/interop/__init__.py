"""Reads the checkpoints of other projects as our models, and exports ours for their runtimes."""
