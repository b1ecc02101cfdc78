"""Short SHA-256 digests, for cache keys and fingerprints."""

import hashlib
from typing import BinaryIO

_LENGTH = 24


def digest_of(*parts: object) -> str:
    """Hash values whose `repr` is stable: numbers, strings, bytes, and lists or tuples of them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_LENGTH]


def digest_of_file(file: BinaryIO) -> str:
    state = hashlib.sha256()
    while piece := file.read(2**20):
        state.update(piece)
    return state.hexdigest()[:_LENGTH]
