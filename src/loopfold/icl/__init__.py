"""Trains and scores in-context learners of function classes, as in the looped paper."""
