"""Taking a folder for `videodit encode`: keeping rivals out, and clearing what is damaged."""

import fcntl
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from videodit.core.console import warn
from videodit.core.errors import Damaged, UserError
from videodit.core.storage import take_lock
from videodit.data.encoding.manifest import MANIFEST, Manifest
from videodit.data.files import File, read_if_present
from videodit.data.find_shards import STAGING
from videodit.data.shards.index import ShardIndex, index_beside
from videodit.data.shards.store import shards_on_disk
from videodit.data.shards.tar import index_tar
from videodit.data.shards.writer import OWN_SHARD

_CLAIM = ".claim"


def claim(folder: Path, job: str, held: ExitStack) -> bool:
    """Join the ranks of `job`, a digest of the settings, until `held` closes.

    Return whether this is the first of them. The caller holds the folder's lock. Every live rank
    keeps a shared lock on a file that names its job.
    """
    file = held.enter_context((folder / _CLAIM).open("a+"))
    file.seek(0)
    is_first = take_lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    if is_first:
        file.truncate(0)
        print(job, end="", file=file, flush=True)
    elif file.read() != job:
        raise UserError(
            f"another process is encoding into {folder}, with other settings: wait for it, or "
            "name another folder"
        )
    take_lock(file, fcntl.LOCK_SH)
    return is_first


def read_manifest(folder: Path) -> Manifest | None:
    with suppress(Damaged):
        return Manifest.load(str(folder / MANIFEST))
    return None


def remove_damaged(folder: Path) -> None:
    """Delete the encoded tars that are not whole, and refuse a folder that has any other tar."""
    manifest = read_manifest(folder)
    for shard in shards_on_disk(folder):
        tar, name = Path(shard.location), re.fullmatch(OWN_SHARD, shard.name)
        index = ShardIndex.loads(read_if_present(str(index_beside(tar))), str(index_beside(tar)))
        if name and _is_whole(shard, index):
            continue
        is_counted = name and manifest and int(name[1]) < manifest.shards
        if not (is_counted or (name and index and index.made_from)):
            raise UserError(f"{tar} was not written by `videodit encode`: move it away")
        warn(f"{tar} is damaged, so it is encoded again")
        (folder / STAGING).mkdir(exist_ok=True)
        tar.unlink()
        index_beside(tar).unlink(missing_ok=True)


def _is_whole(shard: File, index: ShardIndex | None) -> bool:
    """Return whether a tar holds encoded samples alone, each as its index says."""
    try:
        found = index_tar(shard)
    except UserError:
        return False
    if index and index.entries != found.entries:
        return False
    return not found.skipped and all(entry.kind == "encoded" for entry in found.entries)
