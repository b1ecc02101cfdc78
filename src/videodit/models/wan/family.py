"""Wan as a Family. diffusers is imported late, so that a config error does not wait for it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, PositiveInt, field_validator, model_validator
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents
from videodit.core.device import Compute
from videodit.core.imports import quiet_import
from videodit.core.paths import absolute_if_present
from videodit.core.seeding import derive_seed
from videodit.core.shapes import ClipShape, Geometry
from videodit.models import nano
from videodit.models.family import Codec, Family, TextEncoder, Weights
from videodit.models.pipeline_folder import PipelineFolder
from videodit.models.wan.attention import WanAttentionProcessor
from videodit.models.wan.encoders import WanTextEncoder, WanTokenizer, WanVAE, latent_format
from videodit.models.wan.parallel import check_split, split_blocks
from videodit.parallel.mesh import Mesh, MeshShape

REAL_MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


class Wan(Family):
    # Anchored to the blocks: a bare suffix would also match the image embedder of I2V models.
    layer_sets: ClassVar[dict[str, str]] = {
        "all": r"^blocks\.\d+\.",
        "video": r"^blocks\.\d+\.(?!attn2\.to_[kv]$)",  # without the two that see only text
        "attention": r"^blocks\.\d+\.attn",
        "self_attention": r"^blocks\.\d+\.attn1\.",
        "ffn": r"^blocks\.\d+\.ffn\.",
    }
    self_attention: ClassVar[str | None] = r"^blocks\.\d+\.attn1$"

    layers: PositiveInt | None
    heads: PositiveInt | None
    head_dim: int | None = Field(gt=0, multiple_of=16)
    ffn_dim: PositiveInt | None

    @field_validator("pretrained")
    @classmethod
    def _absolute(cls, pretrained: str | None) -> str | None:
        return None if pretrained is None else absolute_if_present(pretrained)

    @model_validator(mode="after")
    def _one_source_of_weights(self) -> Self:
        sizes = {key: getattr(self, key) for key in ("layers", "heads", "head_dim", "ffn_dim")}
        if self.variant == "nano" and self.pretrained is not None:
            raise ValueError(
                "model.variant=nano has no pretrained weights: set only one of the two"
            )
        if self.variant != "nano" and self.pretrained is None:
            raise ValueError(f"model.variant={self.variant} needs model.pretrained={REAL_MODEL}")
        for key, size in sizes.items():
            if self.pretrained is not None and size is not None:
                raise ValueError(f"model.{key} comes from the pretrained model: remove it")
            if self.pretrained is None and size is None:
                raise ValueError(f"model.{key} must be a number for nano")
        return self

    def geometry(self) -> Geometry:
        latents, config = nano.FORMAT, self._config()
        if self.pretrained is not None:
            latents = latent_format(_checked_pipeline(self.pretrained))
        frames, pixels = config["patch_size"][:2]
        frames, pixels = frames * latents.frames_per_latent, pixels * latents.pixels_per_latent
        return Geometry("Wan", latents, frames, pixels, config["rope_max_seq_len"])

    def describe(self) -> list[str]:
        if self.pretrained is not None:
            return [f"Wan, fine-tuning {self.pretrained}"]
        return [
            "Wan nano: the small model, which needs no download and trains from scratch",
            f"for a real one: python train.py model=wan precision=nvfp4_qat "
            f"model.pretrained={REAL_MODEL}",
        ]

    def build(self, expert: str) -> nn.Module:
        from accelerate import init_empty_weights

        # The RoPE tables are buffers that no checkpoint holds, so they must be built for real.
        with init_empty_weights(include_buffers=False):
            model = _transformer(self._config(expert))
        model.set_attn_processor(WanAttentionProcessor())
        return model

    def initial_weights(self, expert: str, seed: int) -> Weights:
        if self.pretrained is not None:
            weights = PipelineFolder(self.pretrained).weights(expert)
            # Some conversions keep a norm that the model does not have; diffusers drops it too.
            return ((name, tensor) for name, tensor in weights if "norm_added_q" not in name)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "weights", expert))
            model = _transformer(self._config(expert))
        # Wan has no absolute positions, and learns to work them out from the clip's edges much
        # sooner when the noisy input does not drown that signal at first.
        model.patch_embedding.weight.data.mul_(0.1)
        nn.init.zeros_(model.proj_out.weight)
        nn.init.zeros_(model.proj_out.bias)
        return model.state_dict().items()

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return list(model.get_submodule("blocks").children())

    def check_split(self, shape: MeshShape, block_size: int) -> None:
        for expert in self.experts():
            check_split(self._config(expert), shape, block_size)

    def split(self, model: nn.Module, mesh: Mesh) -> None:
        split_blocks(model, mesh)

    def load_codec(self, compute: Compute) -> Codec:
        if self.pretrained is None:
            return nano.CosineCodec()
        return WanVAE(PipelineFolder(self.pretrained), compute.device)

    def load_text_encoder(self, compute: Compute) -> TextEncoder:
        if self.pretrained is None:
            return nano.HashedText(compute.device)
        return WanTextEncoder(PipelineFolder(self.pretrained), compute)

    def check_encoder_files(self, *, codec: bool, text: bool) -> None:
        if self.pretrained is not None:
            PipelineFolder(self.pretrained).check_files(*["vae"] * codec, *["text_encoder"] * text)

    def encoder_ids(self) -> dict[str, str | None]:
        if self.pretrained is None:
            return {"codec": nano.REVISION, "text": nano.REVISION}
        folder = PipelineFolder(self.pretrained)
        return {"codec": folder.digest("vae"), "text": folder.digest("text_encoder")}

    def caption_overflow(self) -> Callable[[str], bool]:
        if self.pretrained is None:
            return lambda caption: False
        return WanTokenizer(PipelineFolder(self.pretrained)).overflows

    def velocity(
        self, model: nn.Module, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        # The timestep stays fp32: bf16 would turn 999 into 1000.
        (video,) = model(latents["video"], 1000 * sigma, conditions["text"], return_dict=False)
        return {"video": video}

    def forward_flops(self, shape: ClipShape) -> int:
        config, geometry = self._config(), self.geometry()
        tokens, text = math.prod(geometry.grid(shape)), geometry.latents.text_tokens
        width = config["num_attention_heads"] * config["attention_head_dim"]
        linears = (6 * tokens + 2 * text) * width**2 + 2 * tokens * width * config["ffn_dim"]
        attention = 2 * tokens * (tokens + text) * width
        return 2 * config["num_layers"] * (linears + attention)

    def _config(self, expert: str = "transformer") -> dict[str, Any]:
        shared = {"patch_size": [1, 2, 2], "rope_max_seq_len": 1024}
        if self.pretrained is not None:
            return shared | PipelineFolder(self.pretrained).config(f"{expert}/config.json")
        return shared | {
            "num_layers": self.layers,
            "num_attention_heads": self.heads,
            "attention_head_dim": self.head_dim,
            "ffn_dim": self.ffn_dim,
            "in_channels": nano.CHANNELS,
            "out_channels": nano.CHANNELS,
            "text_dim": nano.TEXT_WIDTH,
            "freq_dim": 64,
        }


def _transformer(config: dict[str, Any]) -> Any:
    with quiet_import():
        from diffusers import WanTransformer3DModel

    return WanTransformer3DModel.from_config(config)


def _checked_pipeline(location: str) -> PipelineFolder:
    folder = PipelineFolder(location)
    index, config = folder.config("model_index.json"), folder.config("transformer/config.json")
    channels = config.get("in_channels")
    if config.get("_class_name") != "WanTransformer3DModel":
        problem = f"holds a {config.get('_class_name')}"
    elif config.get("image_dim") or channels != (config.get("out_channels") or channels):
        problem = "is an image-to-video model"
    elif index.get("boundary_ratio") is not None:
        problem = "has two experts"
    else:
        folder.check_files("transformer")
        return folder
    raise folder.error(
        f"{problem}, and videodit trains text-to-video Wan models with one transformer: "
        f"use one like {REAL_MODEL}"
    )
