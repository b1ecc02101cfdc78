"""`videodit.load`: a model to sample from."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from os import PathLike, fspath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from videodit.config.serving import with_overrides
from videodit.config.specs import Config
from videodit.core.batch import EncodedClip
from videodit.core.console import warn
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import Unusable, UserError
from videodit.evaluation.generation import Generator, Video
from videodit.inputs.request import File, Request
from videodit.inputs.samples import SampleEncoder
from videodit.lora.adapter import AdapterFile
from videodit.models.adapters import warn_of_unattached
from videodit.models.denoiser import Denoiser
from videodit.quant import NVFP4QAT
from videodit.sampling.sampler import Sampler
from videodit.serving.calibration import served_scales
from videodit.serving.loading import as_served, load_denoiser
from videodit.serving.saved import Saved

_SIZES = ("frames", "height", "width", "fps")


def load(
    source: File,
    overrides: Sequence[str] = (),
    *,
    lora: Sequence[File | Mapping[str, Any]] = (),
    ema: bool = True,
    offload: bool = False,
    accelerator: Accelerator = "auto",
) -> "Model":
    """A run, a checkpoint, an export of any format, or a pretrained model's id, folder or variant.

    `overrides` change its saved config, as in `["precision=nvfp4_qat"]`. Each of `lora` is a file,
    or a dict of `path`, `scale` and `expert`. Weights load when it first samples.
    """
    given = [lora] if isinstance(lora, str | PathLike | Mapping) else lora
    try:
        files = [each if isinstance(each, Mapping) else fspath(each) for each in given]
        adapters = TypeAdapter(list[AdapterFile]).validate_python(files)
    except ValidationError as error:
        raise UserError(f"lora takes paths, or dicts of path, scale and expert: {error}") from None
    saved = Saved.open(fspath(source), overrides, ema)
    compute = Compute.resolve(accelerator, saved.config.precision.compute_dtype)
    return Model(saved, compute, adapters, offload)


class Model:
    def __init__(
        self,
        saved: Saved,
        compute: Compute,
        adapters: Sequence[AdapterFile] = (),
        offload: bool = False,
    ) -> None:
        self.saved, self.compute, self._adapters, self.offloads = saved, compute, adapters, offload
        self.config: Config = saved.config
        warn_of_unattached(adapters, self.config.model)
        if adapters and saved.is_packed:
            warn("an adapter on a packed model rounds its weights twice: its run would do better")

    @cached_property
    def denoiser(self) -> Denoiser:
        recipe, on_gpu = self.config.precision, self.compute.device.type == "cuda"
        recipe.describe(self.compute.device)  # which refuses a kernel that cannot run
        is_static = isinstance(recipe, NVFP4QAT) and recipe.activation_scale == "static"
        return load_denoiser(
            self.saved,
            self.compute,
            served_scales(self.saved, self.compute) if is_static or self.saved.is_packed else {},
            adapters=self._adapters,
            streamed=self.offloads and not on_gpu,
            offload=self.offloads,
        )

    def describe(self) -> str:
        """The number of quantized layers, and the kernel that runs."""
        layers = sum(map(len, self.denoiser.prepared.values()))
        recipe = as_served(self.saved).describe(self.compute.device)
        return f"{layers:,} quantized layers: {recipe}" if layers else recipe

    def sample(self, prompt: str = "", **options: Any) -> Video:
        """`options`: `seed`; `frames`, `height`, `width`, `fps`; the files `images`, `control`,
        `mask` and `references`; and sampler settings such as `steps`, `solver`, `guidance` and
        `negative_prompt`. What is left out is as the run validated.
        """
        return next(self.sample_each([prompt], **options))

    def sample_each(
        self,
        prompts: Sequence[str],
        *,
        seed: int | None = None,
        images: Sequence[File] = (),
        control: File | None = None,
        mask: File | None = None,
        references: Sequence[File] = (),
        **settings: Any,
    ) -> Iterator[Video]:
        """As `sample`. Each prompt has its own noise, and all are encoded before any is sampled."""
        request = Request.of(images, control, mask, references)
        config = self._configured(request, settings)
        encoder = SampleEncoder(config, self.compute, [], self._encoder.encoders)
        clips = [self._encode(encoder, request, config, prompt) for prompt in prompts]
        generator = Generator(
            config.validation, config.task, encoder.encoders, encoder.negative_text()
        )
        for name in ("text", "image") if self.offloads else ():
            encoder.encoders.release(name)
        seed = config.validation.seed if seed is None else seed
        return (
            generator.decode(generator.latents(self.denoiser, clip, seed, number), clip)
            for number, clip in enumerate(clips)
        )

    @cached_property
    def _encoder(self) -> SampleEncoder:
        return SampleEncoder(self.config, self.compute, [])

    def _configured(self, request: Request, settings: dict[str, Any]) -> Config:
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
        self, encoder: SampleEncoder, request: Request, config: Config, prompt: str
    ) -> EncodedClip:
        try:
            clip = encoder.encode(request.clip(prompt, config.data.shape, config.task))
        except Unusable as reason:
            raise UserError(str(reason)) from None
        if clip.name in encoder.truncated:
            warn(f"a prompt is cut at the token limit: {prompt[:40]}...")
        return clip
