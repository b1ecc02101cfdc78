"""Random numbers as pure functions of the seed, a purpose and a position.

Nothing that decides a step draws from a generator that carries state from an earlier one. That is
why step n is the same after a resume, with validation on or off, and with any number of workers.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, alike on every machine and Python version."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*parts: int | str) -> torch.Generator:
    """A CPU generator: CUDA's would draw other numbers from the same seed."""
    import torch  # late, since the config's checks use this file

    return torch.Generator().manual_seed(derive_seed(*parts))


def uniform(*parts: int | str) -> float:
    """One number in [0, 1)."""
    return (derive_seed(*parts) >> 10) / 2**53


@dataclass(frozen=True)
class Slot:
    """One place in the global batch of one optimizer step. Steps count from 1."""

    seed: int
    step: int
    index: int

    def generator(self, purpose: str) -> torch.Generator:
        return generator(self.seed, purpose, self.step, self.index)

    def uniform(self, purpose: str) -> float:
        return uniform(self.seed, purpose, self.step, self.index)
