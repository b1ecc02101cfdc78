"""DeepSpeed's ZeRO stages 2 and 3.

The engine runs in fp32 under the denoiser's own autocast. Its bf16 mode would round the timesteps,
the RoPE tables and the master weights' starting values.
"""

import logging
import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, ClassVar, Literal, Self, TypeVar

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.optim import Optimizer

from videodit.core.chunks import Region
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.imports import quiet_import, require
from videodit.parallel.local_shards import LocalShard
from videodit.parallel.mesh import Mesh, MeshShape
from videodit.parallel.strategy import (
    DistributedStrategy,
    Limits,
    Losses,
    LossModule,
    MakeOptimizer,
    StepEngine,
    Update,
    allocate,
)

T = TypeVar("T")


class DeepSpeed(DistributedStrategy):
    """`strategy=deepspeed`: ZeRO stage 2 or 3, with optional offload to the host."""

    label: ClassVar[str] = "deepspeed"
    holds_whole_weights: ClassVar[bool] = False
    holds_bf16: ClassVar[bool] = False

    stage: Literal[2, 3]
    offload: Literal["none", "optimizer", "all"]
    bucket_size: PositiveInt

    @model_validator(mode="after")
    def _offload_fits_stage(self) -> Self:
        if self.offload == "all" and self.stage == 2:
            raise ValueError(
                "strategy.offload=all moves sharded weights, and stage 2 has none: use "
                "strategy.stage=3, or strategy.offload=optimizer"
            )
        return self

    def mesh_shape(self, devices: int, num_nodes: int) -> MeshShape:
        return MeshShape(shard=devices * num_nodes)

    def splits_weights(self, shape: MeshShape) -> bool:
        return True

    def check(self, compute: Compute, *, trained_roles: int, experts: int) -> None:
        require("deepspeed", extra="deepspeed", needed_for="strategy=deepspeed")
        if trained_roles > 1:
            raise UserError(
                "strategy=deepspeed drives one optimizer, and this method trains several roles in "
                "turn: use strategy=fsdp"
            )
        if experts > 1:
            raise UserError(
                "strategy=deepspeed steps all weights as one buffer, so it cannot train several "
                "experts in turn: use strategy=fsdp, or model.train_experts for one"
            )

    def describe(self, shape: MeshShape) -> str:
        offload = "" if self.offload == "none" else f", offloading {self.offload} to the host"
        return f"{self.label}: ZeRO stage {self.stage}, {shape}{offload}"

    def distribute(
        self, model: nn.Module, blocks: Sequence[nn.Module], compute: Compute, mesh: Mesh
    ) -> None:
        deepspeed = _start(compute.device, mesh.world.local_rank)
        # A frozen role gets no engine, and so nothing that would gather its weights.
        if self.stage == 2 or not any(p.requires_grad for p in model.parameters()):
            allocate(model, compute.device)
            return
        # A block is gathered as a whole, since attention reads norms' weights without calling them.
        deepspeed.utils.set_z3_leaf_modules(model, list({type(block) for block in blocks}))
        for unit in (*blocks, model):
            allocate(unit, compute.device)
            deepspeed.zero.Init(unit, config_dict_or_path=self._config(1), dtype=torch.float32)

    @contextmanager
    def borrowing(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[set[str]]:
        """Share storage in stage 2 only. Stage 3 partitions a trained model, and no frozen one."""
        with super().borrowing(model, tensors if self.stage == 2 else {}) as names:
            yield names

    def local_shards(self, model: nn.Module, mesh: Mesh) -> list[LocalShard]:
        local_shards = super().local_shards(model, mesh)
        return [
            LocalShard(p.ds_tensor, _partition(region.name, p, mesh.world.rank), owned=True)
            if hasattr(p := shard.tensor, "ds_tensor")
            else shard
            for shard in local_shards
            for region, _ in shard.regions
        ]

    def step_engine(
        self, model: nn.Module, make_optimizer: MakeOptimizer, mesh: Mesh, micro_batches: int
    ) -> StepEngine:
        import deepspeed

        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        optimizer = make_optimizer([{"params": list(named.values())}])
        handover = _Handover(optimizer)
        engine, zero, *_ = deepspeed.initialize(
            model=LossModule(model), optimizer=handover, config=self._config(micro_batches)
        )
        regions: list[tuple[Region, int]] = []
        if self.stage == 2:
            (flat,) = zero.single_partition_of_fp32_groups
            for name, parameter in named.items():
                regions += _fragment(name, parameter)
        else:
            (flat,) = zero.fp32_partitioned_groups_flat
            for name, parameter in named.items():
                start = zero.grad_position[zero.get_param_id(parameter)][1]
                regions += _partition(name, parameter, mesh.world.rank, start)
        return _Zero(optimizer, LocalShard(flat, regions, owned=True), mesh, engine, handover)

    def _config(self, micro_batches: int) -> dict[str, Any]:
        zero: dict[str, Any] = {"stage": self.stage, "reduce_bucket_size": self.bucket_size}
        if self.stage == 2:
            zero["allgather_bucket_size"] = self.bucket_size + self.bucket_size % 2
        else:
            zero["stage3_prefetch_bucket_size"] = self.bucket_size
            zero["stage3_param_persistence_threshold"] = 0  # a gathered copy could go stale
            zero["memory_efficient_linear"] = False  # it replaces F.linear, and rounds twice
            zero["sub_group_size"] = 2**62  # one call of the optimizer, so one norm to clip by
        host = {"device": "cpu", "pin_memory": torch.cuda.is_initialized()}
        if self.offload != "none":
            zero["offload_optimizer"] = host
        if self.offload == "all":
            zero["offload_param"] = host
        return {
            "train_micro_batch_size_per_gpu": 1,  # only its own statistics use this
            "gradient_accumulation_steps": micro_batches,
            "gradient_clipping": 0.0,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }


class _Handover(Optimizer):
    """The optimizer that DeepSpeed is given. Its step hands control back, to clip and step."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.state = optimizer.state
        self.on_step: Callable[[], None] = lambda: None

    def step(self, closure: Any = None) -> Any:
        self.on_step()


class _Zero(StepEngine):
    def __init__(
        self, optimizer: Optimizer, flat: LocalShard, mesh: Mesh, engine: Any, handover: _Handover
    ) -> None:
        super().__init__(optimizer, [flat], mesh)
        self._engine, self._handover = engine, handover

    def forward(self, loss_function: Callable[..., T], *arguments: Any) -> T:
        return self._engine(partial(loss_function, *arguments))

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)
        if not self._is_last:
            self._engine.step()  # only counts the micro-batch

    def clip_gradients(self, losses: Sequence[Losses], limits: Limits) -> None:
        """Leave the clipping to `step`: the flat gradient exists only inside the engine's step."""
        self._losses, self._limits = losses, limits

    def step(self, optimizer_step: Callable[[], Any]) -> Update:
        updates: list[Update] = []

        def clip_and_step() -> None:
            StepEngine.clip_gradients(self, self._losses, self._limits)
            updates.append(StepEngine.step(self, optimizer_step))

        self._handover.on_step = clip_and_step
        self._engine.step()
        if updates:
            return updates[0]
        # DeepSpeed has found the gradient not finite, and skipped the step on all ranks.
        means, _ = self._all_gather(self._losses, [])
        return Update(means["loss"], math.inf, math.inf)

    def zero_grad(self) -> None:
        """Do nothing: the engine has cleared the gradients, and keeps its offloaded buffer."""

    def weights_changed(self) -> None:
        self._engine.empty_partition_cache()


@cache
def _start(device: torch.device, local_rank: int) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(local_rank if device.index is None else device.index)
    with quiet_import():
        import deepspeed

    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # its own calls
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On the CPU it would compile a shared-memory all-reduce, which takes minutes.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(torch.distributed.get_backend())
    return deepspeed


def _partition(name: str, parameter: Any, rank: int, offset: int = 0) -> list[tuple[Region, int]]:
    """Return a rank's regions in stage 3, which cuts every flat parameter into equal parts."""
    size = parameter.ds_tensor.ds_numel
    return _in_turn(
        Region.stretch(name, parameter.ds_shape, rank * size, (rank + 1) * size), offset
    )


def _fragment(name: str, parameter: Any) -> list[tuple[Region, int]]:
    """Return this rank's regions in stage 2, which cuts one buffer of all the parameters."""
    if (mapping := parameter._hp_mapping) is None:
        return _in_turn(Region.stretch(name, parameter.shape, 0, 0), 0)
    own = mapping.lp_fragment_address
    regions = Region.stretch(name, parameter.shape, own.start, own.start + own.numel)
    return _in_turn(regions, mapping.hp_fragment_address.start)


def _in_turn(regions: list[Region], offset: int) -> list[tuple[Region, int]]:
    return [(r, offset + sum(before.size for before in regions[:n])) for n, r in enumerate(regions)]
