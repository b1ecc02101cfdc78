"""Parsing `data.train` and `data.val`: comma-separated sources, with braces and globs."""

import glob
import re
from itertools import islice

from braceexpand import braceexpand

from videodit.core.errors import UserError
from videodit.core.paths import exists
from videodit.data.files import is_remote

MAX_NAMES = 1_000_000
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")


def split_sources(text: str) -> list[str]:
    """Split at the commas outside braces, unless the whole text names a file or folder."""
    if exists(text):
        return [text]
    sources, depth = [""], 0
    for character in text:
        depth += (character == "{") - (character == "}")
        if character == "," and depth == 0:
            sources.append("")
        else:
            sources[-1] += character
    return [source.strip() for source in sources if source.strip()]


def spell_out(pattern: str) -> list[str]:
    """Return the names that a pattern's braces stand for."""
    try:
        # braceexpand builds a range's whole list before it yields the first name.
        if any(abs(int(a) - int(b)) >= MAX_NAMES for a, b in _RANGE.findall(pattern)):
            raise ValueError(f"it has more than {MAX_NAMES:,} names")
        names = list(islice(braceexpand(pattern, escape=False), MAX_NAMES + 1))
        if len(names) > MAX_NAMES:
            raise ValueError(f"it has more than {MAX_NAMES:,} names")
    except (ValueError, RecursionError) as error:
        raise UserError(f"{pattern} is not a valid pattern ({error}): check its braces") from None
    return names


def expand(pattern: str) -> list[str]:
    """Expand a pattern's braces and globs into paths, and raise UserError if one has no match.

    URLs are left for their store to look up.
    """
    if exists(pattern):
        return [pattern]
    # The folders that exist are taken as they are written, whatever their names hold.
    ends = [match.end() for match in re.finditer("/", pattern)] if pattern[:1] == "/" else []
    start = pattern[: max((end for end in ends if exists(pattern[:end])), default=0)]
    found: list[str] = []
    for rest in spell_out(pattern.removeprefix(start)):
        matches = [name := start + rest]
        if not (is_remote(name) or exists(name)):
            matches = sorted(glob.glob(glob.escape(start) + rest))  # noqa: PTH207
        if not matches:
            raise missing(name, pattern)
        found += matches
    return found


def missing(name: str, pattern: str) -> UserError:
    within = "" if name == pattern else f" (from {pattern})"
    return UserError(f"{name}{within} does not exist: check the path")
