"""Encoders: pretraining, fine-tuning, serving and shrinking."""
