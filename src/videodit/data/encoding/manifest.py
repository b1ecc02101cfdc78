"""What a folder of `videodit encode` holds beside its tars: a manifest, and a few prompts."""

from dataclasses import asdict, dataclass
from pathlib import Path

from torch import Tensor

from videodit.core.batch import Conditions, Latents
from videodit.core.errors import Damaged
from videodit.data.layouts.dataset import LayoutOptions
from videodit.data.shards.index import SHARD_FORMAT, WITH_CHECKSUMS
from videodit.files.atomic import write_bytes
from videodit.files.checksums import digest_of, seal, unseal
from videodit.files.read import File, read_if_present
from videodit.files.tensor_files import tensors_from_bytes

MANIFEST = "encoded.json"
ENCODE_AGAIN = "run the same `videodit encode` again, which repairs it"
_CONDITION = "condition."


@dataclass(frozen=True)
class Manifest:
    """The record of which source a folder of encoded tars was made from."""

    source: str
    options: LayoutOptions
    stamp: str
    """A digest of the state of the source's files when they were read."""
    captions: str | None = None
    """A digest of the source's caption files."""
    shards: int = 0

    def save(self, folder: Path) -> None:
        stored = {"format_version": SHARD_FORMAT, **asdict(self)}
        write_bytes(folder / MANIFEST, seal(stored))

    @classmethod
    def load(cls, location: str) -> "Manifest | None":
        if (raw := read_if_present(location)) is None:
            return None
        try:
            stored = unseal(raw, location, WITH_CHECKSUMS)
            del stored["format_version"]
            root = stored["options"].pop("root")
            options = LayoutOptions(root=Path(root) if root else None, **stored.pop("options"))
            return cls(options=options, **stored)
        except (Damaged, KeyError, TypeError):
            raise Damaged.file(location, ENCODE_AGAIN) from None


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
    raw = read_if_present(location := shard.sibling(prompt_name(prompt, text_encoder)))
    try:
        return None if raw is None else tensors_from_bytes(raw, location)
    except Damaged:
        raise Damaged.file(location, ENCODE_AGAIN) from None
