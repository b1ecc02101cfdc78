"""The one place where a model's base weights, trained weights, EMA and LoRA are put together.

The *base* is what a run starts from: the pretrained or `init_from` weights, with any
`adapter.merge` files added. A checkpoint holds only what trains, so a LoRA run's base, and an
expert that did not train, are read again from where they came.

`starting_weights` goes to `assembly.assemble` for training, with the LoRA factors kept apart.
`served_weights` goes to sampling and to every export, with the EMA chosen and the LoRA merged in.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from pydantic import ValidationError
from torch import Tensor

from videodit.assembly import meta_model
from videodit.config.messages import explain_validation
from videodit.config.specs import Config
from videodit.config.targets import component
from videodit.core.chunks import Lazy, LazyChunk, as_chunks, join, lazily, overlay, read_each
from videodit.core.digest import digest_of
from videodit.core.errors import UserError
from videodit.core.paths import exists, paths_in
from videodit.lora import LoRA
from videodit.lora.adapter import AdapterFile
from videodit.lora.layer import DOWN, UP, merge
from videodit.lora.packed_base import pack, unpack
from videodit.methods.method import STUDENT
from videodit.models.adapters import initial_factors, with_merged_files
from videodit.models.family import Family
from videodit.quant import Dense
from videodit.quant.storage import Weight, read_weights, values_of
from videodit.quant.weight_scales import only_scales, scales_of
from videodit.runs.checkpoints import Checkpoint, run_of
from videodit.runs.chunk_files import open_chunks, open_folder
from videodit.runs.exports import open_export
from videodit.runs.inputs import relocated
from videodit.runs.record import Record
from videodit.runs.store import Store

BASE = "base"
"""The folder in which a run keeps the `init_from` weights that its checkpoints leave out."""


@dataclass(frozen=True)
class BaseWeights:
    """The weights that a run starts from."""

    family: Family
    seed: int
    merged_files: tuple[AdapterFile, ...]
    init_from: "InitialWeights | None"

    @classmethod
    def of(cls, config: Config, init_from: "InitialWeights | None") -> "BaseWeights":
        return cls(config.model, config.seed, config.adapter.merge, init_from)

    def read(self, expert: str) -> Iterable[LazyChunk]:
        """Read an expert from `init_from` or, if that run did not train it, from the family."""
        if self.init_from is not None and self.init_from.has(expert):
            weights = self.init_from.read(expert)
        else:
            weights = as_chunks(self.family.initial_weights(expert, self.seed))
        return with_merged_files(weights, self.merged_files, self.family, expert)


def starting_weights(
    config: Config,
    role: str,
    expert: str,
    *,
    checkpoint: Checkpoint | None,
    init_from: "InitialWeights | None",
    base_digests: dict[str, str],
) -> Iterable[LazyChunk]:
    """Return the weights with which one expert of a role starts or resumes training.

    The digest of a frozen base is added to `base_digests`, or checked against the one there.
    """
    trainable, part = config.trainables(role)[expert], f"{role}/{expert}"
    role_config, lora = config.role(role), trainable.lora if trainable else None
    if checkpoint and trainable and not lora:
        return checkpoint.read(part)

    base = BaseWeights.of(role_config, init_from).read(expert)
    if role == STUDENT and lora:
        base = _check_digest(base, base_digests, expert)
    elif role != STUDENT and (lora or not trainable):
        base = _check_digest(base, base_digests, part)
    if not lora:
        return base

    if checkpoint:
        return overlay(base, checkpoint.read(part))
    model, _ = meta_model(role_config.model, Dense(), expert, trainable)
    factors = initial_factors(lora, role_config.model, model, expert, role_config.seed)
    return chain(base, as_chunks(factors))


def trained_tensors(checkpoint: Checkpoint, expert: str, *, ema: bool) -> Lazy[Tensor]:
    """Return what a checkpoint holds of a student's expert, which is nothing if it did not train.

    With `ema`, each tensor that has an EMA is replaced by it.
    """
    part = f"{STUDENT}/{expert}"
    tensors = dict(lazily(checkpoint.read(part)))
    if ema:
        tensors.update(lazily(checkpoint.read(f"{part}.ema")))
    return tensors


def served_weights(
    base: BaseWeights, trained: Lazy[Tensor], record: Record, expert: str
) -> Lazy[Tensor]:
    """Return an expert as an ordinary model's parameters: `trained` over `base`, LoRA merged in.

    `trained` comes from `trained_tensors`, or from the ranks of a running job. Only the LoRA
    factors are read here. A quantized layer's weight is the very one that training quantized.
    """
    if not trained:
        return lazily(base.read(expert))
    tensors = dict(trained)
    if expert in record.base_digests:  # it trained a LoRA, and so left its base out
        checked = _check_digest(base.read(expert), dict(record.base_digests), expert)
        tensors = {**lazily(checked), **trained}
    factors = {name: tensors.pop(name)() for name in trained if _is_factor(name)}
    quantized = set(record.quantized_layers.get(expert, ()))
    rounded = set(record.rounded_layers.get(expert, ()))

    def read(name: str) -> Tensor:
        tensor, layer = tensors[name](), name.removesuffix(".weight")
        if layer in rounded:  # the LoRA trained beside a rounded base
            tensor = unpack(*pack(tensor, record.config["adapter"]["base"]))
        if layer + DOWN in factors:
            down, up = factors[layer + DOWN], factors[layer + UP]
            tensor = merge(tensor, down, up, _lora_scale(record), quantized=layer in quantized)
        return tensor.float()

    return {name: partial(read, name) for name in sorted(tensors)}


def lora_factors(trained: Lazy[Tensor], record: Record) -> dict[str, Tensor]:
    """Return the LoRA factors among `trained`, for an adapter file.

    The scale is multiplied into B, so a reader that takes alpha to be the rank is right.
    """
    factors = {name: read() for name, read in trained.items() if _is_factor(name)}
    return {n: t * _lora_scale(record) if n.endswith(UP) else t for n, t in factors.items()}


@dataclass(frozen=True)
class InitialWeights:
    """The checkpoint, dense export or calibrated model that `init_from` names."""

    source: Checkpoint | Store
    record: Record

    @classmethod
    def find(cls, location: str, config: Config | None = None) -> "InitialWeights":
        """Open them. If the base of their LoRA has moved, `config` may say where it is now."""
        if checkpoint := Checkpoint.find(location):
            own = relocated(checkpoint.record, checkpoint.folder.parent.parent)
            return cls(checkpoint, _with_model_paths(own, config) if config else own)
        for folder in (Store.at(location), Store.at(location) / "export"):
            if record := open_export(folder):
                return cls(folder, record)
        raise UserError(
            f"init_from={location} is not a run, checkpoint or export of videodit's: check the "
            "path, or use model.pretrained for a diffusers pipeline"
        )

    def base(self) -> "InitialWeights | None":
        """Return the `RUN/base` of the run that made these, whose folder may have moved since."""
        if self.record.base is None:
            return None
        inside = self.source.folder if isinstance(self.source, Checkpoint) else self.source
        for folder in (run_of(inside) / BASE, Store.at(self.record.base)):
            if record := open_export(folder):
                return InitialWeights(folder, record)
        raise UserError(f"{inside} needs the frozen weights in {self.record.base}: put them back")

    def has(self, expert: str) -> bool:
        """Return whether the expert is here, or in the `RUN/base` of the run that made these."""
        return self._has_own(expert) or bool((base := self.base()) and base.has(expert))

    def read(self, expert: str) -> Iterator[LazyChunk]:
        """Read an expert with any LoRA merged in. A checkpoint's EMA is not used."""
        if not self._has_own(expert) and (base := self.base()):
            yield from base.read(expert)
        elif self.record.layout == "modelopt":
            packed = self._packed(expert).items()
            yield from as_chunks((name, values_of(read())) for name, read in packed)
        elif isinstance(self.source, Store):
            yield from open_folder(self.source / expert)
        elif expert in self.record.base_digests:
            trained = trained_tensors(self.source, expert, ema=False)
            merged = served_weights(self._recorded_base(), trained, self.record, expert)
            yield from as_chunks(read_each(merged))
        else:  # as chunks, so that each rank reads only its own
            yield from self.source.read(f"{STUDENT}/{expert}")

    def weight_scales(self, expert: str) -> dict[str, Tensor]:
        """Return the scales that calibration chose for an expert, as a recipe's state."""
        if self.record.layout == "modelopt":
            return scales_of(self._packed(expert))
        if isinstance(self.source, Checkpoint):
            return only_scales(dict(join(self.source.read(f"{STUDENT}/{expert}.recipe"))))
        if self.source.size(file := f"{expert}.recipe.safetensors") is None:
            return {}
        return only_scales(dict(join(open_chunks(self.source, file))))

    def check(self, config: Config) -> None:
        """Raise UserError unless a run of `config` can start from these weights."""
        readable = ("diffusers", "modelopt") if self.record.calibration else ("diffusers",)
        if self.record.layout not in readable:
            fix = "quantize without --format" if self.record.calibration else "use its run"
            if self.record.layout == "lora":
                fix = "use its run, or give it as adapter.init_from"
            raise UserError(f"init_from={config.init_from} has no weights to train: {fix}")
        if not any(map(self.has, config.model.experts())):
            raise UserError(f"init_from={config.init_from} has none of this model's experts")
        for expert, saved in self.record.models.items():
            if expert in config.model.experts():
                self._check_channels(saved.get("in_channels"), expert, config)
        before, lora = self.record.config.get("adapter", {}), config.trainable.lora
        merged = {file["path"] for key in ("merge", "init_from") for file in before.get(key, ())}
        for file in config.adapter.merge + (lora.init_from if lora else ()):
            if file.path in merged:
                raise UserError(
                    f"the weights of init_from hold {file.path} already: remove it from `adapter`"
                )

    def _check_channels(self, saved: int | None, expert: str, config: Config) -> None:
        """Name the usual cause of weights that do not fit: they were made for another task."""
        wanted = getattr(config.model.build(expert), "config", {}).get("in_channels")
        if saved and wanted and saved != wanted:
            task = self.record.config["task"]["_target_"].rpartition(".")[2]
            raise UserError(
                f"init_from={config.init_from} was trained for {task} and takes {saved} input "
                f"channels, but this model, for task={config.task.label}, takes {wanted}: start "
                "from weights made for this task, or use a ti2v variant, which does both"
            )

    def _packed(self, expert: str) -> Lazy[Weight]:
        assert isinstance(self.source, Store)
        return read_weights(lazily(open_folder(self.source / expert)), "modelopt")

    def _has_own(self, expert: str) -> bool:
        if isinstance(self.source, Checkpoint):
            return self.source.has(f"{STUDENT}/{expert}")
        return bool((self.source / expert).names())

    def _recorded_base(self) -> BaseWeights:
        """Return the base of the LoRA run that made these, importing no class but its family."""
        settings = self.record.config
        try:
            family = component(Family)(settings["model"])
        except ValidationError as error:
            reason = explain_validation(error, ())
            raise UserError(f"init_from needs the base of its LoRA, and {reason}") from None
        assert isinstance(family, Family)
        merged_files = LoRA.model_validate(settings["adapter"]).merge
        return BaseWeights(family, settings["seed"], merged_files, self.base())


def _with_model_paths(record: Record, config: Config) -> Record:
    """Take the config's path for each part of the model that is gone. The base digest checks it."""
    model, own = record.config["model"], config.model.model_dump(mode="json")
    gone = [key for key, value in model.items() if paths_in(value) and not exists(str(value))]
    found = {key: own[key] for key in gone if own.get(key)}
    return replace(record, config=record.config | {"model": model | found})


def _check_digest(
    base: Iterable[LazyChunk], digests: dict[str, str], key: str
) -> Iterator[LazyChunk]:
    """Pass a base through, then record its digest under `key`, or compare it with the one there.

    `key` is the expert for the student, and `ROLE/EXPERT` for another role.
    """
    corners = {}
    for chunk in base:
        if chunk.region.is_first:  # training moves every weight, so one of each tells bases apart
            corners[chunk.region.name] = chunk.read(slice(1))[0, 0].bfloat16().item()
        yield chunk
    digest = digest_of(sorted(corners.items()))
    if digests.setdefault(key, digest) == digest:
        return
    if "/" in key:
        raise UserError(
            f"the frozen weights of {key} are not those that this run began with: put back what "
            "its model, init_from and adapter.merge named then"
        )
    raise UserError(
        f"the weights of {key} are not those that this run's adapter was trained on: put back "
        "what model.pretrained and adapter.merge named when it began"
    )


def _is_factor(name: str) -> bool:
    return name.endswith((DOWN, UP))


def _lora_scale(record: Record) -> float:
    return LoRA.model_validate(record.config["adapter"]).scale
