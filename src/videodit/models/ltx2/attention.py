"""LTX-2's attention, routed through the shared projections and the one attention function."""

from typing import Any, Literal

import torch
from torch import Tensor

from videodit.models.attention import attention
from videodit.parallel.context import TokenSplit
from videodit.parallel.mesh import Mesh
from videodit.parallel.tensor import rms_norm
from videodit.quant.linear import project

Rope = tuple[Tensor, Tensor]
VideoSide = Literal["both", "queries", "keys"] | None

VIDEO_SIDES: dict[str, VideoSide] = {
    "attn1": "both",
    "attn2": "queries",
    "audio_attn1": None,
    "audio_attn2": None,
    "audio_to_video_attn": "queries",
    "video_to_audio_attn": "keys",
}
"""A block's attention layers, and where each has the video's tokens, which ranks may split."""


def set_processors(model: Any, mesh: Mesh) -> None:
    for block in model.transformer_blocks:
        for name, side in VIDEO_SIDES.items():
            getattr(block, name).set_processor(LTX2AttentionProcessor(side, mesh))


class LTX2AttentionProcessor:
    """Computes what diffusers' LTX-2 processor does, but for its mask and perturbed guidance."""

    def __init__(self, video_side: VideoSide, mesh: Mesh) -> None:
        self._side, self._mesh = video_side if mesh.context.size > 1 else None, mesh

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        query_rotary_emb: Rope | None = None,
        key_rotary_emb: Rope | None = None,
        perturbation_mask: None = None,
        all_perturbed: bool = False,
    ) -> Tensor:
        """Attend. `attention_mask` is [B, 1, 1], and false for a sample that must get zeros."""
        x, context, group = hidden_states, encoder_hidden_states, self._mesh.tensor
        if group.size > 1:
            x, context = group.fan_out(x), context if context is None else group.fan_out(context)
        if context is None:
            q, k, v = project(x, attn.to_q, attn.to_k, attn.to_v)
        else:
            q, (k, v) = attn.to_q(x), project(context, attn.to_k, attn.to_v)
        q, k = rms_norm(q, attn.norm_q, group), rms_norm(k, attn.norm_k, group)
        split = None
        if query_rotary_emb is not None:
            ropes = query_rotary_emb, key_rotary_emb or query_rotary_emb
            rope, key_rope = (self._own_heads(each) for each in ropes)
            # The tables have all the tokens, and so tell how many there are.
            if self._side == "keys":
                k, v = map(TokenSplit(self._mesh, key_rope[0].shape[1]).join, (k, v))
            elif self._side is not None:
                tokens = TokenSplit(self._mesh, rope[0].shape[1])
                rope = tokens.own(rope[0]), tokens.own(rope[1])
                key_rope, split = (rope, tokens) if self._side == "both" else (key_rope, None)
            q, k = _rotate(q, rope), _rotate(k, key_rope)
        q, k, v = (t.unflatten(2, (-1, attn.head_dim)) for t in (q, k, v))
        out = attention(q, k, v, None, split, getattr(attn, "core", None))
        if attn.to_gate_logits is not None:
            out = out * (2 * attn.to_gate_logits(x).sigmoid())[..., None]
        out = attn.to_out[0](out.flatten(2))
        return out if attention_mask is None else out * attention_mask

    def _own_heads(self, rope: Rope) -> Rope:
        """Turn tables [B, heads, tokens, half a head] into [B, tokens, own heads, half a head]."""
        group = self._mesh.tensor
        cos, sin = (table.chunk(group.size, dim=1)[group.rank].transpose(1, 2) for table in rope)
        return cos, sin


def _rotate(x: Tensor, rope: Rope) -> Tensor:
    """Apply the rotary embedding in fp32. A head's two halves are the real and imaginary parts."""
    cos, sin = rope
    real, imaginary = x.float().unflatten(2, (cos.shape[2], 2, -1)).unbind(3)
    turned = torch.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], dim=3)
    return turned.flatten(2).to(x.dtype)
