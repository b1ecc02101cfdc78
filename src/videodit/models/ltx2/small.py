"""The `nano` transformer, with a sound codec and a text encoder that are formulas."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.batch import Conditions, Sound
from videodit.models import nano
from videodit.models.ltx2 import released
from videodit.models.ltx2.mel import Mel

REVISION = "ltx2-nano-1"
"""Recorded in encoded tars. Change it with any formula."""
_FRAMES_PER_TOKEN = released.TRANSFORMER["audio_scale_factor"]


def nano_config(layers: int, heads: int, head_dim: int, audio_head_dim: int) -> dict[str, Any]:
    return released.TRANSFORMER | {
        "num_layers": layers,
        "num_attention_heads": heads,
        "attention_head_dim": head_dim,
        "cross_attention_dim": heads * head_dim,
        "audio_num_attention_heads": heads,
        "audio_attention_head_dim": audio_head_dim,
        "audio_cross_attention_dim": heads * audio_head_dim,
        "caption_channels": nano.TEXT_WIDTH,
        # A formula keeps too little of 32x32 pixels to show anything.
        "vae_scale_factors": [8, 16, 16],
        "in_channels": 160,
        "out_channels": 160,
        "audio_in_channels": Mel.bins,
        "audio_out_channels": Mel.bins,
        # The real RoPE spans 2,048 pixels and 20 seconds. Few of its bands suit a small clip.
        "base_height": 256,
        "base_width": 256,
        "pos_embed_max_pos": 2,
        "audio_pos_embed_max_pos": 2,
        "rope_theta": 16.0,
    }


def calm_start(model: Any) -> None:
    """Changes diffusers' random weights to ones that learn a clip quickly."""
    for branch in ("", "audio_"):
        # Positions are only relative, so the model works them out from the clip's edges, and does
        # so much sooner when the noisy input does not drown that signal at first.
        model.get_parameter(f"{branch}proj_in.weight").data.mul_(0.1)
        for parameter in model.get_submodule(f"{branch}proj_out").parameters():
            nn.init.zeros_(parameter)
    for name, table in model.named_parameters():
        if name.endswith("cross_attn_scale_shift_table"):  # as small as the other tables
            table.data.mul_(table.shape[1] ** -0.5)


class MelCodec:
    """A token is the log-mel spectrum of 40 ms, in mono. It keeps pitch and loudness, not phase."""

    _QUIET, _SPREAD = 0.02, 2.0

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def encode(self, sound: Sound) -> Tensor:
        mel = Mel().log_spectrogram(sound.samples.to(self._device).mean(dim=0, keepdim=True)).exp()
        mel = F.avg_pool1d(mel.mT, _FRAMES_PER_TOKEN, ceil_mode=True).mT
        return (mel / self._QUIET).log1p() / self._SPREAD

    def decode(self, latents: Tensor) -> Sound:
        mel = (latents * self._SPREAD).clamp(0, 8).expm1() * self._QUIET
        mel = F.interpolate(mel.mT, scale_factor=_FRAMES_PER_TOKEN, mode="linear").mT
        return Sound(Mel().synthesise(mel).clamp(-1, 1).expand(2, -1), Mel.rate)


class HashedText(nano.HashedText):
    def encode(self, caption: str) -> Conditions:
        text = super().encode(caption)["text"]
        return {"text": text, "audio_text": text.clone()}
