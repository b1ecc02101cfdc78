"""Step caches, which skip some of the sampler's forward passes at a small cost in fidelity."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from videodit.core.batch import Latents

Pass = Callable[[], Latents]


class NoCache:
    """The base class of step caches. It runs every pass, where a subclass may reuse a result."""

    def __init__(
        self, sigmas: Sequence[float], experts: Sequence[str], dense_steps: Collection[int]
    ) -> None:
        """`experts` names the expert of each step. `dense_steps` have unrounded activations."""
        self._dense_steps = dense_steps
        self._sigmas, self._experts, self._steps = sigmas, experts, len(experts)

    def guided(self, number: int, latents: Latents, run: Pass) -> Latents:
        """Return the guided velocity of step `number`, which `run` computes."""
        return run()

    def negative(self, number: int, positive: Latents, run: Pass) -> Latents:
        """Return the negative pass's velocity of step `number`, which `run` computes."""
        return run()

    def _must_run(self, number: int) -> bool:
        """Return whether a step is an expert's first or is dense, and so can reuse nothing."""
        is_switch = number == 0 or self._experts[number] != self._experts[number - 1]
        return is_switch or number in self._dense_steps


class CFGCache(NoCache):
    """FasterCache's cache for guidance, which reuses the negative pass's offset from the positive.

    That offset changes little from step to step. From a third of the way to nine tenths, the
    negative pass runs at every fifth step. With two experts, the high-noise one always runs it.
    """

    _BOOST = 1.2
    _difference: Latents

    def negative(self, number: int, positive: Latents, run: Pass) -> Latents:
        steps, has_two = self._steps, len(set(self._experts)) > 1
        is_due = not steps // 3 <= number < int(0.9 * steps) or (number - steps // 3) % 5 == 0
        if (
            is_due
            or self._must_run(number)
            or (has_two and self._experts[number] == self._experts[0])
        ):
            found = run()
            self._difference = {m: found[m] - v for m, v in positive.items()}
            return found
        late = has_two or number >= steps // 2
        return {m: v + self._aged(self._difference[m], late) for m, v in positive.items()}

    def _aged(self, difference: Tensor, late: bool) -> Tensor:
        """Boost a reused difference as it would grow: low frequencies early on, high ones later."""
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
    """A cache that reuses the last velocity while the latents and sigma have moved little.

    This is arXiv 2602.24208 with unit sensitivities. It skips nothing in the first 30% of the steps
    or the last 10%.
    """

    _TOLERANCE, _MOST_IN_A_ROW = 0.1, 3
    _last: tuple[int, Latents, Latents]
    _drift: float

    def guided(self, number: int, latents: Latents, run: Pass) -> Latents:
        if 0.3 * self._steps <= number < 0.9 * self._steps and not self._must_run(number):
            then, seen, velocity = self._last
            moved = max(float((x - seen[m]).square().mean().sqrt()) for m, x in latents.items())
            self._drift += moved + self._sigmas[then] - self._sigmas[number]
            if self._drift <= self._TOLERANCE and number - then <= self._MOST_IN_A_ROW:
                return velocity
        self._last, self._drift = (number, latents, velocity := run()), 0.0
        return velocity


CACHES = {"none": NoCache, "cfg": CFGCache, "sen": SenCache}
