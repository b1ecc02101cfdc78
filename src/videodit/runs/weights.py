"""The one place where a model's base weights, trained weights, EMA and LoRA are put together.

The *base* is what a run starts from: the pretrained or `init_from` weights, with any
`adapter.merge` files added. A checkpoint holds only what trains, so a LoRA run's base, and an
expert that did not train, are read again from where they came.

`starting_weights` goes to `assembly.assemble` for training, with the LoRA factors kept apart.
`served_weights` goes to sampling and to every export, with the EMA chosen and the LoRA merged in.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from torch import Tensor

from videodit.assembly import meta_model
from videodit.config.serving import BY_CHECKSUM, saved_family
from videodit.config.specs import Config
from videodit.core.chunks import Lazy, LazyChunk, as_chunks, join, lazily, overlay, read_each
from videodit.core.digest import digest_of
from videodit.core.errors import UserError
from videodit.core.paths import exists, paths_in
from videodit.lora import Adapter
from videodit.lora.adapter import AdapterFile
from videodit.lora.files import DIFFERENCE, as_changes, exported_factors
from videodit.lora.layer import DOWN, UP, merge
from videodit.lora.packed_base import pack, unpack
from videodit.methods.method import STUDENT
from videodit.models.adapters import (
    Given,
    given_files,
    initial_factors,
    shapes_of,
    with_differences,
    with_merged_files,
)
from videodit.models.family import Family, Weights, file_for
from videodit.quant import Dense
from videodit.quant.storage import Weight, read_weights, values_of
from videodit.quant.weight_scales import only_scales, scales_of
from videodit.runs.checkpoints import Checkpoint, is_step, run_of
from videodit.runs.chunk_files import open_chunks, open_folder
from videodit.runs.exports import open_export
from videodit.runs.inputs import relocated
from videodit.runs.lineage import (
    Ids,
    check_adapters,
    ids_of_family,
    ids_of_files,
    ids_of_merged,
    joined,
)
from videodit.runs.published import located
from videodit.runs.record import IN_EXPORT, Record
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
        if init_from and init_from.lora and expert in init_from.continued:
            base_digests.setdefault(expert, init_from.lora.record.base_digests[expert])
        base = _check_digest(base, base_digests, expert)
    elif role != STUDENT and (lora or not trainable):
        base = _check_digest(base, base_digests, part)
    if not lora:
        return base

    if checkpoint:
        return overlay(base, checkpoint.read(part))
    sources, factors = lora_start(role_config, expert, init_from)
    return chain(with_differences(base, sources), as_chunks(factors))


def lora_start(
    config: Config, expert: str, init_from: "InitialWeights | None"
) -> tuple[list[Given], Weights]:
    """Return what a new LoRA goes on from, and its factors. Reading those checks that it can."""
    family, lora = config.model, config.trainable.lora
    assert lora is not None
    sources = given_files(lora, family, expert)
    if init_from and init_from.lora and expert in init_from.continued:
        factors = init_from.lora.factors(family, expert)
        sources.insert(0, Given(f"init_from={config.init_from}", as_changes(factors)))
    model, _ = meta_model(family, Dense(), expert, config.trainable)
    return sources, initial_factors(lora, sources, family, model, expert, config.seed)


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
    factors = {name: tensors.pop(name)() for name in trained if is_factor(name)}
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


def lora_factors(
    trained: Lazy[Tensor], record: Record, read_base: Callable[[], Iterable[LazyChunk]]
) -> dict[str, Tensor]:
    """Return all that an adapter's file holds, which is nothing unless `trained` has a LoRA.

    The scale is multiplied into B, so a reader that takes alpha to be the rank is right. A weight
    that trained whole beside the LoRA comes as its difference from the base.
    """
    factors = {name: read() for name, read in trained.items() if is_factor(name)}
    factors = {n: t * _lora_scale(record) if n.endswith(UP) else t for n, t in factors.items()}
    if factors and (whole := [name for name in trained if name not in factors]):
        base = lazily(read_base())
        factors |= {n + DIFFERENCE: trained[n]().float() - base[n]().float() for n in whole}
    return factors


def rest_file(expert: str) -> str:
    """Name a kept adapter's file of the weights that trained whole beside an expert's LoRA."""
    return f"{expert}.rest.safetensors"


def read_file(folder: Store, name: str) -> dict[str, Tensor]:
    """Return the tensors of one of an export's small files, or none if it has no such file."""
    return {} if folder.size(name) is None else dict(join(open_chunks(folder, name)))


@dataclass(frozen=True)
class InitialWeights:
    """The checkpoint, kept adapter, dense export or calibrated model that `init_from` names.

    If it has a LoRA and the new run trains one, the new run goes on with those very factors. For
    the experts in `continued` these weights are then only the base, and `lora` has the factors.
    """

    source: Checkpoint | Store
    record: Record
    continued: tuple[str, ...] = ()
    lora: "InitialWeights | None" = None

    @classmethod
    def find(cls, location: str, config: Config | None = None) -> "InitialWeights":
        """Open them for a run of `config`, which may say where a LoRA's base has moved to."""
        given = Store.at(location)
        if is_step(given) and given.size(IN_EXPORT) is not None:
            places = [given]
        elif checkpoint := Checkpoint.find(location):
            return cls._for(checkpoint, checkpoint.record, run_of(checkpoint.folder), config)
        else:
            places = [given, given / "export"]
        for folder in places:
            if record := open_export(folder):
                return cls._for(folder, record, run_of(folder), config)
        raise UserError(
            f"init_from={location} is not a run, checkpoint or export of videodit's: check the "
            "path, or use model.pretrained for a diffusers pipeline"
        )

    @classmethod
    def _for(
        cls, source: Checkpoint | Store, record: Record, run: Store, config: Config | None
    ) -> "InitialWeights":
        record = located(relocated(record, run))
        if config is None:
            return cls(source, record)
        found = cls(source, _with_model_paths(record, config))
        # A teacher that starts from the same weights needs them merged, and shares the run's copy.
        starts = [config.role(name).init_from for name in config.method.roles()]
        is_shared = starts.count(config.init_from) > 1
        if not config.trainable.lora or is_shared or not found._can_be_continued(config.model):
            return found
        experts = tuple(e for e in config.model.trained_experts() if e in record.base_digests)
        return replace(found, continued=experts, lora=found)

    def _can_be_continued(self, family: Family) -> bool:
        """Return whether it has a LoRA, and the base of that is a trained one that is at hand."""
        record = self.record
        if record.layout not in ("diffusers", "lora") or not record.base_digests:
            return False
        if family.starts_random() and record.base is None:
            return False
        if isinstance(self.source, Checkpoint):
            return True
        names = [file_for("adapter", family, expert) for expert in record.models]
        return all(map(self.source.size, names)) and self.knows_its_base(family)

    def knows_its_base(self, family: Family) -> bool:
        """Return False for an export outside its run whose base held more than `family` does."""
        own = ids_of_family(family) if self.record.is_published else self.record.base_ids
        return joined(own, self.record.base_ids) == joined(own)

    def base(self) -> "InitialWeights | None":
        """Return the `RUN/base` of the run that made these, whose folder may have moved since."""
        if self.record.base is None:
            return None
        inside = self.source.folder if isinstance(self.source, Checkpoint) else self.source
        for folder in (run_of(inside) / BASE, *map(Store.at, paths_in(self.record.base))):
            if record := open_export(folder):
                return InitialWeights(folder, record)
        raise UserError(f"{inside} needs the frozen weights in {self.record.base}: put them back")

    def recorded_base(self, family: Family | None = None) -> BaseWeights:
        """Return the weights that the run which made these began with.

        `family` says where the pretrained model is now. By default it is the recorded one.
        """
        settings = self.record.config
        family = family or saved_family(settings["model"], "init_from needs the base of its LoRA")
        if not self.knows_its_base(family):
            raise UserError(
                f"{self.source} needs the fine-tuned model or the adapters that it was trained on, "
                "which only its run has: use the run, or give this as --lora on such a model"
            )
        merged_files = Adapter(merge=settings["adapter"]["merge"]).merge
        return BaseWeights(family, settings["seed"], merged_files, self.base())

    def has(self, expert: str) -> bool:
        """Return whether a new run takes the expert from here, and not from its own model."""
        if self._leaves_out_lora(expert):
            return bool(self.record.base or self.record.config["adapter"]["merge"])
        return self._has_own(expert) or bool((base := self.base()) and base.has(expert))

    def read(self, expert: str) -> Iterator[LazyChunk]:
        """Read an expert, with any LoRA merged in that is not continued. An EMA is not used."""
        if self._leaves_out_lora(expert):
            yield from self.recorded_base().read(expert)
        elif not self._has_own(expert) and (base := self.base()):
            yield from base.read(expert)
        elif self.record.layout == "modelopt":
            packed = self._packed(expert).items()
            yield from as_chunks((name, values_of(read())) for name, read in packed)
        elif isinstance(self.source, Store) and self.record.layout != "lora":
            yield from open_folder(self.source / expert)
        elif expert in self.record.base_digests:
            base_weights = self.recorded_base()
            yield from as_chunks(read_each(self.served(base_weights, expert, ema=False)))
        else:  # as chunks, so that each rank reads only its own
            assert isinstance(self.source, Checkpoint)
            yield from self.source.read(f"{STUDENT}/{expert}")

    def served(self, base: BaseWeights, expert: str, *, ema: bool) -> Lazy[Tensor]:
        """Return an expert of a checkpoint or a kept adapter, laid over its base."""
        if isinstance(self.source, Checkpoint):
            trained = trained_tensors(self.source, expert, ema=ema)
            return served_weights(base, trained, self.record, expert)
        factors = {n: t for n, t in self._exported(base.family, expert).items() if is_factor(n)}
        tensors = factors | read_file(self.source, rest_file(expert))
        lora = self.record.config["adapter"] | {"alpha": None}  # the factors hold the scale
        record = replace(self.record, config=self.record.config | {"adapter": lora})
        return served_weights(base, lazily(as_chunks(tensors.items())), record, expert)

    def factors(self, family: Family, expert: str, *, ema: bool = False) -> dict[str, Tensor]:
        """Return the `lora_factors` of an expert."""

        def read_base() -> Iterable[LazyChunk]:
            return self.recorded_base(family).read(expert)

        if isinstance(self.source, Checkpoint):
            trained = trained_tensors(self.source, expert, ema=ema)
            return lora_factors(trained, self.record, read_base)
        factors = self._exported(family, expert)
        if factors and all(map(is_factor, factors)):  # format 6 has no differences in that file
            if rest := read_file(self.source, rest_file(expert)):
                base = lazily(read_base())
                return factors | {n + DIFFERENCE: t - base[n]().float() for n, t in rest.items()}
            if self.record.config["adapter"].get("also_train"):
                raise UserError(
                    f"the adapter in {self.source} lacks the other weights that trained with it: "
                    "use its run"
                )
        return factors

    def lineage(self) -> tuple[Ids, Ids]:
        """Return the ids of what a new run's base takes from here, and of what its LoRA does."""
        record = (self.lora or self).record
        going_on = {e: ids for e, ids in record.trained_ids.items() if e in self.continued}
        merged = {e: ids for e, ids in record.trained_ids.items() if e not in going_on}
        return joined(record.base_ids, merged), going_on

    def weight_scales(self, expert: str) -> dict[str, Tensor]:
        """Return the scales that calibration chose for an expert, as a recipe's state."""
        if self.record.layout == "modelopt":
            return scales_of(self._packed(expert))
        if isinstance(self.source, Checkpoint):
            return only_scales(dict(join(self.source.read(f"{STUDENT}/{expert}.recipe"))))
        return only_scales(read_file(self.source, f"{expert}.recipe.safetensors"))

    def check(self, config: Config) -> None:
        """Raise UserError unless a run of `config` can start from these weights."""
        readable = ("diffusers", "modelopt") if self.record.calibration else ("diffusers",)
        is_kept_adapter = self.record.layout == "lora" and not self.record.is_published
        if self.record.layout not in readable and not (is_kept_adapter or self.continued):
            fix = "quantize without --format" if self.record.calibration else "use its run"
            if self.record.layout == "lora":
                fix = "use its run, or give it as adapter.init_from"
            raise UserError(f"init_from={config.init_from} has no weights to train: {fix}")
        if not (self.continued or any(map(self.has, config.model.experts()))):
            raise UserError(f"init_from={config.init_from} has none of this model's experts")
        for expert, saved in self.record.models.items():
            if expert in config.model.experts():
                self._check_channels(saved.get("in_channels"), expert, config)
        check_adapter_start(config, self)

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

    def _leaves_out_lora(self, expert: str) -> bool:
        return expert in self.continued and expert in self.record.base_digests

    def _has_own(self, expert: str) -> bool:
        if isinstance(self.source, Checkpoint):
            return self.source.has(f"{STUDENT}/{expert}")
        if self.record.layout == "lora":
            return expert in self.record.models
        return bool((self.source / expert).names())

    def _exported(self, family: Family, expert: str) -> dict[str, Tensor]:
        assert isinstance(self.source, Store)
        if not (tensors := read_file(self.source, file_for("adapter", family, expert))):
            return {}
        return exported_factors(tensors, shapes_of(family, expert))


def start_ids(config: Config, init_from: InitialWeights | None) -> tuple[Ids, Ids]:
    """Return the ids of what a new run's base holds, and of what its LoRA goes on from."""
    family, lora = config.model, config.trainable.lora
    base, going_on = _ids_before_files(config, init_from)
    base = joined(base, ids_of_files(config.adapter.merge, family))
    return base, joined(going_on, ids_of_files(lora.init_from if lora else (), family))


def check_adapter_start(config: Config, init_from: InitialWeights | None) -> None:
    """Raise UserError unless a new run can take its adapter files, and go on with any LoRA."""
    family, lora = config.model, config.trainable.lora
    files = config.adapter.merge + (lora.init_from if lora else ())
    model = f"init_from={config.init_from}" if init_from else family.origin()
    if files:
        check_adapters(files, family, joined(*_ids_before_files(config, init_from)), model)
    if not lora or not (lora.init_from or (init_from and init_from.continued)):
        return
    if init_from and init_from.continued and config.adapter.merge:
        raise UserError(
            f"{model} has a LoRA that would go on training on another base than its own: remove "
            "adapter.merge, or give that LoRA's file as adapter.init_from in place of init_from"
        )
    for expert in family.trained_experts():
        for _factor in lora_start(config, expert, init_from)[1]:
            pass  # reading a factor checks it


def _ids_before_files(config: Config, init_from: InitialWeights | None) -> tuple[Ids, Ids]:
    if init_from is None:
        return ids_of_family(config.model), {}
    base, going_on = init_from.lineage()
    return joined(base, ids_of_merged(init_from.record, config.model)), going_on


def _with_model_paths(record: Record, config: Config) -> Record:
    """Take the config's path for each part of the model that is gone. The base digest checks it."""
    model, own = record.config["model"], config.model.model_dump(mode="json")
    gone = [
        key
        for key, value in model.items()
        if str(value).startswith(BY_CHECKSUM) or (paths_in(value) and not exists(str(value)))
    ]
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


def is_factor(name: str) -> bool:
    return name.endswith((DOWN, UP))


def _lora_scale(record: Record) -> float:
    lora = record.config["adapter"]
    return (lora["alpha"] or lora["rank"]) / lora["rank"]
