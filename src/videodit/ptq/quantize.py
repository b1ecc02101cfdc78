"""`videodit quantize`: a saved model, calibrated on its own samples, as a packed export.

`inference.calibrated` does the work, and keeps each finished part in a folder beside the output.
"""

import gc
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from videodit.core import signals
from videodit.core.console import counted, warn
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.core.limits import MAX_CALIBRATION_SAMPLES
from videodit.core.version import __version__
from videodit.export.diffusers import config_of
from videodit.export.formats import ExportOptions, check_destination, export
from videodit.export.packed import PackedFormat, for_engines
from videodit.files.atomic import UNFINISHED, remove_unfinished, write_text
from videodit.files.cache import cache_dir
from videodit.files.checksums import checksum_of, digest_of
from videodit.files.inventory import IN_REPORT, is_report
from videodit.files.locks import try_lock
from videodit.files.store import ObjectStore, Store
from videodit.files.tensor_files import checksum
from videodit.inference.loading import merged_weights
from videodit.inference.own_samples import (
    check_pictures,
    needs_pictures,
    shipped_prompts,
    split_off,
)
from videodit.lora.adapter import AdapterFile
from videodit.models.adapters import warn_of_unattached
from videodit.ptq.calibrate import (
    Requests,
    Settings,
    calibrate_saved,
    dense_twin,
    is_large,
    unspent_bytes,
)
from videodit.quant import FP8, NVFP4QAT, Int8QAT
from videodit.quant.attention_qat import with_nvfp4_linears
from videodit.quant.calibration.progress import Progress
from videodit.quant.calibration.stages import EFFORTS
from videodit.quant.recipe import LinearRecipe
from videodit.runs.record import IN_EXPORT, Record, whole_export
from videodit.runs.saved import SavedModel

SAMPLES = {"quick": 8, "thorough": 24}
"""How many videos each effort samples."""
REPORT_PAGE = "report.html"
_LAYER_CHOICE = {"compute_dtype", "layers", "include", "exclude", "first_blocks", "last_blocks"}


@dataclass(frozen=True)
class QuantizeOptions:
    """The flags of `videodit quantize`."""

    prompts: Sequence[str] = ()
    to: Literal["nvfp4", "fp8", "int8"] = "nvfp4"
    form: PackedFormat = "nvfp4"
    effort: str = "thorough"
    samples: int | None = None
    size: int | None = None
    adapters: Sequence[AdapterFile] = ()
    dtype: torch.dtype = torch.bfloat16
    offload: bool = False
    accelerator: Accelerator = "auto"
    force: bool = False


Report = Callable[[SavedModel, SavedModel, Path, Sequence[str], bool], object]
"""Writes a report from the dense model, the packed one, a new folder, prompts, and `offload`."""


def check_quantizing(
    saved: SavedModel, out: Store, options: QuantizeOptions, reports: bool
) -> Settings:
    """Return the calibration's settings, having made every check that needs no weights."""
    if options.to == "int8" and options.form != "comfyui":
        raise UserError("only ComfyUI's layout holds rotated INT8: use --format comfyui")
    if not 2 <= (count := options.samples or SAMPLES[options.effort]) <= MAX_CALIBRATION_SAMPLES:
        raise UserError(f"--samples={count}: use at least 2, and at most {MAX_CALIBRATION_SAMPLES}")
    if not is_unfinished(out):
        check_destination(saved, out, options.form, options.force)
    if reports:
        _check_report_folder(out, options.force)
    saved.check_takes_adapters(options.adapters)
    warn_of_unattached(options.adapters, saved.config.model)
    check_pictures(saved.config)
    recipe, family = _recipe(saved, options), saved.config.model
    if saved.is_packed or (saved.record and saved.record.calibration):
        if saved.in_trained_precision and type(recipe) is type(saved.config.precision):
            raise UserError(
                f"{saved.location} is in {options.to} already, and rounding it again would only "
                "lose more: quantize the dense model, or change the format with `videodit export`"
            )
        warn(f"{saved.location} is rounded already, so its dense source would do better")
    if options.form == "modelopt":
        recipe = for_engines(recipe, family)
    prompts = options.prompts
    if not (prompts or needs_pictures(saved.config)):  # pictures have captions of their own
        prompts = shipped_prompts(saved.config.data.trigger)
    others = (options.adapters, options.size, options.dtype, options.offload)
    mixes = options.form != "comfyui" or family.single_file.mixes_formats
    settings = Settings(recipe, EFFORTS[options.effort], prompts, count, *others, mixes)
    unspent_bytes(family, settings)
    return settings


def quantize(
    saved: SavedModel, out: Store, options: QuantizeOptions, report: Report | None
) -> Record:
    """Calibrate `saved`, write it in the place of `out`, and then write its report beside that."""
    settings = check_quantizing(saved, out, options, report is not None)
    fitted, reported = split_off(settings.prompts)
    if options.prompts and (unused := len(fitted) - settings.samples) > 0:
        warn(f"{counted(unused, 'prompt')} will not be sampled: raise --samples to use more")
    if options.prompts and len(fitted) == len(options.prompts):
        warn("with fewer than 4 prompts, the result is scored on calibration's own, on other noise")
    compute = Compute.resolve(options.accelerator, saved.config.precision.compute_dtype)

    with saved.held():
        with _work_folder(out) as work:
            record = _export(saved, out, options, settings, compute, work)
        gc.collect()  # the model is held in reference cycles
        place = report_folder(out)
        if report is None:
            if options.force and _is_report(place):  # which is of the export that has been replaced
                place.delete([IN_REPORT, REPORT_PAGE])
        else:
            offload = options.offload or is_large(saved.config.model, compute.device)
            writing = place.replacing(IN_REPORT, lambda: _check_report_folder(out, options.force))
            try:
                with writing as folder, signals.interrupting():
                    report(
                        dense_twin(saved), SavedModel.open(out.location), folder, reported, offload
                    )
            except EXPECTED as error:
                raise RunError(
                    f"{out} is written, but its report is not: {error}\nThe same command tries the "
                    "report again, and --seeds=0 does without."
                ) from None
    _marker(out).unlink(missing_ok=True)
    return record


def _export(
    saved: SavedModel,
    out: Store,
    options: QuantizeOptions,
    settings: Settings,
    compute: Compute,
    work: Path,
) -> Record:
    """Write the export from any parts of it that are in `work`, unless it is in `out` already."""
    dense, family = dense_twin(saved), saved.config.model
    requests = Requests.encode(dense, settings, compute)
    made_from: list[object] = [__version__, saved.config.to_yaml(), repr(settings), str(compute)]
    made_from += [saved.record and saved.record.step, requests.digest()]
    for expert in family.experts():
        made_from.append(config_of(family.build(expert)))
        for name, read in sorted(merged_weights(dense, settings.adapters, expert).items()):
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
    calibrated = calibrate_saved(saved, settings, requests, compute, Progress(parts))
    export_options = ExportOptions(
        options.dtype, accelerator=options.accelerator, force=options.force
    )
    record = export(calibrated, out, options.form, export_options)
    write_text(_marker(out), json.dumps(wanted | {"checksum": _checksum_of_export(out)}))
    return record


def is_unfinished(out: Store) -> bool:
    """Return whether `quantize` has written the export in `out`, and not yet its report."""
    return _marked(out) is not None


def report_folder(out: Store) -> Store:
    """Return where the report on `out` goes. It shows prompts and clips, so it is never inside."""
    if isinstance(out, ObjectStore) and "/" in out.location.partition("://")[2]:
        return Store.at(f"{out}-report")
    return Store.at(_beside(out, f"{out.name}-report"))


def _check_report_folder(out: Store, force: bool) -> None:
    place = report_folder(out)
    if not place.is_empty() and not (force and _is_report(place)):
        fix = "add --force" if _is_report(place) else "add --seeds=0"
        raise UserError(f"{place}, where the report goes, is not empty: move it away, or {fix}")


def _is_report(place: Store) -> bool:
    if isinstance(place, ObjectStore):
        return place.size(IN_REPORT) is not None
    return is_report(Path(place.location))


def _recipe(saved: SavedModel, options: QuantizeOptions) -> LinearRecipe:
    """Return the model's own precision if it is of the right kind, or one with the same layers."""
    own = saved.config.precision
    layers = own.model_dump(include=_LAYER_CHOICE)
    if options.to == "int8":
        return Int8QAT.model_validate({"_target_": "videodit.quant.Int8QAT"} | layers)
    if isinstance(own, NVFP4QAT if options.to == "nvfp4" else FP8):
        if getattr(own, "activation_scale", None) == "unit":
            return own.model_copy(update={"activation_scale": "dynamic"})
        return own
    if options.to == "nvfp4":
        return with_nvfp4_linears(own).model_copy(update=layers)
    return FP8.model_validate({"_target_": "videodit.quant.FP8"} | layers)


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
