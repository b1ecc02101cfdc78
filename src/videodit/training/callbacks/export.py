"""The export at the end of a run."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from videodit.config.specs import Config
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.core.pieces import Piece, as_stored, join, overlay
from videodit.methods.method import STUDENT
from videodit.runs.export import Expert, write_dense
from videodit.runs.folder import RunFolder
from videodit.runs.record import IN_EXPORT, Record
from videodit.runs.weights import base_weights, folded, is_factor, merged, recognised
from videodit.serving.exporting import Format, Options, check_destination, export
from videodit.serving.saved import Saved
from videodit.training.callbacks.base import RunCallback
from videodit.training.launch import Launch
from videodit.training.module import VideoModule


class DiffusersExport(RunCallback):
    """The student's fp32 weights, or their average, as a diffusers pipeline in `RUN/export`.

    Each of `formats` is then made from that, as `videodit export` would, in `RUN/export-FORMAT`.
    """

    def __init__(self, formats: Sequence[Format] = (), whole_pipeline: bool = True) -> None:
        if isinstance(formats, str) or not set(formats) <= {"nvfp4", "comfyui", "lora"}:
            raise UserError("callbacks.export.formats should be a list of nvfp4, comfyui or lora")
        self._formats, self._whole = formats, whole_pipeline

    def before_training(self, module: VideoModule) -> None:
        if "lora" in self._formats and not module.config.tuning.lora:
            raise UserError("callbacks.export.formats has lora, which needs adapter=lora")

    def after_training(self, module: VideoModule) -> None:
        launch, record = module.launch, module.record()
        weights, factors = {}, {}
        for expert in record.models:
            pieces = module.trainees[STUDENT].served_pieces(expert)
            factors[expert] = dict(
                _gathered([p for p in pieces if is_factor(p.region.name)], launch)
            )
            weights[expert] = _gathered([p for p in pieces if not is_factor(p.region.name)], launch)

        def gathered(expert: str) -> Expert:
            base = partial(base_weights, module.config, launch.start.weights, expert)
            if expert not in weights:
                return Expert(join(base()))
            tensors = weights[expert]
            if module.config.tuning.lora:  # its base is held in less than fp32
                same = recognised(base(), dict(record.base_digests), expert)
                tensors = join(overlay(same, as_stored(tensors)))
            own, state = factors[expert], module.student.prepared[expert].state_dict()
            return Expert(merged(tensors, own, record, expert), folded(own, record), state)

        def only_gather() -> None:
            for tensors in weights.values():
                deque(tensors, maxlen=0)

        def write() -> None:
            try:
                launch.folder.check_lock()
                with launch.folder.export.replacing(IN_EXPORT) as folder:
                    write_dense(folder, module.config, record, gathered, self._whole)
            except EXPECTED:
                only_gather()  # or the other ranks would wait to send the rest
                raise

        launch.world.on_all(write if launch.world.is_first else only_gather)
        launch.world.on_first(lambda: self.convert(launch.folder, module.config, again=True))

    def convert(self, folder: RunFolder, config: Config, again: bool = False) -> None:
        """Unless `again`, only to the formats that lack the export's step."""
        source = folder.export.location
        for form in self._formats:
            out = folder.store / f"export-{form}"
            try:
                saved, made = Saved.open(source), Record.load(out, IN_EXPORT)
                if again or not (made and saved.record and made.step == saved.record.step):
                    check_destination(saved, out, form, force=True)
                    export(saved, out, form, Options(accelerator=config.trainer.accelerator))
            except EXPECTED as error:
                raise RunError(
                    f"{out} was not written: {error}\nThe run is finished and saved, and the same "
                    "command tries again."
                ) from None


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
