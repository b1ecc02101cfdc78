"""Self-contained HTML pages, with their videos and charts."""

import base64
import io
import math
import tempfile
from collections.abc import Mapping, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from PIL import Image
from torch import Tensor

from videodit.core.batch import Sound
from videodit.media.write import encode_png, write_mp4

LOOPING = "controls autoplay loop muted playsinline"


def embedded(pixels: Tensor, fps: float, sound: Sound | None, flags: str, crf: int = 14) -> str:
    """Return an `img` tag for a still, or else a `video` tag with the attributes in `flags`.

    pixels: [T, H, W, 3], uint8 RGB.
    """
    if len(pixels) == 1:
        return f'<img src="{_data_url("image/png", encode_png(pixels[0]))}" alt="">'
    Image.fromarray(pixels[0].numpy()).save(still := io.BytesIO(), "JPEG", quality=92)
    with tempfile.TemporaryDirectory() as folder:
        write_mp4(path := Path(folder, "clip.mp4"), pixels, fps, crf, sound)
        mp4 = path.read_bytes()
    poster = _data_url("image/jpeg", still.getvalue())
    if sound:
        flags += " controls"
    return video_tag(mp4, f'poster="{poster}" {flags}')


def video_tag(mp4: bytes, flags: str) -> str:
    return f'<video src="{_data_url("video/mp4", mp4)}" {flags}></video>'


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


PLAYER = '<button>Pause</button><input type="range" max="1" step="any" aria-label="Time">'
"""The controls that play the videos of the `.clip` around them in step."""


def document(title: str, body: str, head: str = "", wide: bool = False) -> str:
    """Return a page with our style and script."""
    style, script = (
        files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("css", "js")
    )
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8">{head}'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{style}</style>"
        f"<body{' class=wide' if wide else ''}><h1>{escape(title)}</h1>{body}"
        f"<script>{script}</script></html>\n"
    )


Points = Sequence[tuple[float, float]]
_WIDTH, _HEIGHT, _LEFT, _EDGE = 460, 240, 66, 26


def line_chart(title: str, lines: Mapping[str, Points], logarithmic: bool = False) -> str:
    """Return an SVG of lines over steps, or nothing if they are empty. Keys are CSS classes."""
    scale = (lambda y: math.log10(max(y, 1e-12))) if logarithmic else float
    lines = {
        name: [(x, scale(y)) for x, y in own if math.isfinite(y)] for name, own in lines.items()
    }
    if not (everything := [point for own in lines.values() for point in own]):
        return ""
    last = max(max(x for x, _ in everything), 1)
    low, high = min(y for _, y in everything), max(y for _, y in everything)
    high = high if high > low else low + 1

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = x / last, (y - low) / (high - low)
        return _LEFT + across * (_WIDTH - _LEFT - _EDGE), _EDGE + (1 - up) * (_HEIGHT - 2 * _EDGE)

    parts = [f'<text x="{_LEFT}" y="14" class="title">{escape(title)}</text>']
    for share in (0, 0.25, 0.5, 0.75, 1):
        level = low + share * (high - low)
        (x, y), label = (
            place(step := round(share * last), level),
            10**level if logarithmic else level,
        )
        parts += [
            f'<path class="grid" d="M{_LEFT} {y:.1f}H{_WIDTH - _EDGE}"/>',
            f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{label:.3g}</text>',
            f'<text x="{x:.1f}" y="{_HEIGHT - 8}" text-anchor="middle">{step:,}</text>',
        ]
    for name, own in lines.items():
        points = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in own)
        parts.append(f'<polyline class="{escape(name)}" points="{points}"/>')
    role = f'role="img" aria-label="{escape(title)}"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {role}>{"".join(parts)}</svg>'


def smoothed(points: Points, most: int = 80) -> Points:
    """Return the means of neighbouring points, so that at most `most` are left."""
    size = math.ceil(len(points) / most) or 1
    groups = (points[first : first + size] for first in range(0, len(points), size))
    return [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]
