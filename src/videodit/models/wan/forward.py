"""Calling a Wan transformer with a task's conditions, and what that costs."""

from typing import Any

import torch
from torch import Tensor

from videodit.core.batch import Conditions
from videodit.models.clean_frames import with_clean_frames


def velocity(model: Any, noisy: Tensor, sigma: Tensor, conditions: Conditions) -> Tensor:
    """Call the model on noisy latents, and return its velocity without that of any prefix."""
    frames, options = noisy.shape[2], {}
    if "frames" in conditions:
        noisy = torch.cat([noisy, conditions["frames"]], dim=1)
    noisy, sigma = with_clean_frames(noisy, sigma, conditions, model.config.patch_size[1])
    if "images" in conditions:
        options["encoder_hidden_states_image"] = conditions["images"].flatten(0, 1)
    if "control" in conditions:
        options["control_hidden_states"] = conditions["control"]
    # The timestep stays fp32: bf16 would turn 999 into 1000.
    (found,) = model(noisy, 1000 * sigma, conditions["text"], return_dict=False, **options)
    return found[:, :, -frames:]


def block_flops(config: dict[str, Any], tokens: int, context: int) -> tuple[int, int]:
    """Return the FLOPs of the linears, and of attention. `context` counts text and image rows."""
    width = config["num_attention_heads"] * config["attention_head_dim"]
    linears = (6 * tokens + 2 * context) * width**2 + 2 * tokens * width * config["ffn_dim"]
    attention = 2 * tokens * (tokens + context) * width
    branch = len(config.get("vace_layers", ()))
    projections = (branch + bool(branch)) * tokens * width**2
    blocks = config["num_layers"] + branch
    return 2 * (blocks * linears + projections), 2 * blocks * attention
