"""The commands as Python: `videodit.load`, the `Model` that it returns, and `videodit.compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from videodit.config.messages import explain_validation
from videodit.config.overrides import key_of
from videodit.config.serving import with_overrides
from videodit.core.device import Accelerator, Compute
from videodit.core.errors import UserError
from videodit.core.spec import Spec
from videodit.evaluation.candidates import Candidates, GivenModel
from videodit.evaluation.compare import CompareOptions
from videodit.evaluation.report import Report, check_report_folder, print_report, write_report
from videodit.export.formats import ExportOptions, places_of, print_export
from videodit.files.paths import location
from videodit.files.store import Store
from videodit.inference.model import File, ServedModel, adapter_files
from videodit.inference.validation_set import needs_pictures
from videodit.models.adapters import check_only_for_experts
from videodit.ptq.export import export_model
from videodit.ptq.launch import launch
from videodit.ptq.quantize import QuantizeResult
from videodit.ptq.settings import QuantizeOptions
from videodit.runs.history import HasFolder
from videodit.runs.saved import SavedModel

Options = TypeVar("Options", bound=Spec)
_MOST_SEEDS = 1000


def load(
    source: HasFolder | File,
    overrides: Sequence[str] = (),
    *,
    lora: Sequence[File | Mapping[str, Any]] = (),
    ema: bool = True,
    offload: bool = False,
    accelerator: Accelerator = "auto",
) -> "Model":
    """Open a model to sample, export or quantize. Its weights load when it first samples.

    `source` is a run or what `train` returned, a checkpoint, an export of any format, or a
    pretrained model's id, folder or variant. `overrides` change its saved config, as in
    `["precision=nvfp4_qat"]`. Each of `lora` is a file, or a dict of `path`, `scale` and `expert`.
    With `ema`, a checkpoint's EMA is used if it has one. With `offload`, only one block at a time
    is on the device.
    """
    adapters = adapter_files(lora)
    saved = SavedModel.open(_location_of(source), overrides, ema)
    compute = Compute.resolve(accelerator, saved.config.precision.compute_dtype)
    return Model(saved, compute, adapters, offload)


class Model(ServedModel):
    """A trained or pretrained model, with any LoRAs. `videodit.load` returns one.

    `config` is its run's, for one device. The sections that only training reads (`method`, `optim`,
    `logger`, `callbacks`, `roles` and `strategy`) hold placeholders.
    """

    def export(self, out: File, format: str | None = None, **options: Any) -> Path | str:
        """Do what `videodit export` does, with the LoRAs merged in, and return the export's path.

        `format` is `diffusers`, `nvfp4`, `modelopt`, `vllm-omni`, `comfyui`, `packed` or `lora`.
        `options` are `dtype`, `transformer_only`, `calibration_passes`, `nearest` and `force`. A
        dense model that goes to FP4 is calibrated, unless `nearest=True`. Of two experts' single
        files, the first is returned, which `load` takes for both.
        """
        given = {"format": format, "accelerator": self.accelerator} | options
        chosen, place = _checked(ExportOptions, given), _store_at(out)
        chosen.check_all_are_used()
        is_calibrated = self.saved.record and self.saved.record.calibration
        if chosen.format == "lora" and self.adapters and not is_calibrated:
            raise UserError(
                "--format lora writes the LoRA that a run trained, or fits another to a calibrated "
                "model: remove --lora"
            )
        if chosen.format not in ("diffusers", "lora"):
            self.unload()  # measuring the activations takes encoders and blocks of its own
        saved = self.saved.with_adapters(self.adapters)
        if record := export_model(self, place, chosen):
            print_export(saved, place, chosen.format, record)
        return places_of(place, saved)[0].path_or_url

    def quantize(self, out: File, **options: Any) -> QuantizeResult:
        """Do what `videodit quantize` does, with the LoRAs merged in. This model stays as it is.

        `options` are `prompts`, as a file or a list; `to`, `format`, `effort`, `samples`, `rank`,
        `dtype` and `seeds`; `size`, in bytes or as in "9.5GB"; `devices`, which here is 1 unless
        you give a number or "auto"; and `offload`, `force`, `check` and `ignore_plan`.
        """
        return launch(self, _store_at(out), _checked(QuantizeOptions, options))


Source = Model | HasFolder | File


def compare(
    *models: Source | Mapping[str, Source], out: File, overrides: Sequence[str] = (), **options: Any
) -> Report:
    """Do what `videodit compare` does, and return the report that it writes in `out`.

    The first model is dense. Each is a `Model`, what `train` returned, or a path, and a dict of
    them names their rows. `options` are `seeds`, `prompts` as a file or a list, `baseline` as the
    name of a row, `fp8`, `dinov2`, `offload`, `accelerator` and `force`.
    """
    chosen, folder = _checked(CompareOptions, options), Path(out).expanduser().absolute()
    named: list[tuple[str | None, Source]] = []
    for each in models:
        named += each.items() if isinstance(each, Mapping) else [(None, each)]
    if chosen.seeds > _MOST_SEEDS:
        raise UserError(f"--seeds={chosen.seeds}: use at most {_MOST_SEEDS}")
    if len(named) < 2:
        raise UserError("compare takes a dense model, and then at least one other")
    if isinstance(overrides, str):
        raise UserError(f"overrides should be a list: use {overrides.split()}")
    classes = [word for word in overrides if key_of(word).endswith("._target_")]
    overrides = [word for word in overrides if word not in classes]
    keys = list(map(key_of, overrides))
    if any(key.startswith(("precision", "task")) for key in keys):
        raise UserError("compare takes the precision and the task from the models: remove them")
    if chosen.prompts and "validation.clips" in keys:
        raise UserError("--prompts samples every line: remove validation.clips")
    check_report_folder(folder, chosen.force, [_location_of(source) for _, source in named])

    for_dense = [word for word in overrides if not word.startswith("validation.dense_")]
    dense = _open(*named[0], for_dense, classes)
    others = [_open(*each, overrides, classes) for each in named[1:]]
    candidates = Candidates.of(dense, others, chosen.fp8)
    config = candidates.by_key[candidates.subject].saved.config
    gives_pictures = needs_pictures(config) and not config.data_settings.has_training_data
    if chosen.prompts and not gives_pictures and "data.val" in keys:
        raise UserError("--prompts takes the place of data.val: remove one of them")
    for _, source in named:
        if isinstance(source, Model):
            source.unload()  # one model is in memory at a time
            chosen = chosen.model_copy(update={"offload": chosen.offload or source.offloads})
    summary = write_report(candidates, folder, chosen)
    print_report(summary, folder)
    return Report(folder, summary)


def _open(
    name: str | None, source: Source, overrides: Sequence[str], classes: Sequence[str]
) -> GivenModel:
    if not isinstance(source, Model):
        saved = SavedModel.open(_location_of(source), overrides, classes=classes)
        return GivenModel(saved, (), name)
    saved = source.saved
    if overrides:
        config = with_overrides(saved.config.model_dump(mode="json"), {}, overrides)
        saved = replace(saved, config=config)
    check_only_for_experts(source.adapters, saved.config.model)
    return GivenModel(saved, source.adapters, name)


def _location_of(source: Source) -> str:
    if isinstance(source, Model):
        return source.saved.location
    if isinstance(source, str | PathLike):
        return fspath(source)
    if not hasattr(source, "dir"):
        raise UserError(f"a {type(source).__name__} is no model: give a path, or a run's result")
    return fspath(source.dir)


def _store_at(out: File) -> Store:
    try:
        return Store.at(location(fspath(out)))
    except UserError as error:
        raise UserError(f"{out} {error}") from None


def _checked(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """Return a command's options. None, as of a flag that was not given, means the default."""
    if unknown := sorted(given.keys() - kind.model_fields.keys()):
        raise UserError(f"{unknown[0]} is not an option: use {', '.join(kind.model_fields)}")
    try:
        return kind.model_validate({key: v for key, v in given.items() if v is not None})
    except ValidationError as error:
        raise UserError(explain_validation(error, ())) from None
