"""The Family seam: everything that differs between one video model and another."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents, Sound
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape, Geometry
from videodit.core.spec import Component
from videodit.parallel.mesh import Mesh, MeshShape

Weights = Iterable[tuple[str, Tensor]]
"""Named tensors, one at a time, so that no whole second copy of a model is ever held."""

SigmaWindow = tuple[float, float]
"""The lowest and highest shifted sigma that a denoiser serves."""


class Codec(Protocol):
    """Between video [B, 3, T, H, W] in [-1, 1] and normalised fp32 latents [B, C, t, h, w]."""

    def encode(self, video: Tensor) -> Tensor: ...

    def decode(self, latents: Tensor, tiled: bool = False) -> Tensor: ...


class SoundCodec(Protocol):
    """For one clip. It may give more tokens than the clip lasts, and the caller cuts those."""

    def encode(self, sound: Sound) -> Tensor:
        """At its `SoundFormat`'s rate, to normalised fp32 latents [1, tokens, C]."""

    def decode(self, latents: Tensor) -> Sound: ...


class TextEncoder(Protocol):
    def encode(self, caption: str) -> Conditions:
        """The caption's tensors, with a batch size of 1."""


class ImageEncoder(Protocol):
    def encode(self, picture: Tensor) -> Tensor:
        """[H, W, 3] uint8 to fp32 [1, tokens, width]."""


@dataclass(frozen=True)
class Inputs:
    """What a model was built to take beside text. Each names an entry of `Conditions`."""

    frames: Literal["channels", "prefix"] | None = None
    """How it is given some of the video's frames: in `frames`, or as a clean `prefix`."""
    images: int = 0
    """How many of those frames it also takes from the image encoder."""
    image_shape: tuple[int, int] = (0, 0)
    """The tokens and width of each."""
    control_branch: str | None = None
    """If it takes `control`, a regular expression for the parameters that read it."""

    @property
    def is_plain(self) -> bool:
        """Whether it can do without any of them."""
        return self.frames != "channels" and self.control_branch is None


class Family(Component):
    """Describes a model and builds its parts. It holds no weights itself."""

    layer_sets: ClassVar[dict[str, str]]
    """Regular expressions for the linears that a precision may take. The first is the default."""
    self_attention: ClassVar[str | None] = None
    """One for the modules whose attention it can quantize."""
    adapted_layers: ClassVar[str] = ""
    """One for the linears of its blocks that LoRA takes by default."""
    expert_labels: ClassVar[dict[str, str]] = {}
    """If there can be several experts, the word by which files and metrics name each."""

    family: str
    variant: str
    pretrained: str | None

    @abstractmethod
    def geometry(self) -> Geometry:
        """Reads no weights, so this is also where a bad `pretrained` is refused."""

    def check(self) -> None:
        """Refuse settings that do not fit the model's configs."""

    def check_source(self, example: str, for_real: Sequence[str], sizes: Sequence[str]) -> None:
        """For a family whose `nano` variants have no weights, and take these sizes from the config.

        `example` is a real variant, and `for_real` are the keys that only those can use.
        """
        variant = f"model.variant={self.variant}"
        if not self.variant.startswith("nano"):
            if self.pretrained is None:
                raise ValueError(f"{variant} needs model.pretrained: set it, or use {example}")
            if keys := self.changed(*sizes):
                raise ValueError(f"model.{keys[0]} comes from the pretrained model: remove it")
        elif self.pretrained is not None:
            raise ValueError(f"{variant} has no pretrained weights: set only one of the two")
        elif keys := self.changed(*for_real):
            raise ValueError(f"model.{keys[0]} needs model.pretrained or a real model.variant")
        elif keys := [key for key in sizes if getattr(self, key) is None]:
            raise ValueError(f"model.{keys[0]} must be given for nano")

    def origin(self) -> str:
        """The setting that decides which denoiser it is, for a message."""
        return self.pretrained or f"model.variant={self.variant}"

    def inputs(self) -> Inputs:
        return Inputs()

    def with_sound(self, present: bool) -> Self:
        """Once it is known whether any training sample has sound."""
        return self

    def idle_part(self) -> str | None:
        """A regular expression for what has no effect in this run: it is frozen, and left dense."""
        return None

    @abstractmethod
    def starts_random(self) -> bool:
        """Whether `initial_weights` are untrained."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Lines for the banner."""

    def experts(self) -> dict[str, SigmaWindow]:
        """The denoising networks by their diffusers subfolder, from the noisiest window down."""
        return {"transformer": (0.0, 1.0)}

    def trained_experts(self) -> list[str]:
        return list(self.experts())

    @abstractmethod
    def build(self, expert: str) -> nn.Module:
        """The diffusers model, with parameters on the meta device and real buffers."""

    @abstractmethod
    def initial_weights(self, expert: str, seed: int) -> Weights: ...

    def adapted_name(self, name: str) -> str:
        """The diffusers name of a tensor, from its name in any trainer's adapter."""
        return name

    def original_name(self, name: str) -> str:
        """A tensor's name in its makers' own files, which ComfyUI reads."""
        raise UserError(f"{self.family} has no ComfyUI format: use another --format")

    def rest_of_single_file(self) -> tuple[Weights, dict[str, str]]:
        """The tensors and the metadata that such a file needs beside an expert's."""
        return (), {}

    def pipeline_index(self, task: str) -> dict[str, Any]:
        """Its `model_index.json`, with a tuple of library and class for each part."""
        return {}

    def save_encoders(self, folder: Path) -> None:
        """Each part of that index that is no expert, as diffusers lays them out."""

    @abstractmethod
    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        """The units of activation checkpointing and sharding."""

    def trunk(self, model: nn.Module) -> Sequence[nn.Module]:
        """The blocks that the latents pass through, in order."""
        return self.blocks(model)

    def check_split(self, shape: MeshShape, block_size: int) -> None:
        """Refuse context or tensor sizes that do not fit. `block_size` is the precision's."""
        raise UserError(
            f"{self.family} has no context or tensor parallelism: leave strategy.ulysses, "
            "strategy.ring and strategy.tensor at 1"
        )

    def split(self, model: nn.Module, mesh: Mesh) -> None:
        """Apply context and tensor parallelism to the model, which is still on the meta device."""
        raise NotImplementedError

    @abstractmethod
    def load_codec(self, compute: Compute) -> Codec: ...

    @abstractmethod
    def load_text_encoder(self, compute: Compute) -> TextEncoder: ...

    def load_image_encoder(self, compute: Compute) -> ImageEncoder:
        raise NotImplementedError

    def load_sound_codec(self, compute: Compute) -> SoundCodec:
        raise NotImplementedError

    def outline_codec(self) -> Codec:
        """For `videodit plan`, which calls it among fake tensors: one that reads no weights."""
        if self.pretrained is not None:
            raise UserError(f"{self.family} cannot be planned: give its Family an outline_codec")
        return self.load_codec(Compute(torch.device("cpu"), torch.float32))

    def encoder_bytes(self, dtype: torch.dtype) -> dict[str, int]:
        """Likewise, what the weights of each take once loaded. The keys are `encoder_ids`'s."""
        return {}

    @abstractmethod
    def check_files(self, *, experts: Sequence[str] = (), encoders: Sequence[str] = ()) -> None:
        """Refuse a part that will be needed and could not load, before anything else does."""

    @abstractmethod
    def encoder_ids(self) -> dict[str, str | None]:
        """For `codec`, `text` and any `image` or `sound`, a digest of it; None if it is absent."""

    @abstractmethod
    def caption_overflow(self) -> Callable[[str], bool]:
        """A test of whether the text encoder cuts a caption short. It loads no weights."""

    @abstractmethod
    def velocity(
        self, model: nn.Module, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        """The predicted noise minus data. sigma: fp32 [B]; 1 is pure noise."""

    @abstractmethod
    def forward_flops(self, shape: ClipShape) -> int:
        """Of the blocks' matrix products, for one clip."""

    def attention_flops(self, shape: ClipShape) -> int:
        """The part of those that involves no weight."""
        return 0
