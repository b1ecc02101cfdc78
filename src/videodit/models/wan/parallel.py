"""How Wan's blocks are split over the ranks that share a sample. All else runs whole on each."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from videodit.models.splitting import (
    attended_by_split_tokens,
    on_split_tokens,
    split_feed_forward,
    split_weights,
)
from videodit.models.wan.forward import WanAttentionProcessor
from videodit.parallel.context import TokenSplit
from videodit.parallel.mesh import Group, Mesh


def all_blocks(model: Any) -> list[Any]:
    return [*model.blocks, *getattr(model, "vace_blocks", ())]


def split_blocks(model: Any, processor: WanAttentionProcessor, mesh: Mesh) -> None:
    """Split each block's weights and tokens. The tokens are gathered after the last block."""
    model.set_attn_processor(processor)
    for block in all_blocks(model):
        first, second = block.attn1, block.attn2
        widening = [first.to_q, first.to_k, first.to_v, second.to_q]
        widening += [first.gate] if hasattr(first, "gate") else []
        narrowing = [first.to_out[0], second.to_out[0]]
        # Text and images are not split, so their keys and values need no exchange.
        context = [second.to_k, second.to_v]
        norms = [first.norm_q, first.norm_k, second.norm_q, second.norm_k]
        if second.add_k_proj is not None:
            context += [second.add_k_proj, second.add_v_proj]
            norms.append(second.norm_added_k)
        on_split_tokens([*widening, *narrowing, block.ffn.net[0].proj, block.ffn.net[2]], mesh)
        attended_by_split_tokens(context, mesh)
        split_weights([*widening, *context], narrowing, norms, mesh.tensor)
        split_feed_forward(block.ffn, mesh.tensor)
        if mesh.tensor.size > 1:
            for module in (first, second):
                module.register_forward_pre_hook(partial(_fan_out, mesh.tensor))
    if mesh.context.size == 1:
        return
    for block in model.blocks:
        block.register_forward_pre_hook(partial(_take_own, mesh, block is model.blocks[0]))
    model.blocks[-1].register_forward_hook(partial(_join, mesh))
    for number, block in enumerate(getattr(model, "vace_blocks", ())):
        on_split_tokens([block.proj_in, block.proj_out], mesh)
        if number == 0:
            block.register_forward_pre_hook(partial(_take_own_control, mesh))
        if model.config.vace_layers[number] == len(model.blocks) - 1:
            block.register_forward_hook(partial(_join_hint, mesh))


def _fan_out(group: Group, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pass the tokens and, in cross-attention, the text through `group.fan_out`."""
    return (*(x if x is None else group.fan_out(x) for x in arguments[:2]), *arguments[2:])


def _take_own(mesh: Mesh, first: bool, block: nn.Module, arguments: tuple[Any, ...]) -> Any:
    """Keep this rank's tokens. The RoPE tables stay whole, and so give the number of tokens."""
    tokens, text, time, rope = arguments
    split = TokenSplit(mesh, rope[0].shape[1])
    per_token = time.ndim == 4
    return (
        split.own(tokens) if first else tokens,
        text,
        split.own(time) if per_token else time,
        rope,
    )


def _join(mesh: Mesh, block: nn.Module, arguments: tuple[Any, ...], tokens: Tensor) -> Tensor:
    return TokenSplit(mesh, arguments[-1][0].shape[1]).join(tokens)


def _take_own_control(mesh: Mesh, block: nn.Module, arguments: tuple[Any, ...]) -> Any:
    tokens, text, control, time, rope = arguments
    split = TokenSplit(mesh, rope[0].shape[1])
    return split.own(tokens), text, split.own(control), time, rope


def _join_hint(mesh: Mesh, block: nn.Module, arguments: tuple[Any, ...], outputs: Any) -> Any:
    """Gather a VACE hint that is added after the last block, when the tokens are whole again."""
    hint, control = outputs
    return _join(mesh, block, arguments, hint), control
