"""Self-contained HTML pages from the Jinja files in `templates`, with their videos and charts."""

import base64
import io
import math
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
from PIL import Image
from torch import Tensor

from videodit.core.batch import Sound
from videodit.media.write import encode_png, write_mp4

Points = Sequence[tuple[float, float]]
_MOST_POINTS = 80

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("videodit.media"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters["commas"] = "{:,}".format
# Jinja's own `urlencode` fails on a file name that is not UTF-8.
_TEMPLATES.filters["url"] = partial(quote, errors="surrogateescape")


def render(template: str, /, **values: Any) -> str:
    """Return a template's HTML, in which every value is escaped."""
    return _TEMPLATES.get_template(template).render(values)


@dataclass(frozen=True)
class Media:
    """A video or a picture as `data:` URLs, for the macro `embedded`."""

    url: str
    is_still: bool = False
    poster: str | None = None
    has_sound: bool = False

    @classmethod
    def encode(
        cls, pixels: Tensor, fps: float, sound: Sound | None = None, crf: int = 14
    ) -> "Media":
        """Return one frame as a PNG, and more as an MP4. pixels: [T, H, W, 3], uint8 RGB."""
        if len(pixels) == 1:
            return cls(data_url("image/png", encode_png(pixels[0])), is_still=True)
        Image.fromarray(pixels[0].numpy()).save(still := io.BytesIO(), "JPEG", quality=92)
        with tempfile.TemporaryDirectory() as folder:
            write_mp4(path := Path(folder, "clip.mp4"), pixels, fps, crf, sound)
            url = data_url("video/mp4", path.read_bytes())
        return cls(url, poster=data_url("image/jpeg", still.getvalue()), has_sound=bool(sound))


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


@dataclass(frozen=True)
class Chart:
    """Curves over steps, for the macro `line_chart`."""

    title: str
    lines: list[tuple[str, Points]]
    """Each line's CSS class, and its points as shares of the two axes."""
    ticks: list[tuple[float, int, float]]
    """Shares of the axes, each with the step and the value that lie there."""
    last_step: float


def line_chart(
    title: str, curves: Iterable[tuple[str, Points]], logarithmic: bool = False
) -> Chart | None:
    """Return a chart of smoothed curves, each with its CSS class, or None if they are empty."""
    scale = (lambda y: math.log10(max(y, 1e-12))) if logarithmic else float
    lines = []
    for colour, points in curves:
        size = math.ceil(len(points) / _MOST_POINTS) or 1
        groups = (points[first : first + size] for first in range(0, len(points), size))
        means = [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]
        lines.append((colour, [(x, scale(y)) for x, y in means if math.isfinite(y)]))
    if not (everything := [point for _, points in lines for point in points]):
        return None
    last = max(max(x for x, _ in everything), 1)
    low = min(y for _, y in everything)
    span = max(y for _, y in everything) - low or 1
    ticks = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        level = low + share * span
        ticks.append((share, round(share * last), 10**level if logarithmic else level))
    shares: list[tuple[str, Points]] = [
        (colour, [(x / last, (y - low) / span) for x, y in points]) for colour, points in lines
    ]
    return Chart(title, shares, ticks, last)


def curve(rows: Iterable[dict[str, Any]], key: str) -> Points:
    """Return the steps and values of one key, from rows of `metrics.jsonl`."""
    return [(row["step"], row[key]) for row in rows if key in row]
