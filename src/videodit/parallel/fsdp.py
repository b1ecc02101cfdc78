"""FSDP2, one unit for each block, alone or with context and tensor parallelism."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Annotated, Any, ClassVar

import torch
from pydantic import AfterValidator, NonNegativeInt
from torch import Tensor, nn
from torch.optim import Optimizer

from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.parallel.local_shards import LocalShard, is_sharded, local
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.parallel.strategy import DistributedStrategy, MakeOptimizer, StepEngine


def _checked_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("should be a number of ranks, or -1 for all that the other sizes leave")
    return size


Size = Annotated[int, AfterValidator(_checked_size)]


class FullySharded(DistributedStrategy):
    """`strategy=fsdp`: weights, gradients and optimizer state sharded over all ranks."""

    label: ClassVar[str] = "fsdp"
    holds_whole_weights: ClassVar[bool] = False

    shard: Size | None
    ring: Size
    ulysses: Size
    tensor: Size
    cpu_offload: bool
    prefetch: NonNegativeInt

    def mesh_shape(self, devices: int, num_nodes: int) -> MeshShape:
        sizes = {"replicate": self._replicas(num_nodes)} | self._inner_sizes()
        shard = self.shard or (1 if -1 in sizes.values() else -1)
        return MeshShape.fit(devices * num_nodes, shard=shard, **sizes)

    def check(self, compute: Compute, *, trained_roles: int, experts: int) -> None:
        if self.ring != 1 and compute.device.type == "cuda" and self.backend == "gloo":
            raise UserError("strategy.ring needs NCCL on GPUs: remove strategy.backend=gloo")

    def describe(self, shape: MeshShape) -> str:
        return super().describe(shape) + (", offloaded to the host" if self.cpu_offload else "")

    def distribute(
        self, model: nn.Module, blocks: Sequence[nn.Module], compute: Compute, mesh: Mesh
    ) -> None:
        from torch.distributed import fsdp

        # Changing that view in place would lose a hook, but the Denoiser hands out only a copy.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        # A block's linears are gathered in the compute dtype, to which they would be cast anyway.
        # Its norms, tables and adapters are used in fp32 and are small, so they stay whole.
        small = [
            (module, name)
            for block in blocks
            for module in block.modules()
            if not isinstance(module, nn.Linear)
            for name, _ in module.named_parameters(recurse=False)
        ]
        options: dict[str, Any] = {
            "mesh": mesh.for_fsdp(compute.device),
            "ignored_params": {module.get_parameter(name) for module, name in small},
            "reshard_after_forward": True,  # the root too, or validation would leave it gathered
        }
        if self.cpu_offload:
            pinned = compute.device.type == "cuda"
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=pinned)
        # Casting the inputs would round the timestep's embedding and the RoPE tables.
        policy = fsdp.MixedPrecisionPolicy(compute.dtype, torch.float32, cast_forward_inputs=False)
        for block in blocks:
            fsdp.fully_shard(block, mp_policy=policy, **options)
        fsdp.fully_shard(model, **options)
        if self.prefetch:
            self._prefetch(blocks)

        buffers = dict(model.named_buffers())
        model.to_empty(device="cpu" if self.cpu_offload else compute.device)
        for name, buffer in buffers.items():  # no weights file refills them
            parent, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(parent), leaf, buffer.to(compute.device))
        for module, name in small:
            parameter = module.get_parameter(name)
            parameter.data = parameter.data.to(compute.device)

    @contextmanager
    def borrowing(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[set[str]]:
        """Share the storage after sharding, which makes new parameters, before any pass."""
        yield set(tensors)
        for name, tensor in tensors.items():
            own = model.get_parameter(name)
            getattr(own, "_local_tensor", own).data = local(tensor)

    def step_engine(
        self, model: nn.Module, make_optimizer: MakeOptimizer, mesh: Mesh, micro_batches: int
    ) -> StepEngine:
        updated = self._trainable(model, mesh)
        # A fused optimizer takes DTensors or plain tensors in one call, but not both.
        kinds = [[s.tensor for s in updated if is_sharded(s.tensor) == k] for k in (True, False)]
        optimizer = make_optimizer([{"params": kind} for kind in kinds if kind])
        return _Sharded(optimizer, updated, mesh, list(model.children()))

    def _prefetch(self, blocks: Sequence[nn.Module]) -> None:
        for _, kind in groupby(blocks, type):  # a branch of the model runs on its own
            chain: list[Any] = list(kind)
            for number, unit in enumerate(chain):
                unit.set_modules_to_forward_prefetch(chain[number + 1 :][: self.prefetch])
                unit.set_modules_to_backward_prefetch(chain[:number][::-1][: self.prefetch])

    def _inner_sizes(self) -> dict[str, int]:
        return {"ring": self.ring, "ulysses": self.ulysses, "tensor": self.tensor}

    def _replicas(self, num_nodes: int) -> int:
        return 1


class HybridSharded(FullySharded):
    """`strategy=hsdp`: several groups of ranks, each of which shards a whole copy of the model."""

    label: ClassVar[str] = "hsdp"

    replicate: Size | None

    def _replicas(self, num_nodes: int) -> int:
        all_given = -1 not in (self.shard or -1, *self._inner_sizes().values())
        return self.replicate or (-1 if all_given else num_nodes)


class _Sharded(StepEngine):
    def __init__(
        self, optimizer: Optimizer, updated: Sequence[LocalShard], mesh: Mesh, experts: list[Any]
    ) -> None:
        super().__init__(optimizer, updated, mesh)
        self._experts = experts
        self._whole = [shard.tensor for shard in updated if not is_sharded(shard.tensor)]

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        """Shard the gradients after every pass. They cross replicas only after the last."""
        if self.mesh.shape.replicate > 1:
            for expert in self._experts:
                expert.set_requires_all_reduce(last)
        with super().micro_batch(last):
            yield

    def backward(self, loss: Tensor) -> None:
        """After the last pass, also average the gradients of the parameters that FSDP ignores."""
        loss.backward()
        gradients = [p.grad for p in self._whole if p.grad is not None]
        if self._is_last and gradients:
            group = self.mesh.same_weights
            mean = group.sum(torch.cat([g.flatten() for g in gradients])) / group.size
            means = mean.split([g.numel() for g in gradients])
            torch._foreach_copy_([g.view(-1) for g in gradients], means)
