"""Any optimizer's state as pieces named `PARAMETER.FIELD`, which load under any layout."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from videodit.core.pieces import Piece, Stored, fill, join
from videodit.parallel.holdings import Holding, local

_GROUP = "param_group"
"""Stands for a parameter, in the names of the numbers that some optimizers keep in their groups."""
_NUMBERS = {"int": int, "float": float}
"""A Python number is stored as a tensor, with its type after its field's name and a colon."""


def state_pieces(optimizer: Any, updated: Sequence[Holding], is_first: bool) -> Iterator[Piece]:
    """This rank's share. `updated` are the tensors that the optimizer was given."""
    decoded = getattr(optimizer, "decoded_state", lambda tensor: optimizer.state.get(tensor, {}))
    for holding in (holding for holding in updated if holding.owned):
        for field, value in _as_tensors(decoded(holding.tensor)):
            if local(value).shape == local(holding.tensor).shape:
                yield from holding.pieces(value, f".{field}")
            else:  # such as the count of steps
                names = (region.name for region, _ in holding.regions if region.is_first)
                yield from (Piece.whole(f"{name}.{field}", value.clone()) for name in names)
    group = optimizer.param_groups[0].items() if is_first else ()
    numbers = {key: v for key, v in group if type(v) in _NUMBERS.values() and key != "lr"}
    moved = {key: v for key, v in numbers.items() if v != optimizer.defaults.get(key)}
    yield from (Piece.whole(f"{_GROUP}.{field}", value) for field, value in _as_tensors(moved))


def load_state(optimizer: Any, updated: Sequence[Holding], stored: Iterable[Stored]) -> None:
    fields: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    for part in stored:
        parameter, _, field = part.region.name.rpartition(".")
        fields[parameter][field].append(part)
    for holding in updated:
        first, names = holding.regions[0][0], {region.name for region, _ in holding.regions}
        state: dict[str, Any] = {}
        for field, parts in fields[first.name].items():
            if parts[0].region.shape == first.shape:
                dtype = parts[0].read(slice(0)).dtype
                state[field] = torch.zeros_like(holding.tensor, dtype=dtype, requires_grad=False)
                sources = (part for name in names for part in fields[name][field])
                fill(holding.pieces(state[field], f".{field}"), sources)
            else:
                state |= _whole(field, parts, local(holding.tensor).device)
        if state and hasattr(optimizer, "load_decoded_state"):
            optimizer.load_decoded_state(holding.tensor, state)
        elif state:
            optimizer.state[holding.tensor] = state
    for field, parts in fields[_GROUP].items():
        for group in optimizer.param_groups:
            group |= _whole(field, parts, torch.device("cpu"))


def _as_tensors(state: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for field, value in state.items():
        if isinstance(value, Tensor):
            yield field, value
        elif value is not None:
            kind = "int" if isinstance(value, int) else "float"
            yield f"{field}:{kind}", torch.tensor(value, dtype=torch.float64)


def _whole(field: str, parts: list[Stored], device: torch.device) -> dict[str, Any]:
    (name, _, kind), (_, value) = field.partition(":"), next(join(parts))
    return {name: _NUMBERS[kind](value.item()) if kind else value.to(device)}
