"""`videodit quantize` from start to report: the checks, the plan, calibration and the export.

All ranks sample, for calibration and for the report. Rank zero does the rest, and alone writes.
"""

import gc
import socket
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from videodit.cluster.world import World
from videodit.config.identity import teacher_sampler
from videodit.core import signals
from videodit.core.console import console, counted, print_rows, warn
from videodit.core.errors import UserError, first_line
from videodit.core.limits import MAX_CALIBRATION_SAMPLES
from videodit.core.version import __version__
from videodit.evaluation.report import Report, print_report
from videodit.export.dense import DTYPES
from videodit.export.diffusers import config_of
from videodit.export.engines import ENGINE_FORMATS, check_served
from videodit.export.formats import ExportOptions, check_destination, export, places_of
from videodit.export.model_card import branch_rows
from videodit.export.packed import as_served, for_engines, mixes_formats
from videodit.files.checksums import digest_of
from videodit.files.store import Store
from videodit.files.tensor_files import checksum
from videodit.inference.model import ServedModel
from videodit.inference.prompts import prompt_texts, shipped_prompts
from videodit.inference.validation_set import check_pictures, needs_pictures
from videodit.models.adapters import check_only_for_experts
from videodit.ptq.budget import smallest_bytes
from videodit.ptq.calibrate import calibrate_saved, dense_twin, is_large
from videodit.ptq.own_samples import Requests, record_samples, split_off
from videodit.ptq.plan import Machine, Plan
from videodit.ptq.report import (
    ReportSize,
    check_report_folder,
    remove_report,
    report_folder,
    report_on,
)
from videodit.ptq.settings import QuantizeOptions, Settings
from videodit.ptq.work_folder import WorkFolder
from videodit.quant.calibration.effort import EFFORTS
from videodit.quant.calibration.finished import FinishedParts
from videodit.quant.conversions import for_calibration
from videodit.runs.record import Record
from videodit.runs.saved import SavedModel
from videodit.runs.weights import find_reader
from videodit.sampling import Sampler


@dataclass(frozen=True)
class QuantizeResult:
    """What `Model.quantize` returns. A notebook shows its report."""

    dir: Path | str
    """The export, which is a string if it is in an object store."""
    errors: dict[str, dict[str, float | None]]
    """Each expert's relative squared error on held-out steps, `calibrated` and `rounded`."""
    report: Report | None

    def _repr_html_(self) -> str | None:
        return self.report._repr_html_() if self.report else None


def quantize(
    model: ServedModel, out: Store, options: QuantizeOptions, world: World | None = None
) -> QuantizeResult:
    """Calibrate a model, write it in the place of `out`, and then write its report beside that.

    Every rank of `world` calls it, and gets the same result, error or `Stopped`.
    """
    world, config, compute = world or World(), model.config, model.compute
    work, hosts = WorkFolder(out), world.all_gather(socket.gethostname())
    settings = world.on_rank_zero(lambda: _checked_settings(model, out, options))
    held_out = split_off(settings.prompts)[1]
    size = ReportSize.of(config, settings.recipe, len(held_out), options.seeds)
    machine = Machine.here(compute, world.size, hosts.count(hosts[0]))
    settings = world.on_rank_zero(lambda: _planned(model, settings, size, machine, work, options))
    if options.check:
        return QuantizeResult(out.path_or_url, {}, None)
    model.unload()  # each phase loads the weights in the way that it needs them

    with ExitStack() as stack:
        world.on_rank_zero(lambda: stack.enter_context(work.locked()))
        try:
            saved = _export(model, out, options, settings, world, work, stack)
            gc.collect()  # the model is held in reference cycles
            exported, report = world.on_rank_zero(work.exported), None
            if size.seeds:
                videos = FinishedParts(world.on_rank_zero(work.for_report))
                source = ServedModel(saved, compute, model.adapters, settings.offload_sampling)
                report = report_on(
                    source, out, exported, held_out, size, options.force, world, videos
                )
            elif options.force:
                world.on_rank_zero(lambda: remove_report(out))
        except signals.Stopped as stop:
            world.on_rank_zero(partial(work.check_progress, stop.cause))
            raise
    reader = world.on_rank_zero(lambda: find_reader(exported.location, ema=False))
    assert reader is not None
    _print_summary(saved, out, exported, options, record := reader.record)
    if report:
        print_report(report.summary, report_folder(out))
    errors = {name: each["guided_error"] for name, each in record.calibration["experts"].items()}
    return QuantizeResult(exported.path_or_url, errors, report)


def _checked_settings(model: ServedModel, out: Store, options: QuantizeOptions) -> Settings:
    """Return the calibration's settings, having made every check that needs no weights."""
    saved, config, family = model.saved, model.config, model.config.model
    if out.name.endswith(".safetensors") and options.form != "comfyui":
        raise UserError(f"{out.name} is one file: add --format comfyui, or name a folder")
    if options.transformer_only and options.form not in ENGINE_FORMATS:
        raise UserError("transformer_only is for the formats modelopt and vllm-omni: remove it")
    if options.to == "int8" and options.form != "comfyui":
        raise UserError("only ComfyUI's layout holds rotated INT8: use --format comfyui")
    count = EFFORTS[options.effort].samples if options.samples is None else options.samples
    if not 2 <= count <= MAX_CALIBRATION_SAMPLES:
        raise UserError(f"--samples={count}: use at least 2, and at most {MAX_CALIBRATION_SAMPLES}")
    if not WorkFolder(out).marked():
        check_destination(saved, out, options.form, options.force)
    if options.seeds != 0:
        check_report_folder(out, options.force)
    check_pictures(config)
    check_only_for_experts(model.adapters, family)
    recipe = for_calibration(config.precision, options.to)
    if saved.is_packed or (saved.record and saved.record.calibration):
        if saved.in_trained_precision and recipe.format_name == config.precision.format_name:
            raise UserError(
                f"{saved.location} is in {options.to} already, and rounding it again would only "
                "lose more: quantize the dense model, or change the format with `videodit export`"
            )
        warn(f"{saved.location} is rounded already, so its dense source would do better")
    elif (
        recipe.format_name == config.precision.format_name
        and recipe.target != config.precision.target
    ):
        warn("calibration rounds the master weights in the shipped way, without your own Gemm")

    if prompts := prompt_texts(options.prompts, config.data.trigger):
        fitted, _ = split_off(prompts)
        if (unused := len(fitted) - count) > 0:
            warn(f"{counted(unused, 'prompt')} will not be sampled: raise --samples to use more")
        if len(fitted) == len(prompts):
            warn(
                "with fewer than 4 prompts, the result is scored on calibration's own, on other "
                "noise"
            )
    elif not needs_pictures(config):  # pictures have captions of their own
        prompts = shipped_prompts(config.data.trigger)
    settings = Settings(
        recipe=for_engines(recipe, family, options.form),
        effort=replace(EFFORTS[options.effort], samples=count),
        prompts=prompts,
        rank=options.rank,
        branch_copies=2 if options.form == "vllm-omni" else 1,
        has_pairs=config.validation.is_guided and config.validation.paired,
        adapters=model.adapters,
        size=options.size,
        dtype=DTYPES[options.dtype],
        mixes_formats=mixes_formats(options.form, family),
    )
    packed = config.model_copy(update={"precision": settings.recipe})
    check_served(as_served(packed, options.form, bool(options.rank)))
    smallest_bytes(family, settings)  # which refuses a size that is too small
    return settings


def _planned(
    model: ServedModel,
    settings: Settings,
    report: ReportSize,
    machine: Machine,
    work: WorkFolder,
    options: QuantizeOptions,
) -> Settings:
    """Print the plan, refuse what does not fit, and return the settings with the plan's choices."""
    config, offload = model.config, options.offload or model.offloads
    try:
        size = (settings.effort, settings.rank, report)
        plan = Plan.of(config, settings.recipe, *size, machine, offload)
    except (UserError, RuntimeError) as error:  # a family of one's own may need real tensors
        warn(f"there is no plan of the memory and the time: {first_line(error)}")
        offload = offload or is_large(config.model, model.compute.device)
        return replace(settings, offload=offload, offload_sampling=offload)
    plan.print()
    if not (options.ignore_plan or work.marked()):
        plan.check(work.free_bytes(), work.path.parent)
    return replace(
        settings,
        has_pairs=plan.has_pairs,
        offload=plan.offloads_calibration,
        offload_sampling=plan.offloads_sampling,
    )


def _export(
    model: ServedModel,
    out: Store,
    options: QuantizeOptions,
    settings: Settings,
    world: World,
    work: WorkFolder,
    stack: ExitStack,
) -> SavedModel:
    """Write the export from any parts in `work`, unless it is there already. Return its source."""
    compute, dense = model.compute, dense_twin(model.saved).config
    requests = world.rank_zero_first(lambda: Requests.encode(dense, settings, compute))
    saved, name = world.on_rank_zero(lambda: _source(model, settings, requests, work, stack))
    stored = options.model_dump(include={"dtype", "transformer_only"}) | {"format": options.form}
    sampler = model.config.validation.model_dump(
        include={*Sampler.model_fields} - {"tiled_decoding"}
    )
    made_from = {"parts": name, "export": digest_of(stored, sampler)}
    if world.on_rank_zero(work.marked) == made_from:
        return saved
    world.on_rank_zero(lambda: check_destination(saved, out, options.form, options.force))
    parts = FinishedParts(world.on_rank_zero(lambda: work.take_up(name)))
    record_samples(dense_twin(saved), settings, requests, compute, parts, world)

    def write() -> None:
        exporting = ExportOptions(accelerator=model.accelerator, force=options.force, **stored)
        calibrated = calibrate_saved(saved, settings, requests, compute, parts)
        export(calibrated, out, exporting)
        work.mark(made_from, places_of(out, calibrated))

    world.on_rank_zero(write)
    return saved


def _source(
    model: ServedModel, settings: Settings, requests: Requests, work: WorkFolder, stack: ExitStack
) -> tuple[SavedModel, str]:
    """Return the model to calibrate and the name of its parts, and keep it from being pruned.

    Of a run that has saved again since, it is the checkpoint that an earlier launch began with.
    """
    newest, begun = model.saved, work.begun()
    stack.enter_context(newest.held())
    step = newest.record.step if newest.record else 0
    for earlier in sorted({int(name.partition("-")[0]) for name in begun} - {step}, reverse=True):
        if saved := newest.at_step(earlier):
            stack.enter_context(saved.held())
            if (name := _name_of_parts(saved, model, settings, requests)) in begun:
                console.print(
                    f"Going on with step {earlier}, which this began with. For step {step}, "
                    f"delete {work.path}."
                )
                return saved, name
    return newest, _name_of_parts(newest, model, settings, requests)


def _name_of_parts(
    saved: SavedModel, model: ServedModel, settings: Settings, requests: Requests
) -> str:
    """Return the name of a calibration in its `WorkFolder`, from only what changes its tensors."""
    dense, config, compute = dense_twin(saved), saved.config, model.compute

    def weights() -> Iterator[object]:
        for expert in config.model.experts():
            yield config_of(config.model.build(expert))
            for name, read in sorted(dense.merged_weights(settings.adapters, expert).items()):
                signals.stop_if_received()
                yield name, checksum(read())

    family = {k: v for k, v in config.model.model_dump().items() if not str(v).startswith("/")}
    sampler, effort = requests.sampling.sampler.model_dump(), settings.effort
    arithmetic = (__version__, compute.device.type, compute.dtype, family, config.task)
    sampling = (teacher_sampler(sampler), sampler["seed"], effort.sampling_steps)
    samples = digest_of(*arithmetic, *sampling, requests.digest(), *weights())
    budget = settings.size and (
        settings.size,
        settings.dtype,
        settings.mixes_formats,
        settings.branch_copies,
    )
    rounding = digest_of(
        settings.recipe.identity(), effort, settings.rank, settings.has_pairs, budget
    )
    return f"{saved.record.step if saved.record else 0}-{samples}-{rounding}"


def _print_summary(
    saved: SavedModel, out: Store, exported: Store, options: QuantizeOptions, record: Record
) -> None:
    facts, precision = record.calibration, record.config["precision"]
    rows = [("from", saved.describe()), ("calibrated", f"on {facts['samples']} of its own samples")]
    for expert, found in facts["experts"].items():
        for way, label in {"guided_error": expert, "unpaired_error": "unpaired"}.items():
            errors = ", ".join(
                f"{name} {'not finite' if error is None else f'{error:.3g}'}"
                for name, error in found.get(way, {}).items()
            )
            if errors:
                rows.append((label, f"relative squared error on held-out steps: {errors}"))
        if found["exported"] == "rounded":
            rows.append(
                ("", "calibration did not help, so its weights are only rounded to nearest")
            )
    layers = f"{counted(record.packed_layers, 'layer')} packed, and read back equal"
    rows.append(("format", f"{options.to}, {layers}"))
    if options.size:
        rows += [(key, precision[key]) for key in ("fp8_layers", "exclude") if precision.get(key)]
    rows.append(("export", str(exported)))
    print_rows("Quantized", [*rows, *branch_rows(saved.config.model, record, out)])
