"""Wan from scratch: its initial weights, and the `nano` variants, which need no files."""

import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from videodit.core.device import Compute
from videodit.core.seeding import generator
from videodit.core.shapes import LatentFormat
from videodit.models import nano
from videodit.models.building import build_random
from videodit.models.family import Weights
from videodit.models.pipelines import BaseNanoPipeline
from videodit.models.wan import released

Form = Literal["t2v", "i2v", "i2v_clip", "flf2v_clip", "ti2v", "vace"]


class NanoPipeline(BaseNanoPipeline):
    """Stands in for the pretrained `Pipeline`, whose methods of the same names are documented."""

    image_tokens = nano.IMAGE_TOKENS

    def __init__(
        self, revision: str, form: Form, layers: int, heads: int, head_dim: int, ffn_dim: int
    ) -> None:
        super().__init__(revision)
        self._form = form
        self._sizes = {
            "num_layers": layers,
            "num_attention_heads": heads,
            "attention_head_dim": head_dim,
            "ffn_dim": ffn_dim,
        }

    def config(self, name: str) -> dict[str, Any]:
        form = self._form
        config = released.DEFAULTS | self._sizes
        config |= {
            "in_channels": nano.CHANNELS,
            "out_channels": nano.CHANNELS,
            "text_dim": nano.TEXT_WIDTH,
            "freq_dim": 64,
        }
        if form in ("i2v", "i2v_clip", "flf2v_clip"):
            config["in_channels"] = 2 * nano.CHANNELS + nano.FRAMES_PER_LATENT
        if form.endswith("_clip"):
            width = config["num_attention_heads"] * config["attention_head_dim"]
            config |= {"image_dim": nano.IMAGE_WIDTH, "added_kv_proj_dim": width}
        if form == "flf2v_clip":
            config["pos_embed_seq_len"] = 2 * nano.IMAGE_TOKENS
        if form == "vace":
            config |= {
                "_class_name": released.VACE,
                "vace_in_channels": 2 * nano.CHANNELS + nano.PIXELS_PER_LATENT**2,
                "vace_layers": list(range(0, config["num_layers"], 2)),
            }
        return config

    def latent_format(self) -> LatentFormat:
        return nano.FORMAT

    def boundary(self, chosen: float | None = None) -> float | None:
        """Return `chosen`: a `nano` model has two experts whenever it is given a boundary."""
        return chosen

    def expands_timesteps(self) -> bool:
        return self._form == "ti2v"

    def check_parts_fit(self, experts: Sequence[str]) -> None:
        """Accept the parts, which are made to fit."""

    def initial_weights(self, expert: str, seed: int) -> Weights:
        model = build_random(self.config(expert), seed, expert)
        # Wan has no absolute positions, and learns to work them out from the clip's edges much
        # sooner when the noisy input does not drown that signal at first.
        model.patch_embedding.weight.data.mul_(0.1)
        nn.init.zeros_(model.proj_out.weight)
        nn.init.zeros_(model.proj_out.bias)
        return model.state_dict().items()

    def load_codec(self, compute: Compute | None) -> nano.CosineCodec:
        return nano.CosineCodec()

    def load_text_encoder(self, compute: Compute) -> nano.HashedText:
        return nano.HashedText(compute.device)

    def load_image_encoder(self, compute: Compute) -> nano.Thumbnail:
        return nano.Thumbnail(compute.device)

    def caption_overflow(self) -> Callable[[str], bool]:
        return lambda caption: False

    def save_encoders(self, folder: Path, with_clip: bool) -> None:
        """Save nothing, since formulas have no files."""


_ZERO = re.compile(r"bias$|proj_(in|out)\.weight$|pos_embed$")
_EMBEDDERS = re.compile(r"(text|time)_embedder\.")


def scratch_weights(model: nn.Module, *seed: int | str) -> Weights:
    """Yield random weights as Wan's own code draws them. `model` may be on the meta device."""
    for name, parameter in model.named_parameters():
        yield name, _draw(name, parameter.shape, generator(*seed, name))


def _draw(name: str, shape: torch.Size, random: torch.Generator) -> Tensor:
    if _ZERO.search(name):
        return torch.zeros(shape)
    if len(shape) == 1:  # a norm's gain
        return torch.ones(shape)
    if name.endswith("scale_shift_table"):
        return torch.randn(shape, generator=random) / math.sqrt(shape[-1])
    if _EMBEDDERS.search(name):
        return torch.randn(shape, generator=random) * 0.02
    matrix = torch.empty(shape[0], math.prod(shape[1:]))
    return nn.init.xavier_uniform_(matrix, generator=random).view(shape)
