"""Calibration data from a model's own samples: the forward passes that its sampler makes.

They cover every noise level, guidance branch and expert, in the proportions of real sampling.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.batch import Clip, Conditions, EncodedClip, Latents, Preview
from videodit.core.console import with_progress
from videodit.core.device import Compute
from videodit.core.errors import RunError, UserError
from videodit.core.seeding import derive_seed, generator
from videodit.data.encoder import SampleEncoder
from videodit.files.checksums import digest_of
from videodit.files.tensor_files import checksum
from videodit.inference.generation import Generator
from videodit.inference.model import ServedModel
from videodit.inference.validation_set import needs_pictures, open_clips
from videodit.models.denoiser import Denoiser
from videodit.models.family import Codec
from videodit.ptq.settings import Settings
from videodit.quant.calibration.effort import SCORED_SAMPLES
from videodit.quant.calibration.finished import FinishedParts
from videodit.quant.calibration.tuning import Example
from videodit.runs.saved import SavedModel

T = TypeVar("T")

_PASSES_KEPT = 16
"""How many passes of each expert are kept from one sample, at most."""
_MOST_HELD_OUT = 4
_CROP, _NUDGE = (3, 8, 8), 0.1
_FLOOR = 0.05
"""A channel that hardly shows still steers the later steps, so it keeps this share of the mean."""


class Pass(NamedTuple):
    """One call of an expert while sampling, with the dense model's answer. All is on the host."""

    latents: Latents
    sigma: Tensor
    conditions: Conditions
    velocity: Latents


@dataclass(frozen=True)
class Requests:
    """What the dense model is to sample: the clips to calibrate on, and then those to score on."""

    clips: Sequence[EncodedClip]
    sampling: Generator
    visibility: Tensor | None
    """The weights of the video's channels, if the effort finds which errors matter."""

    @classmethod
    def encode(cls, config: Config, settings: Settings, compute: Compute) -> "Requests":
        """Encode the prompts, and release the encoders.

        A task that needs pictures takes them from `open_clips`, with any prompts as their captions.
        """
        prompts, count, held_out = settings.prompts, settings.effort.samples, SCORED_SAMPLES

        def in_turn(items: Sequence[T]) -> list[T]:
            fitted, held = split_off(items)
            return [*islice(cycle(fitted), count), *islice(cycle(held), held_out)]

        if not needs_pictures(config):
            encoder = SampleEncoder(config.data_settings, compute, [])
            encode = cache(lambda text: encoder.encode(Clip(text, text, config.data.shape, None)))
            clips = list(map(encode, in_turn(prompts)))
        else:
            found = open_clips(config, compute)
            encoder, embed = found.encoder, cache(found.encoder.embed)
            # A preview's own seed would give each use of it the same noise.
            clips = [replace(c, preview=Preview()) for _, c in found.clips(count + held_out)]
            clips = in_turn(clips)
            if prompts:
                pairs = zip(clips, in_turn(prompts), strict=True)
                clips = [replace(c, conditions=c.conditions | embed(text)) for c, text in pairs]
        sampler = config.validation.model_copy(update={"cache": "none"})
        sampling = Generator(sampler, config.task, encoder.encoders, encoder.negative_text())
        encoder.release(keep_codecs=False)
        visibility = None
        if settings.effort.probes:
            visibility = channel_weights(encoder.encoders.codec, clips[0].latents["video"])
            encoder.encoders.release("codec")
        return cls(clips, sampling, visibility)

    def digest(self) -> str:
        """Return a digest of all that the encoders have contributed."""
        groups = [self.sampling.negative_text]
        groups += [tensors for clip in self.clips for tensors in (clip.conditions, clip.latents)]
        if self.visibility is not None:
            groups.append({"visibility": self.visibility})
        return digest_of([[(name, checksum(x)) for name, x in sorted(g.items())] for g in groups])


def sample_passes(
    dense: SavedModel,
    settings: Settings,
    requests: Requests,
    compute: Compute,
    finished: FinishedParts,
) -> list[dict[str, list[Pass]]]:
    """Sample each clip, unless `progress` has it, and return its kept passes by expert.

    The noise is not that of any seed that a user would sample with. An effort that finds which
    errors matter also repeats the passes of the longer steps.
    """
    config, clips, sampling = dense.config, requests.clips, requests.sampling
    schedules = [sampling.sampler.schedule(config.model.geometry().tokens(c.shape)) for c in clips]
    for schedule in schedules:
        for expert, (low, high) in config.model.experts().items():
            if not any(low <= sigma < high or sigma == high == 1 for sigma in schedule[:-1]):
                raise UserError(f"no sampling step would run {expert}: raise validation.steps")
    model = ServedModel(dense, compute, settings.adapters, settings.offload)
    seed, samples = derive_seed(config.validation.seed, "calibration"), []
    for number, clip in with_progress(enumerate(clips), len(clips), "Sampling"):
        if (tensors := finished.load(name := f"sample-{number}")) is None:
            tensors = _record(model.denoiser, sampling, clip, seed, number)
            finished.save(name, tensors)
        branches = [clip.conditions, clip.conditions | sampling.negative(clip)]
        by_expert = _unpack(tensors, [{k: x.cpu() for k, x in each.items()} for each in branches])
        if settings.effort.probes:
            for expert, own in by_expert.items():
                counts = repeats([float(each.sigma) for each in own], schedules[number])
                by_expert[expert] = [p for p, n in zip(own, counts, strict=True) for _ in range(n)]
        samples.append(by_expert)
    model.unload()
    return samples


def example_of(
    denoiser: Denoiser, expert: str, call: Pass, visibility: Tensor | None = None
) -> Example:
    """Return a recorded pass as one that can be run again, without the denoiser's dropout.

    `visibility` weighs the channels of the video's velocity.
    """
    model, compute = denoiser.get_submodule(expert), denoiser.compute

    def weighed(velocity: Latents) -> list[Tensor]:
        outputs = {modality: velocity[modality].float() for modality in call.velocity}
        if visibility is not None:
            outputs["video"] = outputs["video"] * visibility.to(outputs["video"].device)
        return list(outputs.values())

    def run() -> list[Tensor]:
        signals.stop_if_received()
        latents, conditions = (
            {name: x.to(compute.device) for name, x in tensors.items()}
            for tensors in (call.latents, call.conditions)
        )
        sigma = call.sigma.to(compute.device)
        with compute.autocast():
            velocity = denoiser.family.velocity(model, latents, sigma, conditions)
        return weighed(velocity)

    return Example(run, weighed(call.velocity))


def split_off(items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    """Split off the last quarter, or four at most. With under four items, both parts are all."""
    held = min(_MOST_HELD_OUT, len(items) // 4)
    return (items[:-held], items[-held:]) if held else (items, items)


@torch.no_grad()
def channel_weights(codec: Codec, like: Tensor) -> Tensor:
    """Return how far the pixels move with each channel of latents `like`, as [C, 1, 1, 1].

    It decodes a small crop once for each channel. The weights' mean square is 1.
    """
    size = [min(sides) for sides in zip(like.shape[2:], _CROP, strict=True)]
    nudge = _NUDGE * torch.randn(size, generator=generator("visibility")).to(like.device)
    centre = like.new_zeros(1, like.shape[1], *size)
    plain, energies = codec.decode(centre, False).float(), []
    for channel in range(like.shape[1]):
        nudged = centre.clone()
        nudged[0, channel] = nudge
        energies.append((codec.decode(nudged, False) - plain).square().sum())
    energy = torch.stack(energies)
    shares = (energy / energy.mean()).nan_to_num(1.0)
    return ((shares + _FLOOR) / (1 + _FLOOR)).sqrt().view(-1, 1, 1, 1)


def repeats(sigmas: Sequence[float], schedule: Sequence[float]) -> list[int]:
    """Return how often to use the pass at each of `sigmas`, of a sampler with this schedule.

    A step passes on its error in proportion to its length. So each pass counts once, and as many
    again are shared out by the square of that.
    """
    steps = list(pairwise(schedule))
    nearest = (min(steps, key=lambda step: abs(step[0] - sigma)) for sigma in sigmas)
    squares = [(start - end) ** 2 for start, end in nearest]
    return [1 + round(len(squares) * square / sum(squares)) for square in squares]


def _record(
    denoiser: Denoiser, sampling: Generator, clip: EncodedClip, seed: int, number: int
) -> dict[str, Tensor]:
    """Sample one clip, and return some of its passes as tensors named EXPERT/PASS/FIELD."""
    calls: dict[str, list[dict[str, Tensor]]] = defaultdict(list)

    def note(module: Any, arguments: Any, velocity: Latents) -> None:
        expert, latents, sigma, conditions = arguments
        fields = {"sigma": sigma, "is_negative": torch.tensor(conditions is not clip.conditions)}
        fields |= {f"latents.{modality}": x for modality, x in latents.items()}
        fields |= {f"velocity.{modality}": x for modality, x in velocity.items()}
        calls[expert].append({key: x.to("cpu", copy=True) for key, x in fields.items()})

    with denoiser.register_forward_hook(note):
        result = sampling.latents(denoiser, clip, seed, number, signals.stop_if_received)
    if not all(x.isfinite().all() for x in result.values()):
        raise RunError(f"the sample of {clip.caption!r} is not finite: check the model's weights")
    kept: dict[str, Tensor] = {}
    for expert, own in calls.items():
        # One from each stretch of the schedule, at random, so that both branches come up.
        stretches = torch.arange(len(own)).tensor_split(min(_PASSES_KEPT, len(own)))
        draws = torch.rand(len(stretches), generator=generator(seed, expert, number))
        for place in (int(s[int(draw * len(s))]) for s, draw in zip(stretches, draws, strict=True)):
            kept |= {f"{expert}/{place:04d}/{key}": x for key, x in own[place].items()}
    return kept


def _unpack(saved: dict[str, Tensor], branches: list[Conditions]) -> dict[str, list[Pass]]:
    calls: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    for name in sorted(saved):
        expert, place, field = name.split("/")
        calls[expert, place][field] = saved[name]
    passes = defaultdict(list)
    for (expert, _), fields in calls.items():
        latents, velocity = (
            {key.partition(".")[2]: x for key, x in fields.items() if key.startswith(kind)}
            for kind in ("latents.", "velocity.")
        )
        conditions = branches[int(fields["is_negative"])]
        passes[expert].append(Pass(latents, fields["sigma"], conditions, velocity))
    return passes
