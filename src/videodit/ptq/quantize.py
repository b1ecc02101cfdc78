"""`videodit quantize` from start to report: the checks, calibration, the export and its scores.

Each finished part of the calibration is kept in a folder beside the output, so that it resumes.
"""

import gc
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from videodit.core import signals
from videodit.core.console import counted, print_rows, warn
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.core.limits import MAX_CALIBRATION_SAMPLES
from videodit.core.version import __version__
from videodit.evaluation.candidates import Candidates, GivenModel
from videodit.evaluation.compare import CompareOptions
from videodit.evaluation.report import PAGE, Report, print_report, write_report_in
from videodit.export.dense import DTYPES
from videodit.export.diffusers import config_of
from videodit.export.formats import ExportOptions, check_destination, export
from videodit.export.model_card import branch_rows
from videodit.export.packed import for_engines
from videodit.files.atomic import UNFINISHED, remove_unfinished, write_text
from videodit.files.cache import cache_dir
from videodit.files.checksums import checksum_of, digest_of
from videodit.files.inventory import IN_REPORT, is_report
from videodit.files.locks import try_lock
from videodit.files.store import ObjectStore, Store
from videodit.files.tensor_files import checksum
from videodit.inference.model import ServedModel
from videodit.inference.prompts import prompt_texts, shipped_prompts
from videodit.inference.validation_set import check_pictures, needs_pictures
from videodit.ptq.budget import unspent_bytes
from videodit.ptq.calibrate import calibrate_saved, dense_twin, is_large
from videodit.ptq.own_samples import Requests, split_off
from videodit.ptq.settings import QuantizeOptions, Settings
from videodit.quant.calibration.effort import EFFORTS
from videodit.quant.calibration.finished import FinishedParts
from videodit.quant.conversions import for_calibration
from videodit.runs.record import IN_EXPORT, Record, whole_export
from videodit.runs.saved import SavedModel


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


def quantize(model: ServedModel, out: Store, options: QuantizeOptions) -> QuantizeResult:
    """Calibrate a model, write it in the place of `out`, and then write its report beside that."""
    settings = _checked_settings(model, out, options)
    if options.check:
        return QuantizeResult(out.path_or_url, {}, None)
    model.unload()  # each phase loads the weights in the way that it needs them
    with model.saved.held():
        with _work_folder(out) as work:
            record = _export(model, out, options, settings, work)
        gc.collect()  # the model is held in reference cycles
        report = _report(model, out, options, settings)
    _marker(out).unlink(missing_ok=True)
    _print_summary(model.saved, out, options, record)
    if report:
        print_report(report.summary, _report_folder(out))
    errors = {name: each["guided_error"] for name, each in record.calibration["experts"].items()}
    return QuantizeResult(out.path_or_url, errors, report)


def _checked_settings(model: ServedModel, out: Store, options: QuantizeOptions) -> Settings:
    """Return the calibration's settings, having made every check that needs no weights."""
    saved, config, family = model.saved, model.config, model.config.model
    if out.name.endswith(".safetensors"):
        raise UserError(f"quantize writes a folder: name one, not {out.name}")
    if options.to == "int8" and options.form != "comfyui":
        raise UserError("only ComfyUI's layout holds rotated INT8: use --format comfyui")
    count = EFFORTS[options.effort].samples if options.samples is None else options.samples
    if not 2 <= count <= MAX_CALIBRATION_SAMPLES:
        raise UserError(f"--samples={count}: use at least 2, and at most {MAX_CALIBRATION_SAMPLES}")
    if not is_unfinished(out):
        check_destination(saved, out, options.form, options.force)
    if options.seeds:
        _check_report_folder(out, options.force)
    check_pictures(config)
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
        branch_copies=2 if options.form == "modelopt" else 1,
        has_pairs=config.validation.is_guided and config.validation.paired,
        adapters=model.adapters,
        size=options.size,
        dtype=DTYPES[options.dtype],
        offload=options.offload or model.offloads or is_large(family, model.compute.device),
        mixes_formats=options.form != "comfyui" or family.single_file.mixes_formats,
    )
    unspent_bytes(family, settings)  # which refuses a size that is too small
    return settings


def _export(
    model: ServedModel, out: Store, options: QuantizeOptions, settings: Settings, work: Path
) -> Record:
    """Write the export from any parts of it that are in `work`, unless it is in `out` already."""
    saved, compute, family = model.saved, model.compute, model.config.model
    dense = dense_twin(saved)
    requests = Requests.encode(dense.config, settings, compute)
    made_from: list[object] = [__version__, saved.config.to_yaml(), repr(settings), str(compute)]
    made_from += [saved.record and saved.record.step, requests.digest()]
    for expert in family.experts():
        made_from.append(config_of(family.build(expert)))
        for name, read in sorted(dense.merged_weights(settings.adapters, expert).items()):
            signals.stop_if_received()
            made_from.append((name, checksum(read())))
    parts = work / digest_of(*made_from)

    wanted = {"parts": parts.name, "format": options.form}
    if _marked(out) == wanted and (record := whole_export(out)):
        return record
    check_destination(saved, out, options.form, options.force)
    if not parts.exists() and any(work.glob("*/*")):
        warn(f"the parts in {work} are of other settings, weights or clips, so this starts anew")
    for folder in (parts, *parts.glob("*/")):
        remove_unfinished(folder)
    calibrated = calibrate_saved(saved, settings, requests, compute, FinishedParts(parts))
    exporting = ExportOptions(
        format=options.form,
        dtype=options.dtype,
        accelerator=model.accelerator,
        force=options.force,
    )
    record = export(calibrated, out, exporting)
    write_text(_marker(out), json.dumps(wanted | {"checksum": _checksum_of_export(out)}))
    return record


def _report(
    model: ServedModel, out: Store, options: QuantizeOptions, settings: Settings
) -> Report | None:
    """Compare the export with the dense model, rounding and FP8, on the held-out prompts."""
    place = _report_folder(out)
    if not options.seeds:
        if options.force and _is_report(place):  # which is of the export that has been replaced
            place.delete([IN_REPORT, PAGE])
        return None
    comparing = CompareOptions(
        seeds=options.seeds,
        prompts=tuple(split_off(settings.prompts)[1]),
        offload=settings.offload,
        accelerator=model.accelerator,
    )
    dense = GivenModel(dense_twin(model.saved), model.adapters)
    writing = place.replacing(IN_REPORT, lambda: _check_report_folder(out, options.force))
    try:
        with writing as folder, signals.interrupting():
            candidates = Candidates.of_quantized(dense, [GivenModel(SavedModel.open(out.location))])
            summary = write_report_in(folder, candidates, comparing)
    except EXPECTED as error:
        raise RunError(
            f"{out} is written, but its report is not: {error}\nThe same command tries the "
            "report again, and --seeds=0 does without."
        ) from None
    return Report(place.path_or_url, summary)


def _print_summary(saved: SavedModel, out: Store, options: QuantizeOptions, record: Record) -> None:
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
    print_rows(
        "Quantized", [*rows, ("export", str(out)), *branch_rows(saved.config.model, record, out)]
    )


def is_unfinished(out: Store) -> bool:
    """Return whether `quantize` has written the export in `out`, and not yet its report."""
    return _marked(out) is not None


def _report_folder(out: Store) -> Store:
    """Return where the report on `out` goes. It shows prompts and clips, so it is never inside."""
    if isinstance(out, ObjectStore) and "/" in out.location.partition("://")[2]:
        return Store.at(f"{out}-report")
    return Store.at(_beside(out, f"{out.name}-report"))


def _check_report_folder(out: Store, force: bool) -> None:
    place = _report_folder(out)
    if not place.is_empty() and not (force and _is_report(place)):
        fix = "add --force" if _is_report(place) else "add --seeds=0"
        raise UserError(f"{place}, where the report goes, is not empty: move it away, or {fix}")


def _is_report(place: Store) -> bool:
    if isinstance(place, ObjectStore):
        return place.size(IN_REPORT) is not None
    return is_report(Path(place.location))


def _marker(out: Store) -> Path:
    """Return the file that says what `out` was made from, until its report is written too."""
    return _beside(out, f".{out.name}.quantized")


def _marked(out: Store) -> dict[str, str] | None:
    """Return the marker's parts and format, if it is of the export that `out` holds now."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        marker = json.loads(_marker(out).read_bytes())
        if marker.pop("checksum") == _checksum_of_export(out):
            return marker
    return None


def _checksum_of_export(out: Store) -> str:
    return checksum_of(out.read(IN_EXPORT) or b"")  # which lists each file's own


def _beside(out: Store, name: str) -> Path:
    """Return a path beside a local folder, or in the cache if nothing can be written there."""
    place = Path(out.location)
    if isinstance(out, ObjectStore) or (place.is_dir() and not os.access(place.parent, os.W_OK)):
        return cache_dir("quantizing") / f"{digest_of(out.location)}-{name}"
    return place.with_name(name)


@contextmanager
def _work_folder(out: Store) -> Iterator[Path]:
    """Lock and yield the folder of the finished parts, which stays until the export is written."""
    place, work = Path(out.location), _beside(out, f".{out.name}.quantizing")
    if place.is_mount() or (place.is_dir() and work.parent != place.parent):
        work = place / f"{UNFINISHED}quantizing"  # a container's own disk would not last
    work.mkdir(parents=True, exist_ok=True)
    with try_lock(work / "lock") as is_taken:
        if not is_taken:
            raise UserError(f"another process is writing {out}: wait for it, or choose another")
        try:
            yield work
        except BaseException:
            if not any(work.glob("*/*")):
                shutil.rmtree(work)
            raise
        shutil.rmtree(work)
