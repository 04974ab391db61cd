"""What a model is and what it costs. Nothing here needs torch."""
