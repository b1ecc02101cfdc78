"""Calibration data from a model's own samples: the forward passes that its sampler makes.

They cover every noise level, guidance branch and expert, in the proportions of real sampling.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from videodit.config.specs import Config
from videodit.core.batch import Clip, Conditions, EncodedClip, Latents, Preview
from videodit.core.console import with_progress
from videodit.core.device import Compute
from videodit.core.errors import RunError, UserError
from videodit.core.seeding import derive_seed, generator
from videodit.data.encoder import SampleEncoder
from videodit.inference.generation import Generator
from videodit.inference.validation_set import ValidationSet
from videodit.models.denoiser import Denoiser
from videodit.quant.calibration.progress import Progress

T = TypeVar("T")

PASSES_KEPT = 16
"""How many passes of each expert are kept from one sample, at most."""
_MOST_HELD_OUT = 4


class Pass(NamedTuple):
    """One call of an expert while sampling, with the dense model's answer. All is on the host."""

    latents: Latents
    sigma: Tensor
    conditions: Conditions
    velocity: Latents


def shipped_prompts(trigger: str | None = None) -> list[str]:
    """Return a varied list. Every other one has a LoRA's `trigger`, so that both uses are seen."""
    prompts = files(__package__).joinpath("prompts.txt").read_text(encoding="utf-8").splitlines()
    if trigger:
        prompts[::2] = [f"{trigger}, {prompt}" for prompt in prompts[::2]]
    return prompts


def needs_pictures(config: Config) -> bool:
    return bool(config.task.reads.roles)


def has_clips(config: Config) -> bool:
    """Return whether a model knows any clips or prompts. An export does not know its run's."""
    return bool(config.data.val) or config.data_settings.has_training_data


def open_clips(config: Config, compute: Compute) -> ValidationSet:
    """Open the clips that a model trained on or, if it knows none, those of `data.val`."""
    check_pictures(config)
    return ValidationSet.open(config, compute, training=config.data_settings.has_training_data)


def check_pictures(config: Config) -> None:
    """Raise UserError if the task needs pictures, and there are no clips to take them from."""
    if needs_pictures(config) and not has_clips(config):
        raise UserError(
            f"task={config.task.label} needs pictures to sample from, and this model does not name "
            "any: add data.val=CLIPS"
        )


def split_off(items: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
    """Split off the last quarter, or four at most. With under four items, both parts are all."""
    held = min(_MOST_HELD_OUT, len(items) // 4)
    return (items[:-held], items[-held:]) if held else (items, items)


def encode_requests(
    config: Config, compute: Compute, prompts: Sequence[str], count: int, held_out: int = 0
) -> tuple[list[EncodedClip], Generator]:
    """Return `count` clips to sample and then `held_out` others, and their generator.

    A task that needs pictures takes them from `open_clips`, with any `prompts` as their captions.
    The encoders are released afterwards.
    """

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
        clips = in_turn([replace(c, preview=Preview()) for _, c in found.clips(count + held_out)])
        if prompts:
            pairs = zip(clips, in_turn(prompts), strict=True)
            clips = [replace(c, conditions=c.conditions | embed(text)) for c, text in pairs]
    sampler = config.validation.model_copy(update={"cache": "none"})
    sampling = Generator(sampler, config.task, encoder.encoders, encoder.negative_text())
    encoder.release(keep_codecs=False)
    return clips, sampling


def sample_passes(
    denoiser: Callable[[], Denoiser],
    sampling: Generator,
    clips: Sequence[EncodedClip],
    seed: int,
    progress: Progress,
    before_step: Callable[[], None],
) -> list[dict[str, list[Pass]]]:
    """Sample each clip, unless `progress` has it, and return its kept passes by expert.

    The noise is not that of any seed that a user would sample with.
    """
    samples = []
    for number, clip in with_progress(enumerate(clips), len(clips), "Sampling"):
        if (saved := progress.load(name := f"sample-{number}")) is None:
            noise = derive_seed(seed, "calibration")
            saved = _record(denoiser(), sampling, clip, noise, number, before_step)
            progress.save(name, saved)
        branches = [clip.conditions, clip.conditions | sampling.negative(clip)]
        on_host = [{key: x.cpu() for key, x in each.items()} for each in branches]
        samples.append(_unpack(saved, on_host))
    return samples


def _record(
    denoiser: Denoiser,
    sampling: Generator,
    clip: EncodedClip,
    seed: int,
    number: int,
    before_step: Callable[[], None],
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
        result = sampling.latents(denoiser, clip, seed, number, before_step)
    if not all(x.isfinite().all() for x in result.values()):
        raise RunError(f"the sample of {clip.caption!r} is not finite: check the model's weights")
    kept: dict[str, Tensor] = {}
    for expert, own in calls.items():
        # One from each stretch of the schedule, at random, so that both branches come up.
        stretches = torch.arange(len(own)).tensor_split(min(PASSES_KEPT, len(own)))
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
