"""`VideoModule`, and running it under a user's own `lightning.Trainer`, on one device.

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

from videodit.config.identity import changed_keys, training_keys
from videodit.config.specs import Config
from videodit.core.console import warn
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.parallel.mesh import Mesh
from videodit.parallel.strategy import DistributedStrategy
from videodit.runs.folder import RunFolder
from videodit.runs.resume import StartPoint, first_start
from videodit.runs.settings import as_override, is_given, with_data
from videodit.tracking import hyperparameters, keep_private
from videodit.training.callbacks.logging import Diagnostics, IdleExperts, Profiler
from videodit.training.context import open_run
from videodit.training.datamodule import VideoDataModule
from videodit.training.loggers import JsonlLogger
from videodit.training.module import RunCallback, TrainingModule, step_metrics
from videodit.training.preflight import preflight
from videodit.training.trainer import without_irrelevant_warnings

_STATE = "videodit"
"""The key of the module's own state in a checkpoint that Lightning writes."""


class VideoModule(TrainingModule):
    """The LightningModule that trains the model of a config.

    `videodit.train` runs it under any strategy. On one device your own Trainer can too:
    `Trainer(...).fit(VideoModule(config), VideoDataModule(config))`.

    Attributes:
        config: The run's config.
        step: How many steps the run has taken, which is also `trainer.global_step`.
        denoisers: The model of each of the method's roles. `student` is the one that is served.
    """

    def configure_callbacks(self) -> list[Callback]:
        """Check a user's Trainer, fill in what it leaves open, and add the callbacks it needs."""
        if hasattr(self, "context") and not self.context.under_own_trainer:
            return []
        trainer = self.trainer
        if not isinstance(data := vars(trainer).get("datamodule"), VideoDataModule):
            raise UserError("VideoModule needs its data: use fit(module, VideoDataModule(config))")
        config = data.config
        if with_data(self.config, data.sources) != config:
            raise UserError("VideoModule and VideoDataModule have different configs: give both one")
        _check(trainer, config)
        for logger in trainer.loggers:
            keep_private(logger)
        if trainer.max_steps == -1:
            trainer.fit_loop.epoch_loop.max_steps = config.trainer.max_steps
        interval = trainer.val_check_interval
        is_default = (
            isinstance(interval, float) and interval == trainer.check_val_every_n_epoch == 1
        )
        if is_default and config.validation.every:
            trainer.val_check_interval, trainer.check_val_every_n_epoch = (
                config.validation.every,
                None,
            )
        elif is_default and trainer.state.fn == "fit":
            trainer.limit_val_batches = 0
        return [_SetUp(), Profiler(), Diagnostics(), IdleExperts()]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the counters, the EMA and the recipe's state to a checkpoint of Lightning's own."""
        checkpoint[_STATE] = {
            "training_keys": training_keys(self.config),
            "counters": (self.step, self.bad_steps, self.dense_steps),
            "held_out": self.held_out,
            "roles": {
                name: role_state.state_dict() for name, role_state in self.role_states.items()
            },
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _STATE not in checkpoint:  # `videodit.train` has loaded all of it already
            return
        before = checkpoint[_STATE]["training_keys"]
        if keys := changed_keys(before, self.config):
            if self.trainer.state.fn == "fit":
                _refuse_unasked_changes(before, keys, self.config)
            warn(f"the checkpoint was trained with other values of {', '.join(keys)}")
        self._resume(*checkpoint[_STATE]["counters"])
        self.held_out = checkpoint[_STATE].get("held_out", {})
        for name, role_state in self.role_states.items():
            role_state.load_state_dict(checkpoint[_STATE]["roles"][name])


def _refuse_unasked_changes(before: dict[str, Any], changed: list[str], config: Config) -> None:
    """Raise UserError if a default, and not the user, would change a setting of a resumed run."""
    now = training_keys(config)
    replaced = tuple(key.removesuffix("_target_") for key in changed if key.endswith("_target_"))
    unasked = [
        key
        for key in changed
        if key in now and not (key.startswith(replaced) or is_given(key, config.given))
    ]
    if unasked and config.choices:  # a config that was not composed cannot tell what was given
        was, new = (" ".join(as_override(k, keys[k]) for k in unasked) for keys in (before, now))
        raise UserError(
            f"the checkpoint was trained with other settings than this config's defaults: add "
            f"{was} to go on as it began, or {new} to change them"
        )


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
        config, is_built = data.config, bool(module.denoisers)  # as for `validate` after `fit`
        compute = Compute.resolve(device.type, config.precision.compute_dtype, device.index or 0)
        experts, folder = preflight(config, compute), RunFolder(_folder(trainer))

        def find_start() -> StartPoint:
            return module.context.start if is_built else first_start(config)

        opened = open_run(
            config, data.sources, experts, compute, Mesh(), folder, find_start, self._flags
        )
        context = replace(opened, logger=JsonlLogger(trainer.loggers), under_own_trainer=True)
        self._flags.enter_context(without_irrelevant_warnings())
        data.encode_on(compute)
        data.encode_ahead()
        if is_built:
            module.context = context
        else:
            module.attach(context)

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        # The run is one epoch, and Lightning counts it as over if the checkpoint was the last.
        if trainer.max_epochs == 1 and isinstance(trainer.limit_train_batches, float):
            trainer.fit_loop.max_epochs = checkpoint["epoch"] + 2

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        if trainer.optimizers != [
            each.step_engine.optimizer for each in module.role_states.values()
        ]:
            raise UserError("configure_optimizers is the config's to decide: use optim._target_")
        module.end_at(trainer.max_steps)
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

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        for callback in module.callbacks:
            if isinstance(callback, RunCallback):
                callback.after_step(module, step_metrics(outputs), batch)
        module.set_next_lr()
        is_out_of_epochs = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if module.step == module.last_step or is_out_of_epochs:
            trainer.should_stop = True  # which has Lightning log and validate this step too

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        self._flags.close()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._flags.close()
