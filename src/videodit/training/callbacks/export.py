"""The export at the end of a run.

The trained tensors come from the ranks that hold them, one at a time. They go through
`runs.weights.served_weights`, as a checkpoint's do, and then to `export.dense.write_dense`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from torch import Tensor

from videodit.config.identity import changed_keys
from videodit.config.serving import classes_of
from videodit.config.specs import Config
from videodit.core.chunks import Chunk, Lazy, join, read_each
from videodit.core.console import console, warn
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.export.dense import DTYPES, ExpertTensors, default_dtype, write_dense
from videodit.export.formats import ExportOptions, Format, export
from videodit.export.packed import own_format
from videodit.files.store import Store
from videodit.inference.model import ServedModel
from videodit.methods.method import STUDENT
from videodit.ptq.quantize import is_unfinished, quantize
from videodit.ptq.settings import QuantizeOptions
from videodit.quant.learned import split_learned
from videodit.runs.folder import RunFolder
from videodit.runs.record import FORMATS_OF_A_RUN, IN_EXPORT, Record, whole_export
from videodit.runs.saved import SavedModel
from videodit.runs.weights import BaseWeights, lora_factors, served_weights
from videodit.training.context import RunContext
from videodit.training.module import RunCallback, TrainingModule


class DiffusersExport(RunCallback):
    """Writes the student's weights, or their EMA, as a diffusers pipeline in `RUN/export`.

    Each of `formats` is then made from that, as `videodit export` would, in `RUN/export-FORMAT`.
    The format `calibrated` is what `videodit quantize` makes. None is the run's own packed format.
    """

    def __init__(
        self,
        formats: Sequence[Format | Literal["calibrated"]] | None = None,
        whole_pipeline: bool = True,
        dtype: Literal["bf16", "fp32"] | None = None,
    ) -> None:
        if isinstance(formats, str) or not set(formats or ()) <= set(FORMATS_OF_A_RUN):
            raise UserError(
                f"callbacks.export.formats should be a list of {', '.join(FORMATS_OF_A_RUN)}"
            )
        if dtype not in (None, *DTYPES):
            raise UserError("callbacks.export.dtype should be bf16, fp32 or null")
        self._formats, self._whole_pipeline = formats, whole_pipeline
        self._dtype = dtype
        self._is_due = False

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if pl_module.context.under_own_trainer:  # `videodit.train` has checked its folder already
            _check_replaceable(pl_module)
            self._is_due = True

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            self.on_fit_start(trainer, pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Export after `validate`, or after a `fit` that had no step left to take."""
        if self._is_due:
            self.after_training(pl_module)

    def before_training(self, module: TrainingModule) -> None:
        if "lora" in (self._formats or ()) and not module.config.trainable.lora:
            raise UserError("callbacks.export.formats has lora, which needs adapter=lora")

    def after_training(self, module: TrainingModule) -> None:
        context, record, self._is_due = module.context, module.record(), False
        student = module.role_states[STUDENT]
        sharded = _ShardedTensors({e: student.served_chunks(e) for e in record.models}, context)
        base = BaseWeights.of(module.config, context.start.weights)

        def read_expert(expert: str) -> ExpertTensors:
            trained, read_base = sharded.tensors(expert), partial(base.read, expert)
            state = module.student.prepared[expert].state_dict() if trained else {}
            return ExpertTensors(
                served_weights(trained, record, expert, read_base),
                lora_factors(trained, record, module.config.model, read_base),
                state | dict(read_each(split_learned(trained)[1])),
            )

        def write() -> None:
            whole = self._whole_pipeline and module.config.model.is_downloaded("text")
            if self._whole_pipeline and not whole:
                warn(
                    "the export has only what trained, since the text encoder was never "
                    "downloaded: `videodit export RUN OUT` fetches it for a whole pipeline"
                )
            try:
                context.folder.check_lock()
                record.keep_in(context.folder.store)
                dtype = DTYPES[self._dtype] if self._dtype else default_dtype(module.config)
                with context.folder.export.replacing(IN_EXPORT) as folder:
                    write_dense(folder, module.config, record, read_expert, whole, dtype)
            except EXPECTED:
                sharded.finish()  # or the other ranks would wait for the next request
                raise
            sharded.finish()

        context.world.on_all(write if context.world.is_rank_zero else sharded.answer_requests)
        # `videodit.train` calibrates afterwards, when the device is free.
        formats = self.formats(module.config)
        now = [form for form in formats if form != "calibrated" or context.under_own_trainer]
        context.world.on_rank_zero(lambda: self.convert(context.folder, module.config, now))
        if context.under_own_trainer:
            console.print(f"Exported step {module.step} to {context.folder.export}")

    @property
    def converts(self) -> bool:
        return self._formats is None or bool(self._formats)

    def formats(self, config: Config) -> Sequence[Any]:
        """Return the formats that a run ends with, beside `diffusers`."""
        if self._formats is not None:
            return self._formats
        return [form] if (form := own_format(config)) else []

    def convert(
        self, folder: RunFolder, config: Config, again: Sequence[Any] | None = None
    ) -> None:
        """Make the formats `again` from `RUN/export`, or else each one that is not current."""
        source = folder.export.location
        for form in self.formats(config) if again is None else again:
            out = folder.store / f"export-{form}"
            try:
                saved = SavedModel.open(source, classes=classes_of(config))
                made = None if again else whole_export(out)
                # A saved config follows no URL, and this one is the user's own.
                data = config.data.model_copy(update={"batch_size": 1})
                saved = replace(saved, config=saved.config.model_copy(update={"data": data}))
                is_current = made and saved.record and made.step == saved.record.step
                if again or not is_current or is_unfinished(out):
                    _convert(saved, out, form, config.trainer.accelerator, self._dtype)
            except EXPECTED as error:
                raise RunError(
                    f"{out} was not finished: {error}\nThe run is finished and saved, and the same "
                    "command tries again."
                ) from None


def _check_replaceable(module: TrainingModule) -> None:
    """Raise UserError if the export would replace anything but an export of the same run."""
    out = module.context.folder.export
    before = Record.load(out, IN_EXPORT)
    if not out.is_empty() and (not before or changed_keys(before.training_keys, module.config)):
        raise UserError(
            f"{out} is not an export of this run: move it away, or give the Trainer another "
            "default_root_dir or logger"
        )


def _convert(
    saved: SavedModel,
    out: Store,
    form: Format | Literal["calibrated"],
    accelerator: Accelerator,
    dtype: Literal["bf16", "fp32"] | None,
) -> None:
    if form == "calibrated":
        model = ServedModel(
            saved, Compute.resolve(accelerator, saved.config.precision.compute_dtype)
        )
        quantize(model, out, QuantizeOptions(dtype=dtype or "bf16", force=True))
    else:
        export(
            saved, out, ExportOptions(format=form, dtype=dtype, accelerator=accelerator, force=True)
        )


class _ShardedTensors:
    """Tensors that are spread over the ranks, which rank zero reads whole and in any order.

    Every rank constructs it. The others then stay in `answer_requests` until rank zero calls
    `finish`, or until a signal stops them all.
    """

    def __init__(self, chunks: Mapping[str, Sequence[Chunk]], context: RunContext) -> None:
        self._context, self._world = context, context.world
        self._local: dict[tuple[str, str], list[Chunk]] = defaultdict(list)
        for expert, own in chunks.items():
            for chunk in own:
                self._local[expert, chunk.region.name].append(chunk)
        self._keys = sorted(set().union(*self._world.all_gather(set(self._local))))

    def tensors(self, expert: str) -> Lazy[Tensor]:
        return {name: partial(self._request, (e, name)) for e, name in self._keys if e == expert}

    def finish(self) -> None:
        self._world.all_gather(None)

    def answer_requests(self) -> None:
        while (key := self._world.all_gather(None)[0]) is not None:
            self._gather(key)

    def _request(self, key: tuple[str, str]) -> Tensor:
        self._world.all_gather(key)
        ((_, tensor),) = join(chunk.stored() for chunk in self._gather(key))
        return tensor

    def _gather(self, key: tuple[str, str]) -> list[Chunk]:
        self._context.stop_if_asked()
        # A view would be pickled with all of the buffer behind it.
        copies = [Chunk(region, values.to("cpu", copy=True)) for region, values in self._local[key]]
        return [chunk for share in self._world.gather(copies) for chunk in share]
