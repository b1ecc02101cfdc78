"""What a folder of `videodit encode` holds beside its tars: a manifest, and a few prompts."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import load

from videodit.core.batch import Conditions
from videodit.core.digest import digest_of
from videodit.core.storage import write_text
from videodit.core.version import check_format
from videodit.data.files import File, read_if_present
from videodit.data.shards.index import SHARD_FORMAT

MANIFEST = "encoded.json"


@dataclass(frozen=True)
class Manifest:
    source: str
    stamp: str
    """Of the source's files when they were encoded."""

    def save(self, folder: Path) -> None:
        write_text(folder / MANIFEST, json.dumps({"format_version": SHARD_FORMAT, **asdict(self)}))

    @classmethod
    def beside(cls, shard: File) -> "Manifest | None":
        if (raw := read_if_present(shard.sibling(MANIFEST))) is None:
            return None
        stored = json.loads(raw)
        check_format(stored.pop("format_version"), SHARD_FORMAT, shard.sibling(MANIFEST))
        return cls(**stored)


def prompt_name(prompt: str, text_encoder: str) -> str:
    return f"prompt-{digest_of(prompt, text_encoder)}.safetensors"


def read_prompt(shard: File, prompt: str, text_encoder: str) -> Conditions | None:
    raw = read_if_present(shard.sibling(prompt_name(prompt, text_encoder)))
    return None if raw is None else load(raw)
