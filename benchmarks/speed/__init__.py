"""`make speed`: every feature beside its fastest peer, or else beside the machine's limit."""
