"""Wan from scratch: the configs of the `nano` variants, and initial weights."""

import math
import re
from typing import Any, Literal

import torch
from torch import nn

from videodit.core.seeding import generator
from videodit.models import nano
from videodit.models.building import build_random
from videodit.models.family import Weights
from videodit.models.wan import released

Form = Literal["t2v", "i2v", "i2v_clip", "flf2v_clip", "ti2v", "vace"]

_ZERO = re.compile(r"bias$|proj_(in|out)\.weight$|pos_embed$|to_gate_compress")
_EMBEDDERS = re.compile(r"(text|time)_embedder\.")


def nano_config(form: Form, layers: int, heads: int, head_dim: int, ffn_dim: int) -> dict[str, Any]:
    """Return the diffusers config of a small transformer for the encoders that are formulas."""
    config = released.DEFAULTS | {
        "num_layers": layers,
        "num_attention_heads": heads,
        "attention_head_dim": head_dim,
        "ffn_dim": ffn_dim,
        "in_channels": nano.CHANNELS,
        "out_channels": nano.CHANNELS,
        "text_dim": nano.TEXT_WIDTH,
        "freq_dim": 64,
    }
    if form in ("i2v", "i2v_clip", "flf2v_clip"):
        config["in_channels"] = 2 * nano.CHANNELS + nano.FRAMES_PER_LATENT
    if form.endswith("_clip"):
        config |= {"image_dim": nano.IMAGE_WIDTH, "added_kv_proj_dim": heads * head_dim}
    if form == "flf2v_clip":
        config["pos_embed_seq_len"] = 2 * nano.IMAGE_TOKENS
    if form == "vace":
        config |= {
            "_class_name": released.VACE,
            "vace_in_channels": 2 * nano.CHANNELS + nano.PIXELS_PER_LATENT**2,
            "vace_layers": list(range(0, layers, 2)),
        }
    return config


def nano_weights(config: dict[str, Any], seed: int, expert: str) -> Weights:
    """Return diffusers' random weights, changed so that they learn a clip quickly."""
    model = build_random(config, seed, expert)
    # Wan has no absolute positions, and learns to work them out from the clip's edges much
    # sooner when the noisy input does not drown that signal at first.
    model.patch_embedding.weight.data.mul_(0.1)
    nn.init.zeros_(model.proj_out.weight)
    nn.init.zeros_(model.proj_out.bias)
    return model.state_dict().items()


def scratch_weights(model: nn.Module, *seed: int | str) -> Weights:
    """Yield random weights as Wan's own code draws them. `model` may be on the meta device."""
    for name, parameter in model.named_parameters():
        shape, random = parameter.shape, generator(*seed, name)
        if _ZERO.search(name):
            yield name, torch.zeros(shape)
        elif len(shape) == 1:  # a norm's gain
            yield name, torch.ones(shape)
        elif name.endswith("scale_shift_table"):
            yield name, torch.randn(shape, generator=random) / math.sqrt(shape[-1])
        elif _EMBEDDERS.search(name):
            yield name, torch.randn(shape, generator=random) * 0.02
        else:
            matrix = torch.empty(shape[0], math.prod(shape[1:]))
            yield name, nn.init.xavier_uniform_(matrix, generator=random).view(shape)
