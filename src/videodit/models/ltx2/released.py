"""The configs of Lightricks' own models, which their single files do not hold in diffusers' terms.

They also let a run's settings be checked with no download.
"""

from typing import Any

Config = dict[str, Any]

TRANSFORMER_CLASS = "LTX2VideoTransformer3DModel"

NOT_THE_DEFAULTS: dict[str, Config] = {
    "transformer": {"rope_type": "split"},
    "connectors": {"rope_type": "split"},
    "vae": {"decoder_causal": False},
}
"""The keys whose defaults in diffusers fit no checkpoint. Weights load under them with no error."""

# fmt: off
TRANSFORMER: Config = NOT_THE_DEFAULTS["transformer"] | {
    "_class_name": TRANSFORMER_CLASS, "num_layers": 48, "caption_channels": 3840,
    "use_prompt_embeddings": True, "patch_size": 1, "patch_size_t": 1,
    "in_channels": 128, "out_channels": 128, "vae_scale_factors": [8, 32, 32],
    "num_attention_heads": 32, "attention_head_dim": 128, "cross_attention_dim": 4096,
    "audio_in_channels": 128, "audio_out_channels": 128, "audio_scale_factor": 4,
    "audio_sampling_rate": 16000, "audio_hop_length": 160, "audio_num_attention_heads": 32,
    "audio_attention_head_dim": 64, "audio_cross_attention_dim": 2048,
}
TRANSFORMER_23: Config = TRANSFORMER | {
    "gated_attn": True, "audio_gated_attn": True, "cross_attn_mod": True,
    "audio_cross_attn_mod": True, "perturbed_attn": True, "use_prompt_embeddings": False,
}
TRANSFORMER_25: Config = TRANSFORMER_23 | {
    "ff_bias": False, "use_keyframes_abs_pos_embedding": True,
}

VAE: Config = NOT_THE_DEFAULTS["vae"] | {
    "spatial_compression_ratio": 32, "temporal_compression_ratio": 8, "upsample_factor": [2, 2, 2],
}
VAE_23: Config = VAE | {
    "decoder_spatio_temporal_scaling": [True] * 4, "decoder_inject_noise": [False] * 5,
    "upsample_type": ["spatiotemporal", "spatiotemporal", "temporal", "spatial"],
    "upsample_residual": [False] * 4, "upsample_factor": [2, 2, 1, 2],
    "decoder_spatial_padding_mode": "zeros",
}
PARAMETERS = {
    "vae": 1_222_479_601, "audio_vae": 53_248_146, "vocoder": 55_592_802,
    "text_encoder": 11_766_000_000, "connectors": 1_431_475_200,
}
# fmt: on

WITH_GEMMA = "Lightricks/LTX-2"
"""The Hub id of a pipeline that has Gemma, which 2.0 and 2.3 use."""

SPLIT = "Lightricks/LTX-2.5"
"""The Hub id under which Lightricks keeps 2.5, with a file for each part."""
SPLIT_TRANSFORMER = "diffusion_models/ltx-2.5-22b-{}-transformer-bf16.safetensors"
SPLIT_PARTS = {
    "text_encoder": "text_encoders/gemma4-12b-with-proj-ltx-2.5-bf16.safetensors",
    "vae": "vae/ltx-2.5-video-vae-conv-bf16.safetensors",
    "audio_vae": "vae/ltx-2.5-audio-vae-bf16.safetensors",
}
GEMMA_VERSION = "gemma4-12b-ltx-v1"
"""The `gemma_version` of 2.5's text encoder."""

_ON_THE_HUB = {
    WITH_GEMMA: TRANSFORMER,
    "Lightricks/LTX-2/ltx-2-19b-dev.safetensors": TRANSFORMER,
    "Lightricks/LTX-2/ltx-2-19b-distilled.safetensors": TRANSFORMER,
    "diffusers/LTX-2.3-Diffusers": TRANSFORMER_23,
    "diffusers/LTX-2.3-Distilled-Diffusers": TRANSFORMER_23,
    "Lightricks/LTX-2.5-Diffusers": TRANSFORMER_25,
    f"{SPLIT}/{SPLIT_TRANSFORMER.format('dev')}": TRANSFORMER_25,
    f"{SPLIT}/{SPLIT_TRANSFORMER.format('distilled')}": TRANSFORMER_25,
}


def version_of(transformer: Config) -> str:
    """Return the version that a transformer's config is of: 2.0, 2.3 or 2.5."""
    if transformer["use_prompt_embeddings"]:
        return "2.0"
    as_before = ("ff_bias", "audio_ff_bias", "use_prompt_adaln_single")
    is_older = all(transformer.get(key, True) for key in as_before)
    return "2.3" if is_older and not transformer.get("use_keyframes_abs_pos_embedding") else "2.5"


def transformer_of(hub_id: str) -> Config | None:
    """Return the transformer config of the release with this Hub id, or None."""
    return next((c for name, c in _ON_THE_HUB.items() if name.lower() == hub_id.lower()), None)
