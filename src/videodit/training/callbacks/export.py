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

from videodit.cluster.world import World
from videodit.config.identity import changed_keys
from videodit.config.serving import classes_of
from videodit.config.specs import Config
from videodit.core.chunks import Chunk, Lazy, join, read_each
from videodit.core.console import console, warn
from videodit.core.device import Compute
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.export.dense import DTYPES, ExpertTensors, default_dtype, write_dense
from videodit.export.engines import ENGINE_FORMATS, check_served
from videodit.export.formats import ExportOptions, Format
from videodit.export.packed import as_served, own_format
from videodit.files.store import Store
from videodit.inference.model import ServedModel
from videodit.methods.method import STUDENT
from videodit.ptq.export import calibrates, export_model
from videodit.quant.conversions import for_export
from videodit.quant.learned import split_learned
from videodit.runs.folder import RunFolder
from videodit.runs.record import FORMATS_OF_A_RUN, IN_EXPORT, Record, whole_export
from videodit.runs.saved import SavedModel
from videodit.runs.weights import (
    BaseWeights,
    lora_factors,
    served_branch,
    served_weights,
    trained_branch,
)
from videodit.training.context import RunContext
from videodit.training.module import RunCallback, TrainingModule


class DiffusersExport(RunCallback):
    """Writes the student's weights, or their EMA, as a diffusers pipeline in `RUN/export`.

    Each of `formats` is then made from that, as `videodit export` would, in `RUN/export-FORMAT`.
    None is the run's own packed format. Dense weights are calibrated for FP4, unless `nearest`.
    """

    def __init__(
        self,
        formats: Sequence[Format] | None = None,
        whole_pipeline: bool = True,
        dtype: Literal["bf16", "fp32"] | None = None,
        nearest: bool = False,
    ) -> None:
        if isinstance(formats, str) or not set(formats or ()) <= set(FORMATS_OF_A_RUN):
            raise UserError(
                f"callbacks.export.formats should be a list of {', '.join(FORMATS_OF_A_RUN)}: "
                "nvfp4 and modelopt calibrate a dense run"
            )
        if dtype not in (None, *DTYPES):
            raise UserError("callbacks.export.dtype should be bf16, fp32 or null")
        self._formats, self._whole_pipeline = formats, whole_pipeline
        self._dtype, self._nearest = dtype, nearest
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
        for form in sorted({*ENGINE_FORMATS} & {*(self._formats or ())}):
            config, start = module.config, module.context.start
            packed = config.model_copy(update={"precision": for_export(config.precision, form)[0]})
            has_branch = any(map(start.branch_ranks, config.model.trained_experts()))
            check_served(as_served(packed, form, has_branch))
        if self._nearest and module.context.start.calibration:
            raise UserError("this run keeps calibrated scales: remove callbacks.export.nearest")

    def after_training(self, module: TrainingModule) -> None:
        context, record, self._is_due = module.context, module.record(), False
        student = module.role_states[STUDENT]
        sharded = _ShardedTensors({e: student.served_chunks(e) for e in record.models}, context)
        base = BaseWeights.of(module.config, context.start.weights)

        def read_expert(expert: str) -> ExpertTensors:
            trained, read_base = sharded.tensors(expert), partial(base.read, expert)
            state = module.student.prepared[expert].state_dict() if trained else {}
            factors = lora_factors(trained, record, module.config.model, read_base)
            start = context.start.weights if module.config.trainable.lora else None
            branch = start.branch(expert) if start else trained_branch(trained)
            return ExpertTensors(
                served_weights(trained, record, expert, read_base),
                factors,
                state | dict(read_each(split_learned(trained)[1])),
                served_branch(branch, factors, record, expert),
                student.folds.get(expert, {}),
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
        # `videodit.train` calibrates afterwards, when the devices are free.
        place = (context.folder, module.config, context.compute, context.world)
        self.convert(*place, replaces=True, may_calibrate=context.under_own_trainer)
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
        self,
        folder: RunFolder,
        config: Config,
        compute: Compute,
        world: World,
        replaces: bool = False,
        may_calibrate: bool = True,
    ) -> None:
        """Make each format from `RUN/export`, unless it is current. All ranks must call it."""
        calibrated: Store | None = None
        # One calibration serves all formats, and only the engines' ask more of it than the others.
        for form in sorted(self.formats(config), key=lambda form: form not in ENGINE_FORMATS):
            out = folder.store / f"export-{form}"
            options = ExportOptions(
                format=form,
                dtype=self._dtype,
                nearest=self._nearest,
                accelerator=config.trainer.accelerator,
                force=True,
            )
            try:
                is_current, is_slow = world.on_rank_zero(
                    partial(_state_of, out, folder.export, config, options, replaces)
                )
                if not is_current and (may_calibrate or not is_slow):
                    source = calibrated if is_slow and calibrated else folder.export
                    write = partial(_write, source, config, compute, out, options)
                    if is_slow and not calibrated:
                        write(world)
                    else:
                        world.on_rank_zero(partial(write, World()))
                calibrated = calibrated or (out if is_slow else None)
            except EXPECTED as error:
                raise RunError(
                    f"{out} was not finished: {error}\nThe run is finished and saved, and the same "
                    "command tries again."
                ) from None


def _state_of(
    out: Store, dense: Store, config: Config, options: ExportOptions, replaces: bool
) -> tuple[bool, bool]:
    """Return whether `out` can stay as it is, and whether making it takes a calibration."""
    saved, made = _open(dense, config), None if replaces else whole_export(out)
    is_current = made and saved.record and made.step == saved.record.step
    return bool(is_current), calibrates(saved, options)


def _write(
    source: Store,
    config: Config,
    compute: Compute,
    out: Store,
    options: ExportOptions,
    world: World,
) -> None:
    saved = world.rank_zero_first(partial(_open, source, config))
    export_model(ServedModel(saved, compute), out, options, world)


def _open(place: Store, config: Config) -> SavedModel:
    """Open one of the run's exports with the run's data, since a saved config follows no URL."""
    saved = SavedModel.open(place.location, classes=classes_of(config))
    data = config.data.model_copy(update={"batch_size": 1})
    return replace(saved, config=saved.config.model_copy(update={"data": data}))


def _check_replaceable(module: TrainingModule) -> None:
    """Raise UserError if the export would replace anything but an export of the same run."""
    out = module.context.folder.export
    before = Record.load(out, IN_EXPORT)
    if not out.is_empty() and (not before or changed_keys(before.training_keys, module.config)):
        raise UserError(
            f"{out} is not an export of this run: move it away, or give the Trainer another "
            "default_root_dir or logger"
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
