"""The checks that need the model's outline or the device, and no weights or data."""

from collections import deque

from torch import nn

from videodit.assembly import outline
from videodit.config.specs import Config
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.models.adapters import expert_of, initial_factors, warn_of_unattached
from videodit.optim.trial import check_optimizer
from videodit.quant import Prepared

Outlines = dict[str, tuple[nn.Module, Prepared]]


def preflight(config: Config, compute: Compute) -> Outlines:
    """The result is the outline of each expert that trains."""
    roles = config.method.roles()
    config.strategy.check(
        compute,
        trained_roles=sum(role.trains for role in roles.values()),
        experts=len(config.model.trained_experts()),
    )
    outlines = outlines_of(config)
    for name, role in roles.items():
        own = config.role(name)
        own.precision.describe(compute.device)  # which tries its kernels
        if role.trains and (own.optim.changed("target") or own.optim.options):
            sharded = config.strategy.splits_weights(config.mesh_shape)
            check_optimizer(own.optim.target, own.optim.build, compute.device, sharded=sharded)
        own.model.check_files(experts=config.loaded_experts(name))
    return outlines


def outlines_of(config: Config) -> Outlines:
    """With the checks that come out the same on any machine."""
    for name in config.roles:
        try:
            _check_fits_the_student(config, config.role(name), config.method.roles()[name].trains)
        except ValueError as error:
            raise UserError(f"roles.{name}: {error}") from None
    family, trained = config.model, config.model.trained_experts()
    outlines = {e: outline(family, config.precision, e, config.tuning) for e in trained}
    config.execution.check(family.blocks(outlines[trained[0]][0]))
    return outlines


def _check_fits_the_student(config: Config, own: Config, trains: bool) -> None:
    own.model.check()
    traits = {
        "takes other latents or text": lambda family: family.geometry().latents,
        "takes other conditions": lambda family: family.inputs(),
        "has other experts": lambda family: (family.experts(), family.trained_experts()),
    }
    for difference, of in traits.items():
        if of(own.model) != of(config.model):
            raise ValueError(f"its model {difference} than the student's: choose one of its kind")
    if config.mesh_shape.context * config.mesh_shape.tensor > 1:
        own.model.check_split(config.mesh_shape, own.precision.block_size)
    outline(
        own.model, own.precision, own.model.trained_experts()[0], own.tuning if trains else None
    )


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
    warn_of_unattached(files, family)
