"""LTX-2 as a diffusers pipeline, and as Lightricks' single file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from videodit.core.imports import quiet_import
from videodit.models.family import Weights
from videodit.models.ltx2 import released, single_file, state_dict_adapter
from videodit.models.parts import Part, copy_tokenizer
from videodit.models.renaming import renamed
from videodit.models.weight_files import read_weights

_DIFFUSERS = {
    "vae": "AutoencoderKLLTX2Video",
    "audio_vae": "AutoencoderKLLTX2Audio",
    "connectors": "LTX2TextConnectors",
}
_ALWAYS = {
    "activation_fn": "gelu-approximate", "attention_bias": True, "av_cross_ada_norm": True,
    "av_ca_timestep_scale_multiplier": 1000, "timestep_scale_multiplier": 1000, "dropout": 0.0,
    "cross_attention_norm": True, "double_self_attention": False, "only_cross_attention": False,
    "frequencies_precision": "float64", "norm_elementwise_affine": False, "norm_eps": 1e-6,
    "num_embeds_ada_norm": 1000, "num_vector_embeds": None, "positional_embedding_type": "rope",
    "qk_norm": "rms_norm", "standardization_norm": "rms_norm", "share_ff": False,
    "upcast_attention": False, "use_audio_video_cross_attention": True,
    "use_linear_projection": False, "use_middle_indices_grid": True,
    "causal_temporal_positioning": True, "use_embeddings_connector": True,
}  # fmt: skip


def index(config: dict[str, Any], task: str) -> dict[str, Any]:
    """Return the `model_index.json` of a pipeline whose transformer has this config."""
    return {
        "_class_name": "LTX2ImageToVideoPipeline" if task == "i2v" else "LTX2Pipeline",
        "transformer": ("diffusers", released.TRANSFORMER_CLASS),
        "text_encoder": ("transformers", "Gemma3ForConditionalGeneration"),
        "tokenizer": ("transformers", "GemmaTokenizer"),
        "vocoder": ("ltx2", _vocoder(config)),
    } | {name: ("diffusers", kind) for name, kind in _DIFFUSERS.items()}


def save_encoders(
    part: Callable[[str], Part], vocabulary: Path, config: dict[str, Any], folder: Path
) -> None:
    """Save every part but the transformer, whose `config` this is, in diffusers' layout."""
    with quiet_import():
        import diffusers.pipelines.ltx2

    for name, kind in _DIFFUSERS.items():
        part(name).save(folder / name, getattr(diffusers, kind))
    part("vocoder").save(folder / "vocoder", getattr(diffusers.pipelines.ltx2, _vocoder(config)))
    copy_tokenizer(vocabulary, folder / "tokenizer")
    part("text_encoder").save(folder / "text_encoder", None)


def rest_of_file(transformer: single_file.Transformer) -> tuple[Weights, dict[str, str]]:
    """Return the other tensors and the metadata of the single file that a transformer is in."""
    with safe_open(transformer.repository.file(), "pt") as opened:
        metadata = opened.metadata() or {}
    metadata.pop("_quantization_metadata", None)
    return read_weights(transformer.files(), lambda name: not transformer.owns(name)), metadata


def rest_of_new_file(
    config: dict[str, Any], connectors: Part | None
) -> tuple[Weights, dict[str, str]]:
    """Return the connectors' tensors and the metadata for a model that came from no single file."""
    stated, tensors = _stated(config), dict[str, Tensor]()
    if connectors is not None:
        own = connectors.config()
        for key in ("num_attention_heads", "attention_head_dim", "num_layers"):
            stated[f"connector_{key}"] = own[f"video_connector_{key}"]
            stated[f"audio_connector_{key}"] = own[f"audio_connector_{key}"]
        stated["connector_num_learnable_registers"] = own["video_connector_num_learnable_registers"]
        stated["connector_apply_gated_attention"] = own.get("video_gated_attn", False)
        stated["connector_positional_embedding_max_pos"] = [
            own.get("connector_rope_base_seq_len", 4096)
        ]
        for name, tensor in connectors.weights():
            tensors[renamed(name, state_dict_adapter.CONNECTORS_TO_ORIGINAL)] = tensor
    return tensors.items(), {"config": json.dumps({"transformer": stated})}


def _stated(config: dict[str, Any]) -> dict[str, Any]:
    """Restate a transformer's config in Lightricks' terms, since their reader's defaults differ."""
    sizes = ("num_attention_heads", "attention_head_dim", "cross_attention_dim")
    same = [b + key for b in ("", "audio_") for key in (*sizes, "in_channels", "out_channels")]
    positions = [
        config.get(key, n)
        for key, n in [("pos_embed_max_pos", 20), ("base_height", 2048), ("base_width", 2048)]
    ]
    return (
        _ALWAYS
        | {key: config[key] for key in (*same, "num_layers", "caption_channels", "rope_type")}
        | {
            "positional_embedding_theta": config.get("rope_theta", 10000.0),
            "positional_embedding_max_pos": positions,
            "audio_positional_embedding_max_pos": [config.get("audio_pos_embed_max_pos", 20)],
            "apply_gated_attention": config.get("gated_attn", False),
            "cross_attention_adaln": config.get("cross_attn_mod", False),
            "caption_proj_before_connector": not config["use_prompt_embeddings"],
        }
    )


def _vocoder(config: dict[str, Any]) -> str:
    return "LTX2Vocoder" if config["use_prompt_embeddings"] else "LTX2VocoderWithBWE"
