"""The strings of `data.train` and `data.val`: comma-separated sources, with braces and globs."""

import glob
from pathlib import Path

from videodit.core.errors import UserError
from videodit.core.paths import exists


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


def expand(pattern: str) -> list[Path]:
    """The existing paths that one source names. Every name that braces spell out must exist."""
    if exists(pattern):
        return [Path(pattern)]
    from webdataset.shardlists import expand_urls

    try:
        names = expand_urls(pattern)
    except (ValueError, AssertionError) as error:
        raise UserError(f"{pattern} is not a valid pattern ({error}): check its braces") from None
    paths: list[Path] = []
    for name in names:
        matches = [name] if exists(name) else sorted(glob.glob(name))  # noqa: PTH207
        if not matches:
            within = "" if name == pattern else f" (from {pattern})"
            raise UserError(f"{name}{within} does not exist: check the path")
        paths += map(Path, matches)
    return paths
