"""What a run reports as it goes: metrics, progress, diagnostics, its page and a profile."""

import time
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from statistics import fmean
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from rich import progress
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

from videodit.core.batch import Batch
from videodit.core.console import SECONDS_BETWEEN_LINES, console, format_duration, warn
from videodit.core.device import peak_memory
from videodit.core.errors import EXPECTED
from videodit.core.imports import quiet_profiler
from videodit.core.waiting import UPLOAD_SECONDS, waiting_for
from videodit.data.stream import Stream
from videodit.export.packed import export_format
from videodit.files.atomic import atomic, write_bytes
from videodit.files.inventory import has_mark
from videodit.methods.method import STUDENT
from videodit.models.blocks.wrap import eagerly
from videodit.planning.flops import peak_tflops, role_flops
from videodit.quant.diagnostics import statistics, watching
from videodit.runs import page
from videodit.runs.checkpoints import step_name
from videodit.runs.folder import PAGE
from videodit.training.datamodule import VideoDataModule
from videodit.training.module import RunCallback, TrainingModule, step_metrics


class Metrics(Callback):
    """Writes each logged step's row, and what `self.log` was given, under the run's own step.

    It comes before the other callbacks, so that it times the step alone. Lightning by itself would
    count from 0, write a value again at every later step, and drop the sanity check's scores.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream, self._logged_step = stream, 0
        self._unwritten: dict[str, tuple[int, Any]] = {}
        """The values of `self.log` that wait for a logged step, each with its own step."""
        self.restart()

    def restart(self) -> None:
        """Forget the last step. The time from now to the next one's start is the wait for data."""
        self.latest: dict[str, Any] = {}
        self.batches: list[Batch] = []
        self._idle_since = time.perf_counter()

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        """Give a resumed run its last metrics and scores in `trainer.callback_metrics`."""
        logged = module.context.world.on_rank_zero(lambda: module.context.logger.latest)
        for key, value in logged.items():
            if key != "step" and isinstance(value, int | float):
                trainer.callback_metrics[key] = torch.tensor(value, dtype=torch.float64)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        _have_lightning_log(trainer, module.step + 1, module.logs_at(module.step + 1))

    def on_train_batch_start(self, trainer: Trainer, module: Any, *args: Any) -> None:  # type: ignore[override]
        _have_lightning_log(trainer, module.step + 1, module.logs_at(module.step + 1))
        self._started = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Clipping has waited for the device. What is queued since falls into the next step's time.
        self._seconds = time.perf_counter() - self._started
        self.latest, self.batches = step_metrics(outputs), batch
        self._passes = {n: (d.forwards, d.backwards) for n, d in pl_module.denoisers.items()}
        _have_lightning_log(trainer, pl_module.step, pl_module.logs_at(pl_module.step))
        self.log_if_due(pl_module)

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        _have_lightning_log(trainer, module.step, True)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:  # whose scores are those of step 0
            _write(module, trainer.logged_metrics)

    def collect(self, module: TrainingModule, with_earlier: bool = False) -> None:
        """Take what `self.log` has been given since, and write it if the step is a logged one.

        `with_earlier` also writes each value from an unlogged step that nothing has replaced.
        """
        trainer, step = module.trainer, module.step
        results = trainer._results
        assert results is not None
        found = results.metrics(on_step=True)
        trainer.callback_metrics.update(found["callback"])
        trainer.progress_bar_metrics.update(found["pbar"])
        trainer.logged_metrics.update(found["log"])
        for result in results.values():
            result._forward_cache = None  # so that Lightning finds nothing to write
        if not trainer.training:
            _write(module, found["log"])
            return
        # The step's own metrics are in its row.
        self._unwritten |= {k: (step, v) for k, v in found["log"].items() if k not in self.latest}
        if module.logs_at(step):
            due = [key for key, (at, _) in self._unwritten.items() if at == step or with_earlier]
            _write(module, {key: self._unwritten.pop(key)[1] for key in due})

    def write_what_is_left(self, module: TrainingModule) -> None:
        """Write the values that wait for a logged step, which this launch will not reach."""
        if module.config.log.every:
            _write(module, {key: value for key, (_, value) in self._unwritten.items()})

    def log_if_due(self, module: TrainingModule) -> None:
        if not module.logs_at(module.step) or self._logged_step == module.step:
            return
        self._logged_step, seconds, batches = module.step, self._seconds, self.batches
        log, context = module.config.log, module.context
        own = (
            [name for batch in batches for name in batch.names],
            self._started - self._idle_since,
            peak_memory(context.compute.device),
        )
        names, waits, peaks = zip(*context.world.all_gather(own), strict=True)
        config = module.config
        flops = sum(
            role_flops(config.role(name), batch, *passes) * (len(batch.slots) / len(batches))
            for name, passes in self._passes.items()
            for batch in batches
        )
        tflops = flops / context.mesh.sample.size / seconds / 1e12
        row = self.latest | {
            "perf/step_time": seconds,
            "perf/data_wait": max(waits),
            "perf/tflops": tflops,
            "perf/peak_memory": max(peaks) / 2**30,
        }
        if peak := log.peak_tflops or peak_tflops(context.compute.device_name):
            row["perf/mfu"] = tflops / peak
        row["data/epoch"] = self._stream.epochs(module.step)
        read = self._stream.samples_read(module.step)
        if len(read) > 1:
            for number, source in enumerate(self._stream.sources):
                row[f"data/share/{number}"] = read[number] / sum(read)
                row[f"data/epoch/{number}"] = read[number] / len(source)
        if log.sample_keys:
            row["data/keys"] = [
                name for each in names[:: context.mesh.sample.size] for name in each
            ]
        context.logger.log(module.step, row)


def _have_lightning_log(trainer: Any, step: int, is_logged: bool) -> None:
    """Tell Lightning and its stock monitors which step they log under, and whether they do."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step
    if trainer.log_every_n_steps:  # callbacks divide by it, so "not now" is an interval past `step`
        trainer.log_every_n_steps = 1 if is_logged else step + 2


def _write(module: TrainingModule, logged: Mapping[str, Any]) -> None:
    if metrics := dict(logged):
        module.context.logger.log(int(metrics.pop("step", module.step)), metrics)


class Progress(RunCallback):
    """Shows the step, the mean loss and the time left. A Lightning progress bar replaces it."""

    def __init__(self) -> None:
        self._losses: deque[float] = deque(maxlen=50)  # one step's loss depends mostly on its sigma
        self._bar: progress.Progress | None = None

    def before_training(self, module: TrainingModule) -> None:
        self._stream: Stream = module.trainer.datamodule.stream  # type: ignore[attr-defined]
        self._first_step = module.step
        self._started = self._printed = time.monotonic()
        if console.is_terminal and not console.quiet:
            steps = module.config.trainer.max_steps
            status = progress.TextColumn("{task.description}", markup=False)
            self._bar = progress.Progress(
                progress.BarColumn(None), status, console=console, refresh_per_second=2, expand=True
            )
            self._task = self._bar.add_task("", total=steps, completed=module.step)
            self._bar.start()
        self._show(module, as_line=True)

    def after_step(
        self, module: TrainingModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        if "train/loss" in metrics:
            self._losses.append(metrics["train/loss"])
        if module.step == module.dense_steps < module.last_step:
            console.print(f"Quantization is on from step {module.step + 1}.")
        overdue = time.monotonic() - self._printed > SECONDS_BETWEEN_LINES
        last = module.step == module.last_step
        self._show(module, as_line=overdue or last or module.due(module.config.validation.every))

    def after_training(self, module: TrainingModule) -> None:
        self._stop()

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._stop()

    def _show(self, module: TrainingModule, as_line: bool) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=module.step, description=self._status(module))
        elif as_line:
            console.print(self._status(module))
            self._printed = time.monotonic()

    def _status(self, module: TrainingModule) -> str:
        steps, latest = module.config.trainer.max_steps, module.context.logger.latest
        parts = [f"step {module.step}/{steps}"]
        if sum(map(len, module.context.sources)) > module.config.global_batch_size:
            parts.append(f"epoch {self._stream.epochs(module.step):.2f}")
        if self._losses:
            parts.append(f"loss {fmean(self._losses):.4f}")
        if "val/ms_ssim" in latest:
            parts.append(f"MS-SSIM {latest['val/ms_ssim']:.3f}")
        if "val/prompt_match" in latest:
            parts.append(f"prompt match {latest['val/prompt_match']:.2f}")
        if done := module.step - self._first_step:
            left = (time.monotonic() - self._started) / done * (steps - module.step)
            parts.append(f"{format_duration(left)} left")
        return "  ".join(parts)

    def _stop(self) -> None:
        if self._bar is not None:
            self._bar.stop()


_FEWEST_STEPS, _MOST_STEPS = 10, 100
"""An expert is reported as idle after the most, or at the end of a run that has the fewest."""


class IdleExperts(Callback):
    """Warns of an expert that should train, and that the method never calls."""

    def __init__(self) -> None:
        self._used: set[str] = set()
        self._steps = 0

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *args: Any) -> None:
        if "train/loss" in outputs:
            self._used |= module.student.used
            self._steps += 1
            if self._steps == _MOST_STEPS:
                self._check(module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if _FEWEST_STEPS <= self._steps < _MOST_STEPS:
            self._check(module)

    def _check(self, module: Any) -> None:
        for expert in sorted(module.student.trained.keys() - self._used):
            warn(
                f"the expert {module.config.model.expert_labels[expert]} has trained in none of "
                f"the last {self._steps} steps: a method of your own should take its expert from "
                "self.expert_and_sigma(denoiser, batch)"
            )


class Diagnostics(Callback):
    """Logs each layer's rounding error from one more forward pass, which changes no step."""

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batches: Any, batch_idx: int
    ) -> None:
        config = module.config
        if not module.due(config.log.quantization_every) or module.bad_steps:
            return
        with (
            torch.no_grad(),
            module.student.quantizing(True),
            watching(module.student) as sums,
            eagerly(),
        ):
            config.method.loss(STUDENT, module.denoisers, config.task, batches[0])
        total = sum(module.context.world.all_gather(torch.stack(list(sums.values())).cpu()))
        found = statistics(dict(zip(sums, torch.as_tensor(total), strict=True)))
        module.context.logger.log(module.step, {f"quant/{key}": v for key, v in found.items()})


_LEAST_SECONDS = 15.0
_TIME_SHARE = 0.005
"""The most of a run's time that goes to the curves, which grow with every step."""


class RunPage(RunCallback):
    """Writes the page after each validation and save, and now and then for the curves."""

    def __init__(self, data: VideoDataModule) -> None:
        self._data, self._contents = data, page.Contents(export_format(data.config))
        self._next_time, self._has_warned = 0.0, False

    def before_training(self, module: TrainingModule) -> None:
        self._refresh(module)

    def after_step(
        self, module: TrainingModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        config, world = module.config, module.context.world
        if module.due(config.validation.every) or module.due(config.checkpoint.every):
            self._refresh(module)
        elif world.is_rank_zero and time.monotonic() > self._next_time:
            self._write(module, has_new_files=not module.context.folder.is_remote)

    def after_training(self, module: TrainingModule) -> None:
        self._refresh(module)

    def _refresh(self, module: TrainingModule) -> None:
        """List the run's files anew, and write the page. Every rank must call this."""
        module.context.world.on_rank_zero(lambda: self._write(module, has_new_files=True))

    def _write(self, module: TrainingModule, has_new_files: bool) -> None:
        """Write the page. Nothing that goes wrong with it stops the run."""
        run, started = module.context.folder, time.monotonic()
        file, captions = run.path / PAGE, self._data.captions
        config, is_held_out = module.config, self._data.loss_is_held_out
        try:
            if file.exists() and not has_mark(file, page.MARK, within=256):
                raise FileExistsError(f"{file} is not videodit's: move it away")
            if has_new_files:
                with waiting_for("the list of the run's files", UPLOAD_SECONDS):
                    self._contents.list_files(run, config.checkpoint.resolved(is_held_out))
            self._contents.read_metrics(run)
            progress = (module.step, module.last_step)
            html = page.render(run, config, self._contents, captions, progress)
            write_bytes(file, html.encode(errors="replace"))
        except EXPECTED as error:
            if not self._has_warned:
                warn(f"the run's page was not written: {error}")
            self._has_warned = True
        now = time.monotonic()
        self._next_time = now + max(_LEAST_SECONDS, (now - started) / _TIME_SHARE)


class Profiler(RunCallback):
    """Records steps on rank 0. They count from a launch's first, since each warms up again."""

    def __init__(self) -> None:
        self._profile: profile | None = None
        self._scopes = ExitStack()

    def before_training(self, module: TrainingModule) -> None:
        self._first = module.step + module.config.profile.skip + 1
        self._start_if_due(module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        last = min(self._first + pl_module.config.profile.steps - 1, pl_module.last_step)
        if pl_module.step == last:
            self._write(pl_module)

    def after_step(
        self, module: TrainingModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        self._start_if_due(module)

    def after_training(self, module: TrainingModule) -> None:
        self._write(module)  # a callback may have stopped the run in the middle of the recording

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._scopes.close()

    def _write(self, module: TrainingModule) -> None:
        if self._profile is None:
            return
        folder, name = module.context.folder, f"profile/{step_name(self._first)}.json"
        module.context.compute.synchronize()
        self._scopes.close()
        with atomic(folder.path / name) as scratch:
            self._profile.export_chrome_trace(str(scratch))
        console.print(f"Steps {self._first} to {module.step} are in {folder.store / name}")
        self._profile = None

    def _start_if_due(self, module: TrainingModule) -> None:
        config, context = module.config, module.context
        is_due = module.step + 1 == self._first <= module.last_step
        if not (config.profile.steps and is_due and context.world.is_rank_zero):
            return
        quiet_profiler()
        gpu = [ProfilerActivity.CUDA] if context.compute.device.type == "cuda" else []
        self._profile = self._scopes.enter_context(profile(activities=[ProfilerActivity.CPU, *gpu]))
        for role, denoiser in module.denoisers.items():
            for expert in denoiser.prepared:
                model = denoiser.get_submodule(expert)
                blocks = set(denoiser.family.blocks(model))
                for name, part in model.named_modules():
                    # A hook inside a compiled block would have it compiled again.
                    parent = name.rpartition(".")[0]
                    is_inside = parent and model.get_submodule(parent) in blocks
                    if part in blocks or (is_inside and not config.block_wrapper.compile):
                        self._name(part, f"{role}/{name}")

    def _name(self, part: nn.Module, name: str) -> None:
        running: list[Any] = []

        def enter(*_: Any) -> None:
            running.append(record_function(name).__enter__())

        def leave(*_: Any) -> None:
            running.pop().__exit__(None, None, None)

        self._scopes.enter_context(part.register_forward_pre_hook(enter))
        self._scopes.enter_context(part.register_forward_hook(leave, always_call=True))
