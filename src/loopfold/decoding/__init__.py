"""Decoding and scoring, for any causal model."""
