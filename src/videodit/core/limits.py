"""Sizes beyond which input is refused unread. Each is far above real use."""

MAX_PIXELS = 2**27
"""In one picture or frame: four times 8K."""
MAX_MEDIA_BYTES = 2**36
"""Of one video. It is read in pieces, so this only catches a damaged size field."""
MAX_TENSOR_BYTES = 2**32
"""Of one tensor file or TFRecord record, which is read whole."""
MAX_TEXT_BYTES = 2**20
"""Of one caption, or of one sample's JSON."""
MAX_METADATA_BYTES = 2**31
"""Of a CSV, JSON, Parquet or list file."""


def in_mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
