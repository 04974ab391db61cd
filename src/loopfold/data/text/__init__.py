"""Turns documents and chats into a token store, and that into training batches."""
