"""Wan's attention, routed through the shared projections, and the FLOPs of its blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from videodit.models.attention import attention
from videodit.parallel.context import TokenSplit
from videodit.parallel.mesh import Mesh
from videodit.parallel.tensor import rms_norm
from videodit.quant.linear import project


class WanAttentionProcessor:
    """Computes what diffusers' Wan processor does, under any precision and split over `mesh`."""

    def __init__(self, text_tokens: int, mesh: Mesh | None = None) -> None:
        self._text_tokens, self._mesh = text_tokens, mesh or Mesh()

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        mesh, images = self._mesh, None
        if encoder_hidden_states is None:
            q, k, v = project(hidden_states, attn.to_q, attn.to_k, attn.to_v)
        else:
            q, text = attn.to_q(hidden_states), encoder_hidden_states
            if attn.add_k_proj is not None:
                images, text = text[:, : -self._text_tokens], text[:, -self._text_tokens :]
            k, v = project(text, attn.to_k, attn.to_v)
        # Wan normalises q and k across all heads, before they are split.
        q, k = rms_norm(q, attn.norm_q, mesh.tensor), rms_norm(k, attn.norm_k, mesh.tensor)
        q, k, v = (x.unflatten(2, (attn.heads // mesh.tensor.size, -1)) for x in (q, k, v))
        split = None
        if rotary_emb is not None:
            cos, sin = rotary_emb  # [1, tokens, 1, head width], each angle stored twice
            if mesh.context.size > 1:
                split = TokenSplit(mesh, cos.shape[1])
                cos, sin = split.own(cos), split.own(sin)
            q, k = _rotate((q, k), cos[..., ::2].float(), sin[..., ::2].float())
        out = attention(q, k, v, attention_mask, split, getattr(attn, "core", None))
        if images is not None:
            k, v = project(images, attn.add_k_proj, attn.add_v_proj)
            k = rms_norm(k, attn.norm_added_k, mesh.tensor)
            out = out + attention(q, *(x.unflatten(2, q.shape[2:]) for x in (k, v)))
        projection, dropout = attn.to_out
        return dropout(projection(out.flatten(2)))


def _rotate(operands: Sequence[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Apply the rotary embedding in fp32. Each pair of neighbours is a complex number."""
    pairs = (x.float().unflatten(-1, (-1, 2)) for x in operands)
    if torch.compiler.is_compiling():  # Inductor fuses real arithmetic, and has no complex
        parts = (pair.unbind(-1) for pair in pairs)
        turned = (torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1) for a, b in parts)
    else:
        turn = torch.complex(cos, sin)
        turned = (torch.view_as_real(torch.view_as_complex(pair) * turn) for pair in pairs)
    return [y.flatten(-2).to(x.dtype) for x, y in zip(operands, turned, strict=True)]


def block_flops(config: dict[str, Any], tokens: int, context: int) -> tuple[int, int]:
    """Return the FLOPs of the linears, and of attention. `context` counts text and image rows."""
    width = config["num_attention_heads"] * config["attention_head_dim"]
    linears = (6 * tokens + 2 * context) * width**2 + 2 * tokens * width * config["ffn_dim"]
    attention = 2 * tokens * (tokens + context) * width
    branch = len(config.get("vace_layers", ()))
    projections = (branch + bool(branch)) * tokens * width**2
    blocks = config["num_layers"] + branch
    return 2 * (blocks * linears + projections), 2 * blocks * attention
