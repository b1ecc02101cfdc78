"""Rules that rename tensors between Wan's own files and diffusers or transformers."""

import re

from videodit.models.parts import Rules, renamed

PREFIX = r"^(model\.)?diffusion_model\."
"""The prefix of the transformer's tensors in ComfyUI's files."""

_IMAGE = "condition_embedder.image_embedder."
TRANSFORMER: Rules = [
    (PREFIX, ""),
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
TO_ORIGINAL: Rules = [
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

VAE: Rules = [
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
    # Wan 2.1 has one list, in which the decoder has three residual blocks and an upsampler in turn.
    (r"\.downsamples\.", ".down_blocks."),
    *((rf"\.upsamples\.{4 * n + 3}\.", f".up_blocks.{n}.upsamplers.0.") for n in range(3)),
    *((rf"\.upsamples\.{n}\.", f".up_blocks.{n // 4}.resnets.{n % 4}.") for n in range(15)),
]

TEXT: Rules = [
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

CLIP: Rules = [
    (r"^vision_model\.", ""),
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


def adapted_name(name: str) -> str:
    """Return the diffusers name of a tensor in a LoRA file. kohya writes underscores for dots."""
    if kohya := re.fullmatch(r"lora_unet_+(.*)\.(\w+)", name):
        path = re.sub(r"_(?=\d)|(?<=\d)_|(?<=_attn)_", ".", kohya[1])
        path = path.replace("head_head", "head.head").replace("emb_proj", "emb.proj")
        name = f"{path}.{kohya[2]}"
    return renamed(name, TRANSFORMER)
