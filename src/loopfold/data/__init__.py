"""Reads users' tables and text, and writes rows and token stores."""
