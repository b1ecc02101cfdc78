"""A saved model, wherever it is kept: a run, a checkpoint, an export or a pretrained model.

`SavedModel.open` is for sampling, exporting, quantizing and comparing, and `SavedModel.for_run`
for `init_from`. Which files hold the weights is known only to its reader, in `runs.weights`.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from videodit.config.overrides import key_of
from videodit.config.own_code import code_digests, edited
from videodit.config.serving import (
    BY_CHECKSUM,
    classes_of,
    compose_for_pretrained,
    method_traits,
    serving_config,
    with_moved_classes,
    without_data,
)
from videodit.config.specs import Config
from videodit.config.targets import shipped_targets, target_class
from videodit.core.chunks import Chunk, Lazy, LazyChunk, Region, lazily
from videodit.core.console import counted, warn
from videodit.core.errors import UserError
from videodit.files import paths
from videodit.files.inventory import check_contents
from videodit.files.store import Store
from videodit.files.tensor_files import is_whole
from videodit.lora import NoAdapter
from videodit.lora.adapter import AdapterFile
from videodit.lora.files import as_changes, read_settings
from videodit.lora.folds import folded
from videodit.models.adapters import (
    Given,
    attach,
    check_only_for_experts,
    shapes_of,
    split_at,
    with_changes,
)
from videodit.models.repository import INDEX
from videodit.quant import NVFP4Tensor, Recipe
from videodit.quant.learned import split_learned
from videodit.quant.storage import Weight, values_of
from videodit.quant.weight_scales import WeightScales, only_scales, scales_of
from videodit.runs.checkpoints import Checkpoint, run_of, step_name
from videodit.runs.folder import METRICS
from videodit.runs.inputs import relocated
from videodit.runs.lineage import (
    Ids,
    check_adapters,
    id_of_values,
    ids_of_family,
    ids_of_files,
    is_made_for,
    joined,
    with_ids,
)
from videodit.runs.published import is_gone, located
from videodit.runs.record import Record
from videodit.runs.weights import BaseWeights, CheckpointReader, Reader, export_reader, find_reader


@dataclass(frozen=True)
class SavedModel:
    """A model's config and the way to its weights. Opening one reads no weights."""

    location: str
    config: Config
    """What it is used under: its own config on one device, or that of a run that starts from it."""
    record: Record | None
    """What its run recorded. A pretrained model has none."""
    _reader: Reader | None = field(default=None, kw_only=True)
    """A pretrained model has none: its family reads it."""
    in_trained_precision: bool = field(default=True, kw_only=True)
    """Whether `config.precision` computes what the run's own precision did."""
    merged_files: tuple[AdapterFile, ...] = field(default=(), kw_only=True)
    """LoRA files that are added to its weights."""
    continued: tuple[str, ...] = field(default=(), kw_only=True)
    """The experts whose LoRA a new run goes on training. `read` gives only the base of these."""
    _copy: Reader | None = field(default=None, kw_only=True)
    """A new run's own copy of all that `read` gives."""

    # Opening

    @staticmethod
    def open(
        location: str, overrides: Sequence[str] = (), ema: bool = True, classes: Sequence[str] = ()
    ) -> "SavedModel":
        """Open whatever is at `location`. With `ema`, a checkpoint's EMA replaces its weights.

        `classes` are `_target_` overrides for a command on several models. Each one applies only
        to a model that has that class, though it may have been in another module then.
        """
        for key, _, target in (text.partition("=") for text in classes):
            target_class({"_target_": target}, object, key.partition(".")[0])  # the user trusts it
        if (reader := find_reader(location, ema=ema)) is None:
            given = Store.at(paths.location(location))
            is_run = "://" in location or (
                paths.exists(location) and given.size(METRICS) is not None
            )
            if is_run and not given.is_file():
                raise UserError(
                    f"{given} is not a checkpoint, or a run that has one: check the path"
                )
            return SavedModel(location, compose_for_pretrained(location, overrides), None)
        run, is_checkpoint = run_of(reader.place), isinstance(reader, CheckpointReader)
        record = located(relocated(reader.record, run))
        if not is_checkpoint and run.size(METRICS) is None:  # it may be a download
            record = replace(record, config=without_data(record.config))
        settings = with_moved_classes(record.config, [*overrides, *classes])
        has_moved, record = settings != record.config, replace(record, config=settings)
        # The run's kernels may not run here.
        kernels = [key for key in record.config["precision"] if key.endswith("kernel")]
        changes = {f"precision.{key}": "auto" for key in kernels}
        changes |= _own_pipeline(reader.place, record)
        config = serving_config(record.config, record.method_traits, changes, overrides)
        if not ema and not (is_checkpoint and config.ema.decay):
            warn(f"{location} has no checkpoint with an EMA, so --no-ema changes nothing")
        for target in edited(record.code, code_digests(config)) if has_moved else ():
            warn(f"the code of {target} has been edited since {location} was trained with it")
        record = with_ids(record, run, config.model)
        saved = SavedModel(
            location,
            config,
            record,
            _reader=replace(reader, record=record, storage=config.precision.storage),
            in_trained_precision=_trained_in(config.precision, record),
        )
        saved._check_precision(record, overrides)
        if not is_checkpoint:
            reader.check_branches(config.model)
        return saved

    def _check_precision(self, record: Record, overrides: Sequence[str]) -> None:
        """Raise UserError if the overrides would round weights that are rounded already."""
        location, config = self.location, self.config
        keys = [key for key in map(key_of, overrides) if key.startswith("precision")]
        if config.precision.target == record.config["precision"]["_target_"]:
            keys = [key for key in keys if key != "precision._target_"]  # it only vouches for it
        keeps = all(key.endswith(("kernel", "compute_dtype")) for key in keys)
        if not keeps:
            self.check_can_be_unpacked()
        if self.is_packed and not (keeps or config.precision.runs_other_formats):
            raise UserError(
                f"{location} is packed already: change the precision of its run, or use "
                "precision=int8, which runs its weights on 8-bit units"
            )
        is_same = self.in_trained_precision
        if record.calibration and not is_same and config.precision.keeps_calibrated_scales:
            raise UserError(
                f"{location} was calibrated for its own precision, and another would round it a "
                "second time: give those settings to `videodit quantize`, with the dense model"
            )

    @staticmethod
    def pretrained(config: Config) -> "SavedModel":
        """Return the dense model that a run of `config` would start from without `init_from`."""
        dense = ["precision=bf16", f"precision.compute_dtype={config.precision.compute_dtype}"]
        no_lora = {"adapter": NoAdapter(merge=config.adapter.merge).model_dump(mode="json")}
        settings = config.model_dump(mode="json")
        served = serving_config(settings, method_traits(config.method), no_lora, dense)
        return SavedModel(config.model.origin(), served, None)

    @staticmethod
    def for_run(config: Config) -> "SavedModel":
        """Open `config.init_from`, or raise UserError if the run cannot start from it.

        A checkpoint gives its weights, and not their EMA. The classes that trained it are not
        needed, but for the family of a LoRA's base.
        """
        location, family = str(config.init_from), config.model
        if (reader := find_reader(location, ema=False, to_train=True)) is None:
            raise UserError(
                f"init_from={location} is not a run, checkpoint or export of videodit's: check the "
                "path, or use model.pretrained for a diffusers pipeline"
            )
        run = run_of(reader.place)
        record = with_ids(located(relocated(reader.record, run)), run, family)
        # The new run says where each part of the model that is gone is now. `check_digest` checks.
        model, own = record.config["model"], family.model_dump(mode="json")
        found = {key: own[key] for key, value in model.items() if is_gone(value) and own.get(key)}
        settings = record.config | {"model": model | found}
        record = replace(record, config=with_moved_classes(settings, classes_of(config)))
        reader = replace(reader, record=record)
        continued = _continued_experts(reader, config)
        saved = SavedModel(location, config, record, _reader=reader, continued=continued)

        if not continued and (fix := reader.instead_of_training()):
            raise UserError(f"init_from={location} has no weights to train: {fix}")
        if not (continued or any(map(saved.has, family.experts()))):
            raise UserError(f"init_from={location} has none of this model's experts")
        _check_channels(record, config)
        return saved

    @staticmethod
    def base_of(checkpoint: Checkpoint, config: Config) -> "SavedModel | None":
        """Open the copy that a checkpoint's run keeps of the student's `init_from`, if any."""
        reader = CheckpointReader(checkpoint.folder, checkpoint.record, checkpoint, False).base()
        return _own_copy(reader, config)

    @staticmethod
    def copy_in(folder: Store, config: Config) -> "SavedModel | None":
        """Open the copy that a run keeps in `folder` of a role's `init_from`, if it is there."""
        return _own_copy(export_reader(folder), config)

    # What it is, and its variations

    def with_precision(self, recipe: Recipe) -> "SavedModel":
        """Return the same weights, served in another precision."""
        same = self.in_trained_precision and _same_arithmetic(recipe, self.config.precision)
        sampler = self.config.validation.under(recipe)
        config = self.config.model_copy(update={"precision": recipe, "validation": sampler})
        return replace(self, config=config, in_trained_precision=same)

    def with_adapters(self, adapters: Sequence[AdapterFile]) -> "SavedModel":
        """Return the model that holds these LoRAs, for an export.

        They are merged into its weights. Beside codes, which that would round again, they join its
        branch.
        """
        if not adapters:
            return self
        check_only_for_experts(adapters, self.config.model)
        merged = replace(self, merged_files=(*self.merged_files, *adapters))
        if self.record is None:
            return merged
        return replace(merged, record=replace(self.record, base_ids=merged.base_ids(), scores={}))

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

    @cached_property
    def has_branch(self) -> bool:
        return any(map(self.branch, self.config.model.experts()))

    @cached_property
    def lacks_folds(self) -> bool:
        """Whether calibration may have changed its channels, and its files do not say how."""
        if not (self.record and self.record.calibration):
            return False
        ids = self.record.folds
        return not all(ids.get(e) == "" or self.folds(e) for e in self.config.model.experts())

    @property
    def _is_calibrated(self) -> bool:
        return bool(self.record and self.record.calibration)

    def base_ids(self) -> Ids:
        """Return the ids of the training that it held before its own. See `runs.lineage`."""
        family, files = self.config.model, self.merged_files
        if self.record:
            return joined(self.record.base_ids, ids_of_files(files, family))
        return joined(
            ids_of_family(family), ids_of_files(self.config.adapter.merge + files, family)
        )

    def check_can_be_unpacked(self) -> None:
        """Raise UserError if its packed weights may be right only under a class of the user's.

        They hold that class's `transform_weight` already, and may need its `transform_input`.
        """
        target = self.is_packed and self.record and self.record.config["precision"]["_target_"]
        if target and target not in shipped_targets("precision").values():
            raise UserError(
                f"{self.location} was packed by {target}, and stays packed in that precision: "
                "for anything else use its run, or that run's dense export"
            )

    def check_takes_adapters(self, adapters: Sequence[AdapterFile]) -> None:
        """Raise UserError if it holds one of them already, lacks its base or its folds."""
        if not adapters:
            return
        # A copy of its own LoRA or branch may have lost its metadata.
        own = (
            {expert: [id_of_values(changes)]}
            for expert in self.config.model.experts()
            for changes in map(as_changes, (self.factors(expert), self.branch(expert)))
            if changes
        )
        held = joined(self.base_ids(), self.record.trained_ids if self.record else {}, *own)
        check_adapters(adapters, self.config.model, held, self.location)
        for expert in self.config.model.experts() if self._is_calibrated else ():
            self.changes_of(adapters, expert)

    def changes_of(self, files: Sequence[AdapterFile], expert: str) -> list[Given]:
        """Return what these files add to an expert, in the channels that any calibration chose."""
        family, record, found = self.config.model, self.record, []
        for file, changes in attach(files, family, expert):
            by_tensor = changes.by_tensor
            if record and record.calibration and not is_made_for(changes, record, family):
                if self.lacks_folds:
                    raise UserError(
                        f"{self.location} is calibrated and does not say how its channels were "
                        "changed, so a LoRA for its base no longer fits it: put back any .folds "
                        "files that were exported with it, or give --lora to `videodit quantize`, "
                        "with the dense model"
                    )
                by_tensor = folded(by_tensor, self.folds(expert))
            found.append(Given(file.path, by_tensor, file.scale))
        return found

    def with_trigger_of(self, adapters: Sequence[AdapterFile]) -> "SavedModel":
        """Return the model with the trigger that these adapters state, unless it has its own."""
        files = (Path(file.path) for file in adapters)
        found = {read_settings(f).get("trigger") for f in files if is_whole(f)} - {None}
        if self.config.data.trigger or len(found) != 1:
            return self
        data = self.config.data.model_copy(update={"trigger": str(*found), "synthetic": 0})
        return replace(self, config=self.config.model_copy(update={"data": data}))

    # Its tensors, for serving

    def weights(self, expert: str) -> Lazy[Weight]:
        """Return an expert's parameters by name, with any LoRA merged in."""
        weights: Lazy[Weight]
        if self._reader is None:
            weights = lazily(BaseWeights.of(self.config, None).read(expert))
        else:
            weights = self._reader.weights(self.config.model, expert)
        if not self.merged_files:
            return weights
        _, rest = split_at(self.changes_of(self.merged_files, expert), self._coded_layers(expert))
        changed = self._with_changes(weights, rest, expert)
        return {**weights, **{name: changed[name] for each in rest for name in each.changes}}

    def merged_weights(self, adapters: Sequence[AdapterFile], expert: str) -> Lazy[Tensor]:
        """Return `weights` as ordinary tensors, with its branch and the adapters added."""
        branch = Given(self.location, as_changes(self.branch(expert)))
        added = [branch, *self.changes_of(adapters, expert)]
        return self._with_changes(self.weights(expert), added, expert)

    def _with_changes(
        self, weights: Lazy[Weight], sources: Sequence[Given], expert: str
    ) -> Lazy[Tensor]:
        chunks: Iterable[LazyChunk] = self.chunks(weights, expert)
        for _, changes, scale in sources:
            chunks = with_changes(chunks, changes, scale)
        return lazily(chunks)

    def _coded_layers(self, expert: str) -> Sequence[str]:
        """Return the layers whose weights nothing can be added to, since they are codes."""
        record = self.record if self.has_own_codes else None
        return record.quantized_layers.get(expert, ()) if record else ()

    def chunks(self, weights: Lazy[Weight], expert: str) -> list[LazyChunk]:
        """Return an expert's weights as unread chunks. Raise UserError unless they fit it."""
        shapes = shapes_of(self.config.model, expert)
        if odd := sorted(weights.keys() ^ shapes.keys()):
            raise UserError(
                f"the weights of {self.location} and its model differ in {odd[0]}: check both"
            )
        regions = [Region.whole(name, shapes[name]) for name in weights]
        return [LazyChunk(r, partial(_read_rows, weights[r.name], r)) for r in regions]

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

    def factors(self, expert: str) -> dict[str, Tensor]:
        """Return the `lora_factors` of the LoRA that it trained, if any."""
        if self._reader is None or self.merged_files:  # then its own is not the whole change
            return {}
        return self._reader.factors(self.config.model, expert)

    def branch(self, expert: str) -> dict[str, Tensor]:
        """Return `LAYER.lora.down` and `.up` of its low-rank branch, if it has one.

        Each layer adds their product with its unrounded input, at scale 1. `weights` and `read`
        leave them out, and are wrong without them.
        """
        if expert in self.continued and not self._copy:  # its LoRA is the new run's own
            base = self._source.base()
            return base.branch(self.config.model, expert) if base else {}
        own = self._source.branch(self.config.model, expert) if self._reader else {}
        if not (self.merged_files and self.has_own_codes):
            return own
        both = [Given(self.location, as_changes(own)), *self.changes_of(self.merged_files, expert)]
        return split_at(both, self._coded_layers(expert))[0]

    def folds(self, expert: str) -> dict[str, Tensor]:
        """Return how calibration changed each layer's channels, if it did and its files say so.

        With `LAYER.input_mean`, `.input_scale`, `.input_order`, `.output_scale` and
        `.output_order`, any of which may be absent, a layer takes
        `((x - input_mean) / input_scale)[..., input_order]` for the dense model's `x`, and gives
        `(y / output_scale)[..., output_order]` for its `y`, up to a constant.
        """
        return self._source.folds(self.config.model, expert) if self._reader else {}

    def recipe_state(self, expert: str) -> dict[str, Tensor]:
        """Return the state of its run's precision, unless it is served in another."""
        if not (self._reader and self.in_trained_precision):
            return {}
        return self._reader.recipe_state(self.config.model, expert)

    def input_amax(self, expert: str) -> dict[str, Tensor]:
        """Return the input amax of each layer that has a static activation scale."""
        state = self.recipe_state(expert).items()
        return {
            name.removesuffix(".input_amax"): t for name, t in state if name.endswith(".input_amax")
        }

    # Its tensors, for a run that starts from it

    def has(self, expert: str) -> bool:
        """Return whether the run takes the expert from here, and not from its own model."""
        if self._copy or expert not in self.continued:
            return self._source.has(expert)
        record = self._source.record
        return bool(record.base or record.config["adapter"]["merge"])

    def read(self, expert: str) -> Iterator[LazyChunk]:
        """Read an expert, with any LoRA merged in that the run does not continue."""
        if self._copy or expert not in self.continued:
            yield from self._source.read(expert)
        else:
            yield from self._source.recorded_base().read(expert)

    def learned(self, expert: str) -> dict[str, Tensor]:
        """Return the parameters that its precision trained, if any."""
        return split_learned(self._source.recipe_state(self.config.model, expert))[1]

    def with_copy(self, folder: Store) -> "SavedModel":
        """Return the model that reads from the run's copy, which outlasts the original."""
        return replace(self, _copy=export_reader(folder))

    @property
    def _source(self) -> Reader:
        source = self._copy or self._reader
        assert source, "a run reads a pretrained model through its family"
        return source

    # Where it is

    def describe(self) -> str:
        text = str(self._reader.place) if self._reader else self.location
        if self._checkpoint and self._checkpoint.ema and self.config.ema.decay:
            text += ", the EMA of its weights"
        if self.record and self.record.served_step != self.record.step:
            text += f", as of step {self.record.served_step:,}, which had the least held-out error"
        if self.record and 0 < self.record.step <= self.record.dense_steps:
            text += ", which is from before precision.start and so has trained dense"
        if self.merged_files:
            text += f", with {counted(len(self.merged_files), 'LoRA file')} merged"
        return text

    def settings(self) -> dict[str, Any]:
        """Return the config for an export's record."""
        settings = self.config.model_dump(mode="json")
        if self._reader and self.config.model.pretrained == self._reader.place.location:
            # Name its base on the Hub, if it has one, and not this folder, which may not last.
            model = self._reader.record.config["model"]
            if not any(str(value).startswith(("/", BY_CHECKSUM)) for value in model.values()):
                settings["model"] = model
        return settings

    def depends_on(self) -> list[str]:
        """Return the files and folders that its weights are read from, or would be on a resume."""
        config, lora = self.config, self.config.trainable.lora
        parts = [value for value in config.model.model_dump().values() if isinstance(value, str)]
        adapters = config.adapter.merge + (lora.init_from if lora else ()) + self.merged_files
        files = [file.path for file in adapters]
        base = [self.record.base] if self.record and self.record.base else []
        own = [self._reader.place.location] if self._reader else []
        return [*(part for part in parts if part.startswith("/")), *files, *base, *own]

    def at_step(self, step: int) -> "SavedModel | None":
        """Return the model at another step of the live run that it was opened as, if that is kept.

        Return None if the user named one checkpoint or an export.
        """
        reader, named = self._checkpoint, Store.at(paths.location(self.location))
        if reader is None or reader.place.is_same(named):
            return None
        try:
            place = reader.place.parent / step_name(step)
            found = SavedModel.open(place.location, ema=reader.ema, classes=classes_of(self.config))
        except UserError:  # it has been pruned
            return None
        return replace(self, record=found.record, _reader=found._reader)

    def held(self) -> AbstractContextManager[object]:
        """Keep a live run from pruning the weights while they are read."""
        return self._checkpoint.checkpoint.held() if self._checkpoint else nullcontext()

    def metrics(self) -> bytes | None:
        """Return its run's `metrics.jsonl`, if it is still in that run's folder."""
        return run_of(self._reader.place).read(METRICS) if self._reader else None

    def is_at(self, folder: Store) -> bool:
        return bool(self._reader and self._reader.place.is_same(folder))

    def is_checkpoint_in(self, run: Store) -> bool:
        """Return whether it is one of that run's checkpoints, with nothing added."""
        checkpoint = None if self.merged_files else self._checkpoint
        return bool(checkpoint and run.holds(checkpoint.place))

    def keep_record_in(self, folder: Store) -> None:
        """If `folder` is this checkpoint's run, store its whole record for an export there."""
        reader = None if self.merged_files else self._checkpoint
        if reader and folder.is_same(run_of(reader.place)):
            reader.checkpoint.record.keep_in(folder)

    @property
    def _checkpoint(self) -> CheckpointReader | None:
        return self._reader if isinstance(self._reader, CheckpointReader) else None


def _packed(scales: WeightScales, read: Callable[[], Weight]) -> NVFP4Tensor:
    return scales.pack(values_of(read()))


def _own_copy(reader: Reader | None, config: Config) -> SavedModel | None:
    if reader is None:
        return None
    return SavedModel(reader.place.location, config, reader.record, _reader=reader)


def _continued_experts(reader: Reader, config: Config) -> tuple[str, ...]:
    """Return the experts whose saved LoRA a new run of `config` goes on training."""
    family, record = config.model, reader.record
    # A teacher that starts from the same weights needs them merged, and shares the run's copy.
    starts = [config.role(name).init_from for name in config.method.roles()]
    if not config.trainable.lora or starts.count(config.init_from) > 1:
        return ()
    had_random_base = family.starts_random() and record.base is None
    if had_random_base or not record.base_digests or not reader.has_lora(family):
        return ()
    return tuple(expert for expert in family.trained_experts() if expert in record.base_digests)


def _check_channels(record: Record, config: Config) -> None:
    """Name the usual cause of weights that do not fit: they were made for another task."""
    for expert in (each for each in record.models if each in config.model.experts()):
        saved = record.models[expert].get("in_channels")
        wanted = getattr(config.model.build(expert), "config", {}).get("in_channels")
        if saved and wanted and saved != wanted:
            task = record.config["task"]["_target_"].rpartition(".")[2]
            raise UserError(
                f"init_from={config.init_from} was trained for {task} and takes {saved} input "
                f"channels, but this model, for task={config.task.label}, takes {wanted}: start "
                "from weights made for this task, or use a ti2v variant, which does both"
            )


def _read_rows(read: Callable[[], Weight], region: Region, rows: slice) -> Tensor:
    if (values := values_of(read())).shape != region.shape:
        raise UserError(
            f"{region.name} has shape {list(values.shape)}, which does not fit the model: check "
            "its config"
        )
    return Chunk.whole(region.name, values).values[rows]


def _own_pipeline(place: Store, record: Record) -> dict[str, Any]:
    """Return the config changes that make a whole exported pipeline its own `model.pretrained`."""
    if not Path(place.location, INDEX).is_file():
        return {}
    model = record.config["model"]
    if paths.exists(model["pretrained"] or "") and not any(map(is_gone, model.values())):
        return {}  # encoded data knows that one
    check_contents(Path(place.location, INDEX))
    index = json.loads(Path(place.location, INDEX).read_text(encoding="utf-8"))
    parts = {name: value for name, value in index.items() if isinstance(value, list)}
    # A family with no `pipeline_index` lists only its scheduler.
    absent = [name for name, (library, _) in parts.items() if not library]
    if "vae" not in parts or not all(name.startswith("image_") for name in absent):
        return {}
    own = dict.fromkeys([*parts, "revision"]) | {
        "from_scratch": False,
        "pretrained": place.location,
    }
    return {f"model.{key}": value for key, value in own.items() if key in model}


def _trained_in(recipe: Recipe, record: Record) -> bool:
    trained = record.config["precision"]
    if trained["_target_"] != recipe.target:
        return False
    return _same_arithmetic(recipe, type(recipe).model_validate(trained))


def _same_arithmetic(a: Recipe, b: Recipe) -> bool:
    """Return whether two precisions differ at most in their kernels and compute dtype."""
    return a.identity() | {"compute_dtype": None} == b.identity() | {"compute_dtype": None}
