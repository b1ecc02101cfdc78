"""A denoiser for inference: frozen, with packed weights, and its blocks offloaded if need be."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from videodit.assembly import outline
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.pieces import Lazy
from videodit.export.layouts import Weight, values_of
from videodit.lora.adapter import AdapterFile
from videodit.models.adapters import attach
from videodit.models.denoiser import Denoiser
from videodit.parallel.plan import move_buffers
from videodit.quant import NVFP4QAT, NVFP4Tensor, Recipe, quantize_nvfp4
from videodit.quant.packed import PackedLinear, swap_for_packed
from videodit.serving.saved import Saved

InputAmax = Mapping[str, Mapping[str, Tensor]]
"""By expert and layer."""
_Slot = tuple[nn.Module, str, Callable[[], Weight]]


def load_denoiser(
    saved: Saved,
    compute: Compute,
    input_amax: InputAmax,
    *,
    adapters: Sequence[AdapterFile] = (),
    streamed: bool = False,
    offload: bool = False,
) -> Denoiser:
    """With `offload` the blocks wait in host memory. `streamed` ones are read for every pass."""
    family, recipe = saved.config.model, as_served(saved)
    denoiser = Denoiser(family, compute)
    for expert in family.experts():
        model, prepared = outline(family, recipe, expert)
        weights = _with_adapters(saved, expert, adapters)
        _check_fit(saved, model, weights)
        owners = {name: _owner(model, name) for name in weights}
        # Packing pays only for weights that are kept.
        for layer in prepared.nvfp4_layers.values() if saved.is_packed or not streamed else ():
            swap_for_packed(layer)
        for block in family.blocks(model):
            inside = set(block.modules())
            own = [name for name, (module, _) in owners.items() if module in inside]
            slots = [
                _slot(*owners.pop(name), weights[name], compute, compute.dtype) for name in own
            ]
            _install(block, slots, compute.device, streamed, offload)
        rest = [
            _slot(*owner, weights[name], compute, torch.float32) for name, owner in owners.items()
        ]
        _fill(rest, compute.device)
        move_buffers(model, compute.device)
        scales = input_amax.get(expert, {}).items()
        statics = {name for name, gemm in prepared.gemms.items() if gemm.static is not None}
        prepared.load_state_dict({f"{n}.input_amax": amax for n, amax in scales if n in statics})
        denoiser.add_expert(expert, model.eval(), prepared)
    return denoiser


def as_served(saved: Saved) -> Recipe:
    """Whatever loads a packed export takes its activation scales from the file."""
    recipe = saved.config.precision
    if saved.is_packed and isinstance(recipe, NVFP4QAT) and not recipe.weight_only:
        return recipe.model_copy(update={"activation_scale": "static"})
    return recipe


def _with_adapters(saved: Saved, expert: str, files: Sequence[AdapterFile]) -> Lazy[Weight]:
    def changed(read: Callable[[], Weight], change: Any, scale: float) -> Tensor:
        weight = values_of(read()).float()
        return weight + scale * change.rows(range(len(weight))).view(weight.shape)

    weights = dict(saved.weights(expert))
    for file, changes in attach(files, saved.config.model, expert):
        for name, change in changes.by_tensor.items():
            weights[name] = partial(changed, weights[name], change, file.scale)
    return weights


def _check_fit(saved: Saved, model: nn.Module, weights: Lazy[Weight]) -> None:
    if odd := sorted(weights.keys() ^ dict(model.named_parameters()).keys()):
        raise UserError(
            f"the weights of {saved.location} and its model differ in {odd[0]}: check both"
        )


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def _slot(
    module: nn.Module, leaf: str, read: Callable[[], Weight], compute: Compute, dtype: torch.dtype
) -> _Slot:
    """`dtype` is for a linear's matrix, which its product would cast to that anyway."""
    is_matrix = isinstance(module, nn.Linear) and leaf == "weight"
    is_packed = is_matrix and isinstance(module, PackedLinear)
    shape = None if is_packed else module.get_parameter(leaf).shape

    def prepared() -> Weight:
        weight = read()
        if is_packed:
            return (
                weight
                if isinstance(weight, NVFP4Tensor)
                else quantize_nvfp4(weight.to(compute.device))
            )
        if (values := values_of(weight)).shape != shape:
            raise UserError(
                f"a weight of shape {list(values.shape)} does not fit the model: check its config"
            )
        return values.to(dtype if is_matrix else torch.float32)

    return module, "packed" if is_packed else leaf, prepared


def _install(
    block: nn.Module, slots: list[_Slot], device: torch.device, streamed: bool, offload: bool
) -> None:
    if not (streamed or offload):
        _fill(slots, device)
        return
    if not streamed:
        held = [(module, leaf, read().to("cpu")) for module, leaf, read in slots]
        slots = [(module, leaf, partial(_itself, weight)) for module, leaf, weight in held]

    def empty(*_: Any) -> None:
        for module, leaf, _read in slots:
            setattr(module, leaf, None)

    block.register_forward_pre_hook(lambda *_: _fill(slots, device))
    block.register_forward_hook(empty)


def _itself(weight: Weight) -> Weight:
    return weight


def _fill(slots: list[_Slot], device: torch.device) -> None:
    for module, leaf, read in slots:
        weight: Any = read().to(device)
        setattr(module, leaf, nn.Parameter(weight, False) if isinstance(weight, Tensor) else weight)
