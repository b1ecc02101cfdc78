"""Static activation scales: the largest that any rank met in a window of steps."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from videodit.cluster.world import World
from videodit.execution.compilation import eagerly
from videodit.models.denoiser import Denoiser


@contextmanager
def calibrating(student: Denoiser, world: World, step: int, window: range) -> Iterator[None]:
    """Around one step. The scales are fixed after the window's last."""
    due = bool(window) and step >= window.start
    trained = [student.prepared[expert] for expert in student.trained]
    pending = [prepared for prepared in trained if due and not prepared.calibrated]
    with ExitStack() as stack:
        stack.enter_context(eagerly(bool(pending)))
        for prepared in pending:
            stack.enter_context(prepared.observing(lambda t: torch.stack(world.share(t)).amax(0)))
        yield
    for prepared in pending if step >= window.stop - 1 else ():
        prepared.freeze_scales()
