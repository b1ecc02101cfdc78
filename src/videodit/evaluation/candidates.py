"""The candidates of a comparison: which models a report shows, and how each is made and sampled.

For a distilled student they are its teacher, that teacher in the student's precision and number
of steps, and the student.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from videodit.assembly import meta_model
from videodit.config.validation import NO_DENSE_STEPS, ValidationSpec
from videodit.core.errors import UserError
from videodit.inference.own_samples import has_clips
from videodit.lora.adapter import AdapterFile
from videodit.quant import FP8, NVFP4QAT, Dense, Recipe
from videodit.quant.recipe import LinearRecipe
from videodit.runs.saved import SavedModel

Kind = Literal["dense", "ptq", "calibrated", "qat", "fp8"]
NAMES: dict[Kind, str] = {
    "dense": "Dense",
    "ptq": "Rounded (PTQ)",
    "calibrated": "Calibrated",
    "qat": "QAT",
    "fp8": "FP8",
}
"""Each kind of candidate, in the order of the report's rows."""


@dataclass(frozen=True)
class Candidate:
    """One model of a comparison."""

    kind: Kind
    name: str
    saved: SavedModel
    sampler: ValidationSpec
    adapters: Sequence[AdapterFile] = ()
    from_run: bool = False
    """Whether it is exported before it is sampled, and has its layers measured, on a run's data."""


@dataclass(frozen=True)
class Candidates:
    """The candidates by their key in `report.json`. The dense one is first."""

    by_key: dict[str, Candidate]
    subject: str
    """The candidate whose precision, sampler and data the others are given."""
    distilled: bool = False

    @classmethod
    def of(
        cls, dense: SavedModel, others: Sequence[SavedModel], with_fp8: bool = True
    ) -> "Candidates":
        """Line up the models that a user gave. Raise UserError unless they can be compared."""
        if dense.record is None:  # a run's data decides whether it has sound
            has_sound = bool(others[0].config.model.geometry().latents.sound)
            dense = replace(dense, config=dense.config.with_sound(has_sound))
        is_student = [saved.config.method.shortens_sampling for saved in others]
        distilled = any(is_student) and not dense.config.method.shortens_sampling
        if distilled and len(others) > 1:
            raise UserError("a distilled student is compared with its teacher alone: give just two")
        for other in others:
            _check(dense, other, distilled)
        others = [_with_clips_of(dense, other) for other in others]
        if distilled:
            return cls(_distillation_candidates(dense, others[0]), "qat", distilled=True)
        return cls._of_kinds(dense, [(_kind(saved), saved) for saved in others], (), with_fp8)

    @classmethod
    def of_calibrated(
        cls, dense: SavedModel, calibrated: SavedModel, adapters: Sequence[AdapterFile]
    ) -> "Candidates":
        """Line up a calibrated model, and the dense one that with `adapters` it was made from."""
        given = _kind(calibrated), _with_clips_of(dense, calibrated)
        return cls._of_kinds(dense, [given], adapters, with_fp8=True)

    @classmethod
    def _of_kinds(
        cls,
        dense: SavedModel,
        given: Sequence[tuple[Kind, SavedModel]],
        adapters: Sequence[AdapterFile],
        with_fp8: bool,
    ) -> "Candidates":
        kinds = [kind for kind, _ in given]
        chief = next(kind for kind in ("qat", "calibrated", "ptq") if kind in kinds)
        subject = given[kinds.index(chief)][1]
        sampler, precision = subject.config.validation, subject.config.precision
        candidates = {"dense": Candidate("dense", NAMES["dense"], dense, sampler, adapters)}
        counts: Counter[str] = Counter()
        for kind, saved in given:
            if kind == "ptq" and type(saved.config.precision) is FP8 and type(precision) is not FP8:
                kind = "fp8"
            counts[kind] += 1
            key, name = f"{kind}_{counts[kind]}".removesuffix("_1"), NAMES[kind]
            if counts[kind] > 1:
                name += f" {counts[kind]}"
            candidates[key] = Candidate(
                kind, name, saved, sampler, from_run=not saved.is_packed and kind == "qat"
            )
        if "ptq" not in candidates:
            candidates["ptq"] = _rounded(dense, candidates[chief], NAMES["ptq"], sampler, adapters)
        has_yardstick = isinstance(precision, LinearRecipe) and not isinstance(precision, FP8)
        if with_fp8 and has_yardstick and "fp8" not in candidates:
            fp8 = _served_like(subject, dense, _fp8_like(subject), sampler)
            candidates["fp8"] = Candidate("fp8", NAMES["fp8"], fp8, sampler, adapters)
        in_order = sorted(candidates.items(), key=lambda item: list(NAMES).index(item[1].kind))
        return cls(dict(in_order), chief)

    def differences(self) -> list[str]:
        """Return a warning for each way in which the candidates are not like for like."""
        if self.distilled:
            return []
        dense, subject, found = self.by_key["dense"].saved, self.by_key[self.subject], []
        for candidate in self.by_key.values():
            if candidate.kind in ("qat", "calibrated") and (
                keys := _differing_keys(dense, candidate.saved)
            ):
                found.append(f"Dense and {candidate.name} differ in more than precision: {keys}.")
            if candidate.kind not in ("dense", "fp8") and _formats(candidate.saved) != _formats(
                subject.saved
            ):
                found.append(
                    f"{candidate.name} and {subject.name} do not quantize the same layers in the "
                    "same format."
                )
        return found


def _check(dense: SavedModel, other: SavedModel, distilled: bool) -> None:
    """Raise UserError unless the two can be compared. A distilled student may be dense."""
    if dense.config.method.shortens_sampling and not other.config.method.shortens_sampling:
        raise UserError(f"{dense.location} is a distilled student: give its teacher first")
    if dense.is_packed:
        raise UserError(f"{dense.location} is a packed export: give the dense model first")
    if not distilled and not isinstance(dense.config.precision, Dense):
        raise UserError(f"{dense.location} was trained quantized: give the dense run first")
    if not distilled and isinstance(other.config.precision, Dense):
        raise UserError(
            f"{other.location} is dense: after the first model, give quantized runs or packed "
            "exports"
        )
    a, b = dense.config, other.config
    same_model = (a.model.geometry(), a.model.inputs()) == (b.model.geometry(), b.model.inputs())
    # A pretrained model has no task of its own: it opens with the first that suits it.
    if not same_model or (dense.record and a.task.label != b.task.label):
        raise UserError(
            f"{dense.location} and {other.location} differ in their model or their task: give "
            "versions of one model"
        )


def _with_clips_of(dense: SavedModel, other: SavedModel) -> SavedModel:
    """Return `other`, with the dense model's data if it names none, as an export does not."""
    if has_clips(other.config) or not has_clips(dense.config):
        return other
    size = other.config.data.model_dump(include={"frames", "height", "width", "fps"})
    data = dense.config.data.model_copy(update=size)
    return replace(other, config=other.config.model_copy(update={"data": data}))


def _kind(saved: SavedModel) -> Kind:
    record = saved.record
    if record and record.is_calibrated and record.post_training:
        return "calibrated"
    return "ptq" if record and record.post_training and saved.is_packed else "qat"


def _distillation_candidates(teacher: SavedModel, student: SavedModel) -> dict[str, Candidate]:
    full, own = teacher.config.validation, student.config.validation
    few = own.model_dump(include={"steps", *NO_DENSE_STEPS}) | {"sigmas": None, "cache": "none"}
    is_dense = isinstance(student.config.precision, Dense)
    last = Candidate("qat", "Student", student, own, from_run=not (is_dense or student.is_packed))
    name = f"{'Teacher' if is_dense else 'PTQ teacher'}, {own.steps} steps"
    return {
        "dense": Candidate("dense", "Teacher", teacher, full),
        "ptq": _rounded(teacher, last, name, full.model_copy(update=few), ()),
        "qat": last,
    }


def _rounded(
    dense: SavedModel,
    subject: Candidate,
    name: str,
    sampler: ValidationSpec,
    adapters: Sequence[AdapterFile],
) -> Candidate:
    """Return the dense weights rounded to nearest by the subject's own quantizer.

    Beside a run, the activation scales are calibrated as its own are. Otherwise they are dynamic.
    """
    recipe, from_run = subject.saved.config.precision, subject.from_run
    if not from_run and isinstance(recipe, NVFP4QAT) and recipe.activation_scale == "static":
        recipe = recipe.model_copy(update={"activation_scale": "dynamic"})
    saved = _served_like(subject.saved, dense, recipe, sampler)
    return Candidate("ptq", name, saved, sampler, adapters, from_run)


def _served_like(
    subject: SavedModel, dense: SavedModel, recipe: Recipe, sampler: ValidationSpec
) -> SavedModel:
    """Return the dense weights in another precision, with the subject's task and data."""
    own = {key: getattr(dense.config, key) for key in ("model", "adapter", "seed")}
    own |= {"precision": recipe, "validation": sampler}
    return replace(dense.with_precision(recipe), config=subject.config.model_copy(update=own))


def _fp8_like(saved: SavedModel) -> FP8:
    """Return FP8 for exactly the linears that a model quantizes."""
    layers = sorted({layer for _, layer in _formats(saved)})
    return FP8(
        _target_="videodit.quant.FP8",
        include=f"^({'|'.join(map(re.escape, layers))})$",
        compute_dtype=saved.config.precision.compute_dtype,
    )


def _formats(saved: SavedModel) -> dict[tuple[str, str], type]:
    """Return the class of each quantized linear's GEMM, by expert and layer."""
    family, recipe = saved.config.model, saved.config.precision
    return {
        (expert, layer): type(gemm)
        for expert in family.experts()
        for layer, gemm in meta_model(family, recipe, expert)[1].gemms.items()
    }


def _differing_keys(dense: SavedModel, other: SavedModel) -> str:
    """Return the settings, other than precision, in which two models' runs differ."""
    records = [saved.record for saved in (dense, other) if saved.record]
    if len(records) < 2 or not all(record.training_keys for record in records):
        return ""
    a, b = (record.training_keys | {"steps taken": record.step} for record in records)
    keys = sorted(
        k for k in a.keys() | b.keys() if a.get(k) != b.get(k) and not k.startswith("precision.")
    )
    found = []
    for key in keys:  # text may be a path or a caption, which a report does not show
        shown = [own.get(key) for own in (a, b)]
        is_number = all(isinstance(value, int | float) for value in shown)
        found.append(f"{key} ({shown[0]} and {shown[1]})" if is_number else key)
    if records[0].data_fingerprint != records[1].data_fingerprint:
        found.append("their clips or captions")
    return ", ".join(found)
