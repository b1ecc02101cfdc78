"""The `nano` variant: a small transformer, with codecs and a text encoder that are formulas."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.batch import Conditions, Sound
from videodit.core.shapes import LatentFormat
from videodit.models import nano
from videodit.models.building import build_random
from videodit.models.family import Weights
from videodit.models.ltx2 import released
from videodit.models.ltx2.encoders import Mel

REVISION = "ltx2-nano-1"
"""The encoders' id, which encoded tars record. Change it whenever a formula changes."""
_FRAMES_PER_TOKEN = released.TRANSFORMER["audio_scale_factor"]
# A formula keeps too little of the real model's 32x32 pixels to show anything.
FORMAT = LatentFormat(160, 8, 16, nano.TEXT_TOKENS, nano.TEXT_WIDTH)


def nano_config(layers: int, heads: int, head_dim: int, audio_head_dim: int) -> dict[str, Any]:
    """Return the diffusers config of a small transformer for the encoders that are formulas."""
    side = FORMAT.pixels_per_latent
    return released.TRANSFORMER | {
        "num_layers": layers,
        "num_attention_heads": heads,
        "attention_head_dim": head_dim,
        "cross_attention_dim": heads * head_dim,
        "audio_num_attention_heads": heads,
        "audio_attention_head_dim": audio_head_dim,
        "audio_cross_attention_dim": heads * audio_head_dim,
        "caption_channels": FORMAT.text_width,
        "vae_scale_factors": [FORMAT.frames_per_latent, side, side],
        "in_channels": FORMAT.channels,
        "out_channels": FORMAT.channels,
        "audio_in_channels": Mel.bins,
        "audio_out_channels": Mel.bins,
        # The real RoPE spans 2,048 pixels and 20 seconds. Few of its bands suit a small clip.
        "base_height": 256,
        "base_width": 256,
        "pos_embed_max_pos": 2,
        "audio_pos_embed_max_pos": 2,
        "rope_theta": 16.0,
    }


def nano_weights(config: dict[str, Any], seed: int, expert: str) -> Weights:
    """Return diffusers' random weights, changed so that they learn a clip quickly."""
    model = build_random(config, seed, expert)
    for branch in ("", "audio_"):
        # Positions are only relative, so the model works them out from the clip's edges, and
        # does so much sooner when the noisy input does not drown that signal at first.
        model.get_parameter(f"{branch}proj_in.weight").data.mul_(0.1)
        for parameter in model.get_submodule(f"{branch}proj_out").parameters():
            nn.init.zeros_(parameter)
    for name, table in model.named_parameters():
        if name.endswith("cross_attn_scale_shift_table"):  # as small as the other tables
            table.data.mul_(table.shape[1] ** -0.5)
    return model.state_dict().items()


class MelCodec:
    """A sound codec whose token is the log-mel spectrum of 40 ms, in mono. It drops the phase."""

    _QUIET, _SPREAD = 0.02, 2.0

    def __init__(self, device: torch.device) -> None:
        self._device, self._mel = device, Mel()

    def encode(self, sound: Sound) -> Tensor:
        mono = sound.samples.to(self._device).mean(dim=0, keepdim=True)
        mel = self._mel.log_spectrogram(mono).exp()
        mel = F.avg_pool1d(mel.mT, _FRAMES_PER_TOKEN, ceil_mode=True).mT
        return (mel / self._QUIET).log1p() / self._SPREAD

    def decode(self, latents: Tensor) -> Sound:
        mel = (latents * self._SPREAD).clamp(0, 8).expm1() * self._QUIET
        mel = F.interpolate(mel.mT, scale_factor=_FRAMES_PER_TOKEN, mode="linear").mT
        return Sound(self._mel.synthesise(mel).clamp(-1, 1).expand(2, -1), Mel.rate)


class SharedText(nano.HashedText):
    """The hashed text encoder, whose one embedding serves both the video and the audio."""

    def encode(self, caption: str) -> Conditions:
        text = super().encode(caption)["text"]
        return {"text": text, "audio_text": text.clone()}
