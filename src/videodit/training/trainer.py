"""The Lightning Trainer that each rank of `videodit.train` runs, and what follows each step.

The loops are Lightning's own. The whole run is one epoch, and each batch is one step.
"""

import json
import logging
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from videodit.cluster.world import World
from videodit.config.specs import Config
from videodit.config.targets import instantiate
from videodit.core import signals
from videodit.core.errors import UserError
from videodit.training.callbacks import DiffusersExport, Progress
from videodit.training.callbacks.logging import Diagnostics, IdleExperts, Metrics, Profiler, RunPage
from videodit.training.checkpointing import Checkpointing
from videodit.training.datamodule import VideoDataModule
from videodit.training.module import RunCallback, TrainingModule
from videodit.training.validation import was_validated


def fit(module: TrainingModule, data: VideoDataModule, callbacks: list[Callback]) -> None:
    """Train to the end of the run, with the built-in callbacks around the given ones."""
    context, config, device = module.context, module.config, module.context.compute.device
    metrics, checkpointing = Metrics(data.stream), Checkpointing(module, data.loss_is_held_out)
    step_end = _StepEnd(module, metrics, checkpointing)
    reporting = [metrics, Profiler(), Diagnostics(), IdleExperts(), RunPage(data)]
    # The user's loggers come first, so that `trainer.logger` is theirs. Only rank 0 has them.
    count = context.world.on_rank_zero(lambda: len(context.logger.loggers))
    loggers = context.logger.loggers or [DummyLogger() for _ in range(count)]
    # Lightning answers Ctrl-C by ignoring any further one and exiting with status 1.
    on_interrupt = signal.getsignal(signal.SIGINT)
    rank_zero_only.rank = context.world.rank  # type: ignore[attr-defined]
    with _quiet_lightning(), without_irrelevant_warnings():
        trainer = Trainer(
            accelerator=device.type,
            strategy=_OwnRank(device, context.world),
            devices=[device.index] if device.index else 1,
            precision="32-true",  # the denoiser opens its own autocast, in validation too
            # Lightning skips a fit that is done, hooks and all, and a launch with no step left may
            # still owe a validation and the export. `_StepEnd` takes both of these back.
            max_steps=max(config.trainer.max_steps, module.step + 1),
            min_epochs=1,
            max_epochs=1,
            callbacks=[step_end.opening(), *reporting, *callbacks, step_end],
            logger=[*loggers, context.logger],
            log_every_n_steps=config.log.every,
            val_check_interval=config.validation.every or None,
            check_val_every_n_epoch=None if config.validation.every else 1,
            limit_val_batches=1.0 if config.validation.every else 0,
            num_sanity_val_steps=0 if module.step else 1,
            use_distributed_sampler=False,  # the stream gives each rank its own slots
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=any(isinstance(each, stock.ProgressBar) for each in callbacks),
            enable_autolog_hparams=False,  # the loggers have had the config
            default_root_dir=context.folder.path,
            # Without this environment, inside a Slurm job it would expect srun's ranks.
            plugins=[checkpointing, LightningEnvironment()],
        )
        # No option turns off Lightning's handling of SIGTERM. Its handler runs a collective, which
        # deadlocks unless all ranks are at one point, and its broadcast before each step waits for
        # the GPU. `stop_if_asked` shares signals on the CPU instead.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        module.trainer = trainer
        module.sync_global_step()
        resumed = context.start.checkpoint
        try:
            trainer.fit(module, datamodule=data, ckpt_path=str(resumed.folder) if resumed else None)
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, on_interrupt)
            raise KeyboardInterrupt from None
        finally:
            checkpointing.close()


class _StepEnd(Callback):
    """Ends each step: `after_step`, the checkpoint, and a stop if a callback or a signal asks.

    It is the last callback. Where Lightning is about to validate, all that waits until it has.
    """

    def __init__(
        self, module: TrainingModule, metrics: Metrics, checkpointing: Checkpointing
    ) -> None:
        self._module, self._metrics, self._checkpointing = module, metrics, checkpointing
        self._after_validation: Callable[[], None] | None = None
        context, self._validated_step = module.context, -1
        if not module.step or context.world.on_rank_zero(
            lambda: was_validated(context, module.step)
        ):
            self._validated_step = module.step  # step 0 is left to Lightning's sanity check

    def opening(self) -> Callback:
        """Return the first callback, which does what must precede the others' hooks."""
        return stock.LambdaCallback(
            on_train_start=self._restore_limits,
            on_train_end=lambda *_: self._checkpointing.wait(),
            on_exception=self._save_after,
        )

    # Before the first step

    def _restore_limits(self, trainer: Trainer, module: TrainingModule) -> None:
        trainer.fit_loop.min_epochs = 0
        trainer.fit_loop.epoch_loop.max_steps = module.config.trainer.max_steps

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._catch_up()
        self._prepare_next_step()

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._checkpointing.check_callbacks()  # by now each has set its state up
        self._catch_up()

    def _catch_up(self) -> None:
        """Do what a signal kept the last launch from doing at its last step, and note any stop."""
        trainer = self._module.trainer
        is_unsaved = self._agree_on_stopping()
        if self._lacks_validation():  # Lightning validates only after a step of its own
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = is_unsaved = True
            self._agree_on_stopping()
        if is_unsaved:
            self._checkpointing.save_again()

    # After a step

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._metrics.collect(self._module)
        self._agree_on_stopping()
        self._once_validated(self._finish_step)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._metrics.collect(self._module)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._validated_step = module.step
        action, self._after_validation = self._after_validation, None
        if action:
            with _as_in_training(module):
                self._agree_on_stopping()
                action()

    def _finish_step(self) -> None:
        self._call_after_step(with_state=True)  # the checkpoint's state must include the step
        self._checkpointing.save_if_due()
        self._call_after_step(with_state=False)
        if self._agree_on_stopping():
            self._once_validated(self._finish_late_stop)
        else:
            self._close_step()

    def _finish_late_stop(self) -> None:
        self._checkpointing.save_again()
        self._close_step()

    def _close_step(self) -> None:
        self._metrics.collect(self._module, with_earlier=True)
        self._prepare_next_step()

    def _prepare_next_step(self) -> None:
        self._module.context.stop_if_asked()
        self._metrics.restart()
        self._module.set_next_lr()

    def _save_after(self, trainer: Trainer, module: TrainingModule, error: BaseException) -> None:
        try:
            if isinstance(error, signals.Stopped):
                if self._after_validation == self._finish_step:  # the signal cut that short
                    with _as_in_training(module):
                        self._call_after_step(with_state=True)
                self._metrics.write_what_is_left(module)
        finally:
            self._checkpointing.save_after(error)

    def _once_validated(self, action: Callable[[], None]) -> None:
        if self._lacks_validation():
            self._after_validation = action
            # A callback may have changed these, and then the step would never end or be saved.
            trainer, every = self._module.trainer, self._module.config.validation.every
            trainer.limit_val_batches, trainer.val_check_batch = 1.0, every
        else:
            action()

    def _lacks_validation(self) -> bool:
        module = self._module
        return module.due(module.config.validation.every) and self._validated_step != module.step

    def _call_after_step(self, with_state: bool) -> None:
        for callback in self._module.callbacks:
            if isinstance(callback, RunCallback) and _has_state(callback) == with_state:
                callback.after_step(self._module, self._metrics.latest, self._metrics.batches)
                self._metrics.collect(self._module)

    def _agree_on_stopping(self) -> bool:
        """Make this step the run's last if any rank has set `should_stop`. True if that is new."""
        module, trainer = self._module, self._module.trainer
        wishes = module.context.world.all_gather(trainer.should_stop)
        if module.step == module.last_step:
            # Lightning validates a step that it is asked to stop at, whatever the interval.
            trainer.should_stop = module.stopped_early or self._lacks_validation()
            return False
        trainer.should_stop = any(wishes)
        if not trainer.should_stop:
            return False
        module.end_at(module.step)
        if self._metrics.batches:
            self._metrics.log_if_due(module)
            self._metrics.collect(module)
        return True


def _has_state(callback: RunCallback) -> bool:
    hooks = ("state_dict", "on_save_checkpoint")
    return any(getattr(type(callback), hook) is not getattr(Callback, hook) for hook in hooks)


@contextmanager
def _as_in_training(module: TrainingModule) -> Iterator[None]:
    """Inside a validation, let `self.log` and autograd work as in `on_train_batch_end`."""
    trainer = module.trainer
    trainer.training, module._current_fx_name = True, "on_train_batch_end"
    trainer._logger_connector._first_loop_iter = False
    with torch.enable_grad():
        yield
    trainer.validating = True


class _OwnRank(SingleDeviceStrategy):
    """Tells callbacks the truth about ranks, and leaves tensors where our Strategy has put them."""

    def __init__(self, device: torch.device, world: World) -> None:
        super().__init__(device)
        self._world = world
        self.global_rank, self.local_rank, self.world_size = (
            world.rank,
            world.local_rank,
            world.size,
        )

    @property
    def is_global_zero(self) -> bool:
        return self._world.is_rank_zero

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1  # which `self.log(..., sync_dist=True)` asks

    def setup(self, trainer: Trainer) -> None:
        self.setup_optimizers(trainer)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False  # each role has loaded its share, as it has of the weights

    def load_model_state_dict(self, *args: Any, **kwargs: Any) -> None:
        pass

    def teardown(self) -> None:
        pass

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self._world.all_gather(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._world.all_gather(obj if self.global_rank == src else None)[src]

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self.world_size == 1:
            return tensor
        return torch.stack(self._world.all_gather(tensor.detach().cpu())).to(tensor.device)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        count = sum(self._world.all_gather(bool(decision)))
        return count == self.world_size if all else count > 0

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self.world_size > 1:
            raise UserError("trainer.save_checkpoint would hold one rank: use checkpoint.every")
        super().save_checkpoint(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.world_size == 1 or not isinstance(tensor, Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        method = {"avg": "mean", "max": "amax", "min": "amin"}.get(name, name)
        values = self.all_gather(tensor)
        if method == "mean" and not values.is_floating_point():  # such as `self.log`'s batch sizes
            values = values.double()
        return getattr(values, method)(dim=0)


# Advice that does not apply to this loop, or that the user cannot act on.
_IRRELEVANT_WARNINGS = [
    r".*does not have many workers",  # a small dataset is kept encoded, and needs none
    r"GPU available but not used",  # only when the user asked for the CPU
    r".*isinstance\(treespec, LeafSpec\)",  # Lightning's own use of a deprecated torch class
    r"The `srun` command is available",
    r"It is recommended to use `self.log\('val/",  # every rank has the same scores already
    r"The number of training batches .* is smaller than the logging interval",  # the last is logged
    r"Found \d+ module\(s\) in eval mode",  # the denoiser sets the mode for each pass
    r"Using ModelCheckpoint with manual optimization",  # saving after the step is what we want
    r"Be aware that when using `ckpt_path`",  # a run may go on without a callback
]


@contextmanager
def without_irrelevant_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        for message in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and banners, but not what a verbose callback has to say."""
    wanted = {"pytorch": "WARNING", "fabric": "WARNING", "pytorch.callbacks": "INFO"}
    loggers = [logging.getLogger(f"lightning.{name}") for name in wanted]
    levels = [logger.level for logger in loggers]
    for logger, name in zip(loggers, wanted.values(), strict=True):
        logger.setLevel(name)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


_REPLACED: dict[type[Callback], str] = {
    stock.Checkpoint: "use checkpoint.every, checkpoint.keep and checkpoint.best",
    stock.BatchSizeFinder: "use `videodit plan`, and data.batch_size",
    stock.LearningRateFinder: "sweep optim.lr with -m",
    stock.GradientAccumulationScheduler: "use data.global_batch_size",
    stock.StochasticWeightAveraging: "use ema.decay",
    stock.WeightAveraging: "use ema.decay",
    stock.BaseFinetuning: "use optim.freeze, or adapter=lora",
    stock.ModelPruning: "prune the export, since checkpoints do not hold its masks",
    stock.BasePredictionWriter: "use `videodit sample`",
}
"""Lightning's callbacks that need its own checkpoints, epochs or optimization, and what to use."""


def user_callbacks(config: Config, given: Sequence[Callback]) -> tuple[list[Callback], list[str]]:
    """Return the config's callbacks and the given ones, and names for any that may stop a run."""
    named = [
        (json.dumps(section, sort_keys=True), instantiate(f"callbacks.{key}", section, Callback))
        for key, section in config.callbacks.items()
        if section is not None
    ]
    named += [(callback.state_key, callback) for callback in given]
    callbacks = [callback for _, callback in named]
    for callback in callbacks:
        if fix := _what_to_use_instead(callback, config):
            raise UserError(f"the callback {type(callback).__name__} cannot work here: {fix}")
    if sum(isinstance(callback, stock.ProgressBar) for callback in callbacks) > 1:
        raise UserError("there are two of Lightning's progress bars: keep one")
    keys = [c.state_key for c in callbacks if type(c).state_dict is not Callback.state_dict]
    if shared := next((key for key in keys if keys.count(key) > 1), None):
        raise UserError(f"two callbacks would save their state as {shared}: give each a state_key")
    if any(isinstance(callback, stock.ProgressBar) for callback in callbacks):
        callbacks = [callback for callback in callbacks if type(callback) is not Progress]
    return callbacks, [
        name for name, each in named if type(each) not in (DiffusersExport, Progress)
    ]


def _what_to_use_instead(callback: Callback, config: Config) -> str | None:
    if isinstance(callback, stock.EarlyStopping):
        if callback._check_on_train_epoch_end:
            return "a run is one epoch, so remove check_on_train_epoch_end"
        if not config.validation.every:
            return "it decides after each validation, so set validation.every"
    if isinstance(callback, stock.Timer) and callback._interval == "epoch":
        return "a run is one epoch, so use interval=step"
    is_monitor = isinstance(callback, stock.LearningRateMonitor | stock.DeviceStatsMonitor)
    if is_monitor and not config.log.every:
        return "it logs with the other metrics, so set log.every"
    return next((fix for kind, fix in _REPLACED.items() if isinstance(callback, kind)), None)
