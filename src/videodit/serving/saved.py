"""A model wherever it is kept: a run, a checkpoint, an export of any format, or a pretrained id."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from videodit.config.overrides import key_of
from videodit.config.serving import compose_for_pretrained, with_overrides
from videodit.config.specs import Config
from videodit.core import paths
from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.core.pieces import Lazy, join, lazily
from videodit.export.layouts import Layout, Weight, read_input_amax, read_weights
from videodit.export.pipeline import INDEX
from videodit.lora import NoAdapter
from videodit.lora.files import exported_factors
from videodit.methods.method import STUDENT
from videodit.quant import Recipe
from videodit.runs.checkpoints import Checkpoint
from videodit.runs.export import file_for
from videodit.runs.folder import METRICS
from videodit.runs.piece_files import open_pieces, read_metadata
from videodit.runs.record import IN_EXPORT, IN_FILE, Record
from videodit.runs.store import Store
from videodit.runs.weights import InitialWeights, base_weights, folded, merged, split_adapter

PACKED_FILE, COMFYUI_STEM = "model.safetensors", "model"
_ON_ONE_DEVICE = {
    "strategy": {"_target_": "videodit.parallel.SingleDevice"},
    "trainer.devices": 1,
    "trainer.num_nodes": 1,
    "data.batch_size": 1,
    "log.quantization_every": 0,
    "roles": {},
    "validation.every": 1,
}


@dataclass(frozen=True)
class Saved(ABC):
    location: str
    config: Config
    """As it is served: on one device, and with the user's overrides."""
    record: Record | None
    recipe_is_its_own: bool = field(default=True, kw_only=True)

    @classmethod
    def open(cls, location: str, overrides: Sequence[str] = (), averaged: bool = True) -> "Saved":
        """`averaged` takes the weights' EMA if a checkpoint has one."""
        is_a_place = "://" in location or paths.exists(location)
        if (found := _find(paths.location(location)) if is_a_place else None) is None:
            return _Pretrained(location, compose_for_pretrained(location, overrides), None)
        place, record = found
        changes = _ON_ONE_DEVICE | _kernels(record) | _own_parts(place, record)
        as_trained = with_overrides(record.config, changes, _for_model(overrides))
        if not averaged and not (isinstance(place, Checkpoint) and as_trained.ema.decay):
            warn(f"{location} has no checkpoint with an EMA, so --no-ema changes nothing")
        saved: Saved
        if isinstance(place, Checkpoint):
            roles = {"roles": record.config.get("roles", {})}
            record = replace(record, config=as_trained.model_dump(mode="json") | roles)
            saved = _Trained(location, as_trained, record, replace(place, record=record), averaged)
        else:
            saved = _Exported(location, as_trained, record, place)
        keys = [key for key in map(key_of, overrides) if key.startswith("precision")]
        if saved.is_packed and not all(key.endswith(("kernel", "compute_dtype")) for key in keys):
            raise UserError(f"{location} is packed already: change the precision of its run")
        config = with_overrides(record.config, changes, overrides)
        return replace(saved.under(config.precision), config=config)

    @staticmethod
    def pretrained(config: Config) -> "Saved":
        """The dense model that a run of this config would start from, without any `init_from`."""
        dense = ["precision=bf16", f"precision.compute_dtype={config.precision.compute_dtype}"]
        changes = _ON_ONE_DEVICE | {"adapter": NoAdapter(merge=config.adapter.merge)}
        served = with_overrides(config.model_dump(mode="json"), changes, dense)
        return _Pretrained(config.model.origin(), served, None)

    def under(self, recipe: Recipe) -> "Saved":
        """The same weights, served in another precision."""
        same = _arithmetic(recipe) == _arithmetic(self.config.precision)
        config = self.config.model_copy(update={"precision": recipe})
        return replace(self, config=config, recipe_is_its_own=self.recipe_is_its_own and same)

    @property
    def is_packed(self) -> bool:
        record = self.record
        return bool(record and record.layout != "diffusers" and record.packed_layers)

    @abstractmethod
    def weights(self, expert: str) -> Lazy[Weight]:
        """By parameter, with any adapter merged in."""

    def describe(self) -> str:
        return self.location

    def settings(self) -> dict[str, Any]:
        """Its config, for an export's record."""
        roles = self.record.config.get("roles", {}) if self.record else {}
        return self.config.model_dump(mode="json") | {"roles": roles}

    def depends_on(self) -> list[str]:
        """The files and folders that its weights are read from, or would be on a resume."""
        config, lora = self.config, self.config.tuning.lora
        parts = [value for value in config.model.model_dump().values() if isinstance(value, str)]
        files = [file.path for file in config.adapter.merge + (lora.init_from if lora else ())]
        base = [self.record.base] if self.record and self.record.base else []
        return [*(part for part in parts if part.startswith("/")), *files, *base]

    def metrics(self) -> bytes | None:
        """Its run's `metrics.jsonl`, if it is still in that folder."""
        return None

    def input_amax(self, expert: str) -> dict[str, Tensor]:
        """By layer, if it has static activation scales."""
        state = self.recipe_state(expert).items()
        return {
            name.removesuffix(".input_amax"): t for name, t in state if name.endswith(".input_amax")
        }

    def recipe_state(self, expert: str) -> dict[str, Tensor]:
        return self._recipe_state(expert) if self.recipe_is_its_own else {}

    def factors(self, expert: str) -> dict[str, Tensor]:
        """Of the adapter that it trained, with its scale folded in."""
        return {}

    def _recipe_state(self, expert: str) -> dict[str, Tensor]:
        return {}


class _Pretrained(Saved):
    def weights(self, expert: str) -> Lazy[Weight]:
        return lazily(base_weights(self.config, None, expert))


@dataclass(frozen=True)
class _Trained(Saved):
    checkpoint: Checkpoint
    averaged: bool

    def weights(self, expert: str) -> Lazy[Weight]:
        record = self.checkpoint.record
        if not self.checkpoint.has(f"{STUDENT}/{expert}"):
            base = InitialWeights(self.checkpoint, record).base()
            return lazily(base_weights(self.config, base, expert))
        stored, factors = split_adapter(self.checkpoint, expert, self.averaged)
        own = lazily(stored)

        def read(name: str) -> Tensor:
            return dict(merged([(name, own[name]())], factors, record, expert))[name]

        return {name: partial(read, name) for name in own}

    def describe(self) -> str:
        has_average = self.averaged and self.config.ema.decay
        return f"{self.checkpoint.folder}{', the EMA of its weights' if has_average else ''}"

    def metrics(self) -> bytes | None:
        return self.checkpoint.folder.parent.parent.read(METRICS)

    def factors(self, expert: str) -> dict[str, Tensor]:
        if expert not in (record := self.checkpoint.record).base_digests:
            return {}
        return folded(split_adapter(self.checkpoint, expert, self.averaged)[1], record)

    def _recipe_state(self, expert: str) -> dict[str, Tensor]:
        return dict(join(self.checkpoint.read(f"{STUDENT}/{expert}.recipe")))


@dataclass(frozen=True)
class _Exported(Saved):
    place: Store
    """Its folder, or a lone ComfyUI file."""

    def weights(self, expert: str) -> Lazy[Weight]:
        assert self.record is not None
        if self.record.layout == "lora":
            raise UserError(
                f"{self.location} holds only an adapter: give it as --lora, beside its base model"
            )
        if self.record.layout != "diffusers":
            return read_weights(self._packed(expert), cast(Layout, self.record.layout))
        return lazily(InitialWeights(self.place, self.record).or_base(self.config, expert))

    def describe(self) -> str:
        return str(self.place)

    def settings(self) -> dict[str, Any]:
        """With the model that it was trained from, since this folder may not last."""
        assert self.record is not None
        own = self.config.model.pretrained == self.place.location
        return super().settings() | ({"model": self.record.config["model"]} if own else {})

    def depends_on(self) -> list[str]:
        return [*super().depends_on(), self.place.location]

    def metrics(self) -> bytes | None:
        return self.place.parent.read(METRICS)

    def factors(self, expert: str) -> dict[str, Tensor]:
        return exported_factors(self._tensors(file_for("adapter", self.config.model, expert)))

    def _recipe_state(self, expert: str) -> dict[str, Tensor]:
        if self.is_packed:
            amax = read_input_amax(self._packed(expert))
            return {f"{layer}.input_amax": value for layer, value in amax.items()}
        return self._tensors(f"{expert}.recipe.safetensors")

    def _tensors(self, name: str) -> dict[str, Tensor]:
        return {} if self.place.size(name) is None else dict(join(open_pieces(self.place, name)))

    def _packed(self, expert: str) -> Lazy[Tensor]:
        assert self.record is not None
        if self.record.layout == "modelopt":
            return lazily(open_pieces(self.place / expert, PACKED_FILE))
        family, folder, stem = self.config.model, self.place, COMFYUI_STEM
        if self.place.is_file():
            folder, stem = self.place.parent, self.place.name.removesuffix(".safetensors")
            for label in family.expert_labels.values() if len(family.experts()) > 1 else ():
                stem = stem.removesuffix(f"_{label}")
        return open_comfyui(folder, file_for(stem, family, expert), self.config, expert)


def open_comfyui(folder: Store, name: str, config: Config, expert: str) -> Lazy[Tensor]:
    """The expert's tensors, by diffusers' names. The file may hold other models too."""
    family = config.model
    modules = {name for name, _ in family.build(expert).named_modules()}
    stored = {
        family.adapted_name(key): read for key, read in lazily(open_pieces(folder, name)).items()
    }
    return {key: read for key, read in stored.items() if key.rpartition(".")[0] in modules}


def _find(location: str) -> tuple[Checkpoint | Store, Record] | None:
    """Of a run, its newest weights. None for what may be a pretrained model."""
    folder = Store.at(location)
    if folder.is_file():
        text = read_metadata(folder.parent, folder.name).get(IN_FILE)
        return None if text is None else (folder, Record.loads(text, location))
    if record := Record.load(folder, IN_EXPORT):
        return folder, record
    checkpoint, exported = Checkpoint.find(location), Record.load(folder / "export", IN_EXPORT)
    if exported and (checkpoint is None or exported.step > checkpoint.record.step):
        return folder / "export", exported
    if checkpoint is None and ("://" in location or folder.size(METRICS) is not None):
        raise UserError(f"{location} is no checkpoint, and no run that has one: check the path")
    return None if checkpoint is None else (checkpoint, checkpoint.record)


def _own_parts(place: Checkpoint | Store, record: Record) -> dict[str, Any]:
    """An export that is a whole pipeline needs nothing of the model that it was trained from."""
    if isinstance(place, Checkpoint) or not Path(place.location, INDEX).is_file():
        return {}
    if paths.exists(record.config["model"]["pretrained"] or ""):  # encoded data knows that one
        return {}
    index = json.loads(Path(place.location, INDEX).read_text(encoding="utf-8"))
    parts = {name: value for name, value in index.items() if isinstance(value, list)}
    if not all(library for library, _ in parts.values()):
        return {}
    return {"model.pretrained": place.location} | {
        f"model.{n}": ... for n in [*parts, "revision", "from_scratch"]
    }


def _kernels(record: Record) -> dict[str, Any]:
    """One that the run insisted on may not run here."""
    return {
        f"precision.{key}": "auto" for key in record.config["precision"] if key.endswith("kernel")
    }


def _for_model(overrides: Sequence[str]) -> list[str]:
    return [override for override in overrides if override.lstrip("+").startswith("model.")]


def _arithmetic(recipe: Recipe) -> dict[str, Any]:
    return {key: value for key, value in recipe.identity().items() if key != "compute_dtype"}
