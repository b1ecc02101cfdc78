"""What a folder of `videodit encode` holds beside its tars: a manifest, and a few prompts."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import load
from torch import Tensor

from videodit.core.batch import Conditions, Latents
from videodit.core.digest import digest_of
from videodit.core.storage import write_text
from videodit.core.version import check_format
from videodit.data.files import File, read_if_present
from videodit.data.layouts.dataset import LayoutOptions
from videodit.data.shards.index import SHARD_FORMAT

MANIFEST = "encoded.json"
_CONDITION = "condition."


@dataclass(frozen=True)
class Manifest:
    """The record of which source a folder of encoded tars was made from."""

    source: str
    options: LayoutOptions
    stamp: str
    """A digest of the state of the source's files when they were read."""

    def save(self, folder: Path) -> None:
        stored = {"format_version": SHARD_FORMAT, **asdict(self)}
        write_text(folder / MANIFEST, json.dumps(stored, default=str))

    @classmethod
    def load(cls, location: str) -> "Manifest | None":
        if (raw := read_if_present(location)) is None:
            return None
        stored = json.loads(raw)
        check_format(stored["format_version"], SHARD_FORMAT, location)
        root = stored["options"].pop("root")
        options = LayoutOptions(root=Path(root) if root else None, **stored["options"])
        return cls(stored["source"], options, stored["stamp"])


def join_stored(latents: Latents, conditions: Conditions) -> dict[str, Tensor]:
    """Merge latents and a task's conditions, which come from the same pixels, into one file."""
    return latents | {_CONDITION + name: tensor for name, tensor in conditions.items()}


def split_stored(stored: dict[str, Tensor]) -> tuple[Latents, Conditions]:
    """Undo `join_stored`."""
    latents = {name: x for name, x in stored.items() if not name.startswith(_CONDITION)}
    return latents, {n.removeprefix(_CONDITION): x for n, x in stored.items() if n not in latents}


def prompt_name(prompt: str, text_encoder: str) -> str:
    """Return the name of the file that holds a prompt's tensors from this text encoder."""
    return f"prompt-{digest_of(prompt, text_encoder)}.safetensors"


def read_prompt(shard: File, prompt: str, text_encoder: str) -> Conditions | None:
    """Read a prompt's tensors from beside an encoded shard, or return None."""
    raw = read_if_present(shard.sibling(prompt_name(prompt, text_encoder)))
    return None if raw is None else load(raw)
