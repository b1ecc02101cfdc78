"""The export at the end of a run."""

from collections import defaultdict, deque
from collections.abc import Iterator

from torch import Tensor

from videodit.core.errors import EXPECTED
from videodit.core.pieces import Piece, join
from videodit.methods.method import STUDENT
from videodit.runs.export import write_export
from videodit.runs.weights import is_factor
from videodit.training.callbacks.base import RunCallback
from videodit.training.launch import Launch
from videodit.training.module import VideoModule


class DiffusersExport(RunCallback):
    """The student's fp32 weights, or their average, which load as an ordinary diffusers model."""

    def after_training(self, module: VideoModule) -> None:
        launch, record = module.launch, module.record()
        weights, factors = {}, {}
        for expert in record.models:
            pieces = module.trainees[STUDENT].served_pieces(expert)
            factors[expert] = dict(
                _gathered([p for p in pieces if is_factor(p.region.name)], launch)
            )
            weights[expert] = _gathered([p for p in pieces if not is_factor(p.region.name)], launch)

        def only_gather() -> None:
            for tensors in weights.values():
                deque(tensors, maxlen=0)

        def write() -> None:
            try:
                launch.folder.check_lock()
                write_export(
                    launch.folder.export,
                    record,
                    lambda expert: (weights[expert], factors[expert]),
                    lambda expert: module.student.prepared[expert].state_dict().items(),
                )
            except EXPECTED:
                only_gather()  # or the other ranks would wait to send the rest
                raise

        launch.world.on_all(write if launch.world.is_first else only_gather)


def _gathered(pieces: list[Piece], launch: Launch) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors on the first rank, one at a time. Every rank must run it to its end."""
    own: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        own[piece.region.name].append(piece)
    world = launch.world
    for name in sorted(set().union(*world.share(set(own)))):
        launch.stop_if_asked()
        # A view would be pickled with all of the buffer behind it.
        copies = [Piece(region, values.to("cpu", copy=True)) for region, values in own[name]]
        yield from join(piece.stored() for share in world.collect(copies) for piece in share)
