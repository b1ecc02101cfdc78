"""Any optimizer's state as chunks named `PARAMETER.FIELD`, which load under any sharding."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from videodit.core.chunks import Chunk, LazyChunk, fill, join
from videodit.parallel.local_shards import LocalShard, local

_GROUP = "param_group"
"""The PARAMETER in the names of the numbers that some optimizers keep in their `param_groups`."""
_NUMBERS = {"int": int, "float": float}
"""A Python number is stored as a tensor, with its type after its field's name and a colon."""


def state_chunks(
    optimizer: Any, updated: Sequence[LocalShard], is_rank_zero: bool
) -> Iterator[Chunk]:
    """Yield this rank's share of the state. `updated` are the shards that the optimizer steps."""
    decoded = getattr(optimizer, "decoded_state", lambda tensor: optimizer.state.get(tensor, {}))
    for shard in updated:
        if not shard.owned:
            continue
        for field, value in _as_tensors(decoded(shard.tensor)):
            if local(value).shape == local(shard.tensor).shape:
                yield from shard.chunks(value, f".{field}")
            else:  # such as the count of steps
                names = (region.name for region, _ in shard.regions if region.is_first)
                yield from (Chunk.whole(f"{name}.{field}", value.clone()) for name in names)
    if is_rank_zero:
        group = optimizer.param_groups[0].items()
        numbers = {key: v for key, v in group if type(v) in _NUMBERS.values() and key != "lr"}
        moved = {key: v for key, v in numbers.items() if v != optimizer.defaults.get(key)}
        yield from (Chunk.whole(f"{_GROUP}.{field}", value) for field, value in _as_tensors(moved))


def load_state(optimizer: Any, updated: Sequence[LocalShard], stored: Iterable[LazyChunk]) -> None:
    """Fill the optimizer's state for `updated` from chunks that any sharding may have saved."""
    fields: dict[str, dict[str, list[LazyChunk]]] = defaultdict(lambda: defaultdict(list))
    for part in stored:
        parameter, _, field = part.region.name.rpartition(".")
        fields[parameter][field].append(part)
    for shard in updated:
        first, names = shard.regions[0][0], {region.name for region, _ in shard.regions}
        state: dict[str, Any] = {}
        for field, parts in fields[first.name].items():
            if parts[0].region.shape == first.shape:
                dtype = parts[0].read(slice(0)).dtype
                state[field] = torch.zeros_like(shard.tensor, dtype=dtype, requires_grad=False)
                sources = (part for name in names for part in fields[name][field])
                fill(shard.chunks(state[field], f".{field}"), sources)
            else:
                state |= _whole(field, parts, local(shard.tensor).device)
        if state and hasattr(optimizer, "load_decoded_state"):
            optimizer.load_decoded_state(shard.tensor, state)
        elif state:
            optimizer.state[shard.tensor] = state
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


def _whole(field: str, parts: list[LazyChunk], device: torch.device) -> dict[str, Any]:
    (name, _, kind), (_, value) = field.partition(":"), next(join(parts))
    return {name: _NUMBERS[kind](value.item()) if kind else value.to(device)}
