"""Restating each part's diffusers config as the `config` in the metadata of Lightricks' files.

ComfyUI and Lightricks' code both build their models from it. Their defaults differ from diffusers'
and from each other's, so all that matters is said.
"""

from typing import Any

Config = dict[str, Any]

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
# Lightricks' code takes all four of these keys for 2.3 and later, and none for 2.0.
_PROJECTS_BEFORE_CONNECTORS = {
    "caption_proj_before_connector": True, "caption_projection_first_linear": False,
    "caption_projection_second_linear": False, "caption_proj_input_norm": False,
}  # fmt: skip
_OF_25 = ("ff_bias", "audio_ff_bias", "use_prompt_adaln_single", "use_keyframes_abs_pos_embedding")
_AXES = {"spatial": "space", "temporal": "time", "spatiotemporal": "all"}


def transformer(config: Config) -> Config:
    sizes = ("num_attention_heads", "attention_head_dim", "cross_attention_dim")
    same = [b + key for b in ("", "audio_") for key in (*sizes, "in_channels", "out_channels")]
    positions = [
        config.get(key, n)
        for key, n in [("pos_embed_max_pos", 20), ("base_height", 2048), ("base_width", 2048)]
    ]
    return (
        _ALWAYS
        | {key: config[key] for key in (*same, "num_layers", "caption_channels", "rope_type")}
        | {key: config[key] for key in _OF_25 if key in config}
        | ({} if config["use_prompt_embeddings"] else _PROJECTS_BEFORE_CONNECTORS)
        | {
            "positional_embedding_theta": config.get("rope_theta", 10000.0),
            "positional_embedding_max_pos": positions,
            "audio_positional_embedding_max_pos": [config.get("audio_pos_embed_max_pos", 20)],
            "apply_gated_attention": config.get("gated_attn", False),
            "cross_attention_adaln": config.get("cross_attn_mod", False),
        }
    )


def connectors(config: Config) -> Config:
    """Return the connectors' keys, which stand among the transformer's."""
    stated = {
        "connector_num_learnable_registers": config["video_connector_num_learnable_registers"],
        "connector_apply_gated_attention": config["video_gated_attn"],
        "connector_positional_embedding_max_pos": [config["connector_rope_base_seq_len"]],
    }
    for key in ("num_attention_heads", "attention_head_dim", "num_layers"):
        stated[f"connector_{key}"] = config[f"video_connector_{key}"]
        stated[f"audio_connector_{key}"] = config[f"audio_connector_{key}"]
    return stated


def vae(config: Config) -> Config:
    """Return the video VAE's config. Both of its lists of blocks run from pixels to latents."""
    widths = [config["latent_channels"], *config["block_out_channels"]]
    encoder: list[tuple[str, Config]] = []
    for level, layers in enumerate(config["layers_per_block"]):
        if level:
            name = f"compress_{_AXES[config['downsample_type'][level - 1]]}_res"
            encoder.append((name, {"multiplier": widths[level] // widths[level - 1]}))
        encoder.append(("res_x", {"num_layers": layers}))

    decoder: list[tuple[str, Config]] = []
    factors = config["upsample_factor"]
    kinds = config["upsample_type"][::-1]  # the one list that diffusers has the other way round
    for level, layers in enumerate(config["decoder_layers_per_block"]):
        if level:
            residual = _at(config["upsample_residual"], level - 1)
            settings = {"multiplier": factors[level - 1], "residual": residual}
            decoder.append((f"compress_{_AXES[kinds[level - 1]]}", settings))
        noise = _at(config["decoder_inject_noise"], level)
        decoder.append(("res_x", {"num_layers": layers, "inject_noise": noise}))

    same = ("in_channels", "out_channels", "latent_channels", "patch_size", "timestep_conditioning")
    stated = {key: config[key] for key in same} | {
        "_class_name": "CausalVideoAutoencoder",
        "dims": 3,
        "encoder_blocks": encoder,
        "decoder_blocks": decoder,
        "encoder_base_channels": widths[0],
        "decoder_base_channels": config["decoder_block_out_channels"][0] // factors[0],
        "norm_layer": "pixel_norm",
        "latent_log_var": "uniform",
        "causal_decoder": config["decoder_causal"],
    }
    # One key serves both halves. Without it the encoder pads with zeros, and the decoder reflects.
    if (padding := config["decoder_spatial_padding_mode"]) == config[
        "encoder_spatial_padding_mode"
    ]:
        stated["spatial_padding_mode"] = padding
    return stated


def audio_vae(config: Config) -> Config:
    same = (
        "ch_mult", "num_res_blocks", "in_channels", "resolution", "norm_type", "causality_axis",
        "dropout", "mid_block_add_attention", "mel_bins", "double_z",
    )  # fmt: skip
    sizes = {key: config[key] for key in same} | {
        "ch": config["base_channels"],
        "out_ch": config["output_channels"],
        "z_channels": config["latent_channels"],
        "attn_resolutions": config["attn_resolutions"] or [],
    }
    stft = {"filter_length": 1024, "hop_length": config["mel_hop_length"]}
    return {
        "model": {"params": {"ddconfig": sizes, "sampling_rate": config["sample_rate"]}},
        "preprocessing": {"stft": stft | {"causal": config["is_causal"]}},
    }


def vocoder(config: Config) -> Config:
    """Return the vocoder's config. With 2.3's bandwidth extension it has two generators."""
    rates = {key: config[key] for key in config if key.endswith("put_sampling_rate")}
    if "bwe_hidden_channels" not in config:
        return _generator(config, "") | rates
    spectrum = {
        "n_fft": config["filter_length"],
        "hop_length": config["hop_length"],
        "num_mels": config["num_mel_channels"],
    }
    return {"vocoder": _generator(config, ""), "bwe": _generator(config, "bwe_") | rates | spectrum}


def _generator(config: Config, prefix: str) -> Config:
    own = {key.removeprefix(prefix): v for key, v in config.items() if key.startswith(prefix)}
    is_plain = own["act_fn"] == "leaky_relu"
    return {
        "upsample_initial_channel": own["hidden_channels"],
        "upsample_rates": own["upsample_factors"],
        "upsample_kernel_sizes": own["upsample_kernel_sizes"],
        "resblock": "1" if is_plain else "AMP1",
        "resblock_kernel_sizes": own["resnet_kernel_sizes"],
        "resblock_dilation_sizes": own["resnet_dilations"],
        "stereo": own["out_channels"] == 2,
        "use_tanh_at_final": own["final_act_fn"] == "tanh",
        "use_bias_at_final": own["final_bias"],
    } | ({} if is_plain else {"activation": own["act_fn"]})


def _at(setting: Any, level: int) -> Any:
    return setting if isinstance(setting, bool) else setting[level]
