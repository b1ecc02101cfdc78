"""Reading the weights of a checkpoint or an export, for `init_from` and for serving a LoRA."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from videodit.config.serving import saved_family
from videodit.config.specs import Config
from videodit.core.chunks import Lazy, LazyChunk, as_chunks, join, lazily, read_each
from videodit.core.errors import UserError
from videodit.files.paths import paths_in
from videodit.files.store import Store
from videodit.files.tensor_files import open_chunks, open_folder
from videodit.lora import Adapter
from videodit.lora.files import DIFFERENCE, exported_factors
from videodit.methods.method import STUDENT
from videodit.models.adapters import (
    shapes_of,
)
from videodit.models.family import Family, file_for
from videodit.quant.storage import Weight, read_weights, values_of
from videodit.quant.weight_scales import only_scales, scales_of
from videodit.runs.checkpoints import Checkpoint, is_step, run_of
from videodit.runs.exports import open_export
from videodit.runs.inputs import relocated
from videodit.runs.lineage import (
    Ids,
    has_random_base,
    ids_of_family,
    joined,
    with_ids,
)
from videodit.runs.published import is_gone, located
from videodit.runs.record import BASE, IN_EXPORT, Record
from videodit.runs.weights import (
    BaseWeights,
    is_factor,
    lora_factors,
    served_weights,
    trained_tensors,
)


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
        found = cls(source, _with_model_paths(with_ids(record, run, config.model), config))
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
        is_at_hand = self.knows_its_base(family)
        return is_at_hand and all(self.factors(family, expert) for expert in record.models)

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
            return lora_factors(trained, self.record, family, read_base)
        factors = self._exported(family, expert)
        has_differences = not all(map(is_factor, factors))
        if not factors or has_differences or has_random_base(self.record, family):
            return factors
        if rest := read_file(self.source, rest_file(expert)):  # format 6 has them only there
            base = lazily(read_base())
            return factors | {n + DIFFERENCE: t - base[n]().float() for n, t in rest.items()}
        if self.record.config["adapter"].get("also_train"):  # and in a dense export, nowhere
            return {}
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


def _with_model_paths(record: Record, config: Config) -> Record:
    """Take the config's path for each part of the model that is gone. The base digest checks it."""
    model, own = record.config["model"], config.model.model_dump(mode="json")
    gone = [key for key, value in model.items() if is_gone(value)]
    found = {key: own[key] for key in gone if own.get(key)}
    return replace(record, config=record.config | {"model": model | found})
