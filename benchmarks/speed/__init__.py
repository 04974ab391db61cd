"""`make speed` times every feature beside its fastest peer, or else the machine's limit."""
