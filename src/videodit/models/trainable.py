"""Which of a model's parameters train, which layers get an adapter, and how the rest is held."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from videodit.core.chunks import Chunk, LazyChunk, fill
from videodit.core.errors import UserError
from videodit.core.pinned import Slabs
from videodit.core.spec import listed_in
from videodit.lora import LoRA
from videodit.lora.layer import PackedBase, adapt, pack, swap_for_base
from videodit.models.blocks.offload import Offload, frozen_linears, leave_on_disk
from videodit.models.family import Family
from videodit.quant.calibration.folds import small_parameters
from videodit.quant.learned import is_learned
from videodit.quant.linear import GemmLinear
from videodit.quant.low_rank import Factors, is_branch
from videodit.quant.packed import LazyPacked, PackedLayer, PackedLinear, packed_for
from videodit.quant.storage import Weight


@dataclass(frozen=True)
class Trainable:
    """The settings that choose which parameters train. With the defaults, all of them do.

    `part` and `freeze` are regular expressions over the parameters' names.
    """

    lora: LoRA | None = None
    part: str | None = None
    freeze: str | None = None
    untrained_base: bool = False
    """Whether the base is random. The layers outside the blocks then train beside a LoRA."""
    fixed_codes: bool = False
    """Whether only the norms, tables, biases and any branch train."""
    branch: tuple[tuple[str, int], ...] = ()
    """The layers that calibration gave a low-rank branch, each with its rank."""

    def apply(self, family: Family, model: nn.Module) -> None:
        """Add any LoRA to `model`, and set each parameter's `requires_grad`."""
        for name, rank in self.branch:
            layer = model.get_submodule(name)
            layer.branch = Factors.to_train(layer.get_parameter("weight"), rank)
        parameters, idle = dict(model.named_parameters()), family.idle_part()
        in_use = [name for name in parameters if not (idle and re.search(idle, name))]
        free = set(_matching("task.trains", self.part or "", in_use))
        if self.freeze is not None:
            free -= set(_matching("optim.freeze", self.freeze, list(parameters)))
        if self.fixed_codes:
            small = small_parameters(model, {name for name, _ in model.named_modules()})
            free = {name for name in free if name in small or is_branch(name)}
        if not free:
            raise UserError(f"optim.freeze={self.freeze} leaves nothing to train: narrow it")
        if self.lora is not None:
            # A precision's parameters train too, since a LoRA's checkpoints hold only what does.
            free = self._adapt(self.lora, family, model, free) | set(filter(is_learned, parameters))
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in free)

    def _adapt(self, lora: LoRA, family: Family, model: nn.Module, free: set[str]) -> set[str]:
        """Add the LoRA, and return the names of the parameters that train beside it."""
        inside = {module for block in family.blocks(model) for module in block.modules()}
        modules = dict(model.named_modules())
        linears = {
            name: module
            for name, module in modules.items()
            if module in inside and isinstance(module, nn.Linear) and f"{name}.weight" in free
        }
        targets = family.adapted_layers if lora.targets is None else lora.targets
        adapted = _matching("adapter.targets", targets, list(linears))
        is_beside = lora.rounding == "beside"
        codes = {
            f"{n}.weight" for n, m in modules.items() if is_beside and isinstance(m, GemmLinear)
        }
        for name in adapted:
            adapt(linears[name], lora.rank, lora.scale, unmerged=is_beside)
        others = sorted(n for n in free - {f"{n}.weight" for n in adapted} if not is_branch(n))
        if lora.also_train is not None:
            whole = set(_matching("adapter.also_train", lora.also_train, others))
            if whole & codes:
                raise UserError(
                    f"adapter.also_train matches {min(whole & codes)}, whose calibrated codes stay "
                    "fixed: narrow it, and give that layer to adapter.targets"
                )
            return whole
        outside = {name for name in others if modules[name.rpartition(".")[0]] not in inside}
        return outside if self.untrained_base else set()


def _matching(key: str, pattern: str, names: list[str]) -> list[str]:
    for entry in listed_in(pattern):
        if not any(re.search(entry, name) for name in names):
            examples = ", ".join(names[:: max(1, len(names) // 4)])
            raise UserError(
                f"{key}={entry} matches nothing that can train: the names are like {examples}"
            )
    return [name for name in names if re.search(pattern, name)]


class FrozenWeights:
    """Decides how an expert's frozen linears hold their weights, and loads those that are special.

    Constructing it changes the blocks' linears, on the meta device. They take `dtype`, to which
    their products cast anyway. A model that trains without a LoRA keeps all of its weights in fp32,
    since its checkpoints hold all of them. Any other loses the family's `skipped_part`.
    """

    def __init__(
        self,
        family: Family,
        model: nn.Module,
        trainable: Trainable | None,
        dtype: torch.dtype,
        device: torch.device,
        offload: Offload,
    ) -> None:
        self._model, self._dtype, self._device, self._offload = model, dtype, device, offload
        self.slabs, blocks = Slabs(device), family.blocks(model)
        self._in_blocks = {module for block in blocks for module in block.modules()}
        self._dropped: set[str] = set()
        if trainable and not trainable.lora:
            return
        if skipped := family.skipped_part():
            linears = {layer for layer in self._in_blocks if isinstance(layer, nn.Linear)}
            for name, layer in list(model.named_modules()):
                if layer in linears and re.search(skipped, name):
                    self._dropped |= {key for key, _ in layer.named_parameters(name)}
                    model.set_submodule(name, nn.Identity())
        base_format = trainable.lora.base if trainable and trainable.lora else "auto"
        for block in blocks:
            _cast_if_frozen(block, dtype)
            for layer in frozen_linears(block):
                if base_format != "auto" and layer.in_features % 16 == 0:
                    swap_for_base(layer, base_format)
                elif offload == "disk":
                    layer.register_parameter("weight", None)

    def shared_with(self, donors: Sequence[nn.Module]) -> dict[str, Tensor]:
        """Return the donors' parameters that are frozen there and here, in the same dtype."""
        own = {name: p.dtype for name, p in self._model.named_parameters() if not p.requires_grad}
        return {
            name: parameter
            for donor in donors
            for name, parameter in donor.named_parameters()
            if not parameter.requires_grad and own.get(name) == parameter.dtype
        }

    def load(
        self, weights: Iterable[LazyChunk | LazyPacked], donors: Sequence[nn.Module]
    ) -> Iterator[LazyChunk]:
        """Give the layers that are packed or on disk their weights, and yield all other chunks."""
        waiting = _without_weight(self._model)
        lent = {name: layer for donor in donors for name, layer in _without_weight(donor).items()}
        arrived: dict[str, list[LazyChunk]] = defaultdict(list)
        for stored in weights:
            if isinstance(stored, LazyPacked):
                packed = waiting.pop(stored.name)
                self._place(packed, partial(self._packed, packed, stored.read))
                continue
            if (name := stored.region.name) in self._dropped:
                continue
            if (layer := waiting.get(name)) is None:
                yield stored
                continue
            if stored.region.shape != (layer.out_features, layer.in_features):
                raise UserError(f"the weights' {name} does not fit the model: check its config")
            arrived[name].append(stored)
            size = sum(chunk.region.size for chunk in arrived[name])
            if size < layer.out_features * layer.in_features:
                continue
            chunks, twin = arrived.pop(name), lent.get(name)
            del waiting[name]
            if isinstance(layer, PackedBase) and getattr(twin, "form", None) == layer.form:
                layer.hold(twin.parts)  # type: ignore[union-attr, arg-type]
            else:
                self._place(layer, partial(self._read, layer, chunks))
        if waiting:
            raise UserError(f"the weights lack {next(iter(waiting))}: check that they are complete")

    def _read(self, layer: nn.Linear, chunks: list[LazyChunk]) -> list[Tensor]:
        """Read a layer's weight, and return it in the form that the layer holds."""
        region = chunks[0].region
        dtype = torch.float32 if isinstance(layer, PackedLayer) else self._dtype
        weight = torch.empty(region.shape, dtype=dtype)
        fill([Chunk.whole(region.name, weight)], chunks)
        if isinstance(layer, PackedBase):
            return pack(weight.to(self._device), layer.form)
        if isinstance(layer, PackedLinear):
            return self._packed(layer, lambda: weight)
        return [weight]

    def _packed(self, layer: Any, read: Callable[[], Weight]) -> list[Tensor]:
        return list(vars(packed_for(layer.gemm, read().to(self._device))).values())

    def _place(self, layer: nn.Linear, read: Callable[[], list[Tensor]]) -> None:
        """Put a layer's weight on the device or, if its block is offloaded, where it waits."""
        offload = self._offload if layer in self._in_blocks else "none"
        if offload == "disk":
            leave_on_disk(layer, read)
            return
        assert isinstance(layer, PackedLayer)
        parts = [part.to(self._device) for part in read()]
        layer.hold(parts if offload == "none" else map(self.slabs.copy_of, parts))


def _cast_if_frozen(block: nn.Module, dtype: torch.dtype) -> None:
    """Cast the parameters of the block's linears, unless one trains: FSDP wants one dtype."""
    parameters = [
        (layer, name, parameter)
        for layer in block.modules()
        if isinstance(layer, nn.Linear)
        for name, parameter in layer.named_parameters(recurse=False)
    ]
    if not any(parameter.requires_grad for _, _, parameter in parameters):
        for layer, name, parameter in parameters:
            setattr(layer, name, nn.Parameter(parameter.to(dtype), False))


def _without_weight(model: nn.Module) -> dict[str, nn.Linear]:
    """Return the linears that hold no dense weight, by the name that it would have."""
    return {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer._parameters.get("weight") is None
    }
