"""Loading a shard's index, or building it once and keeping it in the cache."""

import re
from dataclasses import replace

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

TFRECORD_SUFFIXES = (".tfrec", ".tfrecord", ".tfrecords")


def load_index(shard: File) -> ShardIndex:
    """Load a shard's index from the cache or from beside it, or else build it in the cache.

    Nothing is written to the shard's folder, which may be read-only.
    """
    cached, beside = (
        cache_dir("indexes") / f"{shard.key}.json",
        shard.sibling(index_name(shard.name)),
    )
    earlier = None
    for index in map(ShardIndex.load, (str(cached), beside)):
        if index and index.shard_size == shard.size:
            if index.format_version == SHARD_FORMAT:
                return index
            earlier = index
    with locked(cached.with_suffix(".lock"), f"indexing {redact_urls(shard.location)}"):
        index = ShardIndex.load(cached)
        if index and index.format_version == SHARD_FORMAT:
            return index
        if not earlier and read_if_present(beside) is not None:
            warn(f"{beside} is damaged or out of date, so the shard is indexed again")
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
    return (
        index_tfrecord(shard)
        if shard.name.lower().endswith(TFRECORD_SUFFIXES)
        else index_tar(shard)
    )
