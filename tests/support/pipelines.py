"""A Wan pipeline with tiny random weights, saved as the real ones are."""

import json
import string

import torch
from diffusers import (
    AutoencoderKLWan,
    FlowMatchEulerDiscreteScheduler,
    WanPipeline,
    WanTransformer3DModel,
)
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel


def save_tiny_wan(folder):
    torch.manual_seed(0)
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.punctuation]
    text = UMT5Config(
        vocab_size=len(pieces), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    pipeline = WanPipeline(
        tokenizer=T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        text_encoder=UMT5EncoderModel(text),
        vae=AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=16, text_dim=32, ffn_dim=64, num_layers=2
        ),
    )
    for name, parameter in pipeline.transformer.named_parameters():
        if "norm" in name:  # all ones would hide a norm that is skipped
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    pipeline.save_pretrained(folder, max_shard_size="100KB")
    # As in UMT5-XXL, whose encoder still shares the one embedding that the files hold.
    edit_json(folder / "text_encoder" / "config.json", tie_word_embeddings=False)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
