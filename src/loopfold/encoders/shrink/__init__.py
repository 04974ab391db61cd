"""Finds a faster layout for a trained encoder, and measures what it gained and lost."""
