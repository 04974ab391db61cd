"""The parts, the block, the trunk and the cache. No module here keeps state between calls."""
