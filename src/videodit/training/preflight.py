"""The checks that need the model's outline or the device, and no weights or data."""

from collections import deque

from torch import nn

from videodit.assembly import outline
from videodit.config.specs import Config
from videodit.core.console import counted, warn
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.models.adapters import attach, expert_of, initial_factors
from videodit.optim.trial import check_optimizer
from videodit.quant import Prepared

Outlines = dict[str, tuple[nn.Module, Prepared]]


def preflight(config: Config, compute: Compute) -> Outlines:
    """The result is the outline of each expert that trains."""
    family, plan, trained = config.model, config.strategy, config.model.trained_experts()
    roles = sum(role.trains for role in config.method.roles().values())
    plan.check(compute, trained_roles=roles, experts=len(trained))
    config.precision.describe(compute.device)  # which tries its kernels
    if config.optim.changed("target") or config.optim.options:
        sharded = plan.splits_weights(config.mesh_shape)
        check_optimizer(config.optim.target, config.optim.build, compute.device, sharded=sharded)
    family.check_files(experts=list(family.experts()) if config.validation.every else trained)
    return {e: outline(family, config.precision, e, config.tuning) for e in trained}


def check_adapter_files(config: Config, experts: Outlines) -> None:
    family, files = config.model, config.adapter.merge
    if lora := config.tuning.lora:
        files += lora.init_from
        for file in lora.init_from:
            if expert_of(file, family) not in experts:
                raise UserError(
                    f"{file.path} is for the expert that does not train: use adapter.merge"
                )
        for expert, (model, _) in experts.items() if lora.init_from else ():
            deque(initial_factors(lora, family, model, expert, config.seed), maxlen=0)
    for expert in family.experts():
        for file, changes in attach(files, family, expert):
            if left := changes.unattached:
                layers = counted(len(left), "layer")
                warn(f"{file.path} has {layers} that the model lacks, such as {left[0]}")
