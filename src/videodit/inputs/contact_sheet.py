"""One self-contained HTML page of samples as the model will see them."""

import base64
import io
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from PIL import Image
from torch import Tensor

from videodit.core.batch import Sound
from videodit.media.write import write_mp4

_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; margin: 2rem; color: #1c1c1e; background: #fafafa }
h2 { margin-top: 2.5rem; overflow-wrap: anywhere }
.cards { display: flex; flex-wrap: wrap; gap: 1rem; align-items: flex-start }
article { background: #fff; border: 1px solid #ddd; border-radius: 6px; padding: .6rem }
article p { margin: .3rem 0 0; width: 0; min-width: max(100%, 13rem); overflow-wrap: anywhere }
.views { display: flex; gap: .4rem }
figure { margin: 0 }
video, img { display: block; height: 200px }
figcaption, small { color: #666; font-size: 12px }
.caption { white-space: pre-wrap; max-height: 9em; overflow-y: auto }
"""


@dataclass(frozen=True)
class Card:
    name: str
    caption: str
    note: str
    fps: float
    views: Mapping[str, Tensor]
    """By role: [T, H, W, 3], uint8 RGB."""
    sound: Sound | None = None


@dataclass(frozen=True)
class Section:
    title: str
    facts: Sequence[str]
    cards: Sequence[Card]
    skipped: Sequence[str]


def render(sections: Sequence[Section]) -> str:
    body = "".join(map(_section, sections))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>videodit inspect</title>'
        f"<style>{_STYLE}</style><h1>The data as the model will see it</h1>{body}</html>\n"
    )


def _section(section: Section) -> str:
    cards = "".join(map(_card, section.cards))
    skipped = f"<h3>Skipped</h3>{_list(section.skipped)}" if section.skipped else ""
    heading = f"<h2>{escape(section.title)}</h2>{_list(section.facts)}"
    return f'{heading}<div class="cards">{cards}</div>{skipped}'


def _list(lines: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def _card(card: Card) -> str:
    labelled = len(card.views) > 1
    views = "".join(
        f"<figure>{_media(pixels, card.fps, card.sound if role == 'target' else None)}"
        f"<figcaption>{escape(role) if labelled else ''}</figcaption></figure>"
        for role, pixels in card.views.items()
    )
    caption = escape(card.caption) or "<i>no caption</i>"
    return (
        f'<article><div class="views">{views}</div><p><b>{escape(card.name)}</b><br>'
        f'<small>{escape(card.note)}</small></p><p class="caption">{caption}</p></article>'
    )


def _media(pixels: Tensor, fps: float, sound: Sound | None) -> str:
    still = io.BytesIO()
    Image.fromarray(pixels[0].numpy()).save(still, "JPEG", quality=92)
    first = _data_url("image/jpeg", still.getvalue())
    if len(pixels) == 1:
        return f'<img src="{first}" alt="">'
    with tempfile.TemporaryDirectory() as folder:
        write_mp4(path := Path(folder, "clip.mp4"), pixels, fps, crf=23, sound=sound)
        video = _data_url("video/mp4", path.read_bytes())
    flags = "autoplay loop muted playsinline" + " controls" * (sound is not None)
    return f'<video src="{video}" poster="{first}" {flags}></video>'


def _data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
