"""The `nano` transformer, in the form of each of Wan's models."""

from typing import Any, Literal

from videodit.models import nano
from videodit.models.wan import released

Form = Literal["t2v", "i2v", "i2v_clip", "flf2v_clip", "ti2v", "vace"]


def nano_config(form: Form, layers: int, heads: int, head_dim: int, ffn_dim: int) -> dict[str, Any]:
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
