"""Local shards: which part of a model's tensors and of its optimizer's state this rank holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from videodit.core.chunks import Chunk, LazyChunk, Region, fill, join
from videodit.parallel.mesh import Mesh
from videodit.parallel.tensor import own_region

_GROUP = "param_group"
"""The PARAMETER in the names of the numbers that some optimizers keep in their `param_groups`."""
_NUMBERS = {"int": int, "float": float}
"""A Python number is stored as a tensor, with its type after its field's name and a colon."""


@dataclass(frozen=True, eq=False)
class LocalShard:
    """This rank's part of a tensor, and where it lies in the model's whole tensors."""

    tensor: Tensor
    """A parameter, or the buffer that stands for some of them in the optimizer."""
    regions: list[tuple[Region, int]]
    """The regions of whole tensors that it holds, each with its offset among the local elements."""
    owned: bool
    """True on exactly one of the ranks that have a copy. That one saves it and counts its norm."""

    def chunks(self, like: Tensor | None = None, suffix: str = "") -> list[Chunk]:
        """Return views of the tensor, or of one laid out `like` it: a gradient, moment or EMA."""
        flat = local(self.tensor if like is None else like).view(-1)
        return [
            Chunk(
                replace(region, name=region.name + suffix) if suffix else region,
                flat[start : start + region.size].view(len(region.rows), len(region.columns)),
            )
            for region, start in self.regions
        ]


def is_sharded(tensor: Tensor) -> bool:
    """Return whether a tensor is a DTensor. Importing that class would take a second."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """Return this rank's elements of a DTensor or a plain tensor, detached from autograd."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def chunks_of(local_shards: Iterable[LocalShard]) -> list[Chunk]:
    return [chunk for shard in local_shards for chunk in shard.chunks()]


def owned_chunks(local_shards: Iterable[LocalShard]) -> list[Chunk]:
    return chunks_of(shard for shard in local_shards if shard.owned)


def local_shards_of(model: nn.Module, mesh: Mesh) -> list[LocalShard]:
    """Return this rank's shard of each tensor in a model's state dict.

    The tensors may be whole, split by `tensor.py`, sharded by FSDP, or both.
    """
    shards = mesh.same_weights.size // mesh.shape.replicate
    local_shards = []
    for number, (name, module, tensor) in enumerate(saved_tensors(model)):
        part = own_region(module, name.rpartition(".")[2])
        region = replace(part, name=name) if part else Region.whole(name, tensor.shape)
        copy, copies = mesh.same_weights.rank, mesh.same_weights.size
        if is_sharded(tensor):
            (copy, shard), copies = divmod(copy, shards), mesh.shape.replicate
            each = -(-len(region.rows) // shards)
            region = replace(region, rows=region.rows[shard * each : (shard + 1) * each])
        if part is None:
            copy, copies = copy * mesh.tensor.size + mesh.tensor.rank, copies * mesh.tensor.size
        # Copies take turns, so that all ranks write a similar share of a checkpoint.
        local_shards.append(LocalShard(tensor, [(region, 0)], owned=number % copies == copy))
    return local_shards


def saved_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Yield the name, module and live tensor of each entry of a model's state dict."""
    for prefix, module in model.named_modules():
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in tensors:
            if name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}".removeprefix("."), module, tensor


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
