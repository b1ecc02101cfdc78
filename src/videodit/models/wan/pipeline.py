"""Where each part of a pretrained Wan comes from: the pipeline, in either layout, or a swap."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.imports import quiet_import
from videodit.core.shapes import LatentFormat
from videodit.models.family import Weights
from videodit.models.parts import (
    Part,
    RenamedPart,
    SavedPart,
    Shapes,
    copy_tokenizer,
    count_of,
    parameters_of,
)
from videodit.models.pipelines import BasePipeline
from videodit.models.repository import Repository
from videodit.models.wan import encoders, released, state_dict_adapter

TRANSFORMER_STEM = "diffusion_pytorch_model"


class _Converted(RenamedPart):
    patterns: ClassVar[tuple[str, ...]]
    """Glob patterns for its file in Wan's own layout, the safest format first."""

    def files(self) -> list[Path]:
        if self.repository.is_file:
            return [self.repository.file()]
        for pattern in self.patterns:
            if found := self.repository.files(self.folder, pattern):
                return found[:1]
        raise self.repository.error(f"has no {self.patterns[-1]}: download the whole model")


class Transformer(_Converted):
    """A Wan transformer under its original tensor names."""

    label = "Wan transformer"
    rules = state_dict_adapter.TRANSFORMER

    def files(self) -> list[Path]:
        if self.repository.is_file:
            return super().files()
        return self.repository.shards(self.folder, TRANSFORMER_STEM)

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        stated = {}
        if not self.repository.is_file and self.repository.files(self.folder, "config.json"):
            stated = self.repository.json(self.folder, "config.json")
        width, channels, *patch = shapes["patch_embedding.weight"]
        # Nothing in the shapes tells the heads apart. All of Wan's are 128 wide.
        heads = stated.get("num_heads") or max(1, width // released.DEFAULTS["attention_head_dim"])
        layers = count_of(shapes, "blocks")
        config = released.DEFAULTS | {
            "patch_size": patch,
            "num_attention_heads": heads,
            "attention_head_dim": width // heads,
            "num_layers": layers,
            "ffn_dim": shapes["blocks.0.ffn.net.0.proj.weight"][0],
            "in_channels": channels,
            "out_channels": shapes["proj_out.weight"][0] // (patch[0] * patch[1] * patch[2]),
            "text_dim": shapes["condition_embedder.text_embedder.linear_1.weight"][1],
            "freq_dim": shapes["condition_embedder.time_embedder.linear_1.weight"][1],
        }
        if image := shapes.get("condition_embedder.image_embedder.norm1.weight"):
            config |= {"image_dim": image[0], "added_kv_proj_dim": width}
        if positions := shapes.get("condition_embedder.image_embedder.pos_embed"):
            config["pos_embed_seq_len"] = positions[1]
        if control := shapes.get("vace_patch_embedding.weight"):
            evenly = range(0, layers, -(-layers // count_of(shapes, "vace_blocks")))
            config |= {
                "_class_name": released.VACE,
                "vace_in_channels": control[1],
                "vace_layers": stated.get("vace_layers") or list(evenly),
            }
        return config


class VAE(_Converted):
    """The VAE of Wan 2.1 or 2.2 under its original tensor names."""

    label, patterns = "Wan VAE", ("Wan2.?_VAE.safetensors", "Wan2.?_VAE.pth")
    rules = state_dict_adapter.VAE

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        width, channels = shapes["encoder.conv_in.weight"][:2]
        known = released.VAE_22 if channels == released.VAE_22["in_channels"] else released.VAE_21
        return known | {"base_dim": width, "decoder_base_dim": shapes["decoder.conv_out.weight"][1]}


class TextEncoder(_Converted):
    """UMT5's encoder under Wan's tensor names."""

    label, patterns = "UMT5 encoder", ("models_t5_*.safetensors", "models_t5_*.pth")
    rules = state_dict_adapter.TEXT

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().weights():
            yield name, tensor
            if name == "shared.weight":
                yield "encoder.embed_tokens.weight", tensor

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        layer = "encoder.block.0.layer"
        buckets, heads = shapes[f"{layer}.0.SelfAttention.relative_attention_bias.weight"]
        return {
            "vocab_size": shapes["shared.weight"][0],
            "d_model": shapes["shared.weight"][1],
            "d_kv": shapes[f"{layer}.0.SelfAttention.q.weight"][0] // heads,
            "d_ff": shapes[f"{layer}.1.DenseReluDense.wi_0.weight"][0],
            "num_layers": count_of(shapes, "encoder.block"),
            "num_heads": heads,
            "relative_attention_num_buckets": buckets,
        }


class ImageEncoder(_Converted):
    """The vision half of Wan's CLIP, whose fused QKV weights are split as they are read."""

    label, patterns = "CLIP vision model", ("models_clip_*.safetensors", "models_clip_*.pth")
    rules = state_dict_adapter.CLIP
    _HEAD_WIDTH = 80  # ViT-H's

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().weights():
            if ".to_qkv." in name:
                for letter, third in zip("qkv", tensor.chunk(3), strict=True):
                    yield name.replace("to_qkv", f"{letter}_proj"), third
            elif name.startswith("embeddings.") and tensor.ndim == 3:
                yield name, tensor.squeeze()
            elif not name.startswith("textual."):
                yield name, tensor

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        width, _, patch, _ = shapes["embeddings.patch_embedding.weight"]
        patches = shapes["embeddings.position_embedding.weight"][-2] - 1
        return {
            "hidden_size": width,
            "intermediate_size": shapes["encoder.layers.0.mlp.fc1.weight"][0],
            "num_hidden_layers": count_of(shapes, "encoder.layers"),
            "num_attention_heads": max(1, width // self._HEAD_WIDTH),
            "patch_size": patch,
            "image_size": patch * round(patches**0.5),
            "hidden_act": "gelu",
        }


HIGH, LOW = "transformer", "transformer_2"
EXPERT_LABELS = {HIGH: "high_noise", LOW: "low_noise"}
_CONVERTED: dict[str, type[Part]] = {
    HIGH: Transformer,
    LOW: Transformer,
    "vae": VAE,
    "text_encoder": TextEncoder,
    "image_encoder": ImageEncoder,
}
PARTS = tuple(_CONVERTED)


class Pipeline(BasePipeline):
    """A pretrained Wan: its configs, its weights and its encoders."""

    image_tokens = encoders.IMAGE_TOKENS

    def __init__(self, location: str, revision: str | None, swaps: Mapping[str, str]) -> None:
        super().__init__(location, revision, swaps)
        if self._repository.is_file:
            raise self._repository.error(
                "is one file, and the encoders are needed too: give it as model.transformer, "
                "beside model.variant or a whole pipeline in model.pretrained"
            )
        as_released = not self._repository.is_local and revision is None
        self._release = released.release_of(location) if as_released else None

    def part(self, name: str) -> Part:
        if name in self._swaps:
            return _swapped(self._swaps[name], name)
        if self._index is not None:
            return SavedPart(self._repository, name)
        is_expert = name in EXPERT_LABELS and self.boundary() is not None
        return _CONVERTED[name](
            self._repository, f"{EXPERT_LABELS[name]}_model" if is_expert else ""
        )

    def config(self, name: str) -> dict[str, Any]:
        """Return the diffusers config of an expert or of the VAE."""
        if self._release and name not in self._swaps:
            return self._release.vae if name == "vae" else self._release.transformer
        part = self.part(name)
        if name == "vae":
            return _of_kind(part, "z_dim", "Wan VAE")
        config = released.DEFAULTS | part.config()
        if name in self._swaps and part.repository.is_file:
            config |= self._heads_for(config)
        if (kind := config["_class_name"]) not in (released.PLAIN, released.VACE):
            raise part.repository.error(f"holds a {kind}: use one of Wan's models")
        return config | {"out_channels": config["out_channels"] or config["in_channels"]}

    def latent_format(self) -> LatentFormat:
        """Return the shapes and statistics of what the VAE and UMT5 make."""
        vae = self.config("vae")
        return LatentFormat(
            channels=vae["z_dim"],
            frames_per_latent=vae.get("scale_factor_temporal", 4),
            pixels_per_latent=vae.get("scale_factor_spatial", 8),
            text_tokens=encoders.TEXT_TOKENS,
            text_width=self.config(HIGH)["text_dim"],
            mean=tuple(vae["latents_mean"]),
            std=tuple(vae["latents_std"]),
        )

    def check_parts_fit(self, experts: Sequence[str]) -> None:
        """Raise UserError if the parts' sizes disagree, or two experts were given crosswise."""
        first, *others = (self.config(expert) for expert in experts)
        keys = ("_class_name", "in_channels", "out_channels", "image_dim", "text_dim")
        sizes = {key: (first.get(key), other.get(key)) for other in others for key in keys}
        sizes["latent channels"] = first["out_channels"], self.config("vae")["z_dim"]
        if "text_encoder" in self._swaps:
            text = _of_kind(self.part("text_encoder"), "d_model", "UMT5 encoder")
            sizes["text width"] = first["text_dim"], text["d_model"]
        if "image_encoder" in self._swaps:
            image = _of_kind(self.part("image_encoder"), "image_size", "CLIP vision model")
            sizes["image width"] = first.get("image_dim"), image["hidden_size"]
        for what, (one, other) in sizes.items():
            if one != other:
                raise UserError(
                    f"the model's parts differ in {what} ({one} and {other}): take them all from "
                    "one variant"
                )
        if not others:
            return
        for expert, other in [(HIGH, LOW), (LOW, HIGH)]:
            name = Path(self._swaps[expert].location).name if expert in self._swaps else ""
            if EXPERT_LABELS[other] in name.lower() and EXPERT_LABELS[expert] not in name.lower():
                raise self._swaps[expert].error(f"is the other expert: give it as model.{other}")

    def boundary(self, chosen: float | None = None) -> float | None:
        """Return the lowest sigma of the high-noise expert, or None if there is only one expert.

        `chosen` replaces the model's own value.
        """
        own = self._own_boundary()
        return (chosen or own) if own else None

    def expands_timesteps(self) -> bool:
        """Return whether it was trained with a clean first frame among its tokens, as TI2V was."""
        if not self._release and self._index is not None:
            return bool(self._index.get("expand_timesteps"))
        return self.config(HIGH)["out_channels"] == released.VAE_22["z_dim"]

    def initial_weights(self, expert: str, seed: int) -> Weights:
        """Return an expert's pretrained weights."""
        self._check_config(expert)
        weights = self.part(expert).weights()
        # Some conversions keep a norm that the model does not have; diffusers drops it too.
        return ((name, tensor) for name, tensor in weights if "norm_added_q" not in name)

    def load_codec(self, compute: Compute | None) -> encoders.WanVAE:
        """Load the VAE in fp32. Without `compute`, build it and read no weights."""
        with quiet_import():
            from diffusers import AutoencoderKLWan

        if compute is None:
            vae = AutoencoderKLWan.from_config(self.config("vae"))
        else:
            self._check_config("vae")
            vae = self.part("vae").load(AutoencoderKLWan, torch.float32).to(compute.device)
        return encoders.WanVAE(vae, self.latent_format())

    def load_text_encoder(self, compute: Compute) -> encoders.WanTextEncoder:
        return encoders.WanTextEncoder(self.part("text_encoder"), self._vocabulary(), compute)

    def load_image_encoder(self, compute: Compute) -> encoders.WanImageEncoder:
        part = self.part("image_encoder")
        return encoders.WanImageEncoder(part, self._image_processor(), compute.device)

    def caption_overflow(self) -> Callable[[str], bool]:
        return encoders.WanTokenizer(self._vocabulary()).overflows

    def save_encoders(self, folder: Path, with_clip: bool) -> None:
        """Save the VAE, UMT5 and optionally CLIP in diffusers' layout."""
        with quiet_import():
            from diffusers import AutoencoderKLWan
            from transformers import CLIPVisionModel, UMT5EncoderModel

        self.part("vae").save(folder / "vae", AutoencoderKLWan)
        copy_tokenizer(self._vocabulary(), folder / "tokenizer")
        self.part("text_encoder").save(folder / "text_encoder", UMT5EncoderModel)
        if with_clip:
            clip, processor = self.part("image_encoder"), folder / "image_processor"
            clip.save(folder / "image_encoder", CLIPVisionModel)
            side = clip.config().get("image_size", 224)
            settings = encoders.processor_settings(self._image_processor(), side)
            processor.mkdir()
            (processor / "preprocessor_config.json").write_text(json.dumps(settings))

    def parameters(self, name: str) -> int:
        is_new = self.config("vae")["z_dim"] == released.VAE_22["z_dim"]
        known = released.PARAMETERS["vae_22" if name == "vae" and is_new else name]
        is_local = self._swaps.get(name, self._repository).is_local
        return parameters_of(lambda: self.part(name), known, is_local)

    def digest(self, parts: Sequence[str]) -> str | None:
        (name,) = parts
        try:
            more = [self._vocabulary()] if name == "text_encoder" else []
            return self.part(name).digest(*more)
        except UserError:
            return None

    def _check_config(self, name: str) -> None:
        """Compare a built-in config with the Hub's. Until its weights are read it is trusted."""
        if self._release and name not in self._swaps:
            self.part(name).check_still(self.config(name))

    def _own_boundary(self) -> float | None:
        if self._release:
            return self._release.boundary
        if self._index is not None:
            return self._index.get("boundary_ratio")
        if not self._repository.files(folder := "high_noise_model", "*.json"):
            return None
        config = Transformer(self._repository, folder).config()
        takes_frames = config["in_channels"] > config["out_channels"]
        return released.I2V_BOUNDARY if takes_frames else released.T2V_BOUNDARY

    def _vocabulary(self) -> Path:
        """Find the tokenizer's vocabulary. Without it a tokenizer loads, and knows no words."""
        folder = "google/umt5-xxl" if self._index is None else "tokenizer"
        for pattern in ("tokenizer.json", "*.model"):
            if found := self._repository.files(folder, pattern):
                return found[0]
        raise self._repository.error(f"has no {folder}/tokenizer.json: download it again")

    def _image_processor(self) -> dict[str, Any] | None:
        """Return the settings of CLIP's preprocessing, which only diffusers' layout stores."""
        place = ("image_processor", "preprocessor_config.json")
        return self._repository.json(*place) if self._repository.files(*place) else None

    def _heads_for(self, guessed: dict[str, Any]) -> dict[str, Any]:
        """Return the head sizes of the model that a lone file replaces: the file has none."""
        if self._release or self._index is None:
            return {}
        own = released.DEFAULTS | SavedPart(self._repository, HIGH).config()
        heads, width = "num_attention_heads", "attention_head_dim"
        same = own[heads] * own[width] == guessed[heads] * guessed[width]
        return {heads: own[heads], width: own[width]} if same else {}

    @cached_property
    def _index(self) -> dict[str, Any] | None:
        """The contents of `model_index.json`, or None in Wan's own layout."""
        repository = self._repository
        if repository.files("", "model_index.json"):
            return repository.json("", "model_index.json")
        if repository.files("", "config.json") or repository.files("high_noise_model", "*.json"):
            if _is_saved(repository, ""):
                raise repository.error(
                    "is one model, and not a whole pipeline: give it as model.transformer, beside "
                    "model.variant or a pipeline in model.pretrained"
                )
            return None
        raise repository.error(
            "has no model_index.json, as diffusers' layout does, and no config.json, as Wan's own "
            "does: give the folder that holds the whole model"
        )


def _swapped(repository: Repository, name: str) -> Part:
    """Find a swapped part in a file, in its own folder, or in a pipeline or export."""
    if not repository.is_file:
        for folder in (name, f"export/{name}", ""):
            if _is_saved(repository, folder):
                return SavedPart(repository, folder)
        if repository.files("", "model_index.json") or repository.files("", "videodit.json"):
            raise repository.error(f"has no {name}/ folder: name the folder of the model to use")
        if name in EXPERT_LABELS and repository.files(
            own := f"{EXPERT_LABELS[name]}_model", "*.json"
        ):
            return Transformer(repository, own)
    return _CONVERTED[name](repository, "")


def _of_kind(part: Part, key: str, kind: str) -> dict[str, Any]:
    if key not in (config := part.config()):
        raise part.repository.error(f"holds no {kind}: check the path")
    return config


def _is_saved(repository: Repository, folder: str) -> bool:
    """Return whether diffusers or transformers wrote the folder. Wan's configs have other keys."""
    if not repository.files(folder, "config.json"):
        return False
    config = repository.json(folder, "config.json")
    return "num_heads" not in config or "d_model" in config
