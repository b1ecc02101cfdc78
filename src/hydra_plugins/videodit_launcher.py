"""The Hydra launcher that videodit gives to a sweeper plugin. See `videodit.sweeps.search`.

Hydra takes plugins only from this namespace package, and imports all of it in every program that
uses Hydra. So this file imports nothing of videodit's, and adds no `hydra/launcher` choice.
"""

from collections.abc import Sequence

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class BatchLauncher(Launcher):
    """Calls the task function once with a whole batch, for a value or an exception for each job."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._run_batch = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        returns = []
        for overrides, outcome in zip(job_overrides, self._run_batch(job_overrides), strict=True):
            status = JobStatus.FAILED if isinstance(outcome, Exception) else JobStatus.COMPLETED
            job = JobReturn(overrides=overrides, status=status)
            job.return_value = outcome
            returns.append(job)
        return returns
