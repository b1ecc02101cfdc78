"""The one sampling loop of validation, `sample`, `evaluate` and `compare`.

First come its settings and `sample` itself, and then the solvers and the step caches.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache as memoized
from functools import partial
from itertools import pairwise
from typing import Literal, Self, cast

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from videodit.core.batch import Conditions, Latents
from videodit.core.console import warn
from videodit.core.flow import Shift, shift_for, shift_sigma
from videodit.core.spec import Spec
from videodit.models.denoiser import Denoiser
from videodit.quant import pairing


@dataclass(frozen=True)
class Guidance:
    """The settings of classifier-free guidance.

    The velocity is `negative + scale * (positive - negative)`, as in diffusers.
    """

    scale: float = 1.0
    negative: Conditions = field(default_factory=dict)
    by_expert: Mapping[str, float] = field(default_factory=dict)
    by_modality: Mapping[str, float] = field(default_factory=dict)
    """Scales that replace `scale` for one expert or one modality. A modality's comes first."""
    rescale: float = 0.0
    """How far the result's std is brought back to the positive pass's (arXiv 2305.08891)."""

    def acts(self, expert: str, modalities: Iterable[str]) -> bool:
        """Return whether any scale differs from 1, so that the negative pass is needed."""
        return any(self.scale_of(expert, modality) != 1 for modality in modalities)

    def mix(self, expert: str, positive: Latents, negative: Latents) -> Latents:
        return {m: self._mix(v, negative[m], self.scale_of(expert, m)) for m, v in positive.items()}

    def scale_of(self, expert: str, modality: str) -> float:
        return self.by_modality.get(modality, self.by_expert.get(expert, self.scale))

    def _mix(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        guided = negative.lerp(positive, scale)
        if not self.rescale:
            return guided
        axes = list(range(1, guided.ndim))
        ratio = positive.std(axes, keepdim=True) / guided.std(axes, keepdim=True).clamp(min=1e-12)
        return guided.lerp(guided * ratio, self.rescale)


class Sampler(Spec):
    """The sampler's settings. The config's `validation` section explains each."""

    steps: PositiveInt
    sigmas: tuple[float, ...] | None
    shift: Shift
    last_sigma: float | None = Field(gt=0, lt=1)
    solver: Literal["euler", "unipc", "renoise"]
    guidance: NonNegativeFloat
    guidance_2: NonNegativeFloat | None
    audio_guidance: NonNegativeFloat | None
    guidance_rescale: float = Field(ge=0, le=1)
    negative_prompt: str
    cache: Literal["none", "cfg", "sen"]
    tiled_decoding: bool
    decoding: Literal["auto", "fp32"] = "auto"
    dense_first_steps: NonNegativeInt = 0
    dense_last_steps: NonNegativeInt = 0
    paired: bool = True

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.sigmas is not None and not (
            len(self._levels() or ()) == self.steps
            and self.sigmas[0] == 1
            and all(a > b for a, b in pairwise([*self.sigmas, 0]))
        ):
            raise ValueError(
                f"validation.sigmas should be one for each of the {self.steps} steps, falling from "
                "1 and staying above 0"
            )
        if not self.is_guided and (self.guidance_rescale or self.cache == "cfg"):
            key = "guidance_rescale" if self.guidance_rescale else "cache=cfg"
            raise ValueError(f"validation.{key} has no effect without guidance")
        if self.solver == "renoise" and self.cache != "none":
            raise ValueError("validation.cache needs steps that differ little: not solver=renoise")
        if (dense := self.dense_first_steps + self.dense_last_steps) >= self.steps:
            raise ValueError(
                f"validation.dense_first_steps and dense_last_steps add up to {dense}, which "
                f"leaves none of the {self.steps} steps in FP4: lower them, or use "
                "precision.weight_only"
            )
        return self

    @property
    def unquantized_steps(self) -> set[int]:
        """The numbers, from 0, of the steps on which NVFP4 layers do not round their inputs."""
        first, last = self.dense_first_steps, self.dense_last_steps
        return {*range(first), *range(self.steps - last, self.steps)}

    @property
    def is_guided(self) -> bool:
        return not {self.guidance, self.guidance_2, self.audio_guidance} <= {None, 1}

    def schedule(self, tokens: int) -> list[float]:
        """Return the sigmas from 1 down to 0 for a clip of this many tokens."""
        shift = shift_for(self.shift, tokens, is_stretched=self.last_sigma is not None)
        return sigma_schedule(self._levels() or self.steps, shift, self.last_sigma)

    def guide(self, experts: Sequence[str], negative: Conditions) -> Guidance:
        """Return the `Guidance` for these experts. All but the first take `guidance_2`."""
        later = {} if self.guidance_2 is None else dict.fromkeys(experts[1:], self.guidance_2)
        audio = {} if self.audio_guidance is None else {"audio": self.audio_guidance}
        return Guidance(self.guidance, negative, later, audio, self.guidance_rescale)

    def _levels(self) -> tuple[float, ...] | None:
        """Return the given sigmas, if any. `renoise` may stop early: each step ends on a sample."""
        return self.sigmas and self.sigmas[: self.steps if self.solver == "renoise" else None]


def sigma_schedule(
    steps: int | Sequence[float], shift: float, last: float | None = None
) -> list[float]:
    """Return the sigmas from 1 down to 0.

    `steps` lists them before the shift, or counts evenly spaced ones. With `last`, they are then
    stretched so that the last step starts from there.
    """
    levels = [1 - n / steps for n in range(steps)] if isinstance(steps, int) else steps
    sigmas = [shift_sigma(level, shift) for level in levels]
    if last is not None and sigmas[-1] < 1:
        sigmas = [1 - (1 - sigma) * (1 - last) / (1 - sigmas[-1]) for sigma in sigmas]
    return [*sigmas, 0.0]


def join_conditions(positive: Conditions, negative: Conditions) -> Conditions | None:
    """Return the conditions of guidance's two passes as one batch, with the positive pass first.

    `negative` holds what the negative pass replaces, for one sample or for each. Return None if
    the passes' conditions differ in their names or shapes.
    """
    if any(k not in positive or x.shape[1:] != positive[k].shape[1:] for k, x in negative.items()):
        return None
    return {k: torch.cat([x, negative.get(k, x).expand_as(x)]) for k, x in positive.items()}


@torch.no_grad()
def sample(
    denoiser: Denoiser,
    noise: Latents,
    conditions: Conditions,
    sigmas: list[float],
    guidance: Guidance | None = None,
    before_step: Callable[[], None] = lambda: None,
    *,
    solver: str = "euler",
    cache: str = "none",
    fresh_noise: Callable[[], Latents] | None = None,
    unquantized_steps: Collection[int] = (),
    paired: bool = False,
) -> Latents:
    """Denoise `noise` along `sigmas`, and return the clean latents.

    `fresh_noise` draws new noise of the same shape, for a solver that adds some between steps.
    On `unquantized_steps`, counted from 0, NVFP4 layers do not round their inputs. With `paired`,
    guidance's two passes run as one batch wherever inputs are rounded, and are rounded as a pair.
    """
    experts, any_modality = list(map(denoiser.expert_at, sigmas[:-1])), next(iter(noise.values()))
    solvers = {modality: _SOLVERS[solver](sigmas) for modality in noise}
    step_cache = _CACHES[cache](sigmas, experts, unquantized_steps)

    @memoized
    def joined() -> Conditions | None:
        assert guidance is not None
        if (both := join_conditions(conditions, guidance.negative)) is None:
            warn(
                "guidance's two passes are rounded apart, since their conditions differ in shape: "
                "pad the texts to one length, or set validation.paired=false"
            )
        return both

    def guided(number: int, latents: Latents) -> Latents:
        expert, sigma = experts[number], any_modality.new_full([len(any_modality)], sigmas[number])
        positive = partial(denoiser, expert, latents, sigma, conditions)
        if guidance is None or not guidance.acts(expert, latents):
            return cast(Latents, positive())

        def both() -> tuple[Latents, Latents]:
            pairs = paired and pairing.rounds_activations(denoiser.get_submodule(expert))
            if pairs and (batch := joined()) is not None:
                return denoiser.paired(expert, latents, sigma, batch)
            return positive(), denoiser(expert, latents, sigma, conditions | guidance.negative)

        return guidance.mix(expert, *step_cache.passes(number, positive, both))

    latents = noise
    for number in range(len(experts)):
        before_step()
        with denoiser.dense_activations() if number in unquantized_steps else nullcontext():
            velocity = step_cache.guided(number, latents, partial(guided, number, latents))
        latents = {m: solvers[m].step(number, x, velocity[m]) for m, x in latents.items()}
        if _SOLVERS[solver].renoises and (sigma := sigmas[number + 1]):
            assert fresh_noise is not None
            latents = {m: latents[m].lerp(fresh, sigma) for m, fresh in fresh_noise().items()}
    return latents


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


_SOLVERS = {"euler": Euler, "unipc": UniPC, "renoise": Renoise}


_Pass = Callable[[], Latents]
_Both = Callable[[], tuple[Latents, Latents]]


class NoCache:
    """The base class of step caches. It runs every pass, where a subclass may reuse a result."""

    def __init__(
        self, sigmas: Sequence[float], experts: Sequence[str], unquantized_steps: Collection[int]
    ) -> None:
        """`experts` names the expert of each step. `unquantized_steps` round no activations."""
        self._unquantized_steps = unquantized_steps
        self._sigmas, self._experts, self._steps = sigmas, experts, len(experts)

    def guided(self, number: int, latents: Latents, run: _Pass) -> Latents:
        """Return the guided velocity of step `number`, which `run` computes."""
        return run()

    def passes(self, number: int, positive: _Pass, both: _Both) -> tuple[Latents, Latents]:
        """Return the positive and the negative velocity of step `number`, as `both` does."""
        return both()

    def _must_run(self, number: int) -> bool:
        """Return whether a step is an expert's first or is dense, and so can reuse nothing."""
        is_switch = number == 0 or self._experts[number] != self._experts[number - 1]
        return is_switch or number in self._unquantized_steps


class CFGCache(NoCache):
    """FasterCache's cache for guidance, which reuses the negative pass's offset from the positive.

    That offset changes little from step to step. From a third of the way to nine tenths, the
    negative pass runs at every fifth step. With two experts, the high-noise one always runs it.
    """

    _BOOST = 1.2
    _difference: Latents

    def passes(self, number: int, positive: _Pass, both: _Both) -> tuple[Latents, Latents]:
        steps, has_two = self._steps, len(set(self._experts)) > 1
        is_due = not steps // 3 <= number < int(0.9 * steps) or (number - steps // 3) % 5 == 0
        if (
            is_due
            or self._must_run(number)
            or (has_two and self._experts[number] == self._experts[0])
        ):
            found, negative = both()
            self._difference = {m: negative[m] - v for m, v in found.items()}
            return found, negative
        found, late = positive(), has_two or number >= steps // 2
        return found, {m: v + self._aged(self._difference[m], late) for m, v in found.items()}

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

    def guided(self, number: int, latents: Latents, run: _Pass) -> Latents:
        if 0.3 * self._steps <= number < 0.9 * self._steps and not self._must_run(number):
            then, seen, velocity = self._last
            moved = max(float((x - seen[m]).square().mean().sqrt()) for m, x in latents.items())
            self._drift += moved + self._sigmas[then] - self._sigmas[number]
            if self._drift <= self._TOLERANCE and number - then <= self._MOST_IN_A_ROW:
                return velocity
        self._last, self._drift = (number, latents, velocity := run()), 0.0
        return velocity


_CACHES = {"none": NoCache, "cfg": CFGCache, "sen": SenCache}
