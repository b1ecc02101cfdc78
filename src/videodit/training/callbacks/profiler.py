"""Recording a few steps with torch's profiler, as a trace for Perfetto or chrome://tracing."""

from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function

from videodit.core.batch import Batch
from videodit.core.console import console
from videodit.core.imports import quiet_profiler
from videodit.files.atomic import atomic
from videodit.runs.checkpoints import step_name
from videodit.training.callbacks.base import RunCallback
from videodit.training.module import VideoModule


class Profiler(RunCallback):
    """Records steps on rank 0. They count from a launch's first, since each warms up again."""

    def __init__(self) -> None:
        self._profile: profile | None = None
        self._scopes = ExitStack()

    def before_training(self, module: VideoModule) -> None:
        self._first = module.step + module.config.profile.skip + 1
        self._start_if_due(module)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        last = min(self._first + pl_module.config.profile.steps - 1, pl_module.last_step)
        if pl_module.step == last:
            self._write(pl_module)
        super().on_train_batch_end(trainer, pl_module, *args, **kwargs)

    def after_step(
        self, module: VideoModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        self._start_if_due(module)

    def after_training(self, module: VideoModule) -> None:
        self._write(module)  # a callback may have stopped the run in the middle of the recording

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        self._scopes.close()

    def _write(self, module: VideoModule) -> None:
        if self._profile is None:
            return
        folder, name = module.context.folder, f"profile/{step_name(self._first)}.json"
        module.context.compute.synchronize()
        self._scopes.close()
        with atomic(folder.path / name) as scratch:
            self._profile.export_chrome_trace(str(scratch))
        console.print(f"Steps {self._first} to {module.step} are in {folder.store / name}")
        self._profile = None

    def _start_if_due(self, module: VideoModule) -> None:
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
                    is_inside = name.rpartition(".")[0] and _parent(model, name) in blocks
                    if part in blocks or (is_inside and not config.trainer.compile):
                        self._name(part, f"{role}/{name}")

    def _name(self, part: nn.Module, name: str) -> None:
        running: list[Any] = []

        def enter(*_: Any) -> None:
            running.append(record_function(name).__enter__())

        def leave(*_: Any) -> None:
            running.pop().__exit__(None, None, None)

        self._scopes.enter_context(part.register_forward_pre_hook(enter))
        self._scopes.enter_context(part.register_forward_hook(leave, always_call=True))


def _parent(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])
