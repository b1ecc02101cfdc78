"""Wan as a Family. diffusers is imported late, so that a config error does not wait for it."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveInt, field_validator, model_validator
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents
from videodit.core.chunks import LazyChunk, as_chunks
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.imports import quiet_import
from videodit.core.shapes import ClipShape, Geometry
from videodit.core.spec import Moment
from videodit.files.paths import absolute_if_present
from videodit.models import nano
from videodit.models.building import build_on_meta, with_clean_frames, wrapping
from videodit.models.family import (
    Codec,
    ImageEncoder,
    Inputs,
    KnownAs,
    SigmaWindow,
    Sparsity,
    TextEncoder,
    Weights,
)
from videodit.models.parts import Rules, copy_tokenizer, renamed
from videodit.models.pipelines import PipelineFamily
from videodit.models.sparse.vsa import GATE
from videodit.models.splitting import check_sizes
from videodit.models.wan import encoders, export, released, state_dict_adapter
from videodit.models.wan.forward import WanAttentionProcessor, block_flops, embed_once, make_sparse
from videodit.models.wan.nano import Form, nano_config, nano_weights, scratch_weights
from videodit.models.wan.parallel import all_blocks, split_blocks
from videodit.models.wan.pipeline import EXPERT_LABELS, HIGH, LOW, PARTS, PretrainedWan
from videodit.models.workflow import Workflow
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
        "attention": _BLOCK + f"(attn|{GATE})",
        "self_attention": _BLOCK + rf"(attn1\.|{GATE})",
        "ffn": _BLOCK + r"ffn\.",
    }
    self_attention: ClassVar[str | None] = _BLOCK + "attn1$"
    adapted_layers: ClassVar[str] = _BLOCK + rf"(attn.\.to_|ffn\.|{GATE})"
    expert_labels: ClassVar[dict[str, str]] = EXPERT_LABELS
    engine_names: ClassVar[dict[str, Rules]] = export.ENGINE_NAMES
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

    sparsity: float = Field(default=0.0, ge=0, lt=1)
    sparsity_ramp: Moment | Literal["auto"] = "auto"
    sparse_gate: bool = False

    form: Form = "t2v"
    layers: PositiveInt | None
    heads: PositiveInt | None
    head_dim: int | None = Field(gt=0, multiple_of=16)
    ffn_dim: PositiveInt | None

    @field_validator("pretrained", *PARTS)
    @classmethod
    def _absolute(cls, location: str | None) -> str | None:
        return None if location is None else absolute_if_present(location)

    @model_validator(mode="before")
    @classmethod
    def _settle_the_gate(cls, settings: Any) -> Any:
        """Replace `auto`, so that a saved model keeps its gates under any other sparsity."""
        if isinstance(settings, dict) and settings.get("sparse_gate", "auto") == "auto":
            return settings | {"sparse_gate": bool(settings.get("sparsity"))}
        return settings

    @model_validator(mode="after")
    def _one_source_of_weights(self) -> Self:
        self.check_source("t2v-1.3b", ("revision", "from_scratch", *PARTS), ("form", *_SIZES))
        return self

    def geometry(self) -> Geometry:
        config, pipeline = self._config(), self._pipeline()
        latents = pipeline.latent_format() if pipeline else nano.FORMAT
        frames, pixels = config["patch_size"][:2]
        frames, pixels = frames * latents.frames_per_latent, pixels * latents.pixels_per_latent
        return Geometry("Wan", latents, frames, pixels, config["rope_max_seq_len"])

    def build(self, expert: str) -> nn.Module:
        model = build_on_meta(self._config(expert))
        model.set_attn_processor(WanAttentionProcessor(self.geometry().latents.text_tokens))
        for block in all_blocks(model):
            block.attn1.to_out[1].p = block.attn2.to_out[1].p = self.attention_dropout
            block.ffn.net[1].p = self.ffn_dropout
        if self.sparsity or self.sparse_gate:
            make_sparse(model, all_blocks(model), self.sparsity, self.sparse_gate)
        return model

    def sparse_attention(self) -> Sparsity | None:
        is_on = self.sparsity or self.sparse_gate
        return Sparsity(self.sparsity, self.sparsity_ramp) if is_on else None

    def attending_to_all(self) -> Self:
        return self.model_copy(update={"sparsity": 0.0, "sparsity_ramp": "auto"})

    def completed(self, expert: str, weights: Iterable[LazyChunk]) -> Iterator[LazyChunk]:
        has_gates = False
        for chunk in weights:
            has_gates |= GATE in chunk.region.name
            if has_gates and not self.sparse_gate:
                raise UserError(
                    f"these weights were trained with sparse attention, and have {GATE}: add "
                    "model.sparsity=SHARE, with the share that they were trained at. FastWan's is "
                    "0.8 for 1.3B and 5B, and 0.9 for 14B"
                )
            yield chunk
        if self.sparse_gate and not has_gates:
            named = self.build(expert).named_parameters()
            yield from as_chunks((n, torch.zeros(p.shape)) for n, p in named if GATE in n)

    def initial_weights(self, expert: str, seed: int) -> Weights:
        if self.from_scratch:
            return scratch_weights(self.build(expert), seed, "weights", expert)
        if (pipeline := self._pipeline()) is None:
            return nano_weights(self._config(expert), seed, expert)
        weights = pipeline.checked_part(expert).weights()
        # Some conversions keep a norm that the model does not have; diffusers drops it too.
        return ((name, tensor) for name, tensor in weights if "norm_added_q" not in name)

    def blocks(self, model: nn.Module) -> Sequence[nn.Module]:
        return all_blocks(model)

    def velocity(
        self, model: Any, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        noisy, options = latents["video"], {}
        frames = noisy.shape[2]
        if "frames" in conditions:
            noisy = torch.cat([noisy, conditions["frames"]], dim=1)
        noisy, sigma = with_clean_frames(noisy, sigma, conditions, model.config.patch_size[1])
        if "images" in conditions:
            options["encoder_hidden_states_image"] = conditions["images"].flatten(0, 1)
        if "control" in conditions:
            options["control_hidden_states"] = conditions["control"]
        # The timestep stays fp32: bf16 would turn 999 into 1000.
        with wrapping([model.condition_embedder] * (sigma.ndim > 1), embed_once):
            (found,) = model(noisy, 1000 * sigma, conditions["text"], return_dict=False, **options)
        return {"video": found[:, :, -frames:]}  # without that of any prefix

    def load_codec(self, compute: Compute) -> Codec:
        if (pipeline := self._pipeline()) is None:
            return nano.CosineCodec()
        vae = pipeline.checked_part("vae").load(encoders.vae_class(), torch.float32)
        return encoders.WanVAE(vae.to(compute.device), pipeline.latent_format())

    def load_text_encoder(self, compute: Compute) -> TextEncoder:
        if (pipeline := self._pipeline()) is None:
            return nano.HashedText(compute.device)
        part = pipeline.part("text_encoder")
        return encoders.WanTextEncoder(part, pipeline.vocabulary(), compute)

    def check(self) -> None:
        if len(self.experts()) == 1 and (keys := self.changed("train_experts", LOW, "boundary")):
            raise ValueError(f"model.{keys[0]} is for a model with two experts: remove it")
        if self.changed("sparsity_ramp") and not self.sparse_attention():
            raise ValueError("model.sparsity_ramp has no effect without model.sparsity")
        if self.image_encoder and not self.inputs().images:
            raise ValueError("model.image_encoder is for a model that uses CLIP: remove it")
        if self.from_scratch and (keys := self.changed(HIGH, LOW)):
            raise ValueError(
                f"model.from_scratch leaves model.{keys[0]} unused: remove one of them"
            )
        if pipeline := self._pipeline():
            pipeline.check_parts_fit(list(self.experts()))

    def caption_overflow(self) -> Callable[[str], bool]:
        if (pipeline := self._pipeline()) is None:
            return super().caption_overflow()
        return encoders.WanTokenizer(pipeline.vocabulary()).overflows

    def starts_random(self) -> bool:
        return self.pretrained is None or self.from_scratch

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

    def origin(self) -> str:
        return f"model.transformer={self.transformer}" if self.transformer else super().origin()

    def inputs(self) -> Inputs:
        config, pipeline = self._config(), self._pipeline()
        if config["_class_name"] == released.VACE:
            return Inputs(control_branch="^vace_")
        if config["in_channels"] > config["out_channels"]:
            images = 2 if config.get("pos_embed_seq_len") else int(bool(config.get("image_dim")))
            tokens = encoders.IMAGE_TOKENS if pipeline else nano.IMAGE_TOKENS
            return Inputs("channels", images, (tokens, config.get("image_dim") or 0))
        is_ti2v = pipeline.expands_timesteps() if pipeline else self.form == "ti2v"
        return Inputs(frames="prefix" if is_ti2v else None)

    def load_image_encoder(self, compute: Compute) -> ImageEncoder:
        if (pipeline := self._pipeline()) is None:
            return nano.Thumbnail(compute.device)
        part = pipeline.part("image_encoder")
        return encoders.WanImageEncoder(part, pipeline.image_processor(), compute.device)

    def experts(self) -> dict[str, SigmaWindow]:
        boundary = self.boundary  # which gives a `nano` model two experts
        if pipeline := self._pipeline():
            boundary = (boundary or pipeline.boundary) if pipeline.boundary else None
        return {HIGH: (boundary, 1.0), LOW: (0.0, boundary)} if boundary else {HIGH: (0.0, 1.0)}

    def trained_experts(self) -> list[str]:
        return [e for e in self.experts() if self.train_experts in ("both", EXPERT_LABELS[e])]

    def trunk(self, model: nn.Module) -> Sequence[nn.Module]:
        return list(model.get_submodule("blocks").children())

    def check_split(self, shape: MeshShape, block_size: int) -> None:
        for config in map(self._config, self.experts()):
            heads = config["num_attention_heads"]
            widths = (heads * config["attention_head_dim"], config["ffn_dim"])
            check_sizes(heads, widths, shape, block_size)

    def split(self, model: nn.Module, mesh: Mesh) -> None:
        split_blocks(model, WanAttentionProcessor(self.geometry().latents.text_tokens, mesh), mesh)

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
        elif kind != "WanPipeline":  # SGLang must be told that it has none
            index |= {"image_encoder": [None, None], "image_processor": [None, None]}
        return index | dict.fromkeys(experts, ("diffusers", self._config()["_class_name"]))

    def save_encoders(self, folder: Path) -> None:
        if (pipeline := self._pipeline()) is None:
            return
        with quiet_import():
            from transformers import CLIPVisionModel, UMT5EncoderModel

        pipeline.part("vae").save(folder / "vae", encoders.vae_class())
        copy_tokenizer(pipeline.vocabulary(), folder / "tokenizer")
        pipeline.part("text_encoder").save(folder / "text_encoder", UMT5EncoderModel)
        if self.inputs().images:
            pipeline.part("image_encoder").save(folder / "image_encoder", CLIPVisionModel)
            processor = folder / "image_processor" / "preprocessor_config.json"
            processor.parent.mkdir()
            processor.write_text(json.dumps(pipeline.image_processor()))

    def original_name(self, name: str) -> str:
        return renamed(name, state_dict_adapter.WanTransformerPart.to_original)

    def single_file_usage(self, files: Sequence[str], formats: Collection[str]) -> str:
        named = " and ".join(f"`{file}`" for file in files)
        text = (
            f"**ComfyUI.** Put {named} in `models/diffusion_models`, and choose "
            f"{'each in a' if files[1:] else 'it in'} *Load Diffusion Model* node."
        )
        if self.pretrained is None:
            return f"{text} No other program has `nano`'s encoders."
        others = [
            f"`text_encoders/{export.TEXT_ENCODER}` for *Load CLIP*, of type `wan`",
            f"`vae/{export.vae_file(self.inputs())}` for *Load VAE*",
        ]
        if self.inputs().images:
            others.append(f"`clip_vision/{export.CLIP_VISION}` for *Load CLIP Vision*")
        listed = "".join(f"\n- {other}" for other in others)
        return f"{text} Comfy-Org's files for Wan go under `models/` too:\n{listed}"

    def known_as(self, task: str) -> KnownAs | None:
        if self.pretrained is None or task not in ("t2v", "i2v", "flf2v", "vace"):
            return None
        is_large = self._config()["num_layers"] > 30
        known = export.known_as(self.inputs(), len(self.experts()) > 1, is_large)
        return replace(known, kind="Wan FLF2V") if task == "flf2v" else known

    def fill_workflow(self, graph: Workflow) -> None:
        if self.known_as(graph.task):
            export.fill_workflow(graph, self.inputs())

    def adapted_name(self, name: str) -> str:
        return state_dict_adapter.adapted_name(name)

    def outline_codec(self) -> Codec:
        if (pipeline := self._pipeline()) is None:
            return nano.CosineCodec()
        vae = encoders.vae_class().from_config(pipeline.config("vae"))
        return encoders.WanVAE(vae, pipeline.latent_format())

    def forward_flops(self, shape: ClipShape) -> int:
        return sum(self._flops(shape))

    def attention_flops(self, shape: ClipShape) -> int:
        return self._flops(shape)[1]

    def _flops(self, shape: ClipShape) -> tuple[int, int]:
        geometry, inputs = self.geometry(), self.inputs()
        context = geometry.latents.text_tokens + inputs.images * inputs.image_shape[0]
        grid = geometry.grid(shape)
        return block_flops(self._config(), grid, context, self.sparsity, self.sparse_gate)

    def _encoders(self) -> dict[str, list[str]]:
        image = {"image": ["image_encoder"]} if self.inputs().images else {}
        return {"codec": ["vae"], "text": ["text_encoder"]} | image

    def _pipeline(self) -> PretrainedWan | None:
        return self._open(PretrainedWan)

    def _config(self, expert: str = HIGH) -> dict[str, Any]:
        if pipeline := self._pipeline():
            return pipeline.config(expert)
        return nano_config(self.form, *(getattr(self, key) for key in _SIZES))
