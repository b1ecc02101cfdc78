"""Tensor parallelism: each rank of a group holds a part of a layer's weight.

The parts are plain tensors, so a quantizer sees them as it would a whole weight, and FSDP can
shard them further. A family applies these to its model while that is on the meta device.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.chunks import Region
from videodit.core.errors import UserError
from videodit.lora.layer import LoRALinear
from videodit.parallel.mesh import Group
from videodit.quant.linear import Axis, GemmLinear

_REGIONS = "tensor_parallel_regions"


def split_outputs(layer: nn.Linear, group: Group) -> None:
    """Make a linear column-parallel. Its input must have passed `group.fan_out`."""
    for name, _ in list(layer.named_parameters(recurse=False)):
        _split(layer, name, 0, group)
    _split_adapter(layer, "up", "down", 0, group)
    _split_learned(layer, 0, group)
    layer.out_features //= group.size
    share_scales(layer, "outputs", group)


def split_inputs(layer: nn.Linear, group: Group) -> None:
    """Make a linear row-parallel: each rank has some inputs, and all get the whole output."""
    _split(layer, "weight", 1, group)
    _split_adapter(layer, "down", "up", 1, group)
    _split_learned(layer, 1, group)
    layer.in_features //= group.size
    layer.forward = partial(_sum_of_products, layer, group)  # type: ignore[method-assign]
    share_scales(layer, "inputs", group)


def share_scales(layer: nn.Module, axis: Axis, group: Group) -> None:
    """Tell a quantized layer that the group splits this axis of its operands."""
    if isinstance(layer, GemmLinear) and group.size > 1:
        layer.spread = replace(layer.spread, **{str(axis): group.max})


def split_norm(norm: nn.RMSNorm, group: Group) -> None:
    """Split a norm's weight by feature. It must then be called through `rms_norm`."""
    _split(norm, "weight", 0, group)


def rms_norm(x: Tensor, norm: nn.RMSNorm, group: Group) -> Tensor:
    """Apply an RMS norm over the features of all ranks. A local one would be silently wrong."""
    if group.size == 1:
        # CUDA's autocast would return fp32, which FlashAttention refuses. And given a bf16 input
        # and an fp32 master weight, `rms_norm` warns and takes a slow path.
        with torch.autocast(x.device.type, enabled=False):
            return F.rms_norm(x, norm.normalized_shape, norm.weight.to(x.dtype), norm.eps)
    squares = group.fan_out(group.sum_parts(x.float().square().sum(dim=-1, keepdim=True)))
    eps = torch.finfo(x.dtype).eps if norm.eps is None else norm.eps
    scale = (squares / norm.normalized_shape[-1] + eps).rsqrt()
    return (x * scale * norm.weight.to(x.dtype)).to(x.dtype)


def own_region(module: nn.Module, name: str) -> Region | None:
    """Return the part of the whole parameter that this rank holds, or None if it is not split."""
    return getattr(module, _REGIONS, {}).get(name)


def _split(module: nn.Module, name: str, axis: int, group: Group) -> None:
    whole = module.get_parameter(name)
    size = whole.shape[axis] // group.size
    own = range(group.rank * size, (group.rank + 1) * size)
    region = Region.whole(name, whole.shape)
    region = replace(region, columns=own) if axis else replace(region, rows=own)
    vars(module).setdefault(_REGIONS, {})[name] = region
    part = whole.detach().narrow(axis, own.start, size).clone(memory_format=torch.contiguous_format)
    setattr(module, name, nn.Parameter(part, whole.requires_grad))


def _split_adapter(layer: nn.Linear, split: str, whole: str, axis: int, group: Group) -> None:
    if isinstance(layer, LoRALinear):
        _split(layer.lora, split, axis, group)
        layer.lora.shared[whole] = group.fan_out


def _split_learned(layer: nn.Linear, axis: int, group: Group) -> None:
    """Split a precision's parameters that vary along the axis, and share the others."""
    if not isinstance(layer, GemmLinear) or (learned := layer.gemm.learned) is None:
        return
    for name, parameter in list(learned.named_parameters()):
        if parameter.numel() == 1 or parameter.shape[axis] == 1:
            learned.shared[name] = group.fan_out
        elif parameter.shape[axis] % group.size:
            raise UserError(
                f"strategy.tensor={group.size} cannot split the precision's {name}, of shape "
                f"{list(parameter.shape)}: use another size"
            )
        else:
            _split(learned, name, axis, group)


def _sum_of_products(layer: nn.Linear, group: Group, x: Tensor) -> Tensor:
    part = layer.product(x, None) if isinstance(layer, GemmLinear) else F.linear(x, layer.weight)
    total = group.sum_parts(part)
    return total if layer.bias is None else total + layer.bias.to(total.dtype)
