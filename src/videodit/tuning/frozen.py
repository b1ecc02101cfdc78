"""Frozen weights in less memory: in the compute dtype, packed, or once for several roles."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from videodit.core.device import to_host
from videodit.core.errors import UserError
from videodit.core.pieces import Stored, join
from videodit.lora.packed_base import PackedBase, pack, swap_for_base
from videodit.tuning.tuning import Tuning


class FrozenBase:
    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        tuning: Tuning | None,
        dtype: torch.dtype,
    ) -> None:
        """Changes the blocks' linears, on the meta device. Their products cast to `dtype` anyway.

        Without an adapter, a model that trains keeps all in fp32, since its checkpoints have all.
        """
        self._model, lora = model, tuning and tuning.lora
        self._form = lora.base if lora else "auto"
        for block in blocks if lora or tuning is None else ():
            linears = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
            own = [
                (layer, *named) for layer in linears for named in layer.named_parameters("", False)
            ]
            if not any(parameter.requires_grad for *_, parameter in own):  # FSDP wants one dtype
                for layer, name, parameter in own:
                    setattr(layer, name, nn.Parameter(parameter.to(dtype), False))
            for layer in linears if self._form != "auto" else ():
                if not layer.weight.requires_grad and layer.in_features % 16 == 0:
                    swap_for_base(layer)

    def also_in(self, donors: Sequence[nn.Module]) -> dict[str, Tensor]:
        """The donors' parameters that are frozen there and here, in the same dtype."""
        own = {name: p.dtype for name, p in self._model.named_parameters() if not p.requires_grad}
        return {
            name: parameter
            for donor in donors
            for name, parameter in donor.named_parameters()
            if not parameter.requires_grad and own.get(name) == parameter.dtype
        }

    def packing(
        self,
        weights: Iterable[Stored],
        donors: Sequence[nn.Module],
        device: torch.device,
        on_host: bool,
    ) -> Iterator[Stored]:
        """Gives the packed layers their weights as those come by, and passes the others on."""
        waiting, arrived = _packed(self._model), defaultdict[str, list[Stored]](list)
        lent = {
            n: layer for d in donors for n, layer in _packed(d).items() if layer.form == self._form
        }
        for stored in weights:
            if (layer := waiting.get(name := stored.region.name)) is None:
                yield stored
                continue
            arrived[name].append(stored)
            shape = (layer.out_features, layer.in_features)
            if stored.region.shape != shape:
                raise UserError(f"the weights' {name} does not fit the model: check its config")
            if sum(part.region.size for part in arrived[name]) == shape[0] * shape[1]:
                pieces = arrived.pop(name)
                if name in lent:
                    parts = lent[name].parts
                else:
                    parts = pack(next(join(pieces))[1].to(device), self._form)
                    parts = [to_host(part) for part in parts] if on_host else parts
                waiting.pop(name).hold(self._form, parts)
        if waiting:
            raise UserError(f"the weights lack {next(iter(waiting))}: check that they are complete")


def _packed(model: nn.Module) -> dict[str, PackedBase]:
    return {f"{n}.weight": m for n, m in model.named_modules() if isinstance(m, PackedBase)}
