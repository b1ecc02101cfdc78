"""Reading saved weights: a `Reader` for each layout, and how a model's parts are put together.

The *base* is what a run starts from: the pretrained or `init_from` weights, with any
`adapter.merge` files added. A checkpoint holds only what trains, so a LoRA run's base, and an
expert that did not train, are read again from where they came.

Other packages reach a reader only through `runs.saved.SavedModel`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from torch import Tensor

from videodit.config.serving import saved_family
from videodit.config.specs import Config
from videodit.core.chunks import Lazy, LazyChunk, as_chunks, join, lazily, overlay, read_each
from videodit.core.errors import Damaged, UserError
from videodit.files import paths
from videodit.files.checksums import digest_of
from videodit.files.inventory import has_mark
from videodit.files.store import Store
from videodit.files.tensor_files import open_chunks, open_folder
from videodit.lora.adapter import Adapter, AdapterFile
from videodit.lora.files import DIFFERENCE, as_changes, exported_factors
from videodit.lora.layer import DOWN, UP, merge, pack, unpack
from videodit.methods.method import STUDENT
from videodit.models.adapters import Given, shapes_of, split_at, with_merged_files
from videodit.models.family import Family, file_for
from videodit.models.sparse.vsa import GATE
from videodit.quant.learned import is_learned, split_learned
from videodit.quant.low_rank import is_branch
from videodit.quant.packed import OWN_STATE, read_input_amax, read_weights
from videodit.quant.storage import Layout, Storage, Weight, values_of
from videodit.quant.weight_scales import only_scales
from videodit.runs.checkpoints import Checkpoint, is_step, refuse_if_pruned, run_of, step_folders
from videodit.runs.lineage import has_random_base, ids_of_family, joined
from videodit.runs.migrate import with_differences_of_rest
from videodit.runs.record import (
    ADAPTERS,
    BASE,
    FILE_MARK,
    IN_CHECKPOINT,
    IN_EXPORT,
    Record,
    open_export,
)
from videodit.runs.side_files import (
    DEFAULT_STEM,
    WITHOUT_BRANCH,
    WITHOUT_FOLDS,
    branch_file,
    check_side_file,
    folds_file,
    packed_stem,
    read_side_file,
)


def find_reader(location: str, *, ema: bool, to_train: bool = False) -> "Reader | None":
    """Return the reader of the checkpoint or export at `location`, or of a run's newest.

    A kept adapter holds the EMA, so with `to_train` it does not stand in for a pruned checkpoint.
    """
    place = Store.at(paths.location(location))
    if is_step(place) and place.size(IN_CHECKPOINT) is None:
        if not to_train:
            place = adapter_for(place) or place
        refuse_if_pruned(place)
    if "://" not in location and not paths.exists(place.location):
        return None
    if place.is_file():
        return _file_reader(place)
    if reader := export_reader(place):
        return reader
    checkpoint = Checkpoint.find(place.location)
    if checkpoint is None:
        return export_reader(place / "export")
    exported = Record.load_if_whole(place / "export", IN_EXPORT)
    if exported and exported.step > checkpoint.record.step:
        return export_reader(place / "export")
    return CheckpointReader(checkpoint.folder, checkpoint.record, checkpoint, ema)


def export_reader(folder: Store) -> "Reader | None":
    """Return the reader of the export in a folder, or None if there is none."""
    record = open_export(folder)
    return _reader_of(folder, record) if record else None


def adapter_for(place: Store) -> Store | None:
    """Return the kept adapter of a checkpoint, pruned or not, or the newest one of a run."""
    if place.parent.name == "checkpoints":
        found = [place.parent.parent / ADAPTERS / place.name]
    else:
        found = list(step_folders(place / ADAPTERS).values())
    return next((each for each in reversed(found) if each.size(IN_EXPORT) is not None), None)


def _file_reader(file: Store) -> "Reader | None":
    try:
        record = Record.in_file(file)
    except Damaged:
        if has_mark(Path(file.location), FILE_MARK):
            raise
        return None  # it may be another program's weights, in another format
    if record and record.layout == "modelopt":  # its name does not say which expert it is
        if reader := export_reader(file.parent.parent):
            return reader
        raise UserError(f"{file} is a part of an export: name the folder that has {IN_EXPORT}")
    return _reader_of(file, record) if record else None


def _reader_of(place: Store, record: Record) -> "Reader":
    if record.layout not in _READERS:
        raise Damaged.file(place)
    return _READERS[record.layout](place, record)


# The readers


@dataclass(frozen=True)
class Reader(ABC):
    """Reads the tensors of one checkpoint or export, each when it is asked for.

    A `family` argument says where the pretrained model is now, for a base that is read again.
    """

    place: Store
    record: Record
    storage: Storage | None = field(default=None, kw_only=True)
    """How its precision packs weights, which is needed to read a format of a user's."""

    @abstractmethod
    def weights(self, family: Family, expert: str) -> Lazy[Weight]:
        """Return an expert's parameters by name, with any LoRA merged in."""

    def factors(self, family: Family, expert: str) -> dict[str, Tensor]:
        """Return the `lora_factors` of the LoRA that an expert trained, if any."""
        return {}

    def branch(self, family: Family, expert: str) -> dict[str, Tensor]:
        """Return the factors of the low-rank branch that `weights` need beside them, if any."""
        folder, stem = self._folder_and_stem(family)
        return read_branch(folder, self.record, family, expert, stem)

    def check_branches(self, family: Family) -> None:
        """Raise `Damaged` unless the file of each branch is there, and belongs to these weights."""
        for expert, own in self.record.branches.items():
            folder, stem = self._folder_and_stem(family)
            name = branch_file(self.record.layout, family, expert, stem)
            check_side_file(folder, name, [own], WITHOUT_BRANCH)

    def folds(self, family: Family, expert: str) -> dict[str, Tensor]:
        """Return how calibration changed the channels of an expert's layers."""
        folder, stem = self._folder_and_stem(family)
        return read_folds(folder, self.record, family, expert, stem)

    def recipe_state(self, family: Family, expert: str) -> dict[str, Tensor]:
        return self._read_file(f"{expert}.recipe.safetensors")

    def has(self, expert: str) -> bool:
        """Return whether a new run takes the expert from here, and not from its own model."""
        return self._has_own(expert) or bool((base := self.base()) and base.has(expert))

    def read(self, expert: str) -> Iterator[LazyChunk]:
        """Read an expert for a new run to train, with any LoRA merged in."""
        if not self._has_own(expert) and (base := self.base()):
            yield from base.read(expert)
        else:
            yield from self._read_own(expert)

    def instead_of_training(self) -> str | None:
        """Return what to do if a run cannot start from these weights, or None if it can."""
        return None

    def has_lora(self, family: Family) -> bool:
        """Return whether each expert's LoRA can be read apart from its base, and the base too."""
        is_at_hand = self._knows_its_base(family)
        return is_at_hand and all(self.factors(family, expert) for expert in self.record.models)

    def base(self) -> "Reader | None":
        """Return the `RUN/base` of the run that saved this, whose folder may have moved since."""
        if self.record.base is None:
            return None
        for folder in (run_of(self.place) / BASE, *map(Store.at, paths.paths_in(self.record.base))):
            if reader := export_reader(folder):
                return reader
        raise UserError(
            f"{self.place} needs the frozen weights in {self.record.base}: put them back"
        )

    def recorded_base(self, family: Family | None = None) -> "BaseWeights":
        """Return the weights that its run began with. The family defaults to the recorded one."""
        family, settings = family or self._recorded_family(), self.record.config
        if not self._knows_its_base(family):
            raise UserError(
                f"{self.place} needs the fine-tuned model or the adapters that it was trained on, "
                "which only its run has: use the run, or give this as --lora on such a model"
            )
        merged_files = Adapter(merge=settings["adapter"]["merge"]).merge
        return BaseWeights(family, settings["seed"], merged_files, self.base())

    def _branch_over_base(self, family: Family, expert: str) -> dict[str, Tensor]:
        """Return the branch of a LoRA run, which leaves calibration's own with its base."""
        if not (base := self.record.calibration and self.base()):
            return {}
        own = base.branch(family, expert)
        return served_branch(own, self.factors(family, expert), self.record, expert)

    def _folder_and_stem(self, family: Family) -> tuple[Store, str]:
        """Return where its files are, and what their names begin with. It may be one of them."""
        if not self.place.is_file():
            return self.place, DEFAULT_STEM
        stem = self.place.name.removesuffix(".safetensors")
        if len(family.experts()) > 1:  # either expert's file stands for both
            for label in family.expert_labels.values():
                stem = stem.removesuffix(f"_{label}")
        return self.place.parent, stem

    def _has_own(self, expert: str) -> bool:
        return bool((self.place / expert).names())

    def _read_own(self, expert: str) -> Iterable[LazyChunk]:
        return open_folder(self.place / expert)

    def _recorded_family(self) -> Family:
        return saved_family(self.record.config["model"], "init_from needs the base of its LoRA")

    def _knows_its_base(self, family: Family) -> bool:
        """Return False for an export outside its run whose base held more than `family` does."""
        own = ids_of_family(family) if self.record.is_published else self.record.base_ids
        return joined(own, self.record.base_ids) == joined(own)

    def _read_file(self, name: str) -> dict[str, Tensor]:
        """Return the tensors of one of an export's small files, or none if it has no such file."""
        return {} if self.place.size(name) is None else dict(join(open_chunks(self.place, name)))


@dataclass(frozen=True)
class CheckpointReader(Reader):
    """Reads the student of a checkpoint, which any strategy and number of ranks may have saved."""

    checkpoint: Checkpoint
    ema: bool
    """Whether each tensor that has an EMA is replaced by it."""

    def trained(self, expert: str) -> Lazy[Tensor]:
        """Return what the checkpoint holds of an expert, which is nothing if it did not train."""
        tensors = dict(lazily(self.checkpoint.read(f"{STUDENT}/{expert}")))
        if self.ema:
            tensors.update(lazily(self.checkpoint.read(f"{STUDENT}/{expert}.ema")))
        tensors.update(lazily(self._best(expert)))
        return tensors

    def weights(self, family: Family, expert: str) -> Lazy[Tensor]:
        def read_base() -> Iterable[LazyChunk]:
            return self.recorded_base(family).read(expert)

        return served_weights(self.trained(expert), self.record, expert, read_base)

    def factors(self, family: Family, expert: str) -> dict[str, Tensor]:
        def read_base() -> Iterable[LazyChunk]:
            return self.recorded_base(family).read(expert)

        return lora_factors(self.trained(expert), self.record, family, read_base)

    def branch(self, family: Family, expert: str) -> dict[str, Tensor]:
        if expert in self.record.base_digests:
            return self._branch_over_base(family, expert)
        return trained_branch(self.trained(expert))

    def folds(self, family: Family, expert: str) -> dict[str, Tensor]:
        return dict(join(self.checkpoint.read(f"{STUDENT}/{expert}.folds")))

    def recipe_state(self, family: Family, expert: str) -> dict[str, Tensor]:
        _, learned = split_learned(self.trained(expert))
        state = join(self.checkpoint.read(f"{STUDENT}/{expert}.recipe"))
        return dict(state) | dict(read_each(learned))

    def has_lora(self, family: Family) -> bool:
        return True

    def _has_own(self, expert: str) -> bool:
        return self.checkpoint.has(f"{STUDENT}/{expert}")

    def _read_own(self, expert: str) -> Iterable[LazyChunk]:
        if expert in self.record.base_digests:
            return as_chunks(read_each(self.weights(self._recorded_family(), expert)))
        chunks = self.checkpoint.read(f"{STUDENT}/{expert}")  # each rank reads only its own
        chunks = overlay(chunks, self._best(expert))
        return (c for c in chunks if not (is_learned(c.region.name) or is_branch(c.region.name)))

    def _best(self, expert: str) -> Iterator[LazyChunk]:
        """Read what had trained at the step with the least held-out error, if the run keeps it."""
        return self.checkpoint.read(f"{STUDENT}/{expert}.best")


class _DiffusersReader(Reader):
    """Reads a dense export, or a run's copy of its base."""

    def weights(self, family: Family, expert: str) -> Lazy[Tensor]:
        if self._has_own(expert):
            return lazily(self._read_own(expert))
        return lazily(self.recorded_base(family).read(expert))

    def factors(self, family: Family, expert: str) -> dict[str, Tensor]:
        if not (tensors := self._read_file(file_for("adapter", family, expert))):
            return {}
        factors = exported_factors(tensors, shapes_of(family, expert))
        trained_more = self.record.config["adapter"].get("also_train")
        if not trained_more or has_random_base(self.record, family):
            return factors
        rest = partial(self._read_file, rest_file(expert))
        return with_differences_of_rest(
            factors, rest, lambda: self.recorded_base(family).read(expert)
        )


class _LoRAReader(_DiffusersReader):
    """Reads an export of a LoRA. One in `RUN/adapters` is a whole model with its run's base."""

    def weights(self, family: Family, expert: str) -> Lazy[Tensor]:
        if not is_step(self.place):
            raise UserError(
                f"{self.place} holds only an adapter: give it as --lora, beside its base model"
            )
        return self._over_base(family, expert)

    def branch(self, family: Family, expert: str) -> dict[str, Tensor]:
        return self._branch_over_base(family, expert) if is_step(self.place) else {}

    def folds(self, family: Family, expert: str) -> dict[str, Tensor]:
        base = self.base() if self.record.calibration and is_step(self.place) else None
        return base.folds(family, expert) if base else {}

    def recipe_state(self, family: Family, expert: str) -> dict[str, Tensor]:
        base = self.base() if self.record.lora_rounding == "beside" else None
        scales = only_scales(base.recipe_state(family, expert)) if base else {}
        return scales | super().recipe_state(family, expert)

    def instead_of_training(self) -> str | None:
        # Only a kept adapter has the weights that trained whole beside the LoRA.
        lacks_weights = self.record.config["adapter"].get("also_train") and not is_step(self.place)
        if self.record.is_published or lacks_weights:
            return "use its run, or give it as adapter.init_from"
        return None

    def _has_own(self, expert: str) -> bool:
        return expert in self.record.models

    def _read_own(self, expert: str) -> Iterable[LazyChunk]:
        return as_chunks(read_each(self._over_base(self._recorded_family(), expert)))

    def _over_base(self, family: Family, expert: str) -> Lazy[Tensor]:
        base = self.recorded_base(family)
        stored = self._read_file(file_for("adapter", family, expert))
        stored = exported_factors(stored, shapes_of(family, expert))
        tensors = {n: t for n, t in stored.items() if is_factor(n)}
        trained = lazily(as_chunks((tensors | self._read_file(rest_file(expert))).items()))
        lora = self.record.config["adapter"] | {"alpha": None}  # the factors hold the scale
        record = replace(self.record, config=self.record.config | {"adapter": lora})
        return served_weights(trained, record, expert, partial(base.read, expert))


class _ModelOptReader(Reader):
    """Reads an export in ModelOpt's layout, which `quant.packed` decodes."""

    def weights(self, family: Family, expert: str) -> Lazy[Weight]:
        return read_weights(self._stored(family, expert), "modelopt", self.storage)

    def recipe_state(self, family: Family, expert: str) -> dict[str, Tensor]:
        amax = read_input_amax(self._stored(family, expert))
        scales = {f"{layer}.input_amax": value for layer, value in amax.items()}
        return self._own_state(family, expert) | scales

    def instead_of_training(self) -> str | None:
        return None if self.record.calibration else "use its run"

    def _read_own(self, expert: str) -> Iterable[LazyChunk]:
        weights = read_weights(_open_modelopt(self.place / expert), "modelopt")
        return as_chunks((name, values_of(read())) for name, read in weights.items())

    def _stored(self, family: Family, expert: str) -> Lazy[Tensor]:
        return open_packed(self.place, "modelopt", family, expert)

    def _own_state(self, family: Family, expert: str) -> dict[str, Tensor]:
        return super().recipe_state(family, expert)


class _ComfyUIReader(_ModelOptReader):
    """Reads ComfyUI's files: those in an export's folder, or a lone one."""

    def weights(self, family: Family, expert: str) -> Lazy[Weight]:
        return read_weights(self._stored(family, expert), "comfyui")

    def instead_of_training(self) -> str | None:
        return "quantize without --format" if self.record.calibration else "use its run"

    def _stored(self, family: Family, expert: str) -> Lazy[Tensor]:
        folder, stem = self._folder_and_stem(family)
        if not self.place.is_file():
            stem = packed_stem(stem, bool(self.record.branches))
        return open_packed(folder, "comfyui", family, expert, stem)

    def _own_state(self, family: Family, expert: str) -> dict[str, Tensor]:
        stored = self._stored(family, expert).items()
        return {k.removeprefix(OWN_STATE): read() for k, read in stored if k.startswith(OWN_STATE)}


_READERS: dict[str, Callable[[Store, Record], Reader]] = {
    "diffusers": _DiffusersReader,
    "lora": _LoRAReader,
    "modelopt": _ModelOptReader,
    "comfyui": _ComfyUIReader,
}


def rest_file(expert: str) -> str:
    """Name a kept adapter's file of the weights that trained whole beside an expert's LoRA."""
    return f"{expert}.rest.safetensors"


def packed_file(layout: Layout, family: Family, expert: str, stem: str = DEFAULT_STEM) -> str:
    """Return the path of an expert's file within an export."""
    if layout == "modelopt":
        return f"{expert}/{stem}.safetensors"
    return file_for(stem, family, expert)


def open_packed(
    folder: Store, layout: Layout, family: Family, expert: str, stem: str = DEFAULT_STEM
) -> Lazy[Tensor]:
    """Return an expert's stored tensors, still encoded, under diffusers' names."""
    if layout == "modelopt":
        return _open_modelopt(folder / expert)
    stored = lazily(open_chunks(folder, packed_file(layout, family, expert, stem)))
    # A ComfyUI file has the makers' own names, and may hold other models too.
    modules = {name for name, _ in family.build(expert).named_modules()}
    own = {key: read for key, read in stored.items() if key.startswith(OWN_STATE)}
    renamed = {family.adapted_name(key): read for key, read in stored.items() if key not in own}
    return own | {key: read for key, read in renamed.items() if key.rpartition(".")[0] in modules}


def _open_modelopt(folder: Store) -> Lazy[Tensor]:
    """Open one file, or a pipeline's shards. In vLLM-Omni's, a feed-forward has other names."""
    return {
        key.replace(".net_", ".net."): read for key, read in lazily(open_folder(folder)).items()
    }


def read_branch(
    folder: Store, record: Record, family: Family, expert: str, stem: str
) -> dict[str, Tensor]:
    """Return an expert's branch under our names, from a file in diffusers' keys or ComfyUI's."""
    if expert not in record.branches:
        return {}
    file, factors = branch_file(record.layout, family, expert, stem), {}
    for key, t in read_side_file(folder, file, record.branches[expert], WITHOUT_BRANCH).items():
        layer, _, factor = key.removeprefix("transformer.").rpartition(".lora_")
        layer = family.adapted_name(f"{layer}.weight").removesuffix(".weight")
        factors[layer + (DOWN if factor == "A.weight" else UP)] = t.float()
    return factors


def read_folds(
    folder: Store, record: Record, family: Family, expert: str, stem: str
) -> dict[str, Tensor]:
    """Return an expert's folds, or none if their file was left behind."""
    if (
        not record.folds.get(expert)
        or folder.size(file := folds_file(family, expert, stem)) is None
    ):
        return {}
    stored = read_side_file(folder, file, record.folds[expert], WITHOUT_FOLDS)
    return {name: t if t.is_floating_point() else t.long() for name, t in stored.items()}


# Putting a model together


class Experts(Protocol):
    """Saved weights of some of a family's experts, such as those that `init_from` names."""

    def has(self, expert: str) -> bool: ...

    def read(self, expert: str) -> Iterator[LazyChunk]: ...


@dataclass(frozen=True)
class BaseWeights:
    """The weights that a run starts from."""

    family: Family
    seed: int
    merged_files: tuple[AdapterFile, ...]
    init_from: Experts | None

    @classmethod
    def of(cls, config: Config, init_from: Experts | None) -> "BaseWeights":
        return cls(config.model, config.seed, config.adapter.merge, init_from)

    def read(self, expert: str) -> Iterable[LazyChunk]:
        """Read an expert from `init_from` or, if that run did not train it, from the family."""
        if self.init_from is not None and self.init_from.has(expert):
            weights = self.init_from.read(expert)
        else:
            weights = as_chunks(self.family.initial_weights(expert, self.seed))
        whole = self.family.completed(expert, weights)
        return with_merged_files(whole, self.merged_files, self.family, expert)


def served_weights(
    trained: Lazy[Tensor], record: Record, expert: str, read_base: Callable[[], Iterable[LazyChunk]]
) -> Lazy[Tensor]:
    """Return an expert as an ordinary model's parameters: `trained` over its base, LoRA merged in.

    `trained` comes from a reader, or from the ranks of a running job. Only the LoRA factors are
    read here. A quantized layer's weight is the very one that training quantized, so it lacks a
    LoRA that trained beside it, which is in `served_branch`.
    """
    if not trained:
        return lazily(read_base())
    trained, _ = split_learned(trained)  # those are a part of the recipe's state
    trained = {name: read for name, read in trained.items() if not is_branch(name)}
    tensors = dict(trained)
    if expert in record.base_digests:  # it trained a LoRA, and so left its base out
        checked = check_digest(read_base(), dict(record.base_digests), expert)
        tensors = {**lazily(checked), **trained}
    factors = {name: tensors.pop(name)() for name in trained if is_factor(name)}
    quantized = (
        set() if record.lora_rounding == "after" else {*record.quantized_layers.get(expert, ())}
    )
    unmerged = quantized if record.lora_rounding == "beside" else set()
    rounded = set(record.rounded_layers.get(expert, ()))

    def read(name: str) -> Tensor:
        tensor, layer = tensors[name](), name.removesuffix(".weight")
        if layer in rounded:  # the LoRA trained beside a rounded base
            tensor = unpack(*pack(tensor, record.config["adapter"]["base"]))
        if layer + DOWN in factors and layer not in unmerged:
            down, up = factors[layer + DOWN], factors[layer + UP]
            tensor = merge(tensor, down, up, _lora_scale(record), quantized=layer in quantized)
        return tensor.float()

    return {name: partial(read, name) for name in sorted(tensors)}


def served_branch(
    own: dict[str, Tensor], factors: Mapping[str, Tensor], record: Record, expert: str
) -> dict[str, Tensor]:
    """Return calibration's `own` branch, with the `lora_factors` that trained beside its codes."""
    if record.lora_rounding != "beside":
        return own
    both = [Given("branch", as_changes(own)), Given("LoRA", as_changes(factors))]
    return split_at(both, record.quantized_layers.get(expert, ()))[0]


def trained_branch(trained: Lazy[Tensor]) -> dict[str, Tensor]:
    """Return the calibration's branch among a run's tensors, as `SavedModel.branch` names it."""
    own = (name for name in trained if is_branch(name))
    return {name.replace(".branch.", ".lora."): trained[name]() for name in own}


def lora_factors(
    trained: Lazy[Tensor],
    record: Record,
    family: Family,
    read_base: Callable[[], Iterable[LazyChunk]],
) -> dict[str, Tensor]:
    """Return all that an adapter's file holds, which is nothing unless `trained` has a LoRA.

    The scale is multiplied into B, so a reader that takes alpha to be the rank is right. A weight
    that trained whole beside the LoRA comes as its difference from the base, unless that is random.
    """
    factors = {name: read() for name, read in trained.items() if is_factor(name)}
    factors = {n: t * _lora_scale(record) if n.endswith(UP) else t for n, t in factors.items()}
    whole = [name for name in trained if name not in factors and not is_learned(name)]
    if factors and whole and not has_random_base(record, family):
        base = lazily(read_base())
        factors |= {n + DIFFERENCE: trained[n]().float() - base[n]().float() for n in whole}
    return factors


def check_digest(
    base: Iterable[LazyChunk], digests: dict[str, str], key: str
) -> Iterator[LazyChunk]:
    """Pass a base through, then record its digest under `key`, or compare it with the one there.

    `key` is the expert for the student, and `ROLE/EXPERT` for another role.
    """
    corners = {}
    for chunk in base:
        # Training moves every weight, so one of each tells bases apart. A base may gain gates.
        if chunk.region.is_first and GATE not in chunk.region.name:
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
