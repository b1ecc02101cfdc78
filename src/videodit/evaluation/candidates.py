"""The candidates of a comparison: which models a report shows, and how each is made and sampled.

For a distilled student they are its teacher, that teacher in the student's precision and number
of steps, and the student.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from typing import Literal, NamedTuple

from videodit.assembly import meta_model
from videodit.config.validation import NO_DENSE_STEPS, ValidationSpec
from videodit.core.errors import UserError
from videodit.export.engines import ENGINE_FORMATS
from videodit.inference.validation_set import has_clips
from videodit.lora.adapter import AdapterFile
from videodit.models.family import Family
from videodit.quant import FP8, Recipe
from videodit.quant.pairing import rounds_activations
from videodit.quant.recipe import LinearRecipe
from videodit.runs.saved import SavedModel

Kind = Literal["dense", "ptq", "calibrated", "qat", "fp8"]
_NAMES: dict[Kind, str] = {
    "dense": "Dense",
    "ptq": "Rounded (PTQ)",
    "calibrated": "Calibrated",
    "qat": "QAT",
    "fp8": "FP8",
}
"""Each kind of candidate, in the order of the report's rows."""


class GivenModel(NamedTuple):
    """A model that the user gave, with its LoRAs and any name for its row."""

    saved: SavedModel
    adapters: Sequence[AdapterFile] = ()
    name: str | None = None


@dataclass(frozen=True)
class Candidate:
    """One model of a comparison, which is a row of its report."""

    kind: Kind
    name: str
    saved: SavedModel
    sampler: ValidationSpec
    adapters: Sequence[AdapterFile]
    from_run: bool = False
    """Whether it is exported before it is sampled, and has its layers measured, on a run's data."""
    repeats: str | None = None
    """The key of the row that has the same model, with guidance's passes paired the other way."""


@dataclass(frozen=True)
class Candidates:
    """The candidates by their key in `report.json`. The dense one is first."""

    by_key: dict[str, Candidate]
    subject: str
    """The key of the one whose precision, sampler and data the others are given."""
    distilled: bool = False

    def __post_init__(self) -> None:
        ((name, uses),) = Counter(each.name for each in self.by_key.values()).most_common(1)
        if uses > 1:
            raise UserError(f"two rows are named {name!r}: give each its own name")

    @classmethod
    def of(
        cls, dense: GivenModel, others: Sequence[GivenModel], with_fp8: bool = True
    ) -> "Candidates":
        """Line up the models that a user gave. Raise UserError unless they can be compared."""
        config = dense.saved.config
        if dense.saved.record is None:  # a run's data decides whether it has sound
            has_sound = bool(others[0].saved.config.model.geometry().latents.sound)
            dense = dense._replace(saved=replace(dense.saved, config=config.with_sound(has_sound)))
        has_student = any(other.saved.config.method.shortens_sampling for other in others)
        distilled = has_student and not config.method.shortens_sampling
        if distilled and len(others) > 1:
            raise UserError("a distilled student is compared with its teacher alone: give just two")
        for other in others:
            _check(dense.saved, other.saved, distilled)
        if distilled:
            return cls._of_student(dense, _with_clips_of(dense, others[0]))
        return cls.of_quantized(dense, others, with_fp8)

    @classmethod
    def of_quantized(
        cls, dense: GivenModel, others: Sequence[GivenModel], with_fp8: bool = True
    ) -> "Candidates":
        """Line up quantized versions of a model, unchecked, and add rounding and FP8.

        Those two are unpaired, as other programs run them. A given model that videodit would pair
        has a row for each way.
        """
        others = [_with_clips_of(dense, other) for other in others]
        kinds = [_kind(other.saved) for other in others]
        chief = next(kind for kind in ("qat", "calibrated", "ptq") if kind in kinds)
        subject = others[kinds.index(chief)].saved
        sampler, precision = subject.config.validation, subject.config.precision
        unpaired = sampler.model_copy(update={"paired": False})
        taken = {given.name for given in (dense, *others) if given.name}

        def free(name: str) -> str:
            numbered = chain([name], (f"{name} {number}" for number in count(2)))
            taken.add(name := next(each for each in numbered if each not in taken))
            return name

        name = dense.name or free(_NAMES["dense"])
        by_key = {"dense": Candidate("dense", name, dense.saved, sampler, dense.adapters)}
        seen = Counter[Kind]()
        for kind, (saved, adapters, given_name) in zip(kinds, others, strict=True):
            if kind == "ptq" and saved.config.precision.is_yardstick and not precision.is_yardstick:
                kind = "fp8"
            seen[kind] += 1
            name = given_name or free(_default_name(kind, saved.config.precision))
            from_run = kind == "qat" and not saved.is_packed
            key = f"{kind}_{seen[kind]}" if seen[kind] > 1 else kind
            is_yardstick = key in ("ptq", "fp8")
            own, other = (unpaired, sampler) if is_yardstick else (sampler, unpaired)
            by_key[key] = Candidate(kind, name, saved, own, adapters, from_run)
            if pairs(saved.config.model, saved.config.precision, sampler):
                way = "paired" if is_yardstick else "unpaired"
                twin = replace(by_key[key], name=free(f"{name} ({way})"), sampler=other)
                by_key[f"{key}_{way}"] = replace(twin, repeats=key)
        if "ptq" not in by_key:
            by_key["ptq"] = _rounded(dense, by_key[chief], free(_NAMES["ptq"]), unpaired)
        has_yardstick = isinstance(precision, LinearRecipe) and not precision.is_yardstick
        if with_fp8 and has_yardstick and "fp8" not in by_key:
            layers = sorted({layer for _, layer in _formats(subject)})
            recipe = FP8(
                _target_="videodit.quant.FP8",
                include=f"^({'|'.join(map(re.escape, layers))})$",
                compute_dtype=precision.compute_dtype,
            )
            fp8 = _served_like(subject, dense.saved, recipe, sampler)
            by_key["fp8"] = Candidate("fp8", free(_NAMES["fp8"]), fp8, unpaired, dense.adapters)
        in_order = sorted(by_key.items(), key=lambda item: list(_NAMES).index(item[1].kind))
        return cls(dict(in_order), chief)

    @classmethod
    def _of_student(cls, teacher: GivenModel, student: GivenModel) -> "Candidates":
        full, own = teacher.saved.config.validation, student.saved.config.validation
        few = own.model_dump(include={"steps", *NO_DENSE_STEPS}) | {"sigmas": None, "cache": "none"}
        is_dense = not student.saved.config.precision.quantizes
        from_run = not (is_dense or student.saved.is_packed)
        first = Candidate("dense", teacher.name or "Teacher", teacher.saved, full, teacher.adapters)
        last = Candidate(
            "qat", student.name or "Student", student.saved, own, student.adapters, from_run
        )
        name = f"{'Teacher' if is_dense else 'PTQ teacher'}, {own.steps} steps"
        hurried = _rounded(teacher, last, name, full.model_copy(update=few))
        return cls({"dense": first, "ptq": hurried, "qat": last}, "qat", distilled=True)

    @property
    def shipped(self) -> str:
        """The key of the subject as it will be served. Other programs do not pair its passes."""
        record, unpaired = self.by_key[self.subject].saved.record, f"{self.subject}_unpaired"
        is_for_others = record and record.format in (*ENGINE_FORMATS, "comfyui")
        return unpaired if is_for_others and unpaired in self.by_key else self.subject

    def baseline(self, name: str | None) -> str:
        """Return the key of the row with this name or key. By default it is plain rounding's."""
        if name is None:
            return "ptq"
        if self.distilled:
            raise UserError("a student's baseline is its teacher at few steps: remove --baseline")
        keys = {each.name: key for key, each in self.by_key.items() if key != "dense"}
        if (key := keys.get(name, name)) not in keys.values():
            raise UserError(f"--baseline={name} is no quantized row: use {', '.join(keys)}")
        return key

    def differences(self) -> list[str]:
        """Return a warning for each way in which the candidates are not like for like."""
        if self.distilled:
            return []
        dense, subject, found = self.by_key["dense"], self.by_key[self.subject], []
        formats = _formats(subject.saved)
        for each in (each for each in self.by_key.values() if not each.repeats):
            is_made = each.kind in ("qat", "calibrated")
            if is_made and (keys := _differing_keys(dense.saved, each.saved)):
                found.append(f"{dense.name} and {each.name} differ in more than precision: {keys}.")
            is_rival = each.kind not in ("dense", "fp8") and each is not subject
            if is_rival and _formats(each.saved) != formats:
                found.append(
                    f"{each.name} and {subject.name} do not quantize the same layers in the same "
                    "format."
                )
        return found


def pairs(family: Family, recipe: Recipe, sampler: ValidationSpec) -> bool:
    """Return whether the sampler runs such a model's two passes of guidance as a pair."""
    models = (meta_model(family, recipe, expert)[0] for expert in family.experts())
    return sampler.is_guided and sampler.paired and any(map(rounds_activations, models))


def _check(dense: SavedModel, other: SavedModel, distilled: bool) -> None:
    """Raise UserError unless the two can be compared. A distilled student may be dense."""
    if dense.config.method.shortens_sampling and not other.config.method.shortens_sampling:
        raise UserError(f"{dense.location} is a distilled student: give its teacher first")
    if dense.is_packed:
        raise UserError(f"{dense.location} is a packed export: give the dense model first")
    if not distilled and dense.config.precision.quantizes:
        raise UserError(f"{dense.location} was trained quantized: give the dense run first")
    if not distilled and not other.config.precision.quantizes:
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


def _with_clips_of(dense: GivenModel, other: GivenModel) -> GivenModel:
    """Return `other`, with the dense model's data if it names none, as an export does not."""
    config = other.saved.config
    if has_clips(config) or not has_clips(dense.saved.config):
        return other
    size = config.data.model_dump(include={"frames", "height", "width", "fps"})
    data = dense.saved.config.data.model_copy(update=size)
    return other._replace(
        saved=replace(other.saved, config=config.model_copy(update={"data": data}))
    )


def _kind(saved: SavedModel) -> Kind:
    record = saved.record
    if record and record.is_calibrated and record.post_training:
        return "calibrated"
    if not (record and (saved.in_trained_precision or any(record.quantized_layers.values()))):
        return "ptq"  # a dense model that was loaded with a `precision`
    return "ptq" if record.post_training and saved.is_packed else "qat"


def _default_name(kind: Kind, recipe: Recipe) -> str:
    """Return the name of a row. A user's own precision goes by its label, or else by its class."""
    own = type(recipe)
    if own.__module__.startswith("videodit."):
        return _NAMES[kind]
    name = vars(own).get("label", own.__name__)
    return name if kind == "qat" else f"{_NAMES[kind]}, {name}"


def _rounded(
    dense: GivenModel, subject: Candidate, name: str, sampler: ValidationSpec
) -> Candidate:
    """Return the dense weights rounded to nearest by the subject's own quantizer.

    Beside a run, the activation scales are calibrated as its own are. Otherwise they are dynamic.
    """
    recipe, from_run = subject.saved.config.precision, subject.from_run
    if not from_run and recipe.has_static_scales:
        recipe = recipe.with_dynamic_scales()
    saved = _served_like(subject.saved, dense.saved, recipe, sampler)
    return Candidate("ptq", name, saved, sampler, dense.adapters, from_run)


def _served_like(
    subject: SavedModel, dense: SavedModel, recipe: Recipe, sampler: ValidationSpec
) -> SavedModel:
    """Return the dense weights in another precision, with the subject's task and data."""
    own = {key: getattr(dense.config, key) for key in ("model", "adapter", "seed")}
    own |= {"precision": recipe, "validation": sampler}
    return replace(dense.with_precision(recipe), config=subject.config.model_copy(update=own))


def _formats(saved: SavedModel) -> dict[tuple[str, str], type]:
    """Return the class of each quantized linear's GEMM, by expert and layer."""
    family, recipe = saved.config.model, saved.config.precision
    return {
        (expert, layer): gemm.storage.packed_type if gemm.storage else type(gemm)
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
