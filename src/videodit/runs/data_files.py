"""A run's list of its training files, by which a refused resume names what has changed."""

import json
from collections.abc import Sequence
from contextlib import suppress

from videodit.data.source import Source
from videodit.runs.store import Store

_LIST = "data.json"
_MOST_FILES = 100_000
"""Listing a larger dataset would read too many of its indexes."""
_MOST_NAMED = 5


def keep_list(run: Store, sources: Sequence[Source]) -> None:
    """Store each file's name and digests, unless the run has the list of this data already."""
    fingerprint = [source.stats.fingerprint for source in sources]
    if _listed(run, fingerprint) is None and (files := _files(sources)):
        run.write(_LIST, json.dumps({"fingerprint": fingerprint, "files": files}).encode())


def changed_files(run: Store, fingerprint: list[str], sources: Sequence[Source]) -> list[str]:
    """Return a line for each kind of change since the run's data had this fingerprint."""
    if not (was := _listed(run, fingerprint)) or not (now := _files(sources)):
        return []
    both = was.keys() & now.keys()
    kinds = {
        "changed": [name for name in both if was[name][0] != now[name][0]],
        "recaptioned": [name for name in both if was[name][1] != now[name][1]],
        "added": now.keys() - both,
        "removed": was.keys() - both,
    }
    lines = []
    for kind, names in kinds.items():
        if names:
            more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
            lines.append(f"  {kind}: {', '.join(sorted(names)[:_MOST_NAMED])}{more}")
    return lines


def _files(sources: Sequence[Source]) -> dict[str, tuple[str, str]]:
    if sum(source.stats.files for source in sources) > _MOST_FILES:
        return {}
    return {
        f"{name} (source {number})" if number > 1 else name: digests
        for number, source in enumerate(sources, start=1)
        for name, digests in source.files().items()
    }


def _listed(run: Store, fingerprint: list[str]) -> dict[str, list[str]] | None:
    with suppress(ValueError, LookupError, TypeError):  # missing or damaged: it only adds names
        if (stored := json.loads(run.read(_LIST) or b""))["fingerprint"] == fingerprint:
            return stored["files"]
    return None
