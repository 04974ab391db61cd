"""Trains and scores reasoners, which learn from short problems to solve long ones."""
