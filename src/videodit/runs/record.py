"""What a checkpoint or an export says about its run, and checking an export against that."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from videodit.core.console import warn
from videodit.core.errors import Damaged, redact_urls
from videodit.core.version import __version__
from videodit.files.checksums import digest_of, seal, unseal
from videodit.files.inventory import CHANGED_ON_PURPOSE, is_edited
from videodit.files.inventory import IN_EXPORT as IN_EXPORT
from videodit.files.store import ObjectStore, Store
from videodit.files.tensor_files import check_whole, read_header
from videodit.runs.migrate import migrate, unlisted_files
from videodit.runs.side_files import IS_BRANCH, WITHOUT_BRANCH, check_side_file

FORMAT = 7
"""The version of checkpoints and exports. `runs.migrate` brings earlier ones up to it."""
_WITH_CHECKSUMS = range(6, FORMAT + 1)

IN_CHECKPOINT = "checkpoint.json"
IN_FILE = "videodit"
"""The record's key in the metadata of an export's safetensors."""
FILE_MARK = f'"{IN_FILE}":'
BASE = "base"
"""The folder in which a run keeps the `init_from` weights that its checkpoints leave out."""
ADAPTERS, RECORDS = "adapters", "records"
"""A run's folders for each save's LoRA, and for the whole records of its exports."""
FORMATS_OF_A_RUN = ("nvfp4", "modelopt", "vllm-omni", "comfyui", "packed", "lora")
"""What a run can write to `export-FORMAT`, beside `export`."""
_RUNS_OWN_EXPORTS = ("export", *(f"export-{form}" for form in FORMATS_OF_A_RUN))
OF_THE_EXPORT = (
    "models", "quantized_layers", "rounded_layers", "layout", "packed_layers", "post_training",
    "calibration", "branches", "folds", "files", "format",
)  # fmt: skip
"""The fields in which two exports of one step can differ."""


@dataclass(frozen=True)
class Record:
    """The contents of `checkpoint.json`.

    An export's `videodit.json` has only the part that `runs.published` chooses. While the export
    lies in its run, `RUN/records` has the rest.
    """

    step: int
    """The steps taken, which fix the learning rate and the position in the data."""
    dense_steps: int
    """How many steps run dense before quantization starts."""
    config: dict[str, Any]
    training_keys: dict[str, Any]
    data_fingerprint: list[str]

    run_digest: str = ""
    """Names the run by the settings and data of its first launch, and reveals neither."""
    given: list[str] = field(default_factory=list)
    """The keys that the user set, as against those that took their defaults."""

    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The diffusers config of each expert that trains."""
    quantized_layers: dict[str, list[str]] = field(default_factory=dict)
    ranks: int = 1
    batch_was_default: bool = False
    """Whether the global batch came from the number of devices at the run's first launch."""
    bad_steps: int = 0
    """How many steps in a row, up to this one, were skipped as not finite."""
    scores: dict[str, float] = field(default_factory=dict)
    """What was logged at this step."""
    origin: str | None = None
    """The last `resume=PATH` that the run followed."""
    dashboard_id: str | None = None
    """The logging service's name for the run, such as its W&B id."""
    code: dict[str, str] = field(default_factory=dict)
    """A digest of each of the user's own classes that the run trains with, by its `_target_`."""
    stopped_by: list[str] | None = None
    """If a callback ended the run at this step, all the callbacks that the user had added."""

    base: str | None = None
    """The run's copy of the frozen weights that it took from `init_from`, if there are any."""
    base_digests: dict[str, str] = field(default_factory=dict)
    """A digest of the frozen weights that checkpoints leave out, by expert."""
    base_ids: dict[str, list[str]] = field(default_factory=dict)
    """The runs and adapters whose training each expert held at the start. See `runs.lineage`."""
    trained_ids: dict[str, list[str]] = field(default_factory=dict)
    """What each expert has gained since: this run, and any adapters that it went on training."""
    has_ids: bool = True
    """False if an earlier release wrote it, until `lineage.with_ids` has completed them."""

    rounded_layers: dict[str, list[str]] = field(default_factory=dict)
    """The layers whose frozen weights are on the grid of `adapter.base`, by expert."""
    layout: str = "diffusers"
    """An export's layout: `diffusers`, `modelopt`, `comfyui` or `lora`."""
    format: str = ""
    """The `--format` that an export was written in."""
    packed_layers: int = 0
    post_training: bool = False
    """Whether the config's precision is another than the weights were trained in."""
    method_traits: dict[str, bool] = field(default_factory=dict)
    """What serving asks of the method, so that its class need not be importable then."""
    calibration: dict[str, Any] = field(default_factory=dict)
    """How a packed export's weights were calibrated. It is empty if they were only rounded."""
    branches: dict[str, str] = field(default_factory=dict)
    """The id of the low-rank branch of each expert that needs one. See `runs.side_files`."""
    folds: dict[str, str] = field(default_factory=dict)
    """The id of each expert's folds, which is empty if it has none, and absent if they are lost."""

    held_out: dict[str, float] = field(default_factory=dict)
    """With `validation.keep_best`, the error at the `start`, the `latest` and the `best`,
    with the `latest_step`, and the `best_step`, whose weights are the ones that are served."""

    folder: str | None = None
    """The path of the run's folder when this record was written, for finding files after a move."""
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    """Digests of the models and adapter files that the run began with. See `runs.inputs`."""
    files: dict[str, str] = field(default_factory=dict, compare=False)
    """The checksum of each other file of this checkpoint or export, by its relative path."""

    def dumps(self) -> bytes:
        versions = {name: version(name) for name in ("torch", "diffusers", "lightning")}
        header = {"format_version": FORMAT, "versions": {"videodit": __version__} | versions}
        return seal(header | redact_urls(asdict(self)), indent=2)

    @property
    def is_published(self) -> bool:
        """Whether it has only the part that an export carries."""
        return "run" not in self.config

    @property
    def is_calibrated(self) -> bool:
        """Whether calibration chose its codes. Where that lost to plain rounding, it did not."""
        experts = self.calibration.get("experts", {}).values()
        return any(each.get("exported") != "rounded" for each in experts)

    @property
    def is_only_rounded(self) -> bool:
        """Whether its weights never trained in its precision, as before `precision.start`."""
        return self.post_training or 0 < self.step <= self.dense_steps

    @property
    def lora_rounding(self) -> str | None:
        """Its `adapter.rounding`, if it trained a LoRA."""
        rounding: str | None = self.config.get("adapter", {}).get("rounding")
        return rounding

    @property
    def served_step(self) -> int:
        """The step whose weights are served, which under `validation.keep_best` is the best."""
        return int(self.held_out.get("best_step", self.step))

    def keep_in(self, run: Store) -> None:
        """Store it whole in a run's folder, ahead of an export that goes there."""
        (run / RECORDS).write(self._name, self.dumps())

    @property
    def _name(self) -> str:
        return f"{digest_of(self.run_digest)[:12]}-{self.step:06d}.json"

    def _completed(self, folder: Store) -> "Record":
        """Return an export's record with all that its run knows, if it still lies in that run."""
        run = folder.parent.parent if folder.parent.name == ADAPTERS else folder.parent
        is_in_a_run = run != folder.parent or folder.name in _RUNS_OWN_EXPORTS
        if not (is_in_a_run and (whole := Record.load_if_whole(run / RECORDS, self._name))):
            return self
        own = {name: whole.config[name] | self.config[name] for name in ("data", "validation")}
        config = whole.config | own | {"precision": self.config["precision"]}
        return replace(whole, config=config, **{key: getattr(self, key) for key in OF_THE_EXPORT})

    @classmethod
    def load(cls, folder: Store, name: str) -> "Record | None":
        """Read a record, or return None if there is no such file. It may raise `Damaged`."""
        folder.settle()
        if (raw := folder.read(name)) is None:
            return None
        record = cls.loads(raw, f"{folder}/{name}")
        return record._completed(folder) if name == IN_EXPORT and record.is_published else record

    @classmethod
    def load_if_whole(cls, folder: Store, name: str) -> "Record | None":
        """Read a record, or return None if its file is missing or damaged."""
        try:
            return cls.load(folder, name)
        except Damaged:
            return None

    @classmethod
    def in_file(cls, file: Store) -> "Record | None":
        """Read the record in a tensor file's metadata, if it has one. It may raise `Damaged`."""
        text = read_header(file.parent, file.name).metadata.get(IN_FILE)
        return None if text is None else cls.loads(text, file.location)

    @classmethod
    def loads(cls, text: str | bytes, location: str) -> "Record":
        stored = unseal(text, location, _WITH_CHECKSUMS)
        try:
            if stored["format_version"] != FORMAT:
                stored = migrate(stored, location)
            del stored["format_version"], stored["versions"]
            return cls(**stored)
        except (KeyError, TypeError, AttributeError):
            raise Damaged.file(location) from None


def open_export(folder: Store) -> Record | None:
    """Return an export's record, or None if there is none.

    Raise `Damaged` unless each file of its weights is there. Their values are checked on reading.
    """
    if record := Record.load(folder, IN_EXPORT):
        for name in _weight_files(folder, record):
            if IS_BRANCH in name:
                check_side_file(folder, name, record.branches.values(), WITHOUT_BRANCH)
            if record.files.get(name) not in (None, read_header(folder, name).checksum):
                raise Damaged.file(folder / name, CHANGED_ON_PURPOSE)
    return record


def check_export(folder: Store) -> Record | None:
    """Do as `open_export` does, and read all its weights. Warn of any other file that differs."""
    if (record := open_export(folder)) is None:
        return None
    for name in (weights := _weight_files(folder, record)):
        check_whole(folder, name)
    for name, checksum in record.files.items():
        path = Path(folder.location, name)
        is_read = not (isinstance(folder, ObjectStore) or name in weights or path.suffix == ".md")
        if is_read and path.is_file() and is_edited(path, checksum):
            warn(f"{path} has been changed or damaged since it was exported")
    return record


def whole_export(folder: Store) -> Record | None:
    """Return the record of an export that need not be made again, or else None."""
    with suppress(Damaged):
        return check_export(folder)
    return None


def _weight_files(folder: Store, record: Record) -> list[str]:
    """List the files of what trained. A user may well delete the encoders, or the adapters."""
    names = record.files or unlisted_files(folder, record.models)
    return [name for name in names if name.endswith(".safetensors") and _is_needed(name, record)]


def _is_needed(name: str, record: Record) -> bool:
    if IS_BRANCH in name:
        return True
    if "/" in name:
        return name.partition("/")[0] in record.models
    return record.layout != "diffusers" or ".recipe." in name
