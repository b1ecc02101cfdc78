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


def all_blocks(model: Any) -> list[Any]:
    return [*model.blocks, *getattr(model, "vace_blocks", ())]


def split_blocks(model: Any, processor: WanAttentionProcessor, mesh: Mesh) -> None:
    model.set_attn_processor(processor)
    for block in all_blocks(model):
        _split_layers(block, mesh)
    if mesh.context.size == 1:
        return
    for block in model.blocks:
        block.register_forward_pre_hook(partial(_take_own, mesh, block is model.blocks[0]))
    model.blocks[-1].register_forward_hook(partial(_join, mesh))
    for number, block in enumerate(getattr(model, "vace_blocks", ())):
        for layer in (block.proj_in, block.proj_out):
            share_scales(layer, "tokens", mesh.context)
        if number == 0:
            block.register_forward_pre_hook(partial(_take_own_control, mesh))
        if model.config.vace_layers[number] == len(model.blocks) - 1:
            block.register_forward_hook(partial(_join_hint, mesh))


def _split_layers(block: Any, mesh: Mesh) -> None:
    first, second = block.attn1, block.attn2
    widening = [first.to_q, first.to_k, first.to_v, second.to_q, block.ffn.net[0].proj]
    narrowing = [first.to_out[0], second.to_out[0], block.ffn.net[2]]
    # Text and images are not split, so their keys and values need no exchange.
    context = [second.to_k, second.to_v]
    norms = [first.norm_q, first.norm_k, second.norm_q, second.norm_k]
    if second.add_k_proj is not None:
        context += [second.add_k_proj, second.add_v_proj]
        norms.append(second.norm_added_k)
    for layer in (*widening, *narrowing):
        share_scales(layer, "tokens", mesh.context)
    if mesh.tensor.size > 1:
        for layer in (*widening, *context):
            split_outputs(layer, mesh.tensor)
        for layer in narrowing:
            split_inputs(layer, mesh.tensor)
        for norm in norms:
            split_norm(norm, mesh.tensor)
        for module in (first, second, block.ffn):
            module.register_forward_pre_hook(partial(_fan_out, mesh.tensor))
    for layer in context if mesh.context.size > 1 else ():
        if isinstance(getattr(layer, "gemm", None), ThreeGemms):
            layer.register_forward_hook(partial(_whole_gradient, mesh.context))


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
    return TokenSplit(mesh, arguments[-1][0].shape[1]).join(tokens)


def _take_own_control(mesh: Mesh, block: nn.Module, arguments: tuple[Any, ...]) -> Any:
    tokens, text, control, time, rope = arguments
    split = TokenSplit(mesh, rope[0].shape[1])
    return split.own(tokens), text, split.own(control), time, rope


def _join_hint(mesh: Mesh, block: nn.Module, arguments: tuple[Any, ...], outputs: Any) -> Any:
    """This hint is added after the last block, by when the tokens are whole again."""
    hint, control = outputs
    return _join(mesh, block, arguments, hint), control
