"""Running the module under a user's own `lightning.Trainer`, on one device.

That Trainer has the loggers, the checkpoints and the signals. The config has the model, the data
and the optimization, so the losses are those of `videodit.train`.
"""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import SingleDeviceStrategy

from videodit.config.own_code import code_digests
from videodit.config.specs import Config
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.export.diffusers import config_of
from videodit.parallel.mesh import Mesh
from videodit.parallel.strategy import DistributedStrategy
from videodit.runs.folder import RunFolder
from videodit.runs.resume import first_start
from videodit.tracking import hyperparameters, keep_private
from videodit.training.auto_checkpointing import choose_level
from videodit.training.callbacks.logging import Diagnostics, IdleExperts, Profiler
from videodit.training.context import RunContext
from videodit.training.datamodule import VideoDataModule
from videodit.training.loggers import JsonlLogger
from videodit.training.preflight import arithmetic, check_adapter_files, preflight
from videodit.training.trainer import without_irrelevant_warnings


def adopt(trainer: Trainer, config: Config) -> list[Callback]:
    """Check a user's Trainer, fill in what it leaves open, and return the callbacks to add."""
    if isinstance(data := vars(trainer).get("datamodule"), VideoDataModule):
        config = config.with_epochs_of(sum(map(len, data.sources)), config.global_batch_size)
    _check(trainer, config)
    for logger in trainer.loggers:
        keep_private(logger)
    if trainer.max_steps == -1:
        trainer.fit_loop.epoch_loop.max_steps = config.trainer.max_steps
    interval = trainer.val_check_interval
    is_default = isinstance(interval, float) and interval == trainer.check_val_every_n_epoch == 1
    if is_default and config.validation.every:
        trainer.val_check_interval, trainer.check_val_every_n_epoch = config.validation.every, None
    elif is_default and trainer.state.fn == "fit":
        trainer.limit_val_batches = 0
    return [_SetUp(), Profiler(), Diagnostics(), IdleExperts()]


def _check(trainer: Trainer, config: Config) -> None:
    is_alone = isinstance(trainer.strategy, SingleDeviceStrategy)
    if not is_alone or isinstance(config.strategy, DistributedStrategy):
        raise UserError(
            "your own Trainer runs VideoModule on one device, with Trainer(devices=1) and "
            "strategy=single: for several, use videodit.train(config, callbacks=..., logger=...) "
            "with strategy=fsdp or strategy=ddp"
        )
    if trainer.strategy.root_device.type not in ("cpu", "cuda"):
        raise UserError('videodit runs on CUDA or on the CPU: use Trainer(accelerator="cpu")')
    if trainer.precision != "32-true":
        raise UserError(
            f"Trainer(precision={trainer.precision!r}) would round timesteps and losses: remove "
            "it, and choose the config's precision, such as precision=bf16"
        )
    if trainer.max_steps > config.trainer.max_steps:
        raise UserError(
            f"Trainer(max_steps={trainer.max_steps}) goes past the config's schedule: set "
            f"trainer.max_steps={trainer.max_steps} in the config"
        )
    replaced = {
        "gradient_clip_val": (trainer.gradient_clip_val, "optim.max_grad_norm"),
        "accumulate_grad_batches": (trainer.accumulate_grad_batches > 1, "data.global_batch_size"),
        "overfit_batches": (vars(trainer)["overfit_batches"], "data.repeat_batch"),
    }
    for argument, (is_set, key) in replaced.items():
        if is_set:
            raise UserError(f"Trainer({argument}=...) is the config's to decide: use {key}")
    for callback in vars(trainer)["callbacks"]:
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            raise UserError(
                f"{type(callback).__name__} copies the module before it has built its model, and "
                "exports would lack the average: remove it, and set ema.decay in the config"
            )
    if config.trainer.offload_weights != "none":
        raise UserError(
            "your own Trainer moves all weights to its device: remove trainer.offload_weights, or "
            "use videodit.train"
        )
    if not isinstance(trainer.datamodule, VideoDataModule):  # type: ignore[attr-defined]
        raise UserError("VideoModule needs its data: use fit(module, VideoDataModule(config))")


def _folder(trainer: Trainer) -> Path:
    """Return the experiment's own folder, the one that ModelCheckpoint would use."""
    if (logger := trainer.logger) is None:
        return Path(trainer.default_root_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return Path(logger.save_dir or trainer.default_root_dir, str(logger.name), version)


class _SetUp(Callback):
    """Gives the module a RunContext for the Trainer's device, and holds torch's flags."""

    def __init__(self) -> None:
        self._flags = ExitStack()

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        data, device = trainer.datamodule, trainer.strategy.root_device
        if module.config.with_data(data.sources) != data.config:
            raise UserError("VideoModule and VideoDataModule have different configs: give both one")
        config, mesh = data.config, Mesh()
        compute = Compute.resolve(device.type, config.precision.compute_dtype, device.index or 0)
        experts = preflight(config, compute)
        first_model, _ = next(iter(experts.values()))
        self._flags.enter_context(arithmetic(config, compute, mesh.world, first_model))
        self._flags.enter_context(without_irrelevant_warnings())
        data.encode_on(compute)
        data.encode_ahead()

        folder = RunFolder(_folder(trainer))
        jsonl = JsonlLogger(trainer.loggers)
        if module.denoisers:  # a second call, such as `validate` after `fit`
            module.context = replace(module.context, folder=folder, logger=jsonl)
            return
        check_adapter_files(config, experts)
        models = {name: config_of(model) for name, (model, _) in experts.items()}
        start, samples = first_start(config), sum(map(len, data.sources))
        facts = (samples, data.fingerprint, models, code_digests(config))
        context = RunContext(config, compute, mesh, folder, jsonl, start, *facts)
        level = choose_level(config, data.sources, compute, folder.store, mesh.world)
        module.attach(replace(context, checkpointing_level=level, under_own_trainer=True))

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        # The run is one epoch, and Lightning counts it as over if the checkpoint was the last.
        if trainer.max_epochs == 1 and isinstance(trainer.limit_train_batches, float):
            trainer.fit_loop.max_epochs = checkpoint["epoch"] + 2

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.optimizers != [
            each.step_engine.optimizer for each in module.role_states.values()
        ]:
            raise UserError("configure_optimizers is the config's to decide: use optim._target_")
        module.last_step = trainer.max_steps
        if trainer.global_step != module.step and not trainer.ckpt_path:
            # A new Trainer goes on with a module that has trained.
            steps = trainer.fit_loop.epoch_loop
            steps._batches_that_stepped = module.step
            steps.batch_progress.increment_by(module.step)
            module.sync_global_step()
        for logger in trainer.loggers:
            logger.log_hyperparams(hyperparameters(module.config.model_dump(mode="json")))

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        module.set_next_lr()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *args: Any) -> None:
        module.set_next_lr()
        is_out_of_epochs = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if module.step == module.last_step or is_out_of_epochs:
            trainer.should_stop = True  # which has Lightning log and validate this step too

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._flags.close()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._flags.close()
