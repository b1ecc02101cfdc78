"""Lightning's loops as `videodit.train` runs them: what follows a step, and when a run ends.

This file subclasses private parts of Lightning, which is why pyproject.toml caps its version.
Lightning's own loops count in epochs and from 0, and would save before they validate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector

from videodit.core import signals
from videodit.training.callbacks.logging import Metrics
from videodit.training.checkpointing import Checkpointing
from videodit.training.module import RunCallback, VideoModule
from videodit.training.validation import was_validated


def install_loops(
    trainer: Trainer, module: VideoModule, metrics: Metrics, checkpointing: Checkpointing
) -> None:
    """Replace a new Trainer's loops, and set their counters to the module's step."""
    trainer.fit_loop = _RunLoop(trainer, max_epochs=1)
    trainer.fit_loop.epoch_loop = steps = _StepLoop(trainer, module, metrics, checkpointing)
    steps._batches_that_stepped, module.trainer = module.step, trainer
    module.sync_global_step()
    # Its SIGTERM handler runs a collective, which deadlocks unless all ranks are at one point.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


class _RunLoop(_FitLoop):
    """The whole run, as one epoch."""

    epoch_loop: "_StepLoop"

    @property
    def skip(self) -> bool:
        return False  # with no step left to take, there may still be a validation and the export

    def on_run_start(self) -> None:
        module, trainer = self.epoch_loop.module, self.trainer
        logged = module.context.world.on_rank_zero(lambda: module.context.logger.latest)
        for key, value in logged.items():
            if key != "step" and isinstance(value, int | float):
                trainer.callback_metrics[key] = torch.tensor(value, dtype=torch.float64)
        super().on_run_start()
        self.epoch_loop.catch_up()


class _StepLoop(_TrainingEpochLoop):
    """The steps. `advance` is Lightning's own, and takes one."""

    def __init__(
        self, trainer: Trainer, module: VideoModule, metrics: Metrics, checkpointing: Checkpointing
    ) -> None:
        super().__init__(trainer, max_steps=module.config.trainer.max_steps)
        self.module, self._metrics, self._checkpointing = module, metrics, checkpointing
        self._logging = trainer._logger_connector = _Logging(trainer, module)
        context, self._validated_step = module.context, -1
        if not module.step or context.world.on_rank_zero(
            lambda: was_validated(context, module.step)
        ):
            self._validated_step = module.step  # step 0 is left to Lightning's sanity check

    def reset(self) -> None:
        super().reset()
        self.batch_progress.increment_by(self.module.step)  # so that `batch_idx` goes on too

    def catch_up(self) -> None:
        """Before the first step, do what a signal kept the last launch from doing at its last."""
        validated_late = self._validate_if_due()
        if self._agree_on_stopping() or validated_late:
            self._checkpointing.save_again(self.module)
        self.module.context.stop_if_asked()
        self._begin_step()

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        if self._agree_on_stopping():  # `on_train_epoch_start` has run since `catch_up`
            self._checkpointing.save_again(self.module)

    def on_advance_end(self, data_fetcher: Any) -> None:
        """Finish a step, after `on_train_batch_end`: validate, save, and stop if asked."""
        callbacks = [each for each in self.module.callbacks if isinstance(each, RunCallback)]
        stateful = [callback for callback in callbacks if _has_state(callback)]
        try:
            self._validate_if_due()
            self._agree_on_stopping()
        except signals.Stopped:  # the step is saved next, so their state must include it
            self._after_step(stateful)
            self._logging.write_what_is_left()
            raise
        # The first of the others saves the checkpoint.
        self._after_step([*stateful, *(each for each in callbacks if each not in stateful)])
        if self._agree_on_stopping():
            self._checkpointing.save_again(self.module)
        self._logging.update_train_step_metrics(with_earlier=True)
        try:
            self.module.context.stop_if_asked()
        except signals.Stopped:
            self._logging.write_what_is_left()
            raise
        self._begin_step()

    def _after_step(self, callbacks: Iterable[RunCallback]) -> None:
        for callback in callbacks:
            self.module._current_fx_name = "on_train_batch_end"  # for `self.log`
            callback.after_step(self.module, self._metrics.latest, self._metrics.batches)
            self._logging.update_train_step_metrics()

    def _begin_step(self) -> None:
        self._metrics.restart()
        self.module.set_next_lr()
        # Stock callbacks log at this count. Ours is the step under way, counted from 1.
        self._batches_that_stepped = min(self.module.step + 1, self.module.last_step)

    def _validate_if_due(self) -> bool:
        module, trainer = self.module, self.trainer
        if not module.due(module.config.validation.every) or self._validated_step == module.step:
            return False
        self._validated_step, logging = module.step, self._logging
        first_loop_iter, trainer.validating = logging._first_loop_iter, True
        try:
            self.val_loop.run()
        finally:
            logging._first_loop_iter, trainer.training = first_loop_iter, True
        return True

    def _agree_on_stopping(self) -> bool:
        """Make this step the run's last if any rank has set `should_stop`. True if that is new."""
        module, trainer = self.module, self.trainer
        wishes = module.context.world.all_gather(trainer.should_stop)
        trainer.should_stop = any(wishes) or module.context.start.stopped
        if not trainer.should_stop or module.step == module.last_step:
            return False
        module.last_step = self._batches_that_stepped = module.step
        if self._metrics.batches:
            self._metrics.log_if_due(module)
            self._logging.update_train_step_metrics()
        self._validate_if_due()
        return True

    def _broadcast_sigterm_tensor(self) -> None:
        """Do nothing: it would wait for the GPU, and `stop_if_asked` shares signals on the CPU."""


def _has_state(callback: RunCallback) -> bool:
    hooks = ("state_dict", "on_save_checkpoint")
    return any(getattr(type(callback), hook) is not getattr(Callback, hook) for hook in hooks)


class _Logging(_LoggerConnector):
    """Sends what `self.log` has collected to the journal, at the run's own step."""

    def __init__(self, trainer: Trainer, module: VideoModule) -> None:
        super().__init__(trainer)
        self._module = module
        self._unwritten: dict[str, tuple[int, Any]] = {}

    @property
    def should_update_logs(self) -> bool:
        step = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        return not self.trainer.training or self._module.logs_at(step)

    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        super().on_batch_start(batch, dataloader_idx)
        if (results := self.trainer._results) is not None:
            results.batch_size = 1  # every step weighs the same in a mean over the run

    def update_train_step_metrics(self, with_earlier: bool = False) -> None:
        """Collect the step's values, and write them if the step is one that is logged.

        `with_earlier` also writes each value from an unlogged step that nothing has replaced.
        """
        metrics, step = self.metrics, self._module.step
        self._callback_metrics.update(metrics["callback"])
        self._progress_bar_metrics.update(metrics["pbar"])
        self._unwritten |= {key: (step, value) for key, value in metrics["log"].items()}
        # Lightning would write a value again at every later step, though nothing has logged it.
        for result in self.trainer.fit_loop._results.values():
            result._forward_cache = None
        if self.should_update_logs:
            due = [key for key, (at, _) in self._unwritten.items() if at == step or with_earlier]
            self.log_metrics({key: self._unwritten.pop(key)[1] for key in due})

    def write_what_is_left(self) -> None:
        """Write the values that wait for a logged step, which this launch will not reach."""
        if self._module.config.log.every:
            self.log_metrics({key: value for key, (_, value) in self._unwritten.items()})

    def log_eval_end_metrics(self, metrics: Any) -> None:
        # Unlike Lightning's, this keeps the sanity check's scores, which are those of step 0.
        self.log_metrics(self.metrics["log"])

    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        if metrics:
            self._logged_metrics.update(metrics)
            metrics = dict(metrics)
            self._module.context.logger.log(int(metrics.pop("step", self._module.step)), metrics)
