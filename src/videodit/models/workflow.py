"""A ComfyUI workflow under construction, in the form that ComfyUI's API takes and its page opens.

A family adds its loaders, conditions and decoders, around the sampler that is the same for all.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from videodit.core.shapes import ClipShape

VIDEO_PREFIX = "video/videodit"
"""Where ComfyUI saves the video. It also marks a workflow as ours."""
_SAMPLERS = {"euler": "euler", "unipc": "uni_pc", "renoise": "lcm"}


class Output(NamedTuple):
    """One of a node's outputs. As JSON it is ComfyUI's link."""

    node: str
    number: int = 0

    def at(self, number: int) -> "Output":
        return Output(self.node, number)


class Stretch(NamedTuple):
    """One expert's files, and its part of the sampling."""

    file: str
    branch: str | None
    sigmas: Sequence[float]
    guidance: float


@dataclass
class Workflow:
    """What is to be sampled, and the nodes so far."""

    task: str
    shape: ClipShape
    prompt: str
    negative_prompt: str
    solver: str
    stretches: Sequence[Stretch]
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def size(self) -> dict[str, int]:
        """The inputs of a node that makes an empty latent."""
        shape = self.shape
        return {
            "width": shape.width,
            "height": shape.height,
            "length": shape.frames,
            "batch_size": 1,
        }

    def add(self, kind: str, /, **inputs: object) -> Output:
        """Add a node, and return its first output."""
        self.nodes[name := str(len(self.nodes) + 1)] = {"class_type": kind, "inputs": inputs}
        return Output(name)

    def prompts(self, clip: Output) -> dict[str, Output]:
        """Encode the two prompts, as the inputs `positive` and `negative`."""
        texts = {"positive": self.prompt, "negative": self.negative_prompt}
        return {
            key: self.add("CLIPTextEncode", clip=clip, text=text) for key, text in texts.items()
        }

    def sample(
        self, models: Sequence[Output], prompts: dict[str, Output], latent: Output
    ) -> Output:
        """Denoise a latent by each expert in turn, on the sigmas that videodit uses."""
        sampler = self.add("KSamplerSelect", sampler_name=_SAMPLERS[self.solver])
        for model, own in zip(models, self.stretches, strict=True):
            if len(own.sigmas) < 2:  # a few steps may pass an expert by
                continue
            if own.branch:
                branch = {"lora_name": own.branch, "strength_model": 1.0}
                model = self.add("LoraLoaderBypassModelOnly", model=model, **branch)
            sigmas = self.add("ManualSigmas", sigmas=", ".join(f"{s:.6f}" for s in own.sigmas))
            noise = {"add_noise": own.sigmas[0] == 1, "noise_seed": 0}
            steps = {"sampler": sampler, "sigmas": sigmas, "cfg": own.guidance}
            latent = self.add(
                "SamplerCustom", model=model, latent_image=latent, **prompts, **noise, **steps
            )
        return latent

    def save(self, latent: Output, vae: Output, **sound: Output) -> None:
        """Decode a video's latent, and save it with any `audio`."""
        frames = self.add("VAEDecode", samples=latent, vae=vae)
        video = self.add("CreateVideo", images=frames, fps=float(self.shape.fps), **sound)
        self.add(
            "SaveVideo", video=video, filename_prefix=VIDEO_PREFIX, format="auto", codec="auto"
        )
