"""Sampling from a saved model. `videodit.Model` adds exporting and quantizing to this."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from videodit.config.serving import with_overrides
from videodit.config.specs import Config
from videodit.core.batch import Clip, EncodedClip, Preview
from videodit.core.console import warn
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import Unusable, UserError
from videodit.core.shapes import ClipShape
from videodit.core.version import __version__
from videodit.data.buckets import Grid
from videodit.data.captions import with_trigger
from videodit.data.encoder import SampleEncoder
from videodit.data.reader import read_extra
from videodit.data.source import HEAVY_CROP
from videodit.files.checksums import digest_of
from videodit.files.store import Store
from videodit.inference.activation_scales import ActivationMeter
from videodit.inference.generation import Generator, Video
from videodit.inference.loading import load_denoiser, served_recipe
from videodit.inference.prompts import Prompt
from videodit.lora.adapter import AdapterFile
from videodit.lora.keys import adapter_files_among
from videodit.media.frames import MediaInfo, View
from videodit.media.read import probe
from videodit.models.adapters import text_changes
from videodit.models.attention import choose
from videodit.models.blocks.offload import Offload
from videodit.models.denoiser import Denoiser
from videodit.models.encoders import Encoders
from videodit.models.family import Inputs
from videodit.models.parts import digest_once
from videodit.quant.pairing import rounds_activations
from videodit.runs.checkpoints import refuse_if_pruned
from videodit.runs.saved import SavedModel
from videodit.runs.weights import adapter_for
from videodit.sampling import Sampler
from videodit.tasks import ImageToVideo, Task

File = str | PathLike[str]
_WORDS = {
    "source": "an image",
    "control": "a control video",
    "mask": "a mask",
    "reference": "a reference",
}


_SIZES = ("frames", "height", "width", "fps")


class ServedModel:
    """A saved model and its LoRAs on one device. Its weights load when it first samples."""

    def __init__(
        self,
        saved: SavedModel,
        compute: Compute,
        adapters: Sequence[AdapterFile] = (),
        offload: bool = False,
    ) -> None:
        saved = saved.with_trigger_of(adapters)
        self.saved, self.compute, self.adapters, self.offloads = saved, compute, adapters, offload
        self.config: Config = saved.config
        self._strength = 1.0
        saved.check_takes_adapters(adapters)
        self._text_changes = text_changes(adapters, self.config.model)

    @property
    def accelerator(self) -> Accelerator:
        return "cuda" if self.compute.device.type == "cuda" else "cpu"

    @cached_property
    def denoiser(self) -> Denoiser:
        """The transformer of each expert, loaded on first use."""
        recipe = self.config.precision
        offload: Offload = "none"
        if self.offloads:
            offload = "blocks" if self.compute.device.type == "cuda" else "disk"
        recipe.describe(self.compute.device)  # which refuses a kernel that cannot run
        trained_dense = self.config.lora_rounding == "after" and self.saved.in_trained_precision
        if trained_dense and not self.saved.has_own_codes:
            warn(
                f"{self.saved.location} trained dense, and is only rounded to nearest here: use "
                "its calibrated export, such as export-nvfp4, or add precision=bf16"
            )
        needs_scales = recipe.has_static_scales or self.saved.has_input_scales
        scales = ActivationMeter(self.saved, self.compute).scales() if needs_scales else {}
        trainer = self.config.trainer
        denoiser = load_denoiser(
            self.saved,
            self.compute,
            scales,
            adapters=self.adapters,
            offload=offload,
            strength=self._strength,
            compiles=trainer.compile is True,
        )
        if trainer.changed("attention"):  # `auto` is torch's own choice, which every launch repeats
            width = getattr(next(denoiser.children()), "config", {}).get("attention_head_dim", 128)
            denoiser.attention = choose(trainer.attention, self.compute, 0, width)
        return denoiser

    def describe(self, **options: Any) -> str:
        """Return the number of quantized layers and the kernel that runs. It loads the weights.

        It also says if guidance's passes are paired, under any `options` of `sample`.
        """
        sampler = self.config.validation
        if settings := {k: v for k, v in options.items() if k in Sampler.model_fields}:
            sampler = self._configured(_Request({}), settings).validation
        return self.describe_under(sampler)

    def describe_under(self, sampler: Sampler) -> str:
        """Return the quantized layers, their kernel, and whether `sampler` pairs their passes."""
        layers = sum(map(len, self.denoiser.prepared.values()))
        recipe = served_recipe(self.saved).describe(self.compute.device)
        if sampler.is_guided and sampler.paired and rounds_activations(self.denoiser):
            recipe += "; guidance's passes paired"
        return f"{layers:,} quantized layers: {recipe}" if layers else recipe

    def sample(self, prompt: str = "", **options: Any) -> Video:
        """Generate one video.

        `options` are `seed`; `frames`, `height`, `width` and `fps`; the files `images`, `control`,
        `mask` and `references`; and sampler settings such as `steps`, `solver`, `guidance`,
        `negative_prompt` and `dense_first_steps`. What is left out is as in the run's validation.
        """
        return next(self.sample_each([prompt], **options))

    def sample_each(
        self,
        prompts: Sequence[str | Prompt],
        *,
        seed: int | None = None,
        images: Sequence[File] = (),
        control: File | None = None,
        mask: File | None = None,
        references: Sequence[File] = (),
        skip: Collection[int] = (),
        **settings: Any,
    ) -> Iterator[Video]:
        """Generate a video for each prompt, with the options of `sample`.

        Each prompt has its own noise, and all are encoded before any is sampled. What a line of a
        prompts file asks for comes before the options. `skip` has the numbers, from 0, of prompts
        to leave out, which changes none of the other videos.
        """
        grid, encoders = Grid.of(self.config.model.geometry()), self._encoder.encoders
        jobs, setups = [], {}
        for number, each in enumerate(prompts):
            if number in skip:
                continue
            prompt = Prompt(each) if isinstance(each, str) else each
            if prompt.strength is not None:
                self._check_has_lora()
            request = _Request.of(prompt.images or images, control, mask, references)
            size = prompt.size_on(grid)
            if (key := (bool(prompt.images), *size.items())) not in setups:
                config = self._configured(request, settings | size)
                encoder = SampleEncoder(config.data_settings, self.compute, [], encoders)
                negative = encoder.negative_text()
                generator = Generator(config.validation, config.task, encoders, negative)
                setups[key] = config, encoder, generator
            config, encoder, generator = setups[key]
            clip = self._encode(encoder, request, config, prompt.text)
            preview = Preview(prompt.seed, prompt.strength)
            jobs.append((number, generator, replace(clip, preview=preview)))
        if self.offloads:
            encoders.release("text")
            encoders.release("image")
        seed = self.config.validation.seed if seed is None else seed
        return (
            generator.decode(
                generator.latents(self._at_strength(clip.preview.strength), clip, seed, n), clip
            )
            for n, generator, clip in jobs
        )

    def stamp(self, *request: object) -> str:
        """Return a digest of this model and a request, by which a finished video is known."""
        record, compute = self.saved.record, self.compute
        adapters = [(file, digest_once(Path(file.path))) for file in self.adapters]
        settings = self.config.model_dump(mode="json", exclude={"trainer"})
        model = (self.saved.describe(), record and record.dumps(), settings, adapters)
        return digest_of(__version__, compute.device.type, compute.dtype, *model, *request)

    def unload(self) -> None:
        """Free the weights and the encoders. They load again when it next samples."""
        if not (loaded := vars(self).keys() & {"denoiser", "_encoder"}):
            return
        for name in loaded:
            delattr(self, name)
        gc.collect()  # the blocks are held in reference cycles
        torch.cuda.empty_cache()
        if self.offloads and self.compute.device.type == "cuda":
            torch.accelerator.empty_host_cache()  # or torch would keep the blocks' pinned memory

    def _check_has_lora(self) -> None:
        for path, _, _ in self._text_changes:
            raise UserError(f"{path} changes the text encoder too: scale it as --lora FILE:SCALE")
        has_own = any(map(self.saved.factors, self.config.model.experts()))
        is_in_codes = self.saved.has_own_codes and self.config.lora_rounding != "beside"
        if not (self.adapters or has_own) or (has_own and is_in_codes):
            raise UserError(
                f"a prompt asks for a LoRA's strength, and {self.saved.location} has none to "
                "scale: sample a LoRA run, add --lora, or remove the strength"
            )

    def _at_strength(self, strength: float | None) -> Denoiser:
        """Return the denoiser with its LoRAs scaled. They are merged, so a change loads it anew."""
        if (strength := 1.0 if strength is None else strength) != self._strength:
            vars(self).pop("denoiser", None)
            self._strength = strength
        return self.denoiser

    @cached_property
    def _encoder(self) -> SampleEncoder:
        settings, offloads = self.config.data_settings, self.config.data.offload_text_encoder
        encoders = Encoders(settings.model, self.compute, offloads, self._text_changes)
        return SampleEncoder(settings, self.compute, [], encoders)

    def _configured(self, request: "_Request", settings: dict[str, Any]) -> Config:
        """Return the config with one call's settings, and with the task that its files ask for."""
        if unknown := sorted(settings.keys() - {*_SIZES, *Sampler.model_fields}):
            raise UserError(
                f"{unknown[0]} is not a setting: use {', '.join([*_SIZES, *Sampler.model_fields])}"
            )
        changes = {f"{'data' if k in _SIZES else 'validation'}.{k}": v for k, v in settings.items()}
        if "guidance" in settings:  # as in training, it is then for every expert and modality
            changes = {"validation.guidance_2": None, "validation.audio_guidance": None} | changes
        own = self.config.validation
        steps = settings.get("steps", own.steps)
        stops_early = settings.get("solver", own.solver) == "renoise" and isinstance(steps, int)
        if steps != own.steps and not (stops_early and steps <= len(own.sigmas or ())):
            changes = {"validation.sigmas": None} | changes
        task = request.task_for(self.config.task, self.config.model.inputs())
        saved = self.config.model_dump(mode="json")
        return with_overrides(saved, changes, [f"task={task}"] if task else [])

    def _encode(
        self, encoder: SampleEncoder, request: "_Request", config: Config, prompt: str
    ) -> EncodedClip:
        prompt = with_trigger(prompt, config.data.trigger)
        try:
            clip = encoder.encode(request.clip(prompt, config.data.shape, config.task))
        except Unusable as reason:
            raise UserError(str(reason)) from None
        if clip.name in encoder.truncated:
            warn(f"a prompt is cut at the token limit: {prompt[:40]}...")
        return clip


@dataclass(frozen=True)
class _Request:
    """The images and videos that one call of `Model.sample` is conditioned on."""

    files: dict[str, list[Path]]
    """The files of each kind: `source`, `control`, `mask` or `reference`."""

    @classmethod
    def of(
        cls,
        images: Sequence[File],
        control: File | None,
        mask: File | None,
        references: Sequence[File],
    ) -> "_Request":
        given = {"source": images, "control": control, "mask": mask, "reference": references}
        listed = {r: [f] if isinstance(f, str | PathLike) else f for r, f in given.items() if f}
        return cls(
            {role: [Path(file).expanduser() for file in own] for role, own in listed.items()}
        )

    def task_for(self, trained: Task, inputs: Inputs) -> str | None:
        """Return the task to switch to, for a model that does `t2v` and `i2v` alike, or None."""
        if inputs.frames != "prefix" or trained.label not in ("t2v", "i2v"):
            return None
        wanted = "i2v" if "source" in self.files else "t2v"
        return None if wanted == trained.label else wanted

    def clip(self, prompt: str, shape: ClipShape, task: Task) -> Clip:
        """Read the files into a clip with no pixels. Raise UserError if they do not suit `task`."""
        if unused := [role for role in self.files if role not in task.reads.roles]:
            raise UserError(f"task={task.label} has no use for {_WORDS[unused[0]]}: remove it")
        images = len(self.files.get("source", ()))
        if isinstance(task, ImageToVideo) and images != len(task.given):
            raise UserError(
                f"task={task.label} takes {len(task.given)} of --image, and has {images}"
            )
        if task.needs.source and not images:
            raise UserError(f"task={task.label} needs its source: give it as --image")
        extras = {}
        for role, files in self.files.items():
            for number, path in enumerate(files):
                try:
                    with path.open("rb") as file:
                        info = probe(file)
                        if role == "source":
                            _warn_if_cropped(path, info, shape)
                        extras[f"{role}.{number}"] = read_extra(file, info, role, shape, View(), 0)
                except (OSError, Unusable) as reason:
                    raise UserError(f"{path} cannot be used: {reason}") from None
        return Clip(prompt, prompt, shape, None, extras)


def _warn_if_cropped(path: Path, info: MediaInfo, shape: ClipShape) -> None:
    if (lost := info.cropped_share(shape.height, shape.width)) > HEAVY_CROP:
        warn(
            f"{path} is {info.height}x{info.width}, so {lost:.0%} of it is cropped to make "
            f"{shape.height}x{shape.width}: --height and --width set another size"
        )


def adapter_files(lora: Sequence[File | Mapping[str, Any]]) -> list[AdapterFile]:
    """Check the `lora` argument of `load`."""
    given = [lora] if isinstance(lora, str | PathLike | Mapping) else lora
    try:
        files = [each if isinstance(each, Mapping) else fspath(each) for each in given]
        checked = TypeAdapter(list[AdapterFile]).validate_python(files)
    except ValidationError as error:
        raise UserError(f"lora takes paths, or dicts of path, scale and expert: {error}") from None
    return [each for file in checked for each in _inside(file)]


def _inside(file: AdapterFile) -> list[AdapterFile]:
    """Return the adapter of each expert in a run, a checkpoint or an export, or else the file."""
    folder = adapter_for(given := Store.at(file.path)) or given
    refuse_if_pruned(folder)
    names = adapter_files_among(folder.names())
    if not names or (file.expert and len(names) > 1):
        return [file]
    return [file.model_copy(update={"path": str(folder / name)}) for name in names]
