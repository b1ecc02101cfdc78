"""What precedes a run and needs no weights or data: its checks, and torch's switches."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from videodit.assembly import meta_model
from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.core.device import Compute
from videodit.core.errors import UserError, first_line
from videodit.core.seeding import generator
from videodit.core.spec import flatten
from videodit.methods.method import STUDENT
from videodit.models import attention
from videodit.models.adapters import attach, experts_of
from videodit.optim import set_lr
from videodit.quant import Prepared

MetaModels = dict[str, tuple[nn.Module, Prepared]]


def preflight(config: Config, compute: Compute) -> MetaModels:
    """Raise UserError if the run cannot work here. Return each trained expert's meta model."""
    roles = config.method.roles()
    config.strategy.check(
        compute,
        trained_roles=sum(role.trains for role in roles.values()),
        experts=len(config.model.trained_experts()),
    )
    meta_models = meta_models_of(config)
    for name, role in roles.items():
        own = config.role(name)
        own.precision.describe(compute.device)  # which tries its kernels
        if role.trains and (own.optim.changed("target") or own.optim.options):
            sharded = config.strategy.splits_weights(config.mesh_shape)
            check_optimizer(own.optim.target, own.optim.build, compute.device, sharded=sharded)
        own.model.check_files(experts=config.loaded_experts(name))
    return meta_models


def meta_models_of(config: Config) -> MetaModels:
    """Return each trained expert's meta model, after the checks that no machine changes."""
    for name in config.roles:
        try:
            _check_fits_the_student(config, config.role(name), config.method.roles()[name].trains)
        except ValueError as error:
            raise UserError(f"roles.{name}: {error}") from None
    family, trained = config.model, config.model.trained_experts()
    meta_models = {e: meta_model(family, config.precision, e, config.trainable) for e in trained}
    config.block_wrapper.check(family.blocks(meta_models[trained[0]][0]))
    return meta_models


def _check_fits_the_student(config: Config, own: Config, trains: bool) -> None:
    """Raise ValueError unless a role's model, in `own`, can take the student's inputs."""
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
    meta_model(
        own.model, own.precision, own.model.trained_experts()[0], own.trainable if trains else None
    )


def check_adapter_files(config: Config, experts: MetaModels) -> None:
    """Raise UserError if an adapter file that the run starts from does not fit the model."""
    family, files = config.model, config.adapter.merge
    if lora := config.trainable.lora:
        files += lora.init_from
        for file in lora.init_from:
            if experts_of(file, family).keys() - experts.keys():
                raise UserError(
                    f"{file.path} is for the expert that does not train: use adapter.merge"
                )
    for expert in family.experts():
        list(attach(files, family, expert))  # reading a file checks it


Make = Callable[[list[dict[str, Any]]], Optimizer]
_WIDTH = 4096  # low-bit optimizers leave a smaller tensor in fp32


def check_optimizer(name: str, make: Make, device: torch.device, *, sharded: bool) -> None:
    """Try the optimizer on small weights, and raise UserError if a run could not use it.

    Its state must fit in a checkpoint. With `sharded`, stepping a weight's rows apart must give
    what stepping the whole weight does.
    """
    start = torch.randn(2, _WIDTH, generator=generator("trial")).to(device)
    try:
        whole, optimizer = _stepped(make, [start, start[0]])
        rows, _ = _stepped(make, [start[:1], start[1:]])
    except Exception as error:  # some optimizers raise that very class
        reason = first_line(error)
        raise UserError(f"optim._target_={name} fails a trial step: {reason}") from None
    values = [value for state in optimizer.state.values() for value in state.values()]
    if not all(type(value) in (Tensor, int, float, type(None)) for value in values):
        raise UserError(f"optim._target_={name} has state that no checkpoint holds: use another")
    is_local = torch.allclose(whole[0], torch.cat(rows), rtol=1e-5, atol=1e-7)
    shapes = {value.shape for value in values if isinstance(value, Tensor)}
    is_ours = hasattr(optimizer, "decoded_state")
    if sharded and not is_ours and not (is_local and shapes <= {(), start.shape, start[0].shape}):
        raise UserError(
            f"optim._target_={name} looks at a whole weight at once, and this strategy cuts "
            "weights up: use strategy=ddp"
        )


def _stepped(make: Make, weights: list[Tensor]) -> tuple[list[Tensor], Optimizer]:
    """Return copies of the weights after two steps, and the optimizer that took them."""
    parameters = [nn.Parameter(weight.clone()) for weight in weights]
    optimizer = make([{"params": parameters}])
    set_lr(optimizer, 0.1)
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = parameter.detach().exp()
        optimizer.step()
    return [parameter.detach() for parameter in parameters], optimizer


@contextmanager
def arithmetic(config: Config, compute: Compute, world: World, model: nn.Module) -> Iterator[str]:
    """Set TF32, determinism and the attention backend, and yield that backend's name.

    Rank zero chooses the backend. `model` may be on the meta device.
    """
    trainer, geometry = config.trainer, config.model.geometry()
    if trainer.tf32 is not None and compute.device.type != "cuda":
        raise UserError("trainer.tf32 is for CUDA GPUs: remove it")
    with ExitStack() as stack:
        if trainer.tf32 is not None:
            for flags in (torch.backends.cuda.matmul, torch.backends.cudnn):
                _set(stack, flags, "allow_tf32", trainer.tf32)
        if trainer.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            before = torch.are_deterministic_algorithms_enabled()
            stack.callback(torch.use_deterministic_algorithms, before)
            torch.use_deterministic_algorithms(True)
            _set(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)
        head_dim = getattr(model, "config", {}).get("attention_head_dim", 128)
        tokens = geometry.tokens(config.data.shape)
        backend = world.on_rank_zero(
            lambda: attention.choose(trainer.attention, compute, tokens, head_dim)
        )
        stack.enter_context(attention.using(backend, compute.device))
        yield backend


def _set(stack: ExitStack, owner: object, name: str, value: bool) -> None:
    """Set an attribute until `stack` closes."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


_OF_EACH_ROLE = ("loss", "lr", "grad_norm", "max_abs_grad")
_OF_EACH_STEP = (
    "perf/step_time", "perf/data_wait", "perf/tflops", "perf/mfu", "perf/peak_memory", "data/epoch",
)  # fmt: skip
_OF_SAMPLES = (
    "val/ms_ssim", "val/ssim", "val/psnr", "val/ms_ssim_ceiling", "val/motion", "val/flicker",
)  # fmt: skip


def check_optimized_metrics(config: Config) -> None:
    """Raise UserError for a metric that the run is sure not to log.

    A user's own class may log anything, so with one of those only the finished run can tell.
    """
    settings = flatten(config.model_dump(mode="json", include={"method", "callbacks"}))
    targets = [value for key, value in settings.items() if key.endswith("._target_")]
    if not all(str(target).startswith("videodit.") for target in targets):
        return
    known = _built_in_metrics(config)
    for metric in config.optimized_metrics:
        # Some have parts under them, such as val/loss/500 and train/loss/high_noise.
        found = [name for name in known if f"{metric}/".startswith(f"{name}/")]
        if not found:
            logged = ", ".join(name for name, lacks in known.items() if not lacks)
            raise UserError(
                f"optimized_metric={metric} is not a metric of this run: "
                + (f"use one of {logged}" if logged else "set log.every or validation.every")
            )
        if lacks := known[found[0]]:
            raise UserError(f"optimized_metric={metric} would not be logged: set {lacks}")


def not_logged(metric: str, latest: Mapping[str, Any]) -> str:
    """Return the message for a metric that a finished run lacks, with the ones that it has."""
    logged = [k for k, value in latest.items() if k != "step" and isinstance(value, int | float)]
    fix = f"use one of {', '.join(logged)}" if logged else "set log.every or validation.every"
    return f"optimized_metric={metric} was never logged: {fix}"


def _built_in_metrics(config: Config) -> dict[str, str | None]:
    """Return each metric of videodit's own, with the setting that this run lacks for it, if any."""

    def first_unset(*keys: str) -> str | None:
        return next((key for key in keys if not settings[key]), None)

    settings = flatten(config.model_dump(include={"log", "validation", "init_from"}))
    prefixes = [
        "train/" if name == STUDENT else f"train/{name}/"
        for name, role in config.method.roles().items()
        if role.trains
    ]
    per_step = [prefix + name for prefix in prefixes for name in _OF_EACH_ROLE]
    frechet = first_unset("validation.every", "validation.fid_network")
    return {
        "val/loss": first_unset("validation.every", "validation.loss_clips"),
        **dict.fromkeys(_OF_SAMPLES, first_unset("validation.every")),
        "val/prompt_match": first_unset("validation.every") if config.judge else "validation.judge",
        **dict.fromkeys(("val/fid", "val/fd_dinov2"), frechet),
        **dict.fromkeys([*per_step, *_OF_EACH_STEP], first_unset("log.every")),
        "val/held_out_error": first_unset("validation.every", "validation.keep_best", "init_from"),
        "train/sparsity": None if config.model.sparse_attention() else "model.sparsity",
        "quant": first_unset("log.quantization_every"),
    }
