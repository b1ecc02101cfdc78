"""Wan pipelines with tiny random weights, saved as the real ones are."""

import json
import string

import torch
from diffusers import (
    AutoencoderKLWan,
    FlowMatchEulerDiscreteScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
    WanVACEPipeline,
    WanVACETransformer3DModel,
)
from transformers import (
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    CLIPVisionModel,
    T5Tokenizer,
    UMT5Config,
    UMT5EncoderModel,
)

from videodit.models.wan.released import VAE_22

_CLIP = {"in_channels": 36, "image_dim": 16, "added_kv_proj_dim": 32}
# The pipeline's class, its own settings, and the transformer's.
KINDS = {
    "t2v": (WanPipeline, {}, {}),
    "t2v-a14b": (WanPipeline, {"boundary_ratio": 0.875}, {}),
    "i2v": (WanImageToVideoPipeline, {}, _CLIP),
    "flf2v": (WanImageToVideoPipeline, {}, _CLIP | {"pos_embed_seq_len": 10}),
    "i2v-a14b": (WanImageToVideoPipeline, {"boundary_ratio": 0.9}, {"in_channels": 36}),
    "ti2v": (
        WanImageToVideoPipeline, {"expand_timesteps": True}, {"in_channels": 48, "out_channels": 48}
    ),
    "vace": (WanVACEPipeline, {}, {"vace_layers": [0, 1]}),
}  # fmt: skip


def save_tiny_wan(folder, kind="t2v", image_size=28):
    torch.manual_seed(0)
    pipeline_class, parts, sizes = KINDS[kind]
    chunks = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation]
    text = UMT5Config(
        vocab_size=len(chunks), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    if "boundary_ratio" in parts:
        parts = parts | {"transformer_2": _transformer(kind, sizes)}
    if "image_dim" in sizes:
        parts = parts | _clip(image_size)
    vae = VAE_22 | {"decoder_base_dim": 4} if kind == "ti2v" else {}
    pipeline = pipeline_class(
        tokenizer=T5Tokenizer(vocab=[(chunk, -1.0) for chunk in chunks], extra_ids=0),
        text_encoder=UMT5EncoderModel(text),
        vae=AutoencoderKLWan(**vae | {"base_dim": 4}),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=_transformer(kind, sizes),
        **parts,
    )
    pipeline.save_pretrained(folder, max_shard_size="100KB")
    # As in UMT5-XXL, whose encoder still shares the one embedding that the files hold.
    edit_json(folder / "text_encoder" / "config.json", tie_word_embeddings=False)
    return folder


def stock_pipeline(folder, kind="t2v"):
    pipeline = KINDS[kind][0].from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _transformer(kind, sizes):
    model_class = WanVACETransformer3DModel if kind == "vace" else WanTransformer3DModel
    model = model_class(
        num_attention_heads=2, attention_head_dim=16, text_dim=32, ffn_dim=64, num_layers=2, **sizes
    )
    for name, parameter in model.named_parameters():
        if "norm" in name or "pos_embed" in name:  # ones or zeros would hide one that is skipped
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model


def _clip(size):
    config = CLIPVisionConfig(
        hidden_size=16, intermediate_size=24, num_hidden_layers=3, num_attention_heads=1,
        image_size=size, patch_size=14, hidden_act="gelu",
    )  # fmt: skip
    processor = CLIPImageProcessorPil(size={"height": size, "width": size}, do_center_crop=False)
    return {"image_encoder": CLIPVisionModel(config), "image_processor": processor}
