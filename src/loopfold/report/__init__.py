"""Shows models and results: as text, as charts, as a report page and in a notebook."""
