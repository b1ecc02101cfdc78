"""Calibration data from a model's own samples: the forward passes that its sampler makes.

Each sample takes only a few of the sampler's steps, and another few than the next. So together they
cover every noise level and expert, and many prompts cost little.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle, groupby, islice, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.batch import Clip, Conditions, EncodedClip, Latents, Preview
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
from videodit.quant.calibration.effort import SCORED_SAMPLES, Effort
from videodit.quant.calibration.finished import FinishedParts, Part
from videodit.quant.calibration.tuning import Example
from videodit.runs.saved import SavedModel
from videodit.sampling import Guidance, join_conditions

T = TypeVar("T")

MOST_HELD_OUT = 4
_CROP, _NUDGE = (3, 8, 8), 0.1
_FLOOR = 0.05
"""A channel that hardly shows still steers the later steps, so it keeps this share of the mean."""


class Pass(NamedTuple):
    """One call of an expert while sampling, with the dense model's answer. All is on the host."""

    latents: Latents
    sigma: Tensor
    conditions: Conditions
    velocity: Latents
    guidance: Guidance | None = None
    """If there is one, `conditions` are those of its two passes, and `velocity` is their mix."""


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


def record_samples(
    dense: SavedModel,
    settings: Settings,
    requests: Requests,
    compute: Compute,
    finished: FinishedParts,
    world: World,
) -> list[Part]:
    """Share out the clips that are not `finished` among the ranks, and give rank zero them all.

    The noise depends only on the clip's number, and is not that of any seed of a user's.
    """
    config, sampling = dense.config, requests.sampling
    for clip in requests.clips:
        schedule = sampling.sampler.schedule(config.model.geometry().tokens(clip.shape))
        for expert, (low, high) in config.model.experts().items():
            if not any(low <= sigma < high or sigma == high == 1 for sigma in schedule[:-1]):
                raise UserError(f"no sampling step would run {expert}: raise validation.steps")
    model = ServedModel(dense, compute, settings.adapters, settings.offload_sampling)
    seed = derive_seed(config.validation.seed, "calibration")

    def record(number: int) -> Part:
        clip = requests.clips[number]
        return _record(model.denoiser, sampling, clip, seed, number, settings.effort)

    makers = {f"sample-{number}": partial(record, number) for number in range(len(requests.clips))}
    parts = finished.complete(makers, world, "Sampling")
    model.unload()
    return [parts[name] for name in makers if world.is_rank_zero]


def sample_passes(
    dense: SavedModel,
    settings: Settings,
    requests: Requests,
    compute: Compute,
    finished: FinishedParts,
) -> list[dict[str, list[Pass]]]:
    """Return each clip's passes by expert, having sampled those that are not `finished`.

    An effort that finds which errors matter also repeats the passes of the longer steps.
    """
    config, sampling, samples = dense.config, requests.sampling, []
    recorded = record_samples(dense, settings, requests, compute, finished, World())
    for clip, tensors in zip(requests.clips, recorded, strict=True):
        schedule = sampling.sampler.schedule(config.model.geometry().tokens(clip.shape))
        guidance = sampling.sampler.guide(list(config.model.experts()), sampling.negative(clip))
        by_expert = _unpack(tensors, clip.conditions, guidance, settings.has_pairs)
        if settings.effort.probes:
            for expert, own in by_expert.items():
                counts = repeats([float(each.sigma) for each in own], schedule)
                by_expert[expert] = [p for p, n in zip(own, counts, strict=True) for _ in range(n)]
        samples.append(by_expert)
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
        if call.guidance:
            latents, sigma = {m: torch.cat([x, x]) for m, x in latents.items()}, sigma.repeat(2)
        with compute.autocast():
            velocity = denoiser.family.velocity(model, latents, sigma, conditions)
        if call.guidance:
            halves = ({m: v.float().chunk(2)[half] for m, v in velocity.items()} for half in (0, 1))
            velocity = call.guidance.mix(expert, *halves)
        return weighed(velocity)

    return Example(run, weighed(call.velocity))


def split_off(items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    """Split off the last quarter, or four at most. With under four items, both parts are all."""
    held = min(MOST_HELD_OUT, len(items) // 4)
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
    denoiser: Denoiser,
    sampling: Generator,
    clip: EncodedClip,
    seed: int,
    number: int,
    effort: Effort,
) -> dict[str, Tensor]:
    """Sample one clip in a few steps, and return them as tensors named EXPERT/STEP/FIELD."""
    sampler = sampling.sampler
    # A sampler with its own sigmas, or one that noises again, is made for exactly its steps.
    if sampler.steps > effort.sampling_steps and not sampler.sigmas and sampler.solver != "renoise":
        schedule = sampler.schedule(denoiser.geometry.tokens(clip.shape))
        offset, sigmas = float(torch.rand((), generator=generator(seed, number))), [1.0]
        each = max(1, effort.sampling_steps // len(denoiser.windows))
        for expert, group in groupby(schedule[1:-1], denoiser.expert_at):
            own = list(group)
            count = min(len(own), each - (expert == denoiser.expert_at(1.0)))
            sigmas += [own[math.floor((n + offset) * len(own) / count)] for n in range(count)]
        few = {"steps": len(sigmas), "sigmas": tuple(sigmas), "shift": 1.0, "last_sigma": None}
        sampler = sampler.model_copy(update=few)
    tensors: dict[str, Tensor] = {}
    steps: dict[float, int] = {}

    def note(module: Any, arguments: Any, velocity: Latents) -> None:
        expert, latents, sigma, conditions = arguments
        side = "positive" if conditions is clip.conditions else "negative"
        fields = {"sigma": sigma} | {f"latents.{modality}": x for modality, x in latents.items()}
        fields |= {f"{side}.{modality}": x for modality, x in velocity.items()}
        step = f"{expert}/{steps.setdefault(float(sigma), len(steps)):04d}"
        tensors.update({f"{step}/{key}": x.to("cpu", copy=True) for key, x in fields.items()})

    with denoiser.register_forward_hook(note):
        sampling = replace(sampling, sampler=sampler)
        result = sampling.latents(denoiser, clip, seed, number, signals.stop_if_received)
    if not all(x.isfinite().all() for x in result.values()):
        raise RunError(f"the sample of {clip.caption!r} is not finite: check the model's weights")
    return tensors


def _unpack(
    tensors: dict[str, Tensor], conditions: Conditions, guidance: Guidance, as_pairs: bool
) -> dict[str, list[Pass]]:
    """Return a recorded sample's passes by expert. With `as_pairs`, a step's two are one."""
    steps: dict[tuple[str, str], dict[str, Latents]] = defaultdict(lambda: defaultdict(dict))
    for name in sorted(tensors):
        expert, step, field = name.split("/")
        kind, _, modality = field.partition(".")
        steps[expert, step][kind][modality] = tensors[name]
    positive, negative = (
        {k: x.cpu() for k, x in c.items()} for c in (conditions, guidance.negative)
    )
    joined = join_conditions(positive, negative) if as_pairs else None
    passes = defaultdict(list)
    for (expert, _), fields in steps.items():
        inputs = fields["latents"], fields["sigma"][""]
        if joined and "negative" in fields:
            guided = guidance.mix(expert, fields["positive"], fields["negative"])
            passes[expert].append(Pass(*inputs, joined, guided, guidance))
        else:
            sides = {"positive": positive, "negative": positive | negative}
            passes[expert] += [Pass(*inputs, c, fields[s]) for s, c in sides.items() if s in fields]
    return passes
