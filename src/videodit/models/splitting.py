"""What diffusers' transformer blocks share when they are split over the ranks of one sample."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from videodit.core.errors import UserError
from videodit.parallel.collectives import Group, exchange
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.parallel.tensor import share_scales, split_inputs, split_norm, split_outputs
from videodit.quant.products import ThreeGemms


def check_sizes(heads: int, widths: Iterable[int], shape: MeshShape, block_size: int) -> None:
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
            raise UserError(
                f"strategy.tensor={shape.tensor} cannot split a width of {width} into equal "
                f"numbers of whole {unit}: use another size"
            )


def split_weights(
    widening: Sequence[Any], narrowing: Sequence[Any], norms: Sequence[Any], group: Group
) -> None:
    """Tensor parallelism. The inputs of the widening layers must pass `group.fan_out`."""
    if group.size == 1:
        return
    for layer in widening:
        split_outputs(layer, group)
    for layer in narrowing:
        split_inputs(layer, group)
    for norm in norms:
        split_norm(norm, group)


def split_feed_forward(module: Any, group: Group) -> None:
    split_weights([module.net[0].proj], [module.net[2]], [], group)
    if group.size > 1:
        module.register_forward_pre_hook(lambda _, arguments: group.fan_out(*arguments))


def on_split_tokens(layers: Iterable[nn.Module], mesh: Mesh) -> None:
    """For linears that see only this rank's stretch of the tokens."""
    for layer in layers:
        share_scales(layer, "tokens", mesh.context)


def attended_by_split_tokens(layers: Iterable[nn.Module], mesh: Mesh, always: bool = False) -> None:
    """For the linears of whole keys and values, to whose gradient each rank's queries give a part.

    The parts are summed here if the gradient is quantized, or `always`. Otherwise the averaging of
    the weights' gradients does it.
    """
    for layer in layers if mesh.context.size > 1 else ():
        if always or isinstance(getattr(layer, "gemm", None), ThreeGemms):
            layer.register_forward_hook(partial(_whole_gradient, mesh.context))


def _whole_gradient(group: Group, layer: nn.Module, arguments: Any, y: Tensor) -> Tensor:
    return exchange(y, Tensor.clone, lambda grad: group.sum(grad) / group.size)
