"""Means over a few seeds, and whether two of them differ by more than the seeds do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

_STUDENT = (12.706, 4.303, 3.182, 2.776)  # its 97.5th percentile, from one degree of freedom up


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float | None
    """Half of the 95% interval. None for a single seed."""
    within_noise: bool

    @classmethod
    def paired(cls, higher: Sequence[float], lower: Sequence[float]) -> "Difference":
        """The two have the same seeds, in the same order."""
        each = [a - b for a, b in zip(higher, lower, strict=True)]
        if len(each) < 2:
            return cls(fmean(each), None, True)
        margin = student_percentile(len(each) - 1) * stdev(each) / math.sqrt(len(each))
        return cls(fmean(each), margin, abs(fmean(each)) <= margin)


def student_percentile(freedom: int) -> float:
    """Past the table, by Cornish and Fisher's series, which is then right to 0.2%."""
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96
    third = (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + terms[0] / freedom + terms[1] / freedom**2 + third / freedom**3
