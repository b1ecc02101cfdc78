"""Resuming through Lightning, and saving checkpoints at once or in the background."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import lightning
from lightning.pytorch.plugins.io import TorchCheckpointIO

from videodit.cluster.world import raised_on_all
from videodit.core import signals
from videodit.core.chunks import Chunk
from videodit.core.console import console, counted, warn
from videodit.core.errors import EXPECTED, Damaged, UserError, first_line
from videodit.core.waiting import UPLOAD_SECONDS, Abandoned, waiting_for
from videodit.export.adapters import keep_adapters
from videodit.runs import callback_state
from videodit.runs.checkpoints import Checkpoint, Parts, step_name
from videodit.runs.folder import METRICS
from videodit.runs.record import Record
from videodit.training.module import TrainingModule

_MEETING_SECONDS = 5.0
"""How long a rank that has failed waits for the others to fail too."""


class Checkpointing(TorchCheckpointIO):
    """Saves at `checkpoint.every`, a signal, an error or an early stop, and resumes the Trainer.

    Saving does not pass through Lightning, which would gather every rank's weights in one dict.
    """

    def __init__(self, module: TrainingModule, loss_is_held_out: bool) -> None:
        self._module, self._context = module, module.context
        self._settings = module.config.checkpoint.resolved(loss_is_held_out)
        self._saved_step = module.step
        self._pending: Future[None] | None = None
        self._world, self._thread = module.context.world, ThreadPoolExecutor(1, "checkpoint")
        if self._settings.asynchronous:
            self._world = self._world.for_another_thread()
        self._failing = module.context.world.for_another_thread()
        self._warned = False

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return what Lightning restores: rank 0's callback state, and the count of batches.

        The roles have each loaded their own share of the weights and of the optimizer's state.
        """
        checkpoint, world = self._context.start.checkpoint, self._context.world
        assert checkpoint
        world.on_rank_zero(self._keep_adapters)  # a kill may have come between the two
        saved = _header(self._module)
        if stored := world.on_rank_zero(checkpoint.callback_state):
            saved |= callback_state.loads(stored, self._context.compute.device)
        counts = dict.fromkeys(("ready", "started", "processed", "completed"), self._module.step)
        batches = {"total": counts, "current": counts, "is_last_batch": False}
        loops = {"fit_loop": {"epoch_loop.batch_progress": batches}}
        return saved | {"loops": loops, "lr_schedulers": []}

    def check_callbacks(self) -> None:
        """Refuse a callback whose state could not be saved."""
        for callback in self._module.callbacks:
            if reason := _why_unsaved(callback.state_dict()):
                raise UserError(f"{callback.state_key}.state_dict(): {reason}")

    def save_if_due(self) -> None:
        # The ranks' threads end at different moments, and a failure must be raised at one step.
        if self._pending and all(self._context.world.all_gather(self._pending.done())):
            self.wait()
        if self._module.due(self._settings.every) or self._module.stopped_early:
            self._save()

    def save_after(self, exception: BaseException) -> None:
        """Save the steps taken, after a signal or any error that has left them sound."""
        module = self._module
        if isinstance(exception, signals.Stopped | Abandoned):
            self._save()
            self.wait()
            console.print(f"{exception.cause.name}: saved and stopping at step {module.step}.")
            self._context.world.on_rank_zero(
                lambda: self._context.check_progress(module.step, exception.cause)
            )
        elif not isinstance(exception, KeyboardInterrupt):
            if self._can_save(exception):
                try:
                    self._save()
                    self.wait()
                    console.print(f"Saved step {module.step}, from which the same command resumes.")
                except Exception as error:  # the first error is the one to report
                    warn(f"step {module.step} could not be saved: {first_line(error)}")
            elif lost := module.step - self._saved_step:
                # On the error itself, since only rank 0 prints and any rank may have failed.
                exception.add_note(
                    f"The last {counted(lost, 'step')}, up to step {module.step}, could not be "
                    f"saved: the same command goes on from step {self._saved_step}."
                )

    def _can_save(self, error: BaseException) -> bool:
        """Return whether all ranks have failed, with sound state of one step that is not saved."""
        module = self._module
        if module.step == self._saved_step:
            return False
        if not (raised_on_all(error) or self._failing.all_arrive(_MEETING_SECONDS)):
            return False  # another rank has died, or waits for this one in a collective
        states = self._context.world.all_gather((module.step, module.is_sound))
        return set(states) == {(module.step, True)}

    def _save(self) -> None:
        module = self._module
        if module.step == self._saved_step:
            return
        self.wait()
        self._context.world.on_rank_zero(self._secure_logs)
        state = _callback_state(module)
        record, parts, self._saved_step = module.record(), module.checkpoint_parts(), module.step
        if self._settings.asynchronous:
            copies = {
                part: [Chunk(region, values.to("cpu", copy=True)) for region, values in chunks]
                for part, chunks in parts.items()
            }
            self._pending = self._thread.submit(self._write, record, copies, state)
        else:
            self._write(record, parts, state)
        self._context.world.on_rank_zero(self._upload_logs)

    def save_again(self) -> None:
        """Save, or add to this step's checkpoint what has happened since: a score, or a stop."""
        module = self._module
        if module.step != self._saved_step:
            self._save()
            return
        self.wait()
        context, state = self._context, _callback_state(module)

        def amend() -> None:
            with suppress(Damaged):  # or there is none
                saved = Checkpoint.open(context.folder.checkpoints.folder / step_name(module.step))
                self._secure_logs()
                context.folder.check_lock()
                now = module.record()
                record = replace(saved.record, scores=now.scores, origin=now.origin)
                saved.amend(replace(record, stopped_by=now.stopped_by), state)

        context.world.on_rank_zero(amend)

    def wait(self) -> None:
        """Wait for the save in the background, and raise its error here."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """Let a save that is under way finish before the lock is let go, even after an error."""
        self._thread.shutdown()

    def _secure_logs(self) -> None:
        """Store the metrics, whose rows up to a checkpoint are never logged again."""
        with suppress(*EXPECTED):  # the weights matter more
            self._context.logger.flush_to_disk()
            self._context.folder.sync(METRICS)
        best = self._context.config.checkpoint.best
        if best not in (None, "auto", *self._context.logger.latest) and not self._warned:
            warn(f"checkpoint.best={best} has not been logged, so no checkpoint counts as the best")
            self._warned = True

    def _upload_logs(self) -> None:
        try:
            with waiting_for("the upload of the run's videos and logs", UPLOAD_SECONDS):
                self._context.folder.sync()
        except EXPECTED as error:
            warn(f"the run's videos and logs were not all uploaded: {error}")

    def _write(self, record: Record, parts: Parts, state: bytes | None) -> None:
        folder = self._context.folder
        folder.checkpoints.save(record, parts, self._world, folder.check_lock, state)

        def prune() -> None:
            if self._keep_adapters(record.step):
                folder.checkpoints.prune(record.step, self._settings)

        self._world.on_rank_zero(prune)

    def _keep_adapters(self, step: int | None = None) -> bool:
        """Copy each checkpoint's LoRA to `RUN/adapters`, and return whether all are there."""
        config = self._context.config
        try:
            if config.trainable.lora:
                keep_adapters(self._context.folder, config.model, step)
        except EXPECTED as error:
            warn(f"an adapter was not written, and so no checkpoint is pruned for now: {error}")
            return False
        return True


def _header(module: TrainingModule) -> dict[str, Any]:
    """Return the keys of Lightning's checkpoint dict that callbacks read. It has no weights."""
    version = {"pytorch-lightning_version": lightning.__version__}
    return {"epoch": 0, "global_step": module.step, "callbacks": {}} | version


def _callback_state(module: TrainingModule) -> bytes | None:
    """Run the callbacks' saving hooks on every rank, and encode what they give on rank 0."""
    trainer, checkpoint, header = module.trainer, _header(module), _header(module)
    for callback in module.callbacks:
        if state := callback.state_dict():
            checkpoint["callbacks"][callback.state_key] = state
    for callback in module.callbacks:
        callback.on_save_checkpoint(trainer, module, checkpoint)
    has_state = checkpoint["callbacks"] or checkpoint.keys() != header.keys()
    if not (has_state and module.context.world.is_rank_zero):
        return None
    # The weights matter more than one callback's state, so this is no error.
    for holder in (checkpoint["callbacks"], checkpoint):
        for key in list(holder):
            if reason := _why_unsaved(holder[key]):
                warn(f"the checkpoint of step {module.step} leaves out {key}: {reason}")
                del holder[key]
    return callback_state.dumps(checkpoint)


def _why_unsaved(state: object) -> str | None:
    try:
        callback_state.dumps({"state": state})
    except TypeError as error:
        return f"{error}; use numbers, strings, tensors, arrays, and lists or dicts of them"
    return None
