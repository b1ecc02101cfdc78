"""Sources in words, for the banner and for `videodit inspect`."""

from collections.abc import Iterator

from videodit.core.console import counted
from videodit.data.shards.index import LATENT_KINDS
from videodit.data.source import ShardSource, Source


def describe_source(source: Source, share: float | None = None) -> Iterator[str]:
    census = source.census
    mixed = "" if share is None else f", {share:.1%} of the mix"
    yield f"{source.pattern} ({counted(len(source), 'sample')}{mixed})"
    yield f"layout: {' and '.join(census.layouts)}"
    for shape, counts in census.counts.items():
        yield f"{sum(counts):,} of {shape}"
    notes = {
        "skipped": sum(census.skips),
        "with sound": census.sounding,
        "upscaled": census.upscaled,
        "with no caption": census.uncaptioned,
    }
    if any(notes.values()):
        yield ", ".join(f"{count:,} {note}" for note, count in notes.items() if count)
    for kind in census.kinds:
        if kind in LATENT_KINDS and kind != "encoded" and isinstance(source, ShardSource):
            state = "already" if source.reader.is_normalized(kind) else "not yet"
            yield f"its latents are taken as {state} normalised (data.latents_normalized)"
