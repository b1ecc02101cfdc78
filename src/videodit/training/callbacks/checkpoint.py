"""Saving checkpoints, at once or in the background."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from videodit.config.sections import DEFAULT_BEST
from videodit.core.batch import Batch
from videodit.core.console import warn
from videodit.core.pieces import Piece
from videodit.runs.checkpoints import Parts
from videodit.runs.record import IN_CHECKPOINT, Record
from videodit.training.callbacks.base import RunCallback
from videodit.training.module import VideoModule


class Checkpointing(RunCallback):
    """Runs after the callbacks that log: a resume never logs a checkpoint's own step again."""

    def __init__(self, module: VideoModule) -> None:
        self._launch, self._settings = module.launch, module.config.checkpoint
        self._saved_step = module.step
        self._pending: Future[None] | None = None
        self._world, self._thread = module.launch.world, ThreadPoolExecutor(1, "checkpoint")
        if self._settings.asynchronous:
            self._world = self._world.for_another_thread()
        self._warned = False

    def before_training(self, module: VideoModule) -> None:
        self._launch.world.on_first(self._record_late_score)

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        # The ranks' threads end at different moments, and a failure must be raised at one step.
        if self._pending and all(self._launch.world.share(self._pending.done())):
            self.wait()
        if module.due(self._settings.every):
            self.save(module)

    def after_training(self, module: VideoModule) -> None:
        self.wait()

    def save(self, module: VideoModule) -> None:
        if module.step == self._saved_step:
            return
        self.wait()
        self._launch.world.on_first(self._secure_logs)
        record, parts, self._saved_step = module.record(), module.checkpoint_parts(), module.step
        if self._settings.asynchronous:
            copies = {
                part: [Piece(region, values.to("cpu", copy=True)) for region, values in pieces]
                for part, pieces in parts.items()
            }
            self._pending = self._thread.submit(self._write, record, copies)
        else:
            self._write(record, parts)

    def wait(self) -> None:
        """For the save in the background, whose error is raised here."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """After an error elsewhere, a save under way may still finish before the lock is let go."""
        self._thread.shutdown()

    def _record_late_score(self) -> None:
        """A checkpoint saved on a signal may only now have been validated."""
        launch, best = self._launch, self._settings.best
        if (saved := launch.start.checkpoint) and launch.folder.checkpoints.holds(saved):
            scores = launch.journal.numbers_at(saved.record.step)
            if best in scores and best not in saved.record.scores:
                saved.folder.write(IN_CHECKPOINT, replace(saved.record, scores=scores).dumps())

    def _secure_logs(self) -> None:
        self._launch.journal.flush_to_disk()
        self._launch.folder.sync()
        best = self._settings.best
        if (
            best
            and best not in self._launch.journal.latest
            and best != DEFAULT_BEST
            and not self._warned
        ):
            warn(f"checkpoint.best={best} has not been logged, so no checkpoint counts as the best")
            self._warned = True

    def _write(self, record: Record, parts: Parts) -> None:
        folder = self._launch.folder
        folder.checkpoints.save(record, parts, self._world, folder.check_lock)
        self._world.on_first(lambda: folder.checkpoints.prune(record.step, self._settings))
