"""Reads and writes the rows of tables and labelled files."""
