"""What a checkpoint or an export says about the run that made it."""

import json
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

from videodit.core.version import __version__, check_format
from videodit.runs.store import Store

FORMAT = 3
"""Of checkpoints and exports. Earlier versions lack some of the fields that have a default."""

IN_CHECKPOINT = "checkpoint.json"
IN_EXPORT = "videodit.json"


@dataclass(frozen=True)
class Record:
    step: int
    """With the config, it decides the learning rate and the position in the data."""
    dense_steps: int
    """How many steps run dense before quantization starts."""
    config: dict[str, Any]
    training_keys: dict[str, Any]
    data_fingerprint: list[str]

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

    base: str | None = None
    """The run's copy of the frozen weights that it took from `init_from`, if there are any."""
    base_digests: dict[str, str] = field(default_factory=dict)
    """For each expert whose frozen weights the checkpoints leave out, a digest of those."""

    def dumps(self) -> bytes:
        versions = {name: version(name) for name in ("torch", "diffusers", "lightning")}
        header = {"format_version": FORMAT, "versions": {"videodit": __version__} | versions}
        return json.dumps(header | asdict(self), indent=2).encode()

    @classmethod
    def load(cls, folder: Store, name: str) -> "Record | None":
        """None if the file is missing or cut short."""
        try:
            stored = json.loads(folder.read(name) or "")
        except ValueError:
            return None
        check_format(stored.pop("format_version"), FORMAT, folder.location)
        del stored["versions"]
        return cls(**stored)
