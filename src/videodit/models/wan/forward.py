"""Wan's attention, routed through the shared projections, and the FLOPs of its blocks."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from videodit.models.attention import attention
from videodit.models.building import for_each_token, two_timesteps
from videodit.models.sparse.tiles import TILE, Grid, count_tiles, kept_tiles
from videodit.models.sparse.vsa import GATE, Tiler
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
        rotary_emb: tuple[Any, ...] | None = None,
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
        split = tiling = gate = None
        if rotary_emb is not None:
            cos, sin = rotary_emb[:2]  # [1, tokens, 1, head width], each angle stored twice
            tiling = rotary_emb[2] if len(rotary_emb) > 2 else None
            if mesh.context.size > 1:
                split = TokenSplit(mesh, cos.shape[1])
                cos, sin = split.own(cos), split.own(sin)
            q, k = _rotate((q, k), cos[..., ::2].float(), sin[..., ::2].float())
        if (gate_layer := getattr(attn, "gate", None)) is not None:
            gate = gate_layer(hidden_states).unflatten(2, q.shape[2:])
        out = attention(q, k, v, attention_mask, split, getattr(attn, "core", None), tiling, gate)
        if images is not None:
            k, v = project(images, attn.add_k_proj, attn.add_v_proj)
            k = rms_norm(k, attn.norm_added_k, mesh.tensor)
            out = out + attention(q, *(x.unflatten(2, q.shape[2:]) for x in (k, v)))
        projection, dropout = attn.to_out
        return dropout(projection(out.flatten(2)))


def embed_once(
    embed: Callable[..., Any], timestep: Tensor, text: Tensor, images: Any, timestep_seq_len: int
) -> tuple[Any, ...]:
    """Embed a sample's two timesteps, where diffusers would embed that of every token."""
    by_token = timestep.view(-1, timestep_seq_len)
    time, modulation, *others = embed(two_timesteps(by_token), text, images, 2)
    return for_each_token(time, by_token), for_each_token(modulation, by_token), *others


def make_sparse(model: Any, blocks: Sequence[Any], sparsity: float, gated: bool) -> None:
    """Give a model sparse self-attention. Its tiling reaches the blocks with the RoPE tables."""
    vars(model)["tiler"] = tiler = Tiler(sparsity, model.config.attention_head_dim)
    model.rope.register_forward_hook(partial(_with_tiling, tiler))
    for block in blocks if gated else ():
        add_gate(block)


def add_gate(block: Any) -> None:
    """Add the gate. FastWan has it on the block, so the attention only refers to it."""
    weight = block.attn1.to_q.weight
    vars(block.attn1)["gate"] = layer = nn.Linear(len(weight), len(weight), device=weight.device)
    block.add_module(GATE, layer)


def _with_tiling(tiler: Tiler, rope: Any, arguments: Any, tables: Any) -> tuple[Any, ...]:
    (latents,) = arguments
    t, h, w = (size // n for size, n in zip(latents.shape[2:], rope.patch_size, strict=True))
    return (*tables, tiler.tiling((t, h, w), latents.device))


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


def block_flops(
    config: dict[str, Any], grid: Grid, context: int, sparsity: float, gated: bool
) -> tuple[int, int]:
    """Return the FLOPs of the linears, and of attention. `context` counts text and image rows."""
    width, tokens = config["num_attention_heads"] * config["attention_head_dim"], math.prod(grid)
    linears = ((6 + gated) * tokens + 2 * context) * width**2
    linears += 2 * tokens * width * config["ffn_dim"]
    tiles, kept = count_tiles(grid), kept_tiles(grid, sparsity)
    pairs = tiles * kept * TILE**2 if kept < tiles else tokens**2  # empty slots cost as much
    attention = 2 * (pairs + tokens * context) * width
    branch = len(config.get("vace_layers", ()))
    projections = (branch + bool(branch)) * tokens * width**2
    blocks = config["num_layers"] + branch
    return 2 * (blocks * linears + projections), 2 * blocks * attention
