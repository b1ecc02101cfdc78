"""The models in Wan's own files: their tensors' names in diffusers, and their configs."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from videodit.models.parts import RenamedPart, Rules, Shapes, count_of, renamed
from videodit.models.wan import released

_IMAGE = "condition_embedder.image_embedder."
_FASTVIDEO: Rules = [
    (r"^(blocks\.\d+)\.(to_[qkv]|to_out)\.", r"\1.attn1.\2."),
    (r"\.to_out\.(?!0)", ".to_out.0."),
    (r"\.ffn\.fc_in\.", ".ffn.net.0.proj."),
    (r"\.ffn\.fc_out\.", ".ffn.net.2."),
]
_IN_A_CHECKPOINT = {"vae": "vae", "text_encoders": "text", "clip_vision": "image"}
"""The prefixes of the other models in ComfyUI's all-in-one file."""


class _OriginalPart(RenamedPart):
    kind: ClassVar[str] = "transformer"
    patterns: ClassVar[tuple[str, ...]]
    """Glob patterns for its file in Wan's own layout, the safest format first."""

    def files(self) -> list[Path]:
        if self.repository.is_file:
            return [self.repository.file()]
        for pattern in self.patterns:
            if found := self.repository.files(self.folder, pattern):
                return found[:1]
        raise self.repository.error(f"has no {self.patterns[-1]}: download the whole model")

    def owns(self, name: str) -> bool:
        if name.endswith(("spiece_model", "umt5xxl.logit_scale")):  # which ComfyUI adds
            return False
        is_transformers = name.startswith(("model.diffusion_model.", "diffusion_model."))
        other = _IN_A_CHECKPOINT.get(name.partition(".")[0], self.kind)
        return self.kind == ("transformer" if is_transformers else other)


class WanTransformerPart(_OriginalPart):
    """A Wan transformer under its original tensor names."""

    label = "Wan transformer"
    rules: ClassVar[Rules] = [
        (r"^(model\.)?diffusion_model\.", ""),  # ComfyUI's prefix
        (r"\.self_attn\.", ".attn1."),
        (r"\.cross_attn\.", ".attn2."),
        (r"\.([qkv])\.", r".to_\1."),
        (r"\.o\.", ".to_out.0."),
        (r"\.([kv])_img\.", r".add_\1_proj."),
        (r"\.norm_k_img\.", ".norm_added_k."),
        (r"\.ffn\.0\.", ".ffn.net.0.proj."),
        (r"\.ffn\.2\.", ".ffn.net.2."),
        (r"(blocks\.\d+)\.norm3\.", r"\1.norm2."),  # the two are swapped, and only this has weights
        (r"\.before_proj\.", ".proj_in."),
        (r"\.after_proj\.", ".proj_out."),
        (r"^head\.head\.", "proj_out."),
        (r"(^head\.)?modulation$", "scale_shift_table"),
        (r"^(time|text)_embedding\.0\.", r"condition_embedder.\1_embedder.linear_1."),
        (r"^(time|text)_embedding\.2\.", r"condition_embedder.\1_embedder.linear_2."),
        (r"^time_projection\.1\.", "condition_embedder.time_proj."),
        (r"^img_emb\.proj\.0\.", f"{_IMAGE}norm1."),
        (r"^img_emb\.proj\.1\.", f"{_IMAGE}ff.net.0.proj."),
        (r"^img_emb\.proj\.3\.", f"{_IMAGE}ff.net.2."),
        (r"^img_emb\.proj\.4\.", f"{_IMAGE}norm2."),
        (r"^img_emb\.emb_pos$", f"{_IMAGE}pos_embed"),
    ]
    to_original: ClassVar[Rules] = [
        (rf"^{_IMAGE}pos_embed$", "img_emb.emb_pos"),
        *(
            (f"^{_IMAGE}{ours}", f"img_emb.proj.{theirs}")
            for ours, theirs in [
                ("norm1", 0),
                (r"ff\.net\.0\.proj", 1),
                (r"ff\.net\.2", 3),
                ("norm2", 4),
            ]
        ),
        (
            r"^condition_embedder\.(\w+)_embedder\.linear_(\d)",
            lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}",
        ),
        (r"^condition_embedder\.time_proj\.", "time_projection.1."),
        (r"^scale_shift_table$", "head.modulation"),
        (r"scale_shift_table$", "modulation"),
        (r"^proj_out\.", "head.head."),
        (r"\.proj_in\.", ".before_proj."),
        (r"\.proj_out\.", ".after_proj."),
        (r"\.norm2\.", ".norm3."),
        (r"\.ffn\.net\.(\d)(\.proj)?\.", r".ffn.\1."),
        (r"\.norm_added_k\.", ".norm_k_img."),
        (r"\.add_([kv])_proj\.", r".\1_img."),
        (r"\.to_([qkvo])(ut\.0)?\.", r".\1."),
        (r"\.attn1\.", ".self_attn."),
        (r"\.attn2\.", ".cross_attn."),
    ]

    def files(self) -> list[Path]:
        if self.repository.is_file:
            return super().files()
        return self.repository.shards(self.folder, "diffusion_pytorch_model")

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


class WanVAEPart(_OriginalPart):
    """The VAE of Wan 2.1 or 2.2 under its original tensor names."""

    kind = "vae"
    label, patterns = "Wan VAE", ("Wan2.?_VAE.safetensors", "Wan2.?_VAE.pth")
    rules: ClassVar[Rules] = [
        (r"^vae\.", ""),
        (r"^conv1\.", "quant_conv."),
        (r"^conv2\.", "post_quant_conv."),
        (r"coder\.conv1\.", "coder.conv_in."),
        (r"\.head\.0\.", ".norm_out."),
        (r"\.head\.2\.", ".conv_out."),
        (r"\.middle\.0\.", ".mid_block.resnets.0."),
        (r"\.middle\.1\.", ".mid_block.attentions.0."),
        (r"\.middle\.2\.", ".mid_block.resnets.1."),
        (r"\.residual\.0\.", ".norm1."),
        (r"\.residual\.2\.", ".conv1."),
        (r"\.residual\.3\.", ".norm2."),
        (r"\.residual\.6\.", ".conv2."),
        (r"\.shortcut\.", ".conv_shortcut."),
        # Wan 2.2 has a list of layers for each level.
        (r"\.(down|up)samples\.(\d)\.\w+\.\d\.(resample|time_conv)", r".\1_blocks.\2.\1sampler.\3"),
        (r"\.(down|up)samples\.(\d)\.\w+samples\.", r".\1_blocks.\2.resnets."),
        # Wan 2.1 has one list. The decoder's has three residual blocks and an upsampler in turn.
        (r"\.downsamples\.", ".down_blocks."),
        *((rf"\.upsamples\.{4 * n + 3}\.", f".up_blocks.{n}.upsamplers.0.") for n in range(3)),
        *((rf"\.upsamples\.{n}\.", f".up_blocks.{n // 4}.resnets.{n % 4}.") for n in range(15)),
    ]

    def _config(self, shapes: Shapes) -> dict[str, Any]:
        width, channels = shapes["encoder.conv_in.weight"][:2]
        known = released.VAE_22 if channels == released.VAE_22["in_channels"] else released.VAE_21
        return known | {"base_dim": width, "decoder_base_dim": shapes["decoder.conv_out.weight"][1]}


class UMT5Part(_OriginalPart):
    """UMT5's encoder under Wan's tensor names."""

    kind = "text"
    label, patterns = "UMT5 encoder", ("models_t5_*.safetensors", "models_t5_*.pth")
    rules: ClassVar[Rules] = [
        (r"^text_encoders\.umt5xxl\.(transformer\.)?", ""),
        (r"^token_embedding\.", "shared."),
        (r"^norm\.", "encoder.final_layer_norm."),
        (r"^blocks\.", "encoder.block."),
        (r"\.norm1\.", ".layer.0.layer_norm."),
        (r"\.norm2\.", ".layer.1.layer_norm."),
        (r"\.attn\.", ".layer.0.SelfAttention."),
        (r"\.pos_embedding\.embedding\.", ".layer.0.SelfAttention.relative_attention_bias."),
        (r"\.ffn\.gate\.0\.", ".layer.1.DenseReluDense.wi_0."),
        (r"\.ffn\.fc1\.", ".layer.1.DenseReluDense.wi_1."),
        (r"\.ffn\.fc2\.", ".layer.1.DenseReluDense.wo."),
    ]
    tied: ClassVar[dict[str, str]] = {"shared.weight": "encoder.embed_tokens.weight"}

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


class CLIPPart(_OriginalPart):
    """The vision half of Wan's CLIP, whose fused QKV weights are split as they are read."""

    kind = "image"
    label, patterns = "CLIP vision model", ("models_clip_*.safetensors", "models_clip_*.pth")
    rules: ClassVar[Rules] = [
        (r"^(clip_vision\.)?vision_model\.", ""),
        (r"^visual\.cls_embedding$", "embeddings.class_embedding"),
        (r"^visual\.pos_embedding$", "embeddings.position_embedding.weight"),
        (r"^visual\.patch_embedding\.", "embeddings.patch_embedding."),
        (r"^visual\.pre_norm\.", "pre_layrnorm."),
        (r"^visual\.post_norm\.", "post_layernorm."),
        (r"^visual\.transformer\.", "encoder.layers."),
        (r"\.norm([12])\.", r".layer_norm\1."),
        (r"\.attn\.proj\.", ".self_attn.out_proj."),
        (r"\.attn\.", ".self_attn."),
        (r"\.mlp\.0\.", ".mlp.fc1."),
        (r"\.mlp\.2\.", ".mlp.fc2."),
    ]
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


def adapted_name(name: str) -> str:
    """Return the diffusers name of a tensor in a LoRA file. kohya writes underscores for dots."""
    if kohya := re.fullmatch(r"lora_unet_+(.*)\.(\w+)", name):
        path = re.sub(r"_(?=\d)|(?<=\d)_|(?<=_attn)_", ".", kohya[1])
        path = path.replace("head_head", "head.head").replace("emb_proj", "emb.proj")
        name = f"{path}.{kohya[2]}"
    return renamed(name, [*WanTransformerPart.rules, *_FASTVIDEO])
