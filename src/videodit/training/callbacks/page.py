"""Keeping `RUN/index.html` current."""

import time
from typing import Any

from videodit.core.batch import Batch
from videodit.core.console import warn
from videodit.core.errors import EXPECTED
from videodit.core.inventory import has_mark
from videodit.core.storage import write_bytes
from videodit.core.waiting import UPLOAD_SECONDS, waiting_for
from videodit.evaluation import run_page
from videodit.runs.folder import PAGE
from videodit.training.callbacks.base import RunCallback
from videodit.training.datamodule import VideoDataModule
from videodit.training.module import VideoModule

_LEAST_SECONDS = 15.0
_TIME_SHARE = 0.005
"""The most of a run's time that goes to the curves, which grow with every step."""


class RunPage(RunCallback):
    """Writes the page after each validation and save, and now and then for the curves."""

    def __init__(self, data: VideoDataModule) -> None:
        self._data, self._contents = data, run_page.Contents(run_page.export_format(data.config))
        self._next_time, self._has_warned = 0.0, False

    def before_training(self, module: VideoModule) -> None:
        self._refresh(module)

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        config, world = module.config, module.launch.world
        if module.due(config.validation.every) or module.due(config.checkpoint.every):
            self._refresh(module)
        elif world.is_rank_zero and time.monotonic() > self._next_time:
            self._write(module, has_new_files=not module.launch.folder.is_remote)

    def after_training(self, module: VideoModule) -> None:
        self._refresh(module)

    def _refresh(self, module: VideoModule) -> None:
        """List the run's files anew, and write the page. Every rank must call this."""
        module.launch.world.on_rank_zero(lambda: self._write(module, has_new_files=True))

    def _write(self, module: VideoModule, has_new_files: bool) -> None:
        """Write the page. Nothing that goes wrong with it stops the run."""
        run, started = module.launch.folder, time.monotonic()
        file, captions = run.path / PAGE, self._data.captions
        config, is_held_out = module.config, self._data.loss_is_held_out
        try:
            if file.exists() and not has_mark(file, run_page.MARK, within=256):
                raise FileExistsError(f"{file} is not videodit's: move it away")
            if has_new_files:
                with waiting_for("the list of the run's files", UPLOAD_SECONDS):
                    self._contents.list_files(run, config.checkpoint.resolved(is_held_out))
            self._contents.read_metrics(run)
            progress = (module.step, module.last_step)
            page = run_page.render(run, config, self._contents, captions, progress)
            write_bytes(file, page.encode(errors="replace"))
        except EXPECTED as error:
            if not self._has_warned:
                warn(f"the run's page was not written: {error}")
            self._has_warned = True
        now = time.monotonic()
        self._next_time = now + max(_LEAST_SECONDS, (now - started) / _TIME_SHARE)
