"""Exporting LTX-2: as a pipeline or as Lightricks' file, and what its card says of either."""

import inspect
import json
import shlex
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from videodit.models.family import Weights
from videodit.models.ltx2 import encoders, released
from videodit.models.ltx2.pipeline import GEMMA, TRANSFORMER, PretrainedLTX2
from videodit.models.ltx2.released import Config
from videodit.models.ltx2.state_dict_adapter import PARTS, TransformerPart
from videodit.models.parts import copy_tokenizer, renamed
from videodit.models.weight_files import read_metadata, read_weights
from videodit.models.workflow import Workflow

_QUANTIZATION = {"nvfp4": "nvfp4-prequant", "float8_e4m3fn": "fp8-scaled-mm"}
_GEMMA_FILE = "gemma_3_12B_it_fp4_mixed.safetensors"
VIDEO_ONLY = """\
**It was trained on video alone,** with the audio branch cut off, and makes no sound. Other programs
join the two branches, and then sample something else. This cuts them apart in diffusers:

```python
pipeline.transformer.register_forward_pre_hook(
    lambda _, args, kwargs: (args, kwargs | {"isolate_modalities": True}), with_kwargs=True
)
```"""
_WHOLE = """\
**ComfyUI.** Put `{file}` in `models/checkpoints`, and choose it in all of *Load Checkpoint*,
*Load LTXV Audio VAE* and *LTXV Audio Text Encoder Loader*. The last also takes Gemma 3 12B, such as
`{gemma}`, from `models/text_encoders`."""
_SPLIT = """\
**ComfyUI.** Put `{file}` in `models/diffusion_models`, and choose it in *Load Diffusion Model*, in
place of the transformer of an LTX-2.5 workflow. These files of `{hub}` go under `models/` too:

{others}"""
_PIPELINE = """

**Lightricks' pipelines.** {needs}

```sh
python -m ltx_pipelines.{module} {paths}{more} --prompt "..." --output-path out.mp4
```"""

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

_NEEDED_METADATA = ("config", "model_version", "gemma_source_checkpoint", "license")
_IN_ONE_FILE = ("connectors", "vae", "audio_vae", "vocoder")
"""What a checkpoint of 2.0 or 2.3 holds beside the transformer."""


def pipeline_index(config: Config, task: str) -> dict[str, Any]:
    """Return the `model_index.json` of a pipeline whose transformer has this config."""
    gemma = "gemma4_unified" if released.version_of(config) == "2.5" else "gemma3"
    classes = _class_names(config)
    return {
        "_class_name": "LTX2ImageToVideoPipeline" if task == "i2v" else "LTX2Pipeline",
        "transformer": ("diffusers", released.TRANSFORMER_CLASS),
        "text_encoder": ("transformers", encoders.GEMMA_CLASSES[gemma]),
        "tokenizer": ("transformers", "GemmaTokenizerFast"),
    } | {name: ("ltx2" if name == "vocoder" else "diffusers", classes[name]) for name in classes}


def save_encoders(pipeline: PretrainedLTX2, folder: Path) -> None:
    """Save every part but the transformer in diffusers' layout."""
    vocabulary = pipeline.vocabulary()
    for name, kind in _class_names(pipeline.config).items():
        pipeline.part(name).save(folder / name, encoders.diffusers_class(kind))
    if (tokenizer := encoders.LTX2Tokenizer(vocabulary)).adds_bos:  # which diffusers would not
        tokenizer.save(folder / "tokenizer")
    else:
        copy_tokenizer(vocabulary, folder / "tokenizer")
    gemma = pipeline.part(GEMMA)
    gemma.save(folder / GEMMA, encoders.gemma_class(gemma))


def rest_of_single_file(
    config: Config, pipeline: PretrainedLTX2 | None
) -> tuple[Weights, dict[str, str]]:
    """Return the other tensors and the metadata that the model's single file had, or would have.

    2.5 has only its connectors beside the transformer. `nano` has no pipeline, and so nothing.
    """
    stated = {"transformer": _stated_transformer(config)}
    metadata = {"model_version": f"{released.version_of(config)}.0"}
    if pipeline is None:
        return (), metadata | {"config": json.dumps(stated)}
    transformer = pipeline.part(TRANSFORMER)
    parts = {n: pipeline.part(n) for n in (["connectors"] if pipeline.is_split else _IN_ONE_FILE)}
    is_whole = all(part.repository is transformer.repository for part in parts.values())
    if is_whole and isinstance(transformer, TransformerPart):
        # Other keys, such as the workflow that ComfyUI saves there, may hold paths and prompts.
        stored = read_metadata(transformer.repository.file())
        metadata = {key: stored[key] for key in _NEEDED_METADATA if key in stored}
        return read_weights(transformer.files(), lambda name: not transformer.owns(name)), metadata

    for name, part in parts.items():
        kind = encoders.diffusers_class(_class_names(config)[name])
        defaults = {p.name: p.default for p in inspect.signature(kind.__init__).parameters.values()}
        section = "transformer" if name == "connectors" else name
        stated[section] = stated.get(section, {}) | _STATED[name](defaults | part.config())
    if pipeline.is_split:  # Lightricks' code checks that the text encoder is the model's own
        gemma = pipeline.part(GEMMA).config().get("gemma_version", released.GEMMA_VERSION)
        metadata["gemma_source_checkpoint"] = json.dumps({"gemma_version": gemma})
    tensors = (
        (renamed(key, PARTS[name].to_original), tensor)
        for name, part in parts.items()
        for key, tensor in part.weights()
    )
    return tensors, metadata | {"config": json.dumps(stated)}


def single_file_usage(version: str, file: str, formats: Collection[str], variant: str) -> str:
    """Return the Markdown for a file of this version, whose layers have ComfyUI's `formats`."""
    is_distilled, others = variant.endswith("distilled"), released.SPLIT_PARTS
    if version == "2.5":
        listed = "\n".join(f"- `{path}`" for path in others.values())
        text = _SPLIT.format(file=file, hub=released.SPLIT, others=listed)
        flags = {"text-encoder": "text_encoder", "video-vae": "vae", "audio-vae": "audio_vae"}
        paths = f"--transformer-path {shlex.quote(file)}" + "".join(
            f" --{flag}-path {PurePosixPath('LTX-2.5', others[key])}" for flag, key in flags.items()
        )
        needs = "`LTX-2.5` is the folder with those files."
    else:
        text, flag = (
            _WHOLE.format(file=file, gemma=_GEMMA_FILE),
            "distilled-" if is_distilled else "",
        )
        paths = f"--{flag}checkpoint-path {shlex.quote(file)} --gemma-root GEMMA"
        needs = "`GEMMA` is a download of `google/gemma-3-12b-it-qat-q4_0-unquantized`."
    if "branch" in formats:
        return f"{text}\n\nLightricks' pipelines merge every LoRA, so they cannot run this model."
    if not _QUANTIZATION.keys() >= set(formats):
        return f"{text}\n\nLightricks' pipelines do not read INT8."
    more = "".join(f" --quantization {_QUANTIZATION[form]}" for form in formats)
    if is_distilled:
        more += " --spatial-upsampler-path UPSCALER"
        needs += f" `UPSCALER` is Lightricks' spatial upscaler for {version}."
    module = "distilled" if is_distilled else "ti2vid_one_stage"
    return text + _PIPELINE.format(needs=needs, module=module, paths=paths, more=more)


def fill_workflow(graph: Workflow, has_sound: bool) -> None:
    """Add the nodes that sample 2.0 or 2.3. Without an audio latent, ComfyUI skips that branch."""
    file, fps = graph.stretches[0].file, graph.shape.fps
    model = graph.add("CheckpointLoaderSimple", ckpt_name=file)
    gemma = {"text_encoder": _GEMMA_FILE, "ckpt_name": file, "device": "default"}
    texts = graph.prompts(graph.add("LTXAVTextEncoderLoader", **gemma))
    timed = graph.add("LTXVConditioning", frame_rate=float(fps), **texts)
    prompts, vae = {"positive": timed, "negative": timed.at(1)}, model.at(2)
    latent = graph.add("EmptyLTXVLatentVideo", **graph.size)
    if graph.task == "i2v":
        first = {"image": graph.add("LoadImage", image="start.png"), "strength": 1.0}
        latent = graph.add("LTXVImgToVideoInplace", vae=vae, latent=latent, bypass=False, **first)
    if not has_sound:
        graph.save(graph.sample([model], prompts, latent), vae)
        return
    audio_vae = graph.add("LTXVAudioVAELoader", ckpt_name=file)
    length = {"frames_number": graph.shape.frames, "frame_rate": round(fps), "batch_size": 1}
    silence = graph.add("LTXVEmptyLatentAudio", audio_vae=audio_vae, **length)
    both = graph.add("LTXVConcatAVLatent", video_latent=latent, audio_latent=silence)
    apart = graph.add("LTXVSeparateAVLatent", av_latent=graph.sample([model], prompts, both))
    sound = graph.add("LTXVAudioVAEDecode", samples=apart.at(1), audio_vae=audio_vae)
    graph.save(apart, vae, audio=sound)


def _class_names(transformer: Config) -> dict[str, str]:
    """Return diffusers' class for each part that is neither the transformer nor Gemma."""
    return {
        "vocoder": "LTX2Vocoder" if transformer["use_prompt_embeddings"] else "LTX2VocoderWithBWE",
        "vae": encoders.VIDEO_VAE,
        "audio_vae": "AutoencoderKLLTX2Audio",
        "connectors": "LTX2TextConnectors",
    }


def _stated_transformer(config: Config) -> Config:
    """Return the transformer's config in Lightricks' terms, for the file's metadata.

    ComfyUI and Lightricks' code both build their models from that. Their defaults differ from
    diffusers' and from each other's, so all that matters is said, here and for each other part.
    """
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


def _stated_connectors(config: Config) -> Config:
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


def _stated_vae(config: Config) -> Config:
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
    padding = config["decoder_spatial_padding_mode"]
    if padding == config["encoder_spatial_padding_mode"]:
        stated["spatial_padding_mode"] = padding
    return stated


def _stated_audio_vae(config: Config) -> Config:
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


def _stated_vocoder(config: Config) -> Config:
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


_STATED = {
    "connectors": _stated_connectors,
    "vae": _stated_vae,
    "audio_vae": _stated_audio_vae,
    "vocoder": _stated_vocoder,
}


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
