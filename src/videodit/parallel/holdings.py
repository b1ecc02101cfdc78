"""Which parts of a model's tensors a rank holds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn

from videodit.core.pieces import Piece, Region
from videodit.parallel.mesh import Mesh
from videodit.parallel.tensor import own_region


@dataclass(frozen=True, eq=False)
class Holding:
    tensor: Tensor
    """A parameter, or the buffer that stands for some of them in the optimizer."""
    regions: list[tuple[Region, int]]
    """What its local elements are, each region with the offset at which it starts among them."""
    owned: bool
    """True on exactly one of the ranks that have a copy. That one saves it and counts its norm."""

    def pieces(self, like: Tensor | None = None, suffix: str = "") -> list[Piece]:
        """Views of the tensor, or of one laid out like it: its gradient, moments or average."""
        flat = local(self.tensor if like is None else like).view(-1)
        return [
            Piece(
                replace(region, name=region.name + suffix) if suffix else region,
                flat[start : start + region.size].view(len(region.rows), len(region.columns)),
            )
            for region, start in self.regions
        ]


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without the second that importing that class takes."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's elements of a DTensor or a plain one, outside autograd."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def pieces_of(holdings: Iterable[Holding]) -> list[Piece]:
    return [piece for holding in holdings for piece in holding.pieces()]


def owned_pieces(holdings: Iterable[Holding]) -> list[Piece]:
    return pieces_of(holding for holding in holdings if holding.owned)


def holdings_of(model: nn.Module, mesh: Mesh) -> list[Holding]:
    """Of a model whose tensors are whole, split by `tensor.py`, sharded by FSDP, or both."""
    shards = mesh.same_weights.size // mesh.shape.replicate
    holdings = []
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
        # Copies take turns, so that all ranks write a like share of a checkpoint.
        holdings.append(Holding(tensor, [(region, 0)], owned=number % copies == copy))
    return holdings


def saved_tensors(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """What the state dict holds, but the tensors themselves, each with its module."""
    for prefix, module in model.named_modules():
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in tensors:
            if name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}".removeprefix("."), module, tensor
