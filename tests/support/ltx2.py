"""LTX-2 pipelines with tiny random weights, saved as diffusers and as Lightricks save them."""

import json
import re
import string

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2Vocoder, LTX2VocoderWithBWE
from safetensors.torch import save_file
from transformers import Gemma3Config, Gemma3ForConditionalGeneration, GemmaTokenizer

# fmt: off
LATER = {
    "transformer": {
        "gated_attn": True, "audio_gated_attn": True, "cross_attn_mod": True,
        "audio_cross_attn_mod": True, "perturbed_attn": True, "use_prompt_embeddings": False,
    },
    "vae": {
        "decoder_block_out_channels": (16, 32, 32, 64), "decoder_layers_per_block": (1, 2, 1, 1, 1),
        "decoder_spatio_temporal_scaling": (True,) * 4, "decoder_inject_noise": (False,) * 5,
        "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
        "upsample_residual": (False,) * 4, "upsample_factor": (2, 2, 1, 2),
        "decoder_spatial_padding_mode": "zeros",
    },
    "connectors": {
        "per_modality_projections": True, "proj_bias": True, "video_hidden_dim": 64,
        "audio_hidden_dim": 32, "video_connector_attention_head_dim": 32, "video_gated_attn": True,
        "audio_gated_attn": True,
    },
}
_TINY = {
    "transformer": {
        "in_channels": 16, "out_channels": 16, "num_attention_heads": 2, "attention_head_dim": 32,
        "cross_attention_dim": 64, "audio_in_channels": 32, "audio_out_channels": 32,
        "audio_num_attention_heads": 2, "audio_attention_head_dim": 16, "num_layers": 2,
        "audio_cross_attention_dim": 32, "caption_channels": 32, "rope_type": "split",
    },
    "vae": {
        "latent_channels": 16, "block_out_channels": (16, 32, 64, 64), "decoder_causal": False,
        "decoder_block_out_channels": (16, 32, 64), "layers_per_block": (1, 2, 1, 1, 1),
        "decoder_layers_per_block": (1, 2, 1, 1), "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
    },
    "connectors": {
        "caption_channels": 32, "text_proj_in_factor": 3, "rope_type": "split",
        **{
            f"{branch}_connector_{key}": size
            for branch in ("video", "audio")
            for key, size in [
                ("num_attention_heads", 2), ("attention_head_dim", 16), ("num_layers", 1),
                ("num_learnable_registers", 4),
            ]
        },
    },
}
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
NANO = [
    "model=ltx2", "model.layers=2", "model.heads=2", "model.head_dim=32", "model.audio_head_dim=16",
]
SHORT = [
    "data.frames=9", "data.height=64", "data.width=64", "data.fps=16", "trainer.max_steps=4",
    "log.every=1", "validation.every=0", "validation.steps=2", "checkpoint.every=2",
    "optim.warmup_steps=2", "trainer.accelerator=cpu", "precision.compute_dtype=fp32",
    "validation.timesteps=[500]", "data.demo_clips=1", "callbacks.export.formats=[]",
]
# fmt: on


def save_tiny_ltx2(folder, version="2.0"):
    torch.manual_seed(0)
    sizes = {name: own | (LATER[name] if version != "2.0" else {}) for name, own in _TINY.items()}
    chunks = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", *string.ascii_letters]
    text = _SIZES | {"vocab_size": 64, "num_hidden_layers": 2, "num_key_value_heads": 1}
    text["head_dim"] = 16
    gemma_class, gemma = Gemma3ForConditionalGeneration, Gemma3Config(
        text_config=text,
        vision_config=_SIZES | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )  # fmt: skip
    if version == "2.5":
        sizes["transformer"] |= {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}
        gemma_class = transformers.Gemma4UnifiedForConditionalGeneration
        gemma = transformers.Gemma4UnifiedConfig(text_config=text | {"global_head_dim": 16})
        gemma.gemma_version = "gemma4-12b-ltx-v1"
    vocoder = LTX2Vocoder(hidden_channels=32)
    if version != "2.0":
        vocoder = LTX2VocoderWithBWE(hidden_channels=64, bwe_hidden_channels=32)
    parts = {
        "transformer": diffusers.LTX2VideoTransformer3DModel(**sizes["transformer"]),
        "vae": diffusers.AutoencoderKLLTX2Video(**sizes["vae"]),
        "connectors": diffusers.LTX2TextConnectors(**sizes["connectors"]),
        "audio_vae": diffusers.AutoencoderKLLTX2Audio(
            base_channels=32, ch_mult=(1, 1, 2), num_res_blocks=1, latent_channels=2
        ),
    }
    for model in parts.values():  # ones or zeros would hide one that is skipped
        for name, tensor in model.state_dict().items():
            if "norm" in name or name.startswith(("latents_", "keyframes_")):
                tensor.add_(0.2 * torch.rand_like(tensor))
    diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, base_shift=0.95, max_shift=2.05, base_image_seq_len=1024,
            max_image_seq_len=4096, shift_terminal=0.1,
        ),
        tokenizer=GemmaTokenizer(
            vocab={chunk: n for n, chunk in enumerate(chunks)}, merges=[], add_bos_token=True
        ),
        text_encoder=gemma_class(gemma),
        vocoder=vocoder,
        **parts,
    ).save_pretrained(folder)  # fmt: skip
    return folder


def stock_ltx2(folder, kind=diffusers.LTX2Pipeline):
    pipeline = kind.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def lightricks_name(part, name):
    """The tensor's name in the single file."""
    name = re.sub(r"\.norm_([qk])\.", r".\1_norm.", name)
    name = re.sub(r"^latents_(\w+)", r"per_channel_statistics.\1-of-means", name)
    if part == "vae":
        name = re.sub(r"(down|up)_blocks\.(\d)\.((?:down|up)samplers\.0\.)?", _flat_number, name)
        name = name.replace("encoder.mid_block", "encoder.down_blocks.8")
        name = name.replace("decoder.mid_block", "decoder.up_blocks.0")
    for ours, theirs in _SWAPS.get(part, {}).items():
        name = re.sub(ours, theirs, name)
    if name.startswith("text_embedding_projection."):
        return name
    return f"model.diffusion_model.{name}" if part in LATER and part != "vae" else f"{part}.{name}"


def lightricks_tensors(
    pipeline, parts=("transformer", "connectors", "vae", "audio_vae", "vocoder")
):
    return {
        lightricks_name(part, name): tensor.clone()
        for part in parts
        for name, tensor in getattr(pipeline, part).state_dict().items()
    }


def save_single_file(file, pipeline):
    heads = ["", "audio_", "connector_"]
    stated = {f"{owner}num_attention_heads": 2 for owner in heads} | {"caption_channels": 32}
    extra = {"vae.per_channel_statistics.channel": torch.arange(16.0)}
    save_file(
        lightricks_tensors(pipeline) | extra, file, {"config": json.dumps({"transformer": stated})}
    )
    return file


def save_split_files(folder, pipeline):
    """Save 2.5 as its makers do. Their tokenizer adds no BOS, and their VAE has no prefix."""
    tensors = lightricks_tensors(pipeline)
    language = pipeline.text_encoder.model.language_model.state_dict().items()
    vocabulary = json.loads(pipeline.tokenizer.backend_tokenizer.to_str()) | {
        "post_processor": None
    }
    tokens = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad")}
    settings = tokens | {"tokenizer_class": "GemmaTokenizer"}
    assets = {"tokenizer_json": vocabulary, "hf_asset__tokenizer_config.json": settings}
    assets["hf_asset__processor_config.json"] = {}
    heads = {f"{owner}num_attention_heads": 2 for owner in ("", "audio_", "connector_")}

    def under(*prefixes):
        return {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}

    files = {
        "diffusion_models/ltx-2.5-22b-dev-transformer-bf16": (
            under("model."), {"config": json.dumps({"transformer": heads})}
        ),
        "text_encoders/gemma4-12b-with-proj-ltx-2.5-bf16": (
            under("text_embedding_projection.")
            | {f"model.{name}": tensor.clone() for name, tensor in language}
            | {"vision_model.patch_dense.weight": torch.ones(4, 4)}
            | {n: torch.tensor(list(json.dumps(a).encode())).byte() for n, a in assets.items()},
            {"gemma_config": pipeline.text_encoder.config.to_json_string(use_diff=False)},
        ),
        "vae/ltx-2.5-video-vae-conv-bf16": (
            {name.removeprefix("vae."): tensor for name, tensor in under("vae.").items()}, None
        ),
        "vae/ltx-2.5-audio-vae-bf16": (under("audio_vae.", "vocoder."), None),
    }  # fmt: skip
    for name, (own, metadata) in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(own, folder / f"{name}.safetensors", metadata)
    return folder


def _flat_number(found):
    is_sampler, number = bool(found[3]), 2 * int(found[2])
    return f"{found[1]}_blocks.{number + (is_sampler if found[1] == 'down' else 2 - is_sampler)}."


_SWAPS = {
    "transformer": {
        "proj_in": "patchify_proj",
        r"time_embed\.": "adaln_single.",
        "prompt_adaln": "prompt_adaln_single",
        r"av_cross_attn_(\w+_scale_shift)\.": r"av_ca_\1_adaln_single.",
        r"av_cross_attn_\w+_(\w2\w_gate)": r"av_ca_\1_adaln_single",
        r"(video|audio)_a2v_cross_attn_scale_shift_table": r"scale_shift_table_a2v_ca_\1",
    },
    "connectors": {
        r"(\w*)text_proj_in": r"text_embedding_projection.\1aggregate_embed",
        "_connector": "_embeddings_connector",
        "transformer_blocks": "transformer_1d_blocks",
    },
    "vae": {"resnets": "res_blocks"},
    "vocoder": {
        "upsamplers": "ups",
        "resnets": "resblocks",
        "conv_in": "conv_pre",
        "_out": "_post",
        r"downsample\.filter": "downsample.lowpass.filter",
    },
}
