"""Generating a video from an encoded clip's conditions, and the target to score it against."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from videodit.core.batch import Clip, Conditions, EncodedClip, Latents, Sound, to_pixels
from videodit.core.errors import RunError, UserError
from videodit.core.seeding import generator
from videodit.files.atomic import write_bytes
from videodit.files.inventory import SAMPLE_MARK
from videodit.media.html import Media, render
from videodit.media.similarity import ms_ssim
from videodit.media.write import encode_png, write_mp4
from videodit.models.denoiser import Denoiser
from videodit.models.encoders import Encoders
from videodit.sampling import Sampler, sample
from videodit.tasks.task import Task


@dataclass(frozen=True)
class Video:
    """A generated video. A notebook plays it, and `save` writes it to a file."""

    pixels: Tensor
    """[T, H, W, 3], uint8 RGB, on the CPU."""
    fps: float
    sound: Sound | None = None
    """The audio track, from a model that makes one."""

    def save(self, path: str | PathLike[str], comment: str = "") -> None:
        """Write it as an .mp4 or, if it has one frame, as a .png, with any `comment` in it."""
        comment = f"{SAMPLE_MARK} {comment}".strip()
        check_suffix(path := Path(path), len(self.pixels))
        if path.suffix.lower() == ".mp4":
            write_mp4(path, self.pixels, self.fps, sound=self.sound, comment=comment)
        else:
            write_bytes(path, encode_png(self.pixels[0], comment))

    def _repr_html_(self) -> str:
        return render("notebook_video.html", media=Media.encode(self.pixels, self.fps, self.sound))

    def __repr__(self) -> str:
        frames, height, width, _ = self.pixels.shape
        sound = ", with sound" if self.sound else ""
        return f"<Video of {frames}x{height}x{width} at {self.fps:g} fps{sound}>"


def check_suffix(path: Path, frames: int) -> None:
    """Raise UserError unless a video of this many frames can be saved under `path`."""
    if path.suffix.lower() not in ((".mp4", ".png") if frames == 1 else (".mp4",)):
        raise UserError(f"{path} should end in .mp4, or for one frame in .png")


@dataclass(frozen=True)
class Target:
    """A validation clip, with what its sample is shown beside and scored against."""

    label: str
    encoded: EncodedClip
    video: Video | None
    """What a sample is scored against: the clip, or its decoded latents, or nothing."""
    ceiling: float | None
    """The score of the clip's own latents: what the VAE alone loses."""
    source: Tensor | None
    """The pixels that the task conditions on, if it shows any."""


@dataclass(frozen=True)
class Generator:
    """A sampler, a task and the encoders: all that generating takes, besides the denoiser."""

    sampler: Sampler
    task: Task
    encoders: Encoders
    negative_text: Conditions

    def latents(
        self,
        denoiser: Denoiser,
        clip: EncodedClip,
        seed: int,
        number: int,
        before_step: Callable[[], None] = lambda: None,
    ) -> Latents:
        """Sample a clip's latents. The noise depends only on the seed and the clip's number.

        A clip with a seed of its own gets the noise that `videodit sample` has for that seed.
        """
        if clip.preview.seed is not None:
            seed, number = clip.preview.seed, 0
        source, sampler = generator(seed, "validation", number), self.sampler

        def noise() -> Latents:
            shapes = clip.latents.items()
            drawn = {m: torch.randn(x.shape, generator=source).to(x.device) for m, x in shapes}
            return self.task.start(drawn, clip.conditions)

        return sample(
            denoiser,
            noise(),
            clip.conditions,
            sampler.schedule(denoiser.geometry.tokens(clip.shape)),
            sampler.guide(list(denoiser.windows), self.negative(clip)),
            before_step,
            solver=sampler.solver,
            cache=sampler.cache,
            fresh_noise=noise,
            unquantized_steps=sampler.unquantized_steps,
            paired=sampler.paired,
        )

    def guided_step(
        self, denoiser: Denoiser, clip: EncodedClip, latents: Latents, number: int
    ) -> list[Tensor]:
        """Return the guided velocity of one of the sampler's steps, times sigma, on the host."""
        sampler, device = self.sampler, denoiser.compute.device
        clean = sample(
            denoiser,
            {modality: x.to(device) for modality, x in latents.items()},
            clip.conditions,
            [sampler.schedule(denoiser.geometry.tokens(clip.shape))[number], 0.0],
            sampler.guide(list(denoiser.windows), self.negative(clip)),
            unquantized_steps=[0] if number in sampler.unquantized_steps else [],
            paired=sampler.paired,
        )
        return [x.cpu() - clean[modality].cpu() for modality, x in latents.items()]

    def negative(self, clip: EncodedClip) -> Conditions:
        """Return the conditions that guidance steers away from."""
        return self.negative_text | self.task.negative(clip.conditions)

    def decode(self, latents: Latents, clip: EncodedClip) -> Video:
        if not all(x.isfinite().all() for x in latents.values()):
            raise RunError("a sample is not finite: try a lower optim.lr, or less guidance")
        video = self.task.video(latents, clip.conditions)
        tiled, is_exact = self.sampler.tiled_decoding, self.sampler.decoding == "fp32"
        pixels = to_pixels(self.encoders.decode(video, tiled, is_exact)).cpu()
        return Video(pixels, clip.shape.fps, self.encoders.heard(latents, clip.conditions))

    def target(self, number: int, clip: Clip | EncodedClip, encoded: EncodedClip) -> Target:
        """Return what the sample of this clip is scored against."""
        video, ceiling, source = None, None, None
        if isinstance(clip, EncodedClip):
            video = self.decode(encoded.latents, encoded)
        elif clip.pixels is not None:
            video = Video(clip.pixels, clip.shape.fps, clip.sound)
            ceiling = ms_ssim(self.decode(encoded.latents, encoded).pixels, clip.pixels)
        if self.task.shows_source:
            shown = self.task.source(encoded.latents, encoded.conditions, self.encoders.codec)
            source = to_pixels(shown).cpu()
        return Target(label_for(number, clip), encoded, video, ceiling, source)


def label_for(number: int, clip: Clip | EncodedClip) -> str:
    """Return the stem of a validation video: from its clip's file, or else from its prompt."""
    is_prompt = isinstance(clip, Clip) and clip.pixels is None
    return label_of(number, clip.caption if is_prompt else PurePosixPath(clip.name).stem)


def label_of(number: int, text: str) -> str:
    """Return a file name, without a suffix, from a number and a caption."""
    return f"{number:02d}-{re.sub(r'[^A-Za-z0-9_-]+', '_', text)[:60]}"
