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
    """Hash the parts into a 63-bit seed, the same on every machine and Python version."""
    digest = hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*parts: int | str) -> torch.Generator:
    """Return a CPU generator seeded by the parts. CUDA's would draw other numbers."""
    import torch  # late, since the config's checks use this file

    return torch.Generator().manual_seed(derive_seed(*parts))


def uniform(*parts: int | str) -> float:
    """Return a number in [0, 1) that depends only on the parts."""
    return (derive_seed(*parts) >> 10) / 2**53


@dataclass(frozen=True)
class Slot:
    """One sample's place in the global batch of one optimizer step, and its source of randomness.

    Steps count from 1. A slot draws the same numbers on any number of ranks, and after a resume.
    """

    seed: int
    step: int
    index: int

    def generator(self, purpose: str) -> torch.Generator:
        """Return a CPU generator of this slot's own. Each purpose has other numbers."""
        return generator(self.seed, purpose, self.step, self.index)

    def uniform(self, purpose: str) -> float:
        """Return a number in [0, 1), which is always the same for this slot and purpose."""
        return uniform(self.seed, purpose, self.step, self.index)
