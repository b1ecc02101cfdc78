"""Datasets whose samples have a source, a control video, a mask or references."""

import json

import numpy as np
from PIL import Image

from tests.support.videos import write_video


def picture(seed, height=32, width=32):
    """Coloured squares."""
    squares = np.random.default_rng(seed).integers(30, 226, (4, 4, 3), np.uint8)
    return squares.repeat(height // 4, axis=0).repeat(width // 4, axis=1)


def write_dataset(folder, rows):
    """Each row maps columns to text, a picture, a list of frames, or a tuple of pictures."""
    folder.mkdir(parents=True, exist_ok=True)

    def stored(name, value):
        if isinstance(value, str):
            return value
        if isinstance(value, tuple):
            return [stored(f"{name}-{number}", one) for number, one in enumerate(value)]
        if isinstance(value, list):
            return write_video(folder / f"{name}.mp4", value).name
        Image.fromarray(value).save(folder / f"{name}.png")
        return f"{name}.png"

    lines = [
        json.dumps({"caption": "a clip"} | {k: stored(f"{k}{n}", v) for k, v in row.items()})
        for n, row in enumerate(rows)
    ]
    (folder / "metadata.jsonl").write_text("\n".join(lines))
    return folder / "metadata.jsonl"
