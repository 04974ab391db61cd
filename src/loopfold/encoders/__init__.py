"""Encoders: pretraining, fine-tuning, inference and shrinking."""
