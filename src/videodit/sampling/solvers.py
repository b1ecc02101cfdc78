"""Solvers, which step the latents from one sigma to the next. Each modality has its own."""

import math
from collections.abc import Sequence

from torch import Tensor


class Euler:
    """The first-order solver, and the base class of the others."""

    renoises = False
    """Whether each step ends on the data, which the sampler then noises to the next sigma."""

    def __init__(self, sigmas: Sequence[float]) -> None:
        self._sigmas = sigmas

    def step(self, number: int, x: Tensor, velocity: Tensor) -> Tensor:
        """Return the latents after step `number`, from those before it and their velocity."""
        return x + (self._sigmas[number + 1] - self._sigmas[number]) * velocity


class Renoise(Euler):
    """The few-step sampler of a distilled model."""

    renoises = True

    def step(self, number: int, x: Tensor, velocity: Tensor) -> Tensor:
        return x - self._sigmas[number] * velocity


class UniPC(Euler):
    """UniPC as Wan uses it: second order, on the predicted data, with B(h) = e^h - 1.

    Each velocity first corrects the step that led to it, so there is still one pass for each step.
    """

    def __init__(self, sigmas: Sequence[float]) -> None:
        # A sigma of 1 has no log-SNR, and two equal sigmas have no slope between them.
        super().__init__([min(sigma, 1 - 1e-6 * (n + 1)) for n, sigma in enumerate(sigmas)])
        self._data: list[Tensor] = []
        """What the last two steps predicted, the newer one last."""
        self._start: Tensor | None = None

    def step(self, number: int, x: Tensor, velocity: Tensor) -> Tensor:
        data = x - self._sigmas[number] * velocity
        if self._start is not None:
            x = self._advance(number - 1, self._start, data)
        self._start, self._data = x, [*self._data[-1:], data]
        return self._advance(number, x, None) if self._sigmas[number + 1] else data

    def _advance(self, number: int, x: Tensor, arrived: Tensor | None) -> Tensor:
        """Predict the end of a step from its start `x`, or correct it.

        `arrived` is None for the predictor. For the corrector it is the data predicted at the end.
        """
        sigma, next_sigma = self._sigmas[number : number + 2]
        h = self._log_snr(number + 1) - self._log_snr(number)
        phi, data = math.expm1(-h), self._data[-1]
        slope, earlier_share, later_share = None, 0.5, 0.5
        if len(self._data) == 2:
            back = (self._log_snr(number - 1) - self._log_snr(number)) / h
            slope = (self._data[0] - data) / back
            if arrived is not None:  # the two shares make the step exact up to second moments
                first = phi / -h - 1
                total, moment = first / phi, 2 * (first / -h - 0.5) / phi
                earlier_share = (total - moment) / (1 - back)
                later_share = total - earlier_share
        mean = data if slope is None else data + earlier_share * slope
        if arrived is not None:
            mean = mean + later_share * (arrived - data)
        return next_sigma / sigma * x - (1 - next_sigma) * phi * mean

    def _log_snr(self, number: int) -> float:
        return math.log(1 / self._sigmas[number] - 1)


SOLVERS = {"euler": Euler, "unipc": UniPC, "renoise": Renoise}
