"""How often training meets each sigma. Every draw is one uniform number through a quantile."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import NormalDist
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, PositiveFloat, model_validator

from videodit.core.batch import Batch
from videodit.core.flow import Shift, shift_for, shift_sigma, unshift_sigma
from videodit.core.seeding import uniform
from videodit.core.spec import Spec
from videodit.models.denoiser import Denoiser
from videodit.models.family import SigmaWindow


def _in_order(window: SigmaWindow) -> SigmaWindow:
    if not 0 <= window[0] < window[1] <= 1:
        raise ValueError("should be a lower and a higher sigma from 0 to 1, such as [0.2,0.8]")
    return window


Window = Annotated[SigmaWindow, AfterValidator(_in_order)]
EVERYTHING = (0.0, 1.0)
_TINY = 1e-12
_LEAST = 1e-3
"""The lowest sigma that `stretched` draws."""


class _Stretch(NamedTuple):
    low: float
    high: float
    """Like `low`, a quantile of the distribution before any window or bias."""
    mass: float


class Timesteps(Spec):
    """A distribution of sigma. The window and the bias apply after the shift."""

    shift: Shift
    timesteps: Literal["uniform", "logit_normal", "stretched", "mode"]
    logit_mean: float = 0.0
    logit_std: PositiveFloat = 1.0
    mode_scale: float = Field(default=1.29, ge=-1, le=1.75)  # beyond these it folds back on itself
    window: Window = EVERYTHING
    bias: Literal["none", "earlier", "later", "range"] = "none"
    bias_multiplier: PositiveFloat = 2.0
    bias_portion: float = Field(default=0.25, gt=0, lt=1)
    bias_range: Window = EVERYTHING

    @model_validator(mode="after")
    def _options_have_an_effect(self) -> Self:
        self.only_under("timesteps", ["logit_normal", "stretched"], "logit_mean", "logit_std")
        self.only_under("timesteps", ["mode"], "mode_scale")
        self.only_under("bias", ["earlier", "later", "range"], "bias_multiplier")
        self.only_under("bias", ["earlier", "later"], "bias_portion")
        self.only_under("bias", ["range"], "bias_range")
        low, high = self._biased()
        if self.bias != "none" and not any(
            self.window[0] < e < self.window[1] for e in (low, high)
        ):
            raise ValueError(
                f"bias={self.bias} covers sigma {low:g} to {high:g}, which is all or none of the "
                "window: change bias_range or bias_portion"
            )
        return self

    def draw(self, denoiser: Denoiser, batch: Batch) -> tuple[str, list[float]]:
        """Return the expert that trains at this step, and a sigma in its window for each sample.

        One expert serves a whole step on every rank, as often as sigma falls in its window.
        """
        shifted, first = self.for_tokens(denoiser.geometry.tokens(batch.shape)), batch.slots[0]
        experts = list(denoiser.trained or denoiser.prepared)
        expert = experts[0]
        if len(experts) > 1:
            ends = [end for name in experts for end in denoiser.windows[name]]
            share = uniform(first.seed, "expert", first.step)
            expert = denoiser.expert_at(shifted.sigma(share, (min(ends), max(ends))))
        window = denoiser.windows[expert]
        return expert, [shifted.sigma(slot.uniform("sigma"), window) for slot in batch.slots]

    def for_tokens(self, tokens: int) -> Self:
        """Return a copy whose shift is a number, as `share` and `sigma` need."""
        is_stretched = self.timesteps == "stretched"
        shift = shift_for(self.shift, tokens, "method.shift", is_stretched=is_stretched)
        return self.model_copy(update={"shift": shift})

    def share(self, within: SigmaWindow) -> float:
        """Return a number that is proportional to how often sigma falls in a window."""
        return sum(stretch.mass for stretch in self._stretches(within))

    def sigma(self, draw: float, within: SigmaWindow = EVERYTHING) -> float:
        """Turn a uniform number into a sigma, given that sigma falls `within`."""
        *earlier, chosen = self._stretches(within)
        left = draw * (chosen.mass + sum(stretch.mass for stretch in earlier))
        for stretch in earlier:
            if left < stretch.mass:
                chosen = stretch
                break
            left -= stretch.mass
        quantile = chosen.low + (chosen.high - chosen.low) * min(1.0, left / chosen.mass)
        if self.timesteps == "stretched":
            return _inverse(self._stretched_quantile, quantile)
        return shift_sigma(self._unshifted(quantile), float(self.shift))

    def _stretches(self, within: SigmaWindow) -> Iterator[_Stretch]:
        lowest, highest = max(within[0], self.window[0]), min(within[1], self.window[1])
        biased = self._biased()
        ends = [lowest, *(end for end in biased if lowest < end < highest), highest]
        for start, stop in pairwise(ends):
            low, high = self._quantile(start), self._quantile(stop)
            is_biased = self.bias != "none" and biased[0] <= start < biased[1]
            if high > low:
                yield _Stretch(low, high, (high - low) * (self.bias_multiplier if is_biased else 1))

    def _biased(self) -> SigmaWindow:
        ends = {"earlier": (0.0, self.bias_portion), "later": (1 - self.bias_portion, 1.0)}
        return ends.get(self.bias, self.bias_range)

    def _unshifted(self, quantile: float) -> float:
        if self.timesteps == "logit_normal":
            normal = NormalDist(self.logit_mean, self.logit_std)
            return (1 + math.tanh(normal.inv_cdf(min(max(quantile, _TINY), 1 - _TINY)) / 2)) / 2
        if self.timesteps == "mode":  # Esser et al., 2024, equation 20, mirrored so that it rises
            return quantile - self.mode_scale * (math.sin(math.pi * quantile / 2) ** 2 - quantile)
        return quantile

    def _quantile(self, sigma: float) -> float:
        if self.timesteps == "stretched":
            return self._stretched_quantile(sigma)
        u = unshift_sigma(sigma, float(self.shift))
        is_linear = self.timesteps == "uniform" or not _TINY < u < 1 - _TINY
        return u if is_linear else _inverse(self._unshifted, u)

    def _stretched_quantile(self, sigma: float) -> float:
        """Return the share of LTX-2's draws that fall below `sigma`.

        Nine draws in ten are from the shifted logit-normal, stretched so that its 0.5th and 99.9th
        percentiles land on 0 and 1, and mirrored at `_LEAST`. The tenth is uniform.
        """
        if not _LEAST < sigma < 1:
            return float(sigma >= 1)
        normal = NormalDist(self.logit_mean + math.log(float(self.shift)), self.logit_std)
        low, high = ((1 + math.tanh(normal.inv_cdf(p) / 2)) / 2 for p in (0.005, 0.999))

        def below(stretched: float) -> float:
            s = min(max(low + stretched * (high - low), _TINY), 1 - _TINY)
            return normal.cdf(math.log(s / (1 - s)))

        mirrored = below(sigma) - below(2 * _LEAST - sigma)
        return 0.9 * mirrored + 0.1 * (sigma - _LEAST) / (1 - _LEAST)


def _inverse(rising: Callable[[float], float], value: float) -> float:
    """Find by bisection where a rising function on 0 to 1 takes `value`."""
    low, high = 0.0, 1.0
    while high - low > _TINY:
        middle = (low + high) / 2
        low, high = (middle, high) if rising(middle) < value else (low, middle)
    return high
