"""A saved model, wherever it is kept: a run, a checkpoint, an export or a pretrained model.

`SavedModel.open` finds which of those a location is. Its `weights` then go to `inference.loading`
for sampling, or to `export.formats`.

`export.packed` writes these files. `quant.storage` says what is in them, and decodes it.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from videodit.config.overrides import key_of
from videodit.config.serving import (
    BY_CHECKSUM,
    compose_for_pretrained,
    method_traits,
    serving_config,
    without_data,
)
from videodit.config.specs import Config
from videodit.core.chunks import Lazy, join, lazily
from videodit.core.console import warn
from videodit.core.errors import Damaged, UserError
from videodit.files import paths
from videodit.files.inventory import check_contents, has_mark
from videodit.files.store import Store
from videodit.files.tensor_files import is_whole, open_chunks, open_folder, read_header
from videodit.lora import NoAdapter
from videodit.lora.adapter import AdapterFile
from videodit.lora.files import as_changes, read_settings
from videodit.methods.method import STUDENT
from videodit.models.family import Family, file_for
from videodit.models.repository import INDEX
from videodit.quant import NVFP4QAT, Int8QAT, NVFP4Tensor, Recipe
from videodit.quant.storage import Layout, Weight, read_input_amax, read_weights, values_of
from videodit.quant.weight_scales import WeightScales, only_scales, scales_of
from videodit.runs.adapters import adapter_for
from videodit.runs.checkpoints import Checkpoint, is_step, refuse_if_pruned, run_of
from videodit.runs.exports import open_export
from videodit.runs.folder import METRICS
from videodit.runs.initial_weights import InitialWeights, read_file
from videodit.runs.inputs import relocated
from videodit.runs.lineage import (
    Ids,
    check_adapters,
    id_of_values,
    ids_of_family,
    ids_of_files,
    joined,
    with_ids,
)
from videodit.runs.published import is_gone, located
from videodit.runs.record import FILE_MARK, IN_CHECKPOINT, IN_EXPORT, IN_FILE, Record
from videodit.runs.weights import BaseWeights, served_weights, trained_tensors

DEFAULT_STEM = "model"


def packed_file(layout: Layout, family: Family, expert: str, stem: str = DEFAULT_STEM) -> str:
    """Return the path of an expert's file within an export. `stem` names a ComfyUI file."""
    if layout == "modelopt":
        return f"{expert}/{DEFAULT_STEM}.safetensors"
    return file_for(stem, family, expert)


def open_packed(
    folder: Store, layout: Layout, family: Family, expert: str, stem: str = DEFAULT_STEM
) -> Lazy[Tensor]:
    """Return an expert's stored tensors, still encoded, under diffusers' names."""
    if layout == "modelopt":  # one file, or the shards of a pipeline
        return lazily(open_folder(folder / expert))
    stored = lazily(open_chunks(folder, packed_file(layout, family, expert, stem)))
    # A ComfyUI file has the makers' own names, and may hold other models too.
    modules = {name for name, _ in family.build(expert).named_modules()}
    renamed = {family.adapted_name(key): read for key, read in stored.items()}
    return {key: read for key, read in renamed.items() if key.rpartition(".")[0] in modules}


@dataclass(frozen=True)
class SavedModel(ABC):
    """A model's config and the way to its weights. Opening one reads no weights."""

    location: str
    config: Config
    """The config for serving it: on one device, and with the user's overrides."""
    record: Record | None
    """What its run recorded. A pretrained model has none."""
    in_trained_precision: bool = field(default=True, kw_only=True)
    """Whether `config.precision` computes what the run's own precision did."""

    @staticmethod
    def open(location: str, overrides: Sequence[str] = (), ema: bool = True) -> "SavedModel":
        """Open whatever is at `location`. With `ema`, a checkpoint's EMA replaces its weights."""
        if (found := _find(location)) is None:
            return Pretrained(location, compose_for_pretrained(location, overrides), None)
        place, record = found
        run = run_of(place.folder if isinstance(place, Checkpoint) else place)
        record = located(relocated(record, run))
        if isinstance(place, Store) and run.size(METRICS) is None:  # it may be a download
            record = replace(record, config=without_data(record.config))
        changes = _portable_kernels(record) | _own_pipeline(place, record)
        config = serving_config(record.config, record.method_traits, changes, overrides)
        if not ema and not (isinstance(place, Checkpoint) and config.ema.decay):
            warn(f"{location} has no checkpoint with an EMA, so --no-ema changes nothing")
        record = with_ids(record, run, config.model)
        saved: SavedModel
        if isinstance(place, Checkpoint):
            saved = SavedCheckpoint(location, config, record, place, ema)
        elif record.layout == "lora" and is_step(place):
            saved = KeptAdapter(location, config, record, place)
        else:
            saved = SavedExport(location, config, record, place)
        keys = [key for key in map(key_of, overrides) if key.startswith("precision")]
        if config.precision.target == record.config["precision"]["_target_"]:
            keys = [key for key in keys if key != "precision._target_"]  # it only vouches for it
        keeps = all(key.endswith(("kernel", "compute_dtype")) for key in keys)
        through_int8 = isinstance(config.precision, Int8QAT) and config.precision.rotate
        if saved.is_packed and not (keeps or through_int8):
            raise UserError(
                f"{location} is packed already: change the precision of its run, or use "
                "precision=int8, which runs its weights on 8-bit units"
            )
        is_same = _trained_in(config.precision, record)
        if record.calibration and not is_same and isinstance(config.precision, NVFP4QAT):
            raise UserError(
                f"{location} was calibrated for its own precision, and another would round it a "
                "second time: give those settings to `videodit quantize`, with the dense model"
            )
        return replace(saved, in_trained_precision=is_same)

    @staticmethod
    def pretrained(config: Config) -> "SavedModel":
        """Return the dense model that a run of `config` would start from without `init_from`."""
        dense = ["precision=bf16", f"precision.compute_dtype={config.precision.compute_dtype}"]
        no_lora = {"adapter": NoAdapter(merge=config.adapter.merge).model_dump(mode="json")}
        settings = config.model_dump(mode="json")
        served = serving_config(settings, method_traits(config.method), no_lora, dense)
        return Pretrained(config.model.origin(), served, None)

    def with_precision(self, recipe: Recipe) -> "SavedModel":
        """Return the same weights, served in another precision."""
        same = self.in_trained_precision and _same_arithmetic(recipe, self.config.precision)
        sampler = self.config.validation.under(recipe)
        config = self.config.model_copy(update={"precision": recipe, "validation": sampler})
        return replace(self, config=config, in_trained_precision=same)

    @property
    def is_packed(self) -> bool:
        record = self.record
        return bool(record and record.layout != "diffusers" and record.packed_layers)

    @property
    def has_own_codes(self) -> bool:
        """Whether `packed_weights` gives each packed layer's codes, which are not to be rounded."""
        return self.is_packed or (self._is_calibrated and self.in_trained_precision)

    @property
    def has_input_scales(self) -> bool:
        """Whether it is a packed export whose files hold NVFP4's static activation scales."""
        return self.is_packed and any(map(self.input_amax, self.config.model.experts()))

    @property
    def _is_calibrated(self) -> bool:
        return bool(self.record and self.record.calibration)

    def base_ids(self) -> Ids:
        """Return the ids of the training that it held before its own. See `runs.lineage`."""
        if self.record:
            return self.record.base_ids
        family = self.config.model
        return joined(ids_of_family(family), ids_of_files(self.config.adapter.merge, family))

    def check_takes_adapters(self, adapters: Sequence[AdapterFile]) -> None:
        """Raise UserError if it holds one of them already, lacks its base, or is calibrated."""
        if not adapters:
            return
        if self._is_calibrated:  # its folds have changed what the layers take in
            raise UserError(
                f"{self.location} is calibrated, so a LoRA for its base no longer fits it: give "
                "--lora to `videodit quantize`, with the dense model"
            )
        # A copy of its own LoRA may have lost its metadata.
        own = {e: as_changes(self.factors(e)) for e in self.config.model.experts()}
        by_values = {e: [id_of_values(changes)] for e, changes in own.items() if changes}
        held = joined(self.base_ids(), self.record.trained_ids if self.record else {}, by_values)
        check_adapters(adapters, self.config.model, held, self.location)

    def with_trigger_of(self, adapters: Sequence[AdapterFile]) -> "SavedModel":
        """Return the model with the trigger that these adapters state, unless it has its own."""
        files = (Path(file.path) for file in adapters)
        found = {read_settings(f)[0].get("trigger") for f in files if is_whole(f)} - {None}
        if self.config.data.trigger or len(found) != 1:
            return self
        data = self.config.data.model_copy(update={"trigger": str(*found), "synthetic": 0})
        return replace(self, config=self.config.model_copy(update={"data": data}))

    def packed_weights(self, expert: str) -> Lazy[Weight]:
        """Return `weights`, with those that trained on calibrated scales packed under those."""
        weights = dict(self.weights(expert))
        state = {} if self.is_packed else self.weight_scales(expert)
        for name, read in weights.items():
            if scales := WeightScales.from_state(state, name.removesuffix("weight")):
                weights[name] = partial(_packed, scales, read)
        return weights

    def weight_scales(self, expert: str) -> dict[str, Tensor]:
        """Return the scales that calibration chose, as a part of the recipe's state."""
        if not (self._is_calibrated and self.in_trained_precision):
            return {}
        if self.is_packed:
            return scales_of(self.weights(expert))
        return only_scales(self.recipe_state(expert))

    @abstractmethod
    def weights(self, expert: str) -> Lazy[Weight]:
        """Return an expert's parameters by name, with any LoRA merged in."""

    def factors(self, expert: str) -> dict[str, Tensor]:
        """Return the `lora_factors` of the LoRA that it trained, if any."""
        return {}

    def recipe_state(self, expert: str) -> dict[str, Tensor]:
        """Return the state of its run's precision, unless it is served in another."""
        return self._stored_recipe_state(expert) if self.in_trained_precision else {}

    def input_amax(self, expert: str) -> dict[str, Tensor]:
        """Return the input amax of each layer that has a static activation scale."""
        state = self.recipe_state(expert).items()
        return {
            name.removesuffix(".input_amax"): t for name, t in state if name.endswith(".input_amax")
        }

    def describe(self) -> str:
        return self.location

    def settings(self) -> dict[str, Any]:
        """Return the config for an export's record."""
        return self.config.model_dump(mode="json")

    def depends_on(self) -> list[str]:
        """Return the files and folders that its weights are read from, or would be on a resume."""
        config, lora = self.config, self.config.trainable.lora
        parts = [value for value in config.model.model_dump().values() if isinstance(value, str)]
        files = [file.path for file in config.adapter.merge + (lora.init_from if lora else ())]
        base = [self.record.base] if self.record and self.record.base else []
        return [*(part for part in parts if part.startswith("/")), *files, *base]

    def held(self) -> AbstractContextManager[object]:
        """Keep a live run from pruning the weights while they are read."""
        return nullcontext()

    def metrics(self) -> bytes | None:
        """Return its run's `metrics.jsonl`, if it is still in that run's folder."""
        return None

    def _stored_recipe_state(self, expert: str) -> dict[str, Tensor]:
        return {}


class Pretrained(SavedModel):
    """A model that videodit did not train."""

    def weights(self, expert: str) -> Lazy[Weight]:
        return lazily(BaseWeights.of(self.config, None).read(expert))


@dataclass(frozen=True)
class SavedCheckpoint(SavedModel):
    """The student of a checkpoint, which any strategy and number of ranks may have written."""

    record: Record
    checkpoint: Checkpoint
    ema: bool

    def weights(self, expert: str) -> Lazy[Tensor]:
        trained = trained_tensors(self.checkpoint, expert, ema=self.ema)
        needs_base = not trained or expert in self.record.base_digests
        init_from = InitialWeights(self.checkpoint, self.record).base() if needs_base else None
        return served_weights(BaseWeights.of(self.config, init_from), trained, self.record, expert)

    def factors(self, expert: str) -> dict[str, Tensor]:
        weights = InitialWeights(self.checkpoint, self.record)
        return weights.factors(self.config.model, expert, ema=self.ema)

    def describe(self) -> str:
        uses_ema = self.ema and self.config.ema.decay
        return f"{self.checkpoint.folder}{', the EMA of its weights' if uses_ema else ''}"

    def depends_on(self) -> list[str]:
        return [*super().depends_on(), self.checkpoint.folder.location]

    def held(self) -> AbstractContextManager[object]:
        return self.checkpoint.held()

    def metrics(self) -> bytes | None:
        return self.checkpoint.folder.parent.parent.read(METRICS)

    def _stored_recipe_state(self, expert: str) -> dict[str, Tensor]:
        return dict(join(self.checkpoint.read(f"{STUDENT}/{expert}.recipe")))


@dataclass(frozen=True)
class SavedExport(SavedModel):
    """An export of any format."""

    record: Record
    place: Store
    """Its folder, or a lone ComfyUI file."""

    def weights(self, expert: str) -> Lazy[Weight]:
        if self.record.layout == "lora":
            raise UserError(
                f"{self.location} holds only an adapter: give it as --lora, beside its base model"
            )
        if self.record.layout != "diffusers":
            return read_weights(self._open_packed(expert), cast(Layout, self.record.layout))
        if (self.place / expert).names():
            return lazily(open_folder(self.place / expert))
        return lazily(self._stored.recorded_base(self.config.model).read(expert))

    def factors(self, expert: str) -> dict[str, Tensor]:
        return self._stored.factors(self.config.model, expert)

    def describe(self) -> str:
        return str(self.place)

    def settings(self) -> dict[str, Any]:
        """Name its base on the Hub, if it has one, and not this folder, which may not last."""
        model = self.record.config["model"]
        is_on_the_hub = not any(str(v).startswith(("/", BY_CHECKSUM)) for v in model.values())
        if self.config.model.pretrained == self.place.location and is_on_the_hub:
            return super().settings() | {"model": model}
        return super().settings()

    def depends_on(self) -> list[str]:
        return [*super().depends_on(), self.place.location]

    def metrics(self) -> bytes | None:
        return run_of(self.place).read(METRICS)

    def _stored_recipe_state(self, expert: str) -> dict[str, Tensor]:
        if self.is_packed:
            amax = read_input_amax(self._open_packed(expert))
            return {f"{layer}.input_amax": value for layer, value in amax.items()}
        return read_file(self.place, f"{expert}.recipe.safetensors")

    @property
    def _stored(self) -> InitialWeights:
        return InitialWeights(self.place, self.record)

    def _open_packed(self, expert: str) -> Lazy[Tensor]:
        family, layout = self.config.model, cast(Layout, self.record.layout)
        if not self.place.is_file():
            return open_packed(self.place, layout, family, expert)
        stem = self.place.name.removesuffix(".safetensors")
        if len(family.experts()) > 1:  # either expert's file stands for both
            for label in family.expert_labels.values():
                stem = stem.removesuffix(f"_{label}")
        return open_packed(self.place.parent, layout, family, expert, stem)


class KeptAdapter(SavedExport):
    """A step in `RUN/adapters`, which is a whole model together with its run's base."""

    def weights(self, expert: str) -> Lazy[Weight]:
        return self._stored.served(self._stored.recorded_base(self.config.model), expert, ema=True)


def _packed(scales: WeightScales, read: Callable[[], Weight]) -> NVFP4Tensor:
    return scales.pack(values_of(read()))


def _find(location: str) -> tuple[Checkpoint | Store, Record] | None:
    """Return the checkpoint or export at `location`, or a run's newest. None may be pretrained."""
    folder = Store.at(paths.location(location))
    if is_step(folder) and folder.size(IN_CHECKPOINT) is None:
        folder = adapter_for(folder) or folder
        refuse_if_pruned(folder)
    if "://" not in location and not paths.exists(folder.location):
        return None
    location = folder.location
    if folder.is_file():
        return _in_one_file(folder)
    if record := open_export(folder):
        return folder, record
    checkpoint, export = Checkpoint.find(location), folder / "export"
    exported = Record.load_if_whole(export, IN_EXPORT)
    is_newest = checkpoint is None or (exported and exported.step > checkpoint.record.step)
    if is_newest and (record := open_export(export)):
        return export, record
    if checkpoint is None and ("://" in location or folder.size(METRICS) is not None):
        raise UserError(f"{location} is not a checkpoint, or a run that has one: check the path")
    return None if checkpoint is None else (checkpoint, checkpoint.record)


def _in_one_file(file: Store) -> tuple[Store, Record] | None:
    try:
        text = read_header(file.parent, file.name).metadata.get(IN_FILE)
    except Damaged:
        if has_mark(Path(file.location), FILE_MARK):
            raise
        return None  # it may be another program's weights, in another format
    return None if text is None else (file, Record.loads(text, file.location))


def _own_pipeline(place: Checkpoint | Store, record: Record) -> dict[str, Any]:
    """Return the config changes that make a whole exported pipeline its own `model.pretrained`."""
    if isinstance(place, Checkpoint) or not Path(place.location, INDEX).is_file():
        return {}
    model = record.config["model"]
    if paths.exists(model["pretrained"] or "") and not any(map(is_gone, model.values())):
        return {}  # encoded data knows that one
    check_contents(Path(place.location, INDEX))
    index = json.loads(Path(place.location, INDEX).read_text(encoding="utf-8"))
    parts = {name: value for name, value in index.items() if isinstance(value, list)}
    # A family with no `pipeline_index` lists only its scheduler.
    if "vae" not in parts or not all(library for library, _ in parts.values()):
        return {}
    own = dict.fromkeys([*parts, "revision"]) | {
        "from_scratch": False,
        "pretrained": place.location,
    }
    return {f"model.{key}": value for key, value in own.items() if key in model}


def _portable_kernels(record: Record) -> dict[str, Any]:
    """Return the config changes that choose kernels anew, since the run's may not run here."""
    return {
        f"precision.{key}": "auto" for key in record.config["precision"] if key.endswith("kernel")
    }


def _trained_in(recipe: Recipe, record: Record) -> bool:
    trained = record.config["precision"]
    if trained["_target_"] != recipe.target:
        return False
    return _same_arithmetic(recipe, type(recipe).model_validate(trained))


def _same_arithmetic(a: Recipe, b: Recipe) -> bool:
    """Return whether two precisions differ at most in their kernels and compute dtype."""
    return a.identity() | {"compute_dtype": None} == b.identity() | {"compute_dtype": None}
