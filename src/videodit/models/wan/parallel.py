"""How Wan's blocks are split over the ranks that share a sample. All else runs whole on each."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from videodit.core.errors import UserError
from videodit.models.wan.attention import WanAttentionProcessor
from videodit.parallel.collectives import Group, exchange
from videodit.parallel.context import TokenSplit
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.parallel.tensor import share_scales, split_inputs, split_norm, split_outputs
from videodit.quant.products import ThreeGemms


def check_split(config: dict[str, Any], shape: MeshShape, block_size: int) -> None:
    heads = config["num_attention_heads"]
    if heads % (shape.ulysses * shape.tensor):
        fitting = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise UserError(
            f"strategy.ulysses={shape.ulysses} x strategy.tensor={shape.tensor} does not divide "
            f"the model's {heads} heads: make the product one of {fitting}, and use strategy.ring "
            "for more"
        )
    for width in (heads * config["attention_head_dim"], config["ffn_dim"]):
        if shape.tensor > 1 and width % (shape.tensor * block_size):
            unit = f"blocks of {block_size}" if block_size > 1 else "features"
            raise UserError(
                f"strategy.tensor={shape.tensor} cannot split a width of {width} into equal "
                f"numbers of whole {unit}: use another size"
            )


def split_blocks(model: Any, mesh: Mesh) -> None:
    model.set_attn_processor(WanAttentionProcessor(mesh))
    for block in model.blocks:
        attentions = (block.attn1, block.attn2)
        # Text is not split, so its keys and values need no exchange.
        widening = [block.attn1.to_q, block.attn1.to_k, block.attn1.to_v, block.attn2.to_q]
        widening.append(block.ffn.net[0].proj)
        narrowing = [block.attn1.to_out[0], block.attn2.to_out[0], block.ffn.net[2]]
        for layer in (*widening, *narrowing):
            share_scales(layer, "tokens", mesh.context)
        if mesh.tensor.size > 1:
            for layer in (*widening, block.attn2.to_k, block.attn2.to_v):
                split_outputs(layer, mesh.tensor)
            for layer in narrowing:
                split_inputs(layer, mesh.tensor)
            for norm in (norm for attn in attentions for norm in (attn.norm_q, attn.norm_k)):
                split_norm(norm, mesh.tensor)
            for module in (*attentions, block.ffn):
                module.register_forward_pre_hook(partial(_fan_out, mesh.tensor))
        if mesh.context.size > 1:
            for layer in (block.attn2.to_k, block.attn2.to_v):
                if isinstance(getattr(layer, "gemm", None), ThreeGemms):
                    layer.register_forward_hook(partial(_whole_gradient, mesh.context))
            block.register_forward_pre_hook(partial(_take_own, mesh, block is model.blocks[0]))
    if mesh.context.size > 1:
        model.blocks[-1].register_forward_hook(partial(_join, mesh))


def _fan_out(group: Group, module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The first two arguments are the tokens and, in cross-attention, the text."""
    return (*(x if x is None else group.fan_out(x) for x in arguments[:2]), *arguments[2:])


def _whole_gradient(group: Group, layer: nn.Module, arguments: Any, y: Tensor) -> Tensor:
    """Each rank's queries give a part of the text's gradient, and it must be quantized whole."""
    return exchange(y, Tensor.clone, lambda grad: group.sum(grad) / group.size)


def _take_own(mesh: Mesh, first: bool, block: nn.Module, arguments: tuple[Any, ...]) -> Any:
    """The RoPE tables stay whole, and so tell every layer how many tokens there are."""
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
    return TokenSplit(mesh, arguments[3][0].shape[1]).join(tokens)
