"""Randomness that is computed from a seed and a step, so that a run stores no random state."""

import hashlib


def mix(*numbers: int) -> int:
    """Hashes the numbers into a 63-bit seed, which is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1


def permute(index: int, size: int, key: int) -> int:
    """Returns one entry of the random permutation of `range(size)` that `key` chooses.

    A Feistel network computes the entry, so the whole permutation is never held in memory.
    """
    bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            left, right = right, left ^ mix(key, turn, right) % (1 << bits)
        index = left << bits | right
        if index < size:
            return index
