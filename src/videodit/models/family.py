"""The Family seam: everything that differs between Wan and another video model."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Protocol

from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents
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

    def decode(self, latents: Tensor) -> Tensor: ...


class TextEncoder(Protocol):
    def encode(self, caption: str) -> Conditions:
        """The caption's tensors, with a batch size of 1."""


class Family(Component):
    """Describes a model and builds its parts. It holds no weights itself."""

    layer_sets: ClassVar[dict[str, str]]
    """Regular expressions for the linears that a precision may take. The first is the default."""
    self_attention: ClassVar[str | None] = None
    """One for the modules whose attention it can quantize."""

    family: str
    variant: str
    pretrained: str | None

    @abstractmethod
    def geometry(self) -> Geometry:
        """Reads no weights, so this is also where a bad `pretrained` is refused."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Lines for the banner."""

    def experts(self) -> dict[str, SigmaWindow]:
        """The denoising networks by their diffusers subfolder, from the noisiest window down."""
        return {"transformer": (0.0, 1.0)}

    @abstractmethod
    def build(self, expert: str) -> nn.Module:
        """The diffusers model, with parameters on the meta device and real buffers."""

    @abstractmethod
    def initial_weights(self, expert: str, seed: int) -> Weights: ...

    @abstractmethod
    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        """The units of activation checkpointing and sharding."""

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

    @abstractmethod
    def check_encoder_files(self, *, codec: bool, text: bool) -> None:
        """Refuse an encoder that will be needed and could not load, before anything else does."""

    @abstractmethod
    def encoder_ids(self) -> dict[str, str | None]:
        """For `codec` and `text`, a string that changes with it; None if its files are absent."""

    @abstractmethod
    def caption_overflow(self) -> Callable[[str], bool]:
        """A test of whether the text encoder cuts a caption short. It loads no weights."""

    @abstractmethod
    def velocity(
        self, model: nn.Module, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        """The predicted noise minus data. sigma: fp32 [B], or [B, tokens]; 1 is pure noise."""

    @abstractmethod
    def forward_flops(self, shape: ClipShape) -> int:
        """Of the blocks' matrix products, for one clip."""
