"""Parts in Wan's own files or in ComfyUI's, whose configs are worked out from their tensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from videodit.models.renaming import RenamedPart, Shapes, count_of
from videodit.models.wan import released, state_dict_adapter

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
