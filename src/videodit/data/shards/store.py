"""Listing the shards in a folder or a bucket, and loading or building each one's index."""

import glob
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from videodit.core.console import warn
from videodit.core.errors import redact_urls
from videodit.data.shards.index import (
    INVERTED_MASK,
    LATENT_KINDS,
    PACKED,
    SHARD_FORMAT,
    ShardIndex,
    index_name,
)
from videodit.data.shards.tar import index_tar
from videodit.data.shards.tfrecord import index_tfrecord
from videodit.files.atomic import write_text
from videodit.files.cache import cache_dir
from videodit.files.locks import locked
from videodit.files.read import File, read_if_present
from videodit.files.remote import with_retries

_TFRECORD = (".tfrec", ".tfrecord", ".tfrecords")
_COMPRESSED = (".tar.gz", ".tgz", ".tar.xz", ".tar.zst", ".tar.bz2")  # listed so as to be refused


def is_shard(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED, *_TFRECORD)) and not name.startswith(".")


def shards_on_disk(path: Path) -> list[File]:
    """Return the shard at `path`, or those directly in that folder except backups such as .tgz."""
    if path.is_dir():
        files = [f for f in sorted(path.iterdir()) if not f.name.lower().endswith(_COMPRESSED)]
    else:
        files = [path]
    return [File.at(file) for file in files if is_shard(file.name) and file.is_file()]


def remote_shards(url: str) -> list[File]:
    """Return the shard at `url`, or those that it lists as a folder or a glob."""
    over_http = url.startswith("http")
    if over_http or (is_shard(url.rpartition("/")[2]) and not glob.has_magic(url)):
        return [File.at(url)]
    pattern = url if glob.has_magic(url) else f"{url.rstrip('/')}/*"

    def listing(store: Any) -> list[File]:
        store.invalidate_cache()
        found = sorted(store.glob(pattern, detail=True).items())
        files = [(name, info) for name, info in found if info["type"] == "file"]
        protocol = url.partition("://")[0]
        return [File.described(f"{protocol}://{name}", info) for name, info in files]

    return [file for file in with_retries(url, listing) if is_shard(file.name)]


def load_index(shard: File) -> ShardIndex:
    """Load a shard's index from the cache or from beside it, or else build it in the cache.

    Nothing is written to the shard's folder, which may be read-only.
    """
    cached, earlier = cache_dir("indexes") / f"{shard.key}.json", None
    for location in (str(cached), shard.sibling(index_name(shard.name))):
        index = ShardIndex.loads(raw := read_if_present(location), location)
        if index and index.shard_size == shard.size:
            if index.format_version == SHARD_FORMAT:
                return index
            earlier = index
    with locked(cached.with_suffix(".lock"), f"indexing {redact_urls(shard.location)}"):
        index = ShardIndex.loads(read_if_present(str(cached)), str(cached))
        if index and index.format_version == SHARD_FORMAT:
            return index
        if raw is not None and not earlier:
            warn(f"{location} is damaged or out of date, so the shard is indexed again")
        index = upgrade_index(earlier, shard) if earlier else _scan(shard)
        write_text(cached, index.dumps())
        return index


def upgrade_index(earlier: ShardIndex, shard: File) -> ShardIndex:
    """Return the current index of a shard whose index has format 1.

    That format measured videos as they are stored, and not as a player shows them, so they are
    measured again. What only `pack` knew is kept: the layout, and the files that it left out.
    """
    if any(entry.kind in LATENT_KINDS for entry in earlier.entries):
        return replace(earlier, format_version=SHARD_FORMAT)
    index = _scan(shard)
    if not earlier.layout.startswith(PACKED):
        return index
    left_out = [skip for skip in earlier.skipped if not skip.name.startswith(f"{shard.name}/")]
    entries = index.entries
    if re.search(rf"\b{INVERTED_MASK}\b", earlier.layout):
        own = {"own": {"inverts_mask": True}}
        entries = [replace(entry, details=entry.details | own) for entry in entries]
    return replace(index, layout=earlier.layout, entries=entries, skipped=index.skipped + left_out)


def _scan(shard: File) -> ShardIndex:
    return index_tfrecord(shard) if shard.name.lower().endswith(_TFRECORD) else index_tar(shard)
