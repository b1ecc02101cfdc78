"""Rules that rename tensors between Lightricks' files and diffusers."""

import re

from videodit.models.parts import Rules, renamed

_MODEL = r"^(model\.)?diffusion_model\."
_NORMS: Rules = [(r"\.([qk])_norm\.", r".norm_\1.")]
_STATISTICS: Rules = [(r"^per_channel_statistics\.(mean|std)-of-means$", r"latents_\1")]
_STATISTICS_TO_ORIGINAL: Rules = [(r"^latents_(mean|std)$", r"per_channel_statistics.\1-of-means")]

TRANSFORMER: Rules = [
    (_MODEL, ""),
    (r"^(audio_)?patchify_proj\.", r"\1proj_in."),
    (r"^(audio_)?adaln_single\.", r"\1time_embed."),
    (r"^(audio_)?prompt_adaln_single\.", r"\1prompt_adaln."),
    (r"^av_ca_(video|audio)_scale_shift_adaln_single\.", r"av_cross_attn_\1_scale_shift."),
    (r"^av_ca_a2v_gate_adaln_single\.", "av_cross_attn_video_a2v_gate."),
    (r"^av_ca_v2a_gate_adaln_single\.", "av_cross_attn_audio_v2a_gate."),
    (r"scale_shift_table_a2v_ca_(video|audio)$", r"\1_a2v_cross_attn_scale_shift_table"),
    *_NORMS,
]
TO_ORIGINAL: Rules = [
    (r"^(audio_)?proj_in\.", r"\1patchify_proj."),
    (r"^(audio_)?time_embed\.", r"\1adaln_single."),
    (r"^(audio_)?prompt_adaln\.", r"\1prompt_adaln_single."),
    (r"^av_cross_attn_(?:(\w+_scale_shift)|\w+_(\w2\w_gate))\.", r"av_ca_\1\2_adaln_single."),
    (r"(video|audio)_a2v_cross_attn_scale_shift_table$", r"scale_shift_table_a2v_ca_\1"),
    (r"\.norm_([qk])\.", r".\1_norm."),
    (r"^", "model.diffusion_model."),
]
CONNECTORS: Rules = [
    (_MODEL, ""),
    (r"^text_embedding_projection\.(video_|audio_)?aggregate_embed\.", r"\1text_proj_in."),
    (r"_embeddings_connector\.", "_connector."),
    (r"\.transformer_1d_blocks\.", ".transformer_blocks."),
    *_NORMS,
]
CONNECTORS_TO_ORIGINAL: Rules = [
    (r"^(\w*)text_proj_in\.", r"text_embedding_projection.\1aggregate_embed."),
    (r"^(\w+)_connector\.", r"model.diffusion_model.\1_embeddings_connector."),
    (r"\.transformer_blocks\.", ".transformer_1d_blocks."),
    (r"\.norm_([qk])\.", r".\1_norm."),
]
VAE: Rules = [
    (r"^vae\.", ""),
    # Lightricks numbers stacks of residual blocks and the resamplers between them in one list.
    (r"^encoder\.down_blocks\.8\.", "encoder.mid_block."),
    (r"^decoder\.up_blocks\.0\.", "decoder.mid_block."),
    (
        r"^encoder\.down_blocks\.(\d)\.",
        lambda m: f"encoder.down_blocks.{int(m[1]) // 2}.{_if_odd(m[1], 'downsamplers.0.')}",
    ),
    (
        r"^decoder\.up_blocks\.(\d)\.",
        lambda m: f"decoder.up_blocks.{(int(m[1]) - 1) // 2}.{_if_odd(m[1], 'upsamplers.0.')}",
    ),
    (r"\.res_blocks\.", ".resnets."),
    (r"\.last_(time_embedder|scale_shift_table)", r".\1"),
    *_STATISTICS,
]
VAE_TO_ORIGINAL: Rules = [
    (
        r"^encoder\.down_blocks\.(\d)\.(downsamplers\.0\.)?",
        lambda m: f"encoder.down_blocks.{2 * int(m[1]) + bool(m[2])}.",
    ),
    (
        r"^decoder\.up_blocks\.(\d)\.(upsamplers\.0\.)?",
        lambda m: f"decoder.up_blocks.{2 * int(m[1]) + 2 - bool(m[2])}.",
    ),
    (r"^encoder\.mid_block\.", "encoder.down_blocks.8."),
    (r"^decoder\.mid_block\.", "decoder.up_blocks.0."),
    (r"\.resnets\.", ".res_blocks."),
    (r"^decoder\.(time_embedder|scale_shift_table)", r"decoder.last_\1"),
    *_STATISTICS_TO_ORIGINAL,
    (r"^", "vae."),
]
AUDIO_VAE: Rules = [(r"^audio_vae\.", ""), *_STATISTICS]
AUDIO_VAE_TO_ORIGINAL: Rules = [*_STATISTICS_TO_ORIGINAL, (r"^", "audio_vae.")]
VOCODER: Rules = [
    (r"^vocoder\.", ""),
    (r"\bups\.", "upsamplers."),
    (r"\bresblocks\.", "resnets."),
    (r"\bconv_pre\.", "conv_in."),
    (r"\b(conv|act)_post\.", r"\1_out."),
    (r"\.downsample\.lowpass\.", ".downsample."),
]
VOCODER_TO_ORIGINAL: Rules = [
    (r"\bupsamplers\.", "ups."),
    (r"\bresnets\.", "resblocks."),
    (r"\bconv_in\.", "conv_pre."),
    (r"\b(conv|act)_out\.", r"\1_post."),
    (r"\.downsample\.", ".downsample.lowpass."),
    (r"^", "vocoder."),
]
GEMMA: Rules = [(r"^model\.(layers|embed_tokens|norm)\.", r"model.language_model.\1.")]


def _if_odd(number: str, text: str) -> str:
    return text if int(number) % 2 else ""


def part_of(name: str) -> str:
    """Return the part of a pipeline to which a tensor of the single file belongs."""
    if "_embeddings_connector." in name or name.startswith("text_embedding_projection."):
        return "connectors"
    first = name.partition(".")[0]
    if first in ("encoder", "decoder", "per_channel_statistics"):  # of a VAE in a file of its own
        return "vae"
    return first if first in ("vae", "audio_vae", "vocoder") else "transformer"


def adapted_name(name: str) -> str:
    """Return the diffusers name of a tensor in a LoRA file. kohya writes underscores for dots."""
    if kohya := re.fullmatch(r"lora_unet_(?:model_)?(transformer_blocks_.*)\.(\w+)", name):
        path = re.sub(r"_(?=\d)|(?<=\d)_|(?<=_attn)_|(?<=ff)_", ".", kohya[1])
        name = f"{path}.{kohya[2]}"
    return renamed(name, TRANSFORMER)
