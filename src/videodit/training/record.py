"""What a checkpoint or an export says about the run that made it."""

import json
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from videodit.core.version import __version__, check_format

CHECKPOINT_FORMAT = 1
EXPORT_FORMAT = 1


@dataclass(frozen=True)
class Record:
    step: int
    dense_steps: int
    """How many steps run dense before quantization starts."""
    config: dict[str, Any]
    training_keys: dict[str, Any]
    data_fingerprint: list[str]

    def save(self, path: Path, format_version: int) -> None:
        versions = {name: version(name) for name in ("torch", "diffusers", "lightning")}
        header = {
            "format_version": format_version,
            "versions": {"videodit": __version__} | versions,
        }
        path.write_text(json.dumps(header | asdict(self), indent=2), encoding="utf-8")

    @classmethod
    def load(cls, path: Path, supported_format: int) -> "Record | None":
        """None if the file is missing or cut short."""
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        check_format(stored.pop("format_version"), supported_format, path)
        del stored["versions"]
        return cls(**stored)
