"""Users' files as text, rows and cells."""
