"""Sizes beyond which input is refused unread. Each is far above real use."""

MAX_PIXELS = 2**27
"""The most pixels in one picture or frame: four times 8K."""
MAX_MEDIA_BYTES = 2**36
"""The largest video. Videos are never read whole, so this only catches a damaged size field."""
MAX_TENSOR_BYTES = 2**32
"""The largest tensor file or TFRecord record, which is read whole."""
MAX_TEXT_BYTES = 2**20
"""The largest caption, or JSON of one sample."""
MAX_METADATA_BYTES = 2**31
"""The largest CSV, JSON, Parquet or list file."""
MAX_SETTINGS_BYTES = 2**22
"""The largest TOML or YAML file."""
MAX_SWEEP_RUNS = 10_000
"""The most runs in one sweep."""
MAX_CALIBRATION_SAMPLES = 10_000
"""The most videos that `videodit quantize` samples to calibrate on."""
MAX_REPEATS = 10_000
"""The most samples that a dataset's `num_repeats` or `frame_sample` makes of one file."""
MAX_SIDE = 16_384
"""The largest height, width or number of frames that a prompt or a dataset's TOML asks for."""


def in_mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
