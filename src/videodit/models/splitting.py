"""Helpers that apply context and tensor parallelism to diffusers' transformer blocks."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from videodit.core.errors import UserError
from videodit.parallel.mesh import Group, Mesh, MeshShape, exchange
from videodit.parallel.tensor import share_scales, split_inputs, split_norm, split_outputs
from videodit.quant.int8 import LARGEST_GROUP
from videodit.quant.linear import GemmLinear


def check_sizes(heads: int, widths: Iterable[int], shape: MeshShape, block_size: int) -> None:
    """Raise UserError unless the ranks divide the heads, and each width into whole blocks."""
    if heads % (shape.ulysses * shape.tensor):
        fitting = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise UserError(
            f"strategy.ulysses={shape.ulysses} x strategy.tensor={shape.tensor} does not divide "
            f"the model's {heads} heads: make the product one of {fitting}, and use strategy.ring "
            "for more"
        )
    for width in widths:
        if shape.tensor > 1 and width % (shape.tensor * block_size):
            unit = f"blocks of {block_size}" if block_size > 1 else "features"
            other = ", or precision.rotate=false" if block_size == LARGEST_GROUP else ""
            raise UserError(
                f"strategy.tensor={shape.tensor} cannot split a width of {width} into equal "
                f"numbers of whole {unit}: use another size{other}"
            )


def split_weights(
    widening: Sequence[Any], narrowing: Sequence[Any], norms: Sequence[Any], group: Group
) -> None:
    """Apply tensor parallelism: split widening layers by output, and narrowing ones by input.

    The inputs of the widening layers must pass `group.fan_out`, and the norms must be called
    through `rms_norm`.
    """
    if group.size == 1:
        return
    for layer in widening:
        split_outputs(layer, group)
    for layer in narrowing:
        split_inputs(layer, group)
    for norm in norms:
        split_norm(norm, group)


def split_feed_forward(module: Any, group: Group) -> None:
    """Apply tensor parallelism to one of diffusers' `FeedForward` modules."""
    split_weights([module.net[0].proj], [module.net[2]], [], group)
    if group.size > 1:
        module.register_forward_pre_hook(lambda _, arguments: group.fan_out(*arguments))


def on_split_tokens(layers: Iterable[nn.Module], mesh: Mesh) -> None:
    """Make linears that see only this rank's tokens take their scales over all the ranks."""
    for layer in layers:
        share_scales(layer, "tokens", mesh.context)


def attended_by_split_tokens(layers: Iterable[nn.Module], mesh: Mesh, always: bool = False) -> None:
    """Sum over the ranks the gradient of linears whose keys or values every rank holds whole.

    Each rank's queries give only a part of that gradient. The parts are summed here if the gradient
    is quantized, or `always`. Otherwise the averaging of the weights' gradients does it.
    """
    if mesh.context.size == 1:
        return
    for layer in layers:
        if always or (isinstance(layer, GemmLinear) and layer.gemm.quantizes_gradients):
            layer.register_forward_hook(partial(_whole_gradient, mesh.context))


def _whole_gradient(group: Group, layer: nn.Module, arguments: Any, y: Tensor) -> Tensor:
    return exchange(y, Tensor.clone, lambda grad: group.sum(grad) / group.size)
