"""Skipping some of a sampler's passes through the model, at a small cost in fidelity."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from videodit.core.batch import Latents

Pass = Callable[[], Latents]


class NoCache:
    """Each of its methods may answer from memory, and not run the pass."""

    def __init__(self, sigmas: Sequence[float], experts: Sequence[str]) -> None:
        """`experts` has the one that serves each step."""
        self._sigmas, self._experts, self._steps = sigmas, experts, len(experts)

    def guided(self, number: int, latents: Latents, run: Pass) -> Latents:
        return run()

    def negative(self, number: int, positive: Latents, run: Pass) -> Latents:
        return run()

    def _is_switch(self, number: int) -> bool:
        return number == 0 or self._experts[number] != self._experts[number - 1]


class CFGCache(NoCache):
    """After FasterCache: the negative pass differs from the positive one by
    nearly the same from step to step. From a third of the way to nine tenths, it runs at every
    fifth step. With two experts, the high-noise one always runs it.
    """

    _BOOST = 1.2
    _difference: Latents

    def negative(self, number: int, positive: Latents, run: Pass) -> Latents:
        steps, has_two = self._steps, len(set(self._experts)) > 1
        is_due = not steps // 3 <= number < int(0.9 * steps) or (number - steps // 3) % 5 == 0
        if (
            is_due
            or self._is_switch(number)
            or (has_two and self._experts[number] == self._experts[0])
        ):
            found = run()
            self._difference = {m: found[m] - v for m, v in positive.items()}
            return found
        late = has_two or number >= steps // 2
        return {m: v + self._aged(self._difference[m], late) for m, v in positive.items()}

    def _aged(self, difference: Tensor, late: bool) -> Tensor:
        """The difference grows in the picture's low frequencies early on, and later in the high."""
        if difference.ndim < 5:
            return difference
        height, width = difference.shape[-2:]
        spectrum = torch.fft.rfft2(difference)
        rows, columns = (torch.arange(n, device=spectrum.device) for n in spectrum.shape[-2:])
        is_low = (rows.minimum(height - rows) < height // 4)[:, None] & (
            columns < len(columns) // 4
        )
        return torch.fft.irfft2(
            spectrum.where(is_low == late, spectrum * self._BOOST), (height, width)
        )


class SenCache(NoCache):
    """arXiv 2602.24208, with unit sensitivities: the last velocity serves again while the
    latents and sigma have moved little since. Never in the first 30% of the steps or the last 10%.
    """

    _TOLERANCE, _MOST_IN_A_ROW = 0.1, 3
    _last: tuple[int, Latents, Latents]
    _drift: float

    def guided(self, number: int, latents: Latents, run: Pass) -> Latents:
        if 0.3 * self._steps <= number < 0.9 * self._steps and not self._is_switch(number):
            then, seen, velocity = self._last
            moved = max(float((x - seen[m]).square().mean().sqrt()) for m, x in latents.items())
            self._drift += moved + self._sigmas[then] - self._sigmas[number]
            if self._drift <= self._TOLERANCE and number - then <= self._MOST_IN_A_ROW:
                return velocity
        self._last, self._drift = (number, latents, velocity := run()), 0.0
        return velocity


CACHES = {"none": NoCache, "cfg": CFGCache, "sen": SenCache}
