"""`videodit quantize`: a saved model, calibrated on its own samples, as a packed export.

`inference.calibrated` does the work, and keeps each finished part in a folder beside the output.
"""

import gc
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import filelock
import torch

from videodit.core import signals
from videodit.core.console import counted, warn
from videodit.core.device import Accelerator, Compute
from videodit.core.digest import digest_of
from videodit.core.errors import EXPECTED, RunError, UserError
from videodit.core.inventory import IN_REPORT, add_list, is_report
from videodit.core.storage import UNFINISHED, cache_dir, remove_unfinished
from videodit.core.tensor_files import checksum
from videodit.export.formats import Options, check_destination, export
from videodit.export.modelopt import for_engines
from videodit.export.packed import PackedFormat
from videodit.inference.calibrated import (
    Settings,
    calibrate_saved,
    dense_twin,
    is_large,
    unspent_bytes,
)
from videodit.inference.loading import merged_weights
from videodit.inference.own_samples import needs_pictures, shipped_prompts
from videodit.inference.saved import Saved
from videodit.lora.adapter import AdapterFile
from videodit.models.adapters import warn_of_unattached
from videodit.quant import FP8, NVFP4QAT, Int8QAT
from videodit.quant.attention_qat import with_nvfp4_linears
from videodit.quant.calibration.progress import Progress
from videodit.quant.calibration.stages import EFFORTS
from videodit.quant.recipe import LinearRecipe
from videodit.quant.storage import values_of
from videodit.runs.exports import whole_export
from videodit.runs.record import Record
from videodit.runs.store import ObjectStore, Store

SAMPLES = {"quick": 8, "thorough": 24}
"""How many videos each effort samples."""
_EXPORTED = "exported"
"""Marks a folder of finished parts whose export is in place."""
_REPORTED_PROMPTS = 4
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


Report = Callable[[Saved, Saved, Path, Sequence[str], bool], object]
"""Writes a report from the dense model, the packed one, its folder, prompts, and `offload`."""


def check_quantizing(saved: Saved, out: Store, options: QuantizeOptions) -> Settings:
    """Return the calibration's settings, having made every check that needs no weights."""
    if options.to == "int8" and options.form != "comfyui":
        raise UserError("only ComfyUI's layout holds rotated INT8: use --format comfyui")
    if not is_unfinished(out):
        check_destination(saved, out, options.form, options.force)
    saved.check_takes_adapters(options.adapters)
    warn_of_unattached(options.adapters, saved.config.model)
    if (count := options.samples or SAMPLES[options.effort]) < 2:
        raise UserError("--samples=1 leaves none to check the calibration on: use at least 2")
    prompts, _ = _split_prompts(saved, options)
    others = (options.adapters, options.size, options.dtype, options.offload)
    effort = EFFORTS[options.effort]
    recipe, family = _recipe(saved, options), saved.config.model
    if options.form == "modelopt":
        recipe = for_engines(recipe, family)
    mixes = options.form != "comfyui" or family.single_file.mixes_formats
    settings = Settings(recipe, effort, prompts[:count], count, *others, mixes)
    unspent_bytes(saved.config.model, settings)
    return settings


def quantize(saved: Saved, out: Store, options: QuantizeOptions, report: Report | None) -> Record:
    """Calibrate `saved`, write it in the place of `out`, and then add its report."""
    settings = check_quantizing(saved, out, options)
    prompts, reported = _split_prompts(saved, options)
    if saved.is_packed or (saved.record and saved.record.calibration):
        warn(f"{saved.location} is rounded already, so its dense source would do better")
    if options.prompts and (unused := len(prompts) - settings.samples) > 0:
        warn(f"{counted(unused, 'prompt')} will not be sampled: raise --samples to use more")
    if report and options.prompts and reported == prompts:
        warn("with fewer than 4 prompts the report scores calibration's own, on other noise")
    compute = Compute.resolve(options.accelerator, saved.config.precision.compute_dtype)

    with saved.held(), _work_folder(out, _identity(saved, settings, compute)) as work:
        record = whole_export(out) if (work / _EXPORTED).exists() else None
        if record is None:
            check_destination(saved, out, options.form, options.force)
            calibrated = calibrate_saved(saved, settings, compute, Progress(work))
            export_options = Options(
                options.dtype, accelerator=options.accelerator, force=options.force
            )
            for marker in work.parent.glob(f"*/{_EXPORTED}"):  # of the export that this replaces
                marker.unlink()
            record = export(calibrated, out, options.form, export_options)
            (work / _EXPORTED).touch()
            del calibrated
            gc.collect()  # the model is held in reference cycles
        if report is not None:
            offload = options.offload or is_large(saved.config.model, compute.device)
            try:
                adding = out.adding(IN_REPORT, lambda file: is_report(Path(out.location)))
                with adding as folder, signals.interrupting():
                    report(dense_twin(saved), Saved.open(out.location), folder, reported, offload)
                    add_list(folder, IN_REPORT)
            except EXPECTED as error:
                raise RunError(
                    f"{out} is written, but its report is not: {error}\nThe same command tries the "
                    "report again, and --seeds=0 does without."
                ) from None
    return record


def is_unfinished(out: Store) -> bool:
    """Return whether `quantize` has written the export in `out`, and not yet its report."""
    return any(_work_root(out).glob(f"*/{_EXPORTED}"))


def _recipe(saved: Saved, options: QuantizeOptions) -> LinearRecipe:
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


def _split_prompts(saved: Saved, options: QuantizeOptions) -> tuple[list[str], list[str]]:
    """Return the prompts to calibrate on, and those for the report.

    The report gets its own if there are enough. It always has other noise.
    """
    prompts = list(options.prompts)
    if not prompts and needs_pictures(saved.config):
        return [], []  # the pictures' own captions serve
    if not prompts:
        prompts = shipped_prompts(saved.config.data.trigger)
    if held := min(_REPORTED_PROMPTS, len(prompts) // 4):
        return prompts[:-held], prompts[-held:]
    return prompts, prompts


def _identity(saved: Saved, settings: Settings, compute: Compute) -> str:
    """Return a digest of all that the finished parts depend on, with a sample of the weights."""
    sampled = []
    for expert in saved.config.model.experts():
        weights = merged_weights(dense_twin(saved), settings.adapters, expert)
        names = sorted(weights)[:: max(1, len(weights) // 32) | 1]
        sampled += [checksum(values_of(weights[name]())) for name in names]
    files = [
        Path(file.path).stat().st_mtime_ns for file in settings.adapters if Path(file.path).exists()
    ]
    step = saved.record and saved.record.step
    return digest_of(saved.config.to_yaml(), step, sampled, files, repr(settings), str(compute))


def _work_root(out: Store) -> Path:
    if isinstance(out, ObjectStore):
        return cache_dir("quantizing") / digest_of(out.location)
    place = Path(out.location)
    if place.is_mount() or (place.is_dir() and not os.access(place.parent, os.W_OK)):
        return place / f"{UNFINISHED}quantizing"  # a container's own disk would not last
    return place.with_name(f".{out.name}.quantizing")


@contextmanager
def _work_folder(out: Store, identity: str) -> Iterator[Path]:
    """Yield the folder of the finished parts, which stays until the command has succeeded."""
    parent = _work_root(out)
    (parent / identity).mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(parent / "lock", timeout=0).acquire()
    except filelock.Timeout:
        raise UserError(
            f"another process is writing {out}: wait for it, or choose another"
        ) from None
    with lock:
        for folder in (parent / identity, *(parent / identity).glob("*/")):
            remove_unfinished(folder)
        if not any((parent / identity).iterdir()) and any(parent.glob("*/*")):
            warn(f"the parts in {parent} are of other settings or weights, so this starts anew")
        try:
            yield parent / identity
        except BaseException:
            if not any(parent.glob("*/*")):
                shutil.rmtree(parent)
            raise
        shutil.rmtree(parent)
