"""The Family base class: everything that differs between one video model and another."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents, Sound
from videodit.core.chunks import LazyChunk
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.shapes import ClipShape, Geometry
from videodit.core.spec import Component
from videodit.models.parts import Rules
from videodit.models.workflow import Workflow
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.quant.recipe import FUSED_LAYERS

Weights = Iterable[tuple[str, Tensor]]
"""Named tensors, one at a time, so that no whole second copy of a model is ever held."""

SigmaWindow = tuple[float, float]
"""The lowest and highest shifted sigma that an expert serves."""


@dataclass(frozen=True)
class Inputs:
    """The `Conditions` that a model was built to take beside text. They decide its tasks."""

    frames: Literal["channels", "prefix"] | None = None
    """How it is given some of the video's frames: as the channels of `frames`, or as `prefix`."""
    images: int = 0
    """How many of those frames it also takes from the image encoder."""
    image_shape: tuple[int, int] = (0, 0)
    """The tokens and width of each encoded image."""
    control_branch: str | None = None
    """A regular expression for the parameters that read `control`, if the model takes that."""
    takes_prefix: bool = True
    """Whether `velocity` reads a `prefix` of clean frames, which `task=pairs` gives any model."""

    @property
    def is_plain(self) -> bool:
        """Whether the model can run on text alone."""
        return self.frames != "channels" and self.control_branch is None


@dataclass(frozen=True)
class SingleFileRules:
    """What the programs that read a family's `comfyui` export ask of it."""

    dtype: torch.dtype | None = None
    """The one dtype of all tensors but tables and scales, if a reader runs them as they are."""
    needs_input_scale: bool = False
    """Whether a reader has no dynamic activation scales for NVFP4."""
    mixes_formats: bool = True
    """Whether every reader takes FP8 layers beside NVFP4 ones."""


@dataclass(frozen=True)
class KnownAs:
    """The released model that a serving engine should take this one for."""

    kind: str
    """Its name in the table of `export.engines`."""
    hub_id: str


@dataclass(frozen=True)
class Sparsity:
    """The settings of a model's sparse attention."""

    share: float
    """The share of tiles that each tile skips."""
    ramp: int | float | Literal["auto"]
    """The step, or the fraction of a run, at which training reaches that share."""


class Codec(Protocol):
    """A video VAE, or a formula that stands in for one."""

    def encode(self, video: Tensor) -> Tensor:
        """Turn video [B, 3, T, H, W] in [-1, 1] into normalised fp32 latents [B, C, t, h, w]."""

    def decode(self, latents: Tensor, tiled: bool = False) -> Tensor:
        """Turn normalised latents into video in [-1, 1]. `tiled` asks it to use less memory."""


class SoundCodec(Protocol):
    """An audio VAE with its vocoder, or a formula for them. It takes one clip at a time."""

    def encode(self, sound: Sound) -> Tensor:
        """Turn sound at the `SoundFormat`'s rate into normalised fp32 latents [1, tokens, C].

        It may return more tokens than the clip lasts. The caller cuts those.
        """

    def decode(self, latents: Tensor) -> Sound:
        """Turn normalised latents [1, tokens, C] into sound."""


class TextEncoder(Protocol):
    """All of a model's text encoders, with their tokenizers."""

    def encode(self, caption: str) -> Conditions:
        """Return the tensors of `LatentFormat.text_tensors`, each with a batch size of 1."""


class ImageEncoder(Protocol):
    """A vision encoder, such as CLIP, for a model that is given pictures as tokens."""

    def encode(self, picture: Tensor) -> Tensor:
        """Turn a uint8 picture [H, W, 3] into fp32 tokens [1, tokens, width]."""


class Family(Component):
    """A kind of flow-matching video model, such as Wan: its settings, and how to build and call it.

    It is the `model` section of the config, and holds no weights itself. An expert is one denoising
    network, named as its diffusers folder. Most models have only `transformer`.

    A subclass sets `layer_sets` and implements the abstract methods. Every other method has a
    default that suits a text-to-video model with one expert.
    """

    layer_sets: ClassVar[dict[str, str]]
    """A regular expression over linears for each `precision.layers`. The first is the default."""
    self_attention: ClassVar[str | None] = None
    """A regular expression for the modules whose attention a precision may quantize."""
    adapted_layers: ClassVar[str] = ""
    """A regular expression for the blocks' linears that LoRA adapts by default."""
    expert_labels: ClassVar[dict[str, str]] = {}
    """The word by which files and metrics name each expert, if there can be several."""
    fused_layers: ClassVar[tuple[str, ...]] = FUSED_LAYERS
    """The linears that serving engines join into one product, as in `Anatomy.fused`."""
    engine_names: ClassVar[dict[str, Rules]] = {}
    """The way from its layers' names to those in each serving engine that has others."""
    has_dynamic_shift: ClassVar[bool] = False
    """Whether its diffusers pipeline tells the scheduler a shift for the clip's size."""
    single_file: ClassVar[SingleFileRules] = SingleFileRules()
    """What the readers of its `comfyui` export ask for."""

    family: str
    variant: str
    pretrained: str | None

    # What every family implements.

    @abstractmethod
    def geometry(self) -> Geometry:
        """Return how the model turns pixels and text into tokens.

        It reads no weights and is called early, so it is also where to refuse a bad `pretrained`.
        """

    @abstractmethod
    def build(self, expert: str) -> nn.Module:
        """Return the diffusers model, with parameters on the meta device and real buffers."""

    @abstractmethod
    def initial_weights(self, expert: str, seed: int) -> Weights:
        """Return the weights that training starts from: pretrained, or drawn from `seed`."""

    @abstractmethod
    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        """Return the transformer blocks, the units of activation checkpointing and sharding."""

    @abstractmethod
    def velocity(
        self, model: nn.Module, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        """Call the model, and return its prediction of noise minus data.

        sigma: fp32 [B], where 1 is pure noise.
        """

    @abstractmethod
    def load_codec(self, compute: Compute) -> Codec:
        """Load the video VAE onto the device."""

    @abstractmethod
    def load_text_encoder(self, compute: Compute) -> TextEncoder:
        """Load the text encoders onto the device."""

    @abstractmethod
    def encoder_ids(self) -> dict[str, str | None]:
        """Return an id for `codec`, `text` and any `image` or `sound` encoder, such as a digest.

        Encoded tars record the ids and are refused under others, so an id must change whenever its
        encoder's results do. None means that the encoder's files are absent.
        """

    # Checks and messages.

    def check(self) -> None:
        """Raise ValueError if the settings do not fit the model's configs."""

    def check_files(self, *, experts: Sequence[str] = (), encoders: Sequence[str] = ()) -> None:
        """Raise UserError, before anything loads, if one of these parts could not be loaded."""

    def is_downloaded(self, encoder: str) -> bool:
        """Return whether one of the encoders of `encoder_ids` would load with no download."""
        return True

    def encoder_ids_at_hand(self, needed: Collection[str] = ()) -> dict[str, str | None]:
        """Return `encoder_ids`, with None for any that would be downloaded and is not `needed`."""
        return self.encoder_ids()

    def caption_overflow(self) -> Callable[[str], bool]:
        """Return a test of whether the text encoder cuts a caption short. It loads no weights."""
        return lambda caption: False

    def starts_random(self) -> bool:
        """Return whether `initial_weights` are untrained."""
        return self.pretrained is None

    def describe(self) -> list[str]:
        """Return the lines about the model for the banner at the start of a run."""
        doing = "from scratch" if self.starts_random() else f"fine-tuning {self.origin()}"
        return [f"{self.geometry().model} {self.variant}, {doing}"]

    def origin(self) -> str:
        """Return the setting that decides which model this is, for use in a message."""
        return self.pretrained or f"model.variant={self.variant}"

    # Other inputs, sound and several experts.

    def inputs(self) -> Inputs:
        """Return what the model takes beside text."""
        return Inputs()

    def load_image_encoder(self, compute: Compute) -> ImageEncoder:
        """Load the image encoder. A family needs this if its `Inputs` have `images`."""
        raise NotImplementedError

    def load_sound_codec(self, compute: Compute) -> SoundCodec:
        """Load the audio VAE. A family needs this if its `LatentFormat` has `sound`."""
        raise NotImplementedError

    def with_sound(self, present: bool) -> Self:
        """Return the settings to use, given whether any training sample has sound."""
        return self

    def idle_part(self) -> str | None:
        """Return a regular expression for layers that cannot affect the output in this run.

        They are frozen and left dense. DDP needs this of any parameter that gets no gradient.
        """
        return None

    def skipped_part(self) -> str | None:
        """Return a regular expression for those idle linears that the blocks never call.

        Only a full fine-tune loads their weights, since its checkpoints hold the whole model.
        """
        return None

    def experts(self) -> dict[str, SigmaWindow]:
        """Return each expert's sigma window, from the noisiest down."""
        return {"transformer": (0.0, 1.0)}

    def trained_experts(self) -> list[str]:
        """Return the names of the experts that this run trains."""
        return list(self.experts())

    def trunk(self, model: nn.Module) -> Sequence[nn.Module]:
        """Return the blocks that the latents pass through, in order, without any side branch."""
        return self.blocks(model)

    # Sparse attention.

    def sparse_attention(self) -> Sparsity | None:
        """Return its settings, if `build` gives the model a `tiler`."""
        return None

    def attending_to_all(self) -> Self:
        """Return the settings under which the same weights skip no tile, as a teacher's do."""
        return self

    def completed(self, expert: str, weights: Iterable[LazyChunk]) -> Iterable[LazyChunk]:
        """Return a run's starting weights, with any that `build` adds to the stock model."""
        return weights

    # Context and tensor parallelism.

    def check_split(self, shape: MeshShape, block_size: int) -> None:
        """Raise UserError if the context or tensor sizes do not fit the model.

        `block_size` is the precision's: that many neighbouring features must stay on one rank.
        """
        raise UserError(
            f"{self.family} has no context or tensor parallelism: leave strategy.ulysses, "
            "strategy.ring and strategy.tensor at 1"
        )

    def split(self, model: nn.Module, mesh: Mesh) -> None:
        """Apply context and tensor parallelism to the model, which is still on the meta device."""
        raise NotImplementedError

    # Exports: whole pipelines, ComfyUI's file and the model card.

    def pipeline_index(self, task: str) -> dict[str, Any]:
        """Return an export's `model_index.json`, with a (library, class) tuple for each part."""
        return {}

    def save_encoders(self, folder: Path) -> None:
        """Save each part of `pipeline_index` that is not an expert, in diffusers' layout."""

    def original_name(self, name: str) -> str:
        """Return a tensor's name in the files of the model's makers, which ComfyUI reads."""
        raise UserError(f"{self.family} has no ComfyUI format: use another --format")

    def rest_of_single_file(self) -> tuple[Weights, dict[str, str]]:
        """Return the tensors and metadata that a ComfyUI file needs beside an expert's weights."""
        return (), {}

    def single_file_usage(self, files: Sequence[str], formats: Collection[str]) -> str:
        """Return Markdown on running a `comfyui` export, whose layers have ComfyUI's `formats`.

        One of those is `branch` if the files need an unmerged LoRA beside them.
        """
        return "Put the safetensors in ComfyUI's `models/diffusion_models`."

    def known_as(self, task: str) -> KnownAs | None:
        """Return what it is to a serving engine, or None if none has heard of it."""
        return None

    def fill_workflow(self, graph: Workflow) -> None:
        """Add the nodes with which ComfyUI samples its `comfyui` export, if ComfyUI can."""

    def usage_note(self) -> str:
        """Return Markdown on what any other program must do to sample as videodit does."""
        return ""

    # Other trainers' LoRA files.

    def adapted_name(self, name: str) -> str:
        """Return a tensor's diffusers name, given its name in any trainer's LoRA file."""
        return name

    def text_name(self, name: str) -> str | None:
        """Return a LoRA's tensor's name in the text encoder's `adapted` module, if it is there."""
        return None

    # `videodit plan` and throughput.

    def outline_codec(self) -> Codec:
        """Return a codec that reads no weights. `videodit plan` runs it on fake tensors."""
        if self.pretrained is not None:
            raise UserError(f"{self.family} cannot be planned: give its Family an outline_codec")
        return self.load_codec(Compute(torch.device("cpu"), torch.float32))

    def encoder_bytes(self, dtype: torch.dtype) -> dict[str, int]:
        """Return the memory of each loaded encoder's weights, by the keys of `encoder_ids`."""
        return {}

    def forward_flops(self, shape: ClipShape) -> int | None:
        """Return the FLOPs of the blocks' matrix products in one forward pass over one clip.

        With None, torch's FLOP counter finds them and `attention_flops`, once for each clip size.
        """
        return None

    def attention_flops(self, shape: ClipShape) -> int:
        """Return the part of a stated `forward_flops` that involves no weight."""
        return 0


def file_for(stem: str, family: Family, expert: str) -> str:
    """Name an expert's file. Other tools tell two experts apart by these names."""
    label = f"_{family.expert_labels[expert]}" if len(family.experts()) > 1 else ""
    return f"{stem}{label}.safetensors"
