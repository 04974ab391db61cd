"""The models, each an input map, a trunk and a head, and the folders that store them."""
