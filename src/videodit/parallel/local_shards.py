"""Local shards: which part of each of a model's tensors this rank holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn

from videodit.core.chunks import Chunk, Region
from videodit.parallel.mesh import Mesh
from videodit.parallel.tensor import own_region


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
