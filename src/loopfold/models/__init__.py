"""Models are thin: an input map, the trunk and a head."""
