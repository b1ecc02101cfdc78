"""Wan as a Family. diffusers is imported late, so that a config error does not wait for it."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents
from videodit.core.device import Compute
from videodit.core.shapes import ClipShape, Geometry
from videodit.files.paths import absolute_if_present
from videodit.models import nano
from videodit.models.building import build_on_meta
from videodit.models.family import (
    Codec,
    ImageEncoder,
    Inputs,
    SigmaWindow,
    TextEncoder,
    Weights,
)
from videodit.models.parts import renamed
from videodit.models.pipelines import PipelineFamily
from videodit.models.wan import forward, released, state_dict_adapter
from videodit.models.wan.forward import WanAttentionProcessor
from videodit.models.wan.nano import Form, NanoPipeline, scratch_weights
from videodit.models.wan.parallel import all_blocks, check_split, split_blocks
from videodit.models.wan.pipeline import EXPERT_LABELS, HIGH, LOW, PARTS, Pipeline
from videodit.parallel.mesh import Mesh, MeshShape

REAL_MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
# Anchored to the blocks: a bare suffix would also match the image embedder of I2V models.
_BLOCK = r"^(vace_)?blocks\.\d+\."
_SIZES = ("layers", "heads", "head_dim", "ffn_dim")


class Wan(PipelineFamily):
    """Wan 2.1 and 2.2, for every task. `configs/hydra/model/wan.yaml` describes the settings."""

    layer_sets: ClassVar[dict[str, str]] = {
        "all": _BLOCK,
        "video": _BLOCK + r"(?!attn2\.(to_[kv]|add_._proj)$)",  # not those for text or images
        "attention": _BLOCK + "attn",
        "self_attention": _BLOCK + r"attn1\.",
        "ffn": _BLOCK + r"ffn\.",
    }
    self_attention: ClassVar[str | None] = _BLOCK + "attn1$"
    adapted_layers: ClassVar[str] = _BLOCK + r"(attn.\.to_|ffn\.)"
    expert_labels: ClassVar[dict[str, str]] = EXPERT_LABELS
    swappable: ClassVar[tuple[str, ...]] = PARTS
    nano_revision: ClassVar[str] = nano.REVISION

    transformer: str | None
    transformer_2: str | None
    vae: str | None
    text_encoder: str | None
    image_encoder: str | None
    from_scratch: bool = False

    boundary: float | None = Field(gt=0, lt=1)
    train_experts: Literal["both", "high_noise", "low_noise"] = "both"
    attention_dropout: float = Field(ge=0, lt=1)
    ffn_dropout: float = Field(ge=0, lt=1)

    form: Form = "t2v"
    layers: PositiveInt | None
    heads: PositiveInt | None
    head_dim: int | None = Field(gt=0, multiple_of=16)
    ffn_dim: PositiveInt | None

    @field_validator("pretrained", *PARTS)
    @classmethod
    def _absolute(cls, location: str | None) -> str | None:
        return None if location is None else absolute_if_present(location)

    @model_validator(mode="after")
    def _one_source_of_weights(self) -> Self:
        self.check_source("t2v-1.3b", ("revision", "from_scratch", *PARTS), ("form", *_SIZES))
        return self

    def geometry(self) -> Geometry:
        config, latents = self._config(), self._parts().latent_format()
        frames, pixels = config["patch_size"][:2]
        frames, pixels = frames * latents.frames_per_latent, pixels * latents.pixels_per_latent
        return Geometry("Wan", latents, frames, pixels, config["rope_max_seq_len"])

    def check(self) -> None:
        if len(self.experts()) == 1 and (keys := self.changed("train_experts", LOW, "boundary")):
            raise ValueError(f"model.{keys[0]} is for a model with two experts: remove it")
        if self.image_encoder and not self.inputs().images:
            raise ValueError("model.image_encoder is for a model that uses CLIP: remove it")
        if self.from_scratch and (keys := self.changed(HIGH, LOW)):
            raise ValueError(
                f"model.from_scratch leaves model.{keys[0]} unused: remove one of them"
            )
        self._parts().check_parts_fit(list(self.experts()))

    def origin(self) -> str:
        return f"model.transformer={self.transformer}" if self.transformer else super().origin()

    def inputs(self) -> Inputs:
        config, pipeline = self._config(), self._parts()
        if config["_class_name"] == released.VACE:
            return Inputs(control_branch="^vace_")
        if config["in_channels"] > config["out_channels"]:
            images = 2 if config.get("pos_embed_seq_len") else int(bool(config.get("image_dim")))
            return Inputs("channels", images, (pipeline.image_tokens, config.get("image_dim") or 0))
        return Inputs(frames="prefix" if pipeline.expands_timesteps() else None)

    def describe(self) -> list[str]:
        if self.pretrained is None:
            return [
                "Wan nano: the small model, which needs no download and trains from scratch",
                f"for a real one: python train.py model=wan precision=nvfp4_qat "
                f"model.pretrained={REAL_MODEL} data.train=clips/",
            ]
        doing = (
            "from scratch, with the sizes and encoders of" if self.from_scratch else "fine-tuning"
        )
        hint = "model.variant brings those of one of Wan's own models"
        return self._describe_source(f"Wan, {doing}", hint)

    def starts_random(self) -> bool:
        return self.pretrained is None or self.from_scratch

    def experts(self) -> dict[str, SigmaWindow]:
        boundary = self._parts().boundary(self.boundary)
        return {HIGH: (boundary, 1.0), LOW: (0.0, boundary)} if boundary else {HIGH: (0.0, 1.0)}

    def trained_experts(self) -> list[str]:
        return [e for e in self.experts() if self.train_experts in ("both", EXPERT_LABELS[e])]

    def build(self, expert: str) -> nn.Module:
        model = build_on_meta(self._config(expert))
        model.set_attn_processor(WanAttentionProcessor(self.geometry().latents.text_tokens))
        for block in all_blocks(model):
            block.attn1.to_out[1].p = block.attn2.to_out[1].p = self.attention_dropout
            block.ffn.net[1].p = self.ffn_dropout
        return model

    def initial_weights(self, expert: str, seed: int) -> Weights:
        if self.from_scratch:
            return scratch_weights(self.build(expert), seed, "weights", expert)
        return self._parts().initial_weights(expert, seed)

    def adapted_name(self, name: str) -> str:
        return state_dict_adapter.adapted_name(name)

    def original_name(self, name: str) -> str:
        return renamed(name, state_dict_adapter.TO_ORIGINAL)

    def single_file_usage(self, files: Sequence[str], formats: Collection[str]) -> str:
        named = " and ".join(f"`{file}`" for file in files)
        text = (
            f"**ComfyUI.** Put {named} in `models/diffusion_models`, and choose "
            f"{'each in a' if files[1:] else 'it in'} *Load Diffusion Model* node."
        )
        if self.pretrained is None:
            return f"{text} No other program has `nano`'s encoders."
        is_new = self.geometry().latents.channels == released.VAE_22["z_dim"]
        others = [
            "`text_encoders/umt5_xxl_fp8_e4m3fn_scaled.safetensors` for *Load CLIP*, of type `wan`",
            f"`vae/{'wan2.2' if is_new else 'wan_2.1'}_vae.safetensors` for *Load VAE*",
        ]
        if self.inputs().images:
            others.append("`clip_vision/clip_vision_h.safetensors` for *Load CLIP Vision*")
        listed = "".join(f"\n- {other}" for other in others)
        return f"{text} Comfy-Org's files for Wan go under `models/` too:\n{listed}"

    def pipeline_index(self, task: str) -> dict[str, Any]:
        inputs, experts = self.inputs(), self.experts()
        kind = "WanImageToVideoPipeline" if task in ("i2v", "flf2v") else "WanPipeline"
        index: dict[str, Any] = {
            "_class_name": "WanVACEPipeline" if inputs.control_branch else kind,
            "boundary_ratio": experts[HIGH][0] if LOW in experts else None,
            "vae": ("diffusers", "AutoencoderKLWan"),
            "text_encoder": ("transformers", "UMT5EncoderModel"),
            "tokenizer": ("transformers", "T5TokenizerFast"),
        }
        if inputs.frames == "prefix":
            index["expand_timesteps"] = True
        if inputs.images:
            index["image_encoder"] = ("transformers", "CLIPVisionModel")
            index["image_processor"] = ("transformers", "CLIPImageProcessor")
        return index | dict.fromkeys(experts, ("diffusers", self._config()["_class_name"]))

    def save_encoders(self, folder: Path) -> None:
        self._parts().save_encoders(folder, with_clip=bool(self.inputs().images))

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return all_blocks(model)

    def trunk(self, model: nn.Module) -> Sequence[nn.Module]:
        return list(model.get_submodule("blocks").children())

    def check_split(self, shape: MeshShape, block_size: int) -> None:
        for expert in self.experts():
            check_split(self._config(expert), shape, block_size)

    def split(self, model: nn.Module, mesh: Mesh) -> None:
        split_blocks(model, WanAttentionProcessor(self.geometry().latents.text_tokens, mesh), mesh)

    def load_codec(self, compute: Compute) -> Codec:
        return self._parts().load_codec(compute)

    def load_text_encoder(self, compute: Compute) -> TextEncoder:
        return self._parts().load_text_encoder(compute)

    def load_image_encoder(self, compute: Compute) -> ImageEncoder:
        return self._parts().load_image_encoder(compute)

    def outline_codec(self) -> Codec:
        return self._parts().load_codec(None)

    def caption_overflow(self) -> Callable[[str], bool]:
        return self._parts().caption_overflow()

    def velocity(
        self, model: nn.Module, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        return {"video": forward.velocity(model, latents["video"], sigma, conditions)}

    def forward_flops(self, shape: ClipShape) -> int:
        return sum(self._flops(shape))

    def attention_flops(self, shape: ClipShape) -> int:
        return self._flops(shape)[1]

    def _flops(self, shape: ClipShape) -> tuple[int, int]:
        geometry, inputs = self.geometry(), self.inputs()
        context = geometry.latents.text_tokens + inputs.images * inputs.image_shape[0]
        return forward.block_flops(self._config(), geometry.tokens(shape), context)

    def _encoders(self) -> dict[str, list[str]]:
        image = {"image": ["image_encoder"]} if self.inputs().images else {}
        return {"codec": ["vae"], "text": ["text_encoder"]} | image

    def _pipeline(self) -> Pipeline | None:
        if self.pretrained is None:
            return None
        return Pipeline(self.pretrained, self.revision, self._swaps())

    def _parts(self) -> Pipeline | NanoPipeline:
        sizes = (getattr(self, key) for key in _SIZES)
        return self._pipeline() or NanoPipeline(self.nano_revision, self.form, *sizes)

    def _config(self, expert: str = HIGH) -> dict[str, Any]:
        return self._parts().config(expert)
