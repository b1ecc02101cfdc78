"""`open_run`, and what it gives a launch to work with. Callbacks find that at `module.context`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from signal import Signals
from typing import Any

from videodit.cluster.world import World
from videodit.config.own_code import code_digests
from videodit.config.specs import Config
from videodit.core import signals
from videodit.core.device import Compute
from videodit.data.source import Source
from videodit.export.diffusers import config_of
from videodit.parallel.mesh import Mesh
from videodit.runs.folder import RunFolder
from videodit.runs.idle_launches import count_idle_launch
from videodit.runs.resume import StartPoint
from videodit.training.loggers import JsonlLogger
from videodit.training.preflight import MetaModels, arithmetic, check_adapter_files


@dataclass(frozen=True)
class RunContext:
    """The device, the ranks, the data, the folder and the starting point of one launch."""

    config: Config
    compute: Compute
    mesh: Mesh
    sources: list[Source]
    folder: RunFolder
    start: StartPoint
    models: dict[str, dict[str, Any]]
    """Each expert's diffusers config."""
    attention: str
    """The name of the attention backend."""
    code: dict[str, str]
    """The digests of the user's own classes."""
    logger: JsonlLogger = field(default_factory=JsonlLogger)
    callbacks: list[str] = field(default_factory=list)
    """The names of the callbacks that the user has added."""
    under_own_trainer: bool = False
    """Whether the Trainer is the user's, so that no later launch or phase goes on in the folder."""

    @property
    def data_fingerprint(self) -> list[str]:
        return [source.stats.fingerprint for source in self.sources]

    @property
    def world(self) -> World:
        return self.mesh.world

    def stop_if_asked(self) -> None:
        """Raise `Stopped` on all ranks if a signal has reached any. All ranks must call it."""
        if cause := signals.strongest(set().union(*self.world.all_gather(signals.received()))):
            raise signals.Stopped(cause)

    def check_progress(self, step: int, cause: Signals) -> None:
        """Fail a job whose start-up outlasts its time limit, which would requeue for ever."""
        if step == self.start.step:
            count_idle_launch(self.folder.store, cause, str(step), f"got past step {step}")


def open_run(
    config: Config,
    sources: list[Source],
    experts: MetaModels,
    compute: Compute,
    mesh: Mesh,
    folder: RunFolder,
    find_start: Callable[[], StartPoint],
    stack: ExitStack,
) -> RunContext:
    """Set up a launch, for `videodit.train` or a user's own Trainer. All ranks must call it.

    `config` has what the data decides, and `experts` are what `preflight` returned for it. torch's
    switches stay set until `stack` closes.
    """
    first_model, _ = next(iter(experts.values()))
    attention = stack.enter_context(arithmetic(config, compute, mesh.world, first_model))
    start = find_start()  # after the last check of the config, since it may make the folder
    if start.checkpoint is None and start.exported_step != config.trainer.max_steps:
        mesh.world.on_rank_zero(lambda: check_adapter_files(config, experts))
    batch = start.global_batch_size
    return RunContext(
        config=config.with_global_batch_size(batch) if batch else config,
        compute=compute,
        mesh=mesh,
        sources=sources,
        folder=folder,
        start=start,
        models={name: config_of(model) for name, (model, _) in experts.items()},
        attention=attention,
        code=code_digests(config),
    )
