"""The page that `videodit inspect` writes: samples as the model will see them, in one HTML file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape

from torch import Tensor

from videodit.core.batch import Sound
from videodit.media.embed import embedded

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
    """One sample on the page."""

    name: str
    caption: str
    note: str
    fps: float
    views: Mapping[str, Tensor]
    """The target and each extra, by role, as [T, H, W, 3] uint8 RGB."""
    sound: Sound | None = None


@dataclass(frozen=True)
class Section:
    """One source on the page."""

    title: str
    facts: Sequence[str]
    cards: Sequence[Card]
    skipped: Sequence[str]
    unused: Sequence[str] = ()
    """The files that are not samples at all."""


def render(sections: Sequence[Section]) -> str:
    body = "".join(map(_section, sections))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>videodit inspect</title>'
        f"<style>{_STYLE}</style><h1>The data as the model will see it</h1>{body}</html>\n"
    )


def _section(section: Section) -> str:
    cards = "".join(map(_card, section.cards))
    skipped = f"<h3>Skipped</h3>{_list(section.skipped)}" if section.skipped else ""
    skipped += f"<h3>Not used</h3>{_list(section.unused)}" if section.unused else ""
    heading = f"<h2>{escape(section.title)}</h2>{_list(section.facts)}"
    return f'{heading}<div class="cards">{cards}</div>{skipped}'


def _list(lines: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def _card(card: Card) -> str:
    labelled, flags = len(card.views) > 1, "autoplay loop muted playsinline"
    views = "".join(
        f"<figure>{embedded(pixels, card.fps, card.sound if role == 'target' else None, flags, 23)}"
        f"<figcaption>{escape(role) if labelled else ''}</figcaption></figure>"
        for role, pixels in card.views.items()
    )
    caption = escape(card.caption) or "<i>no caption</i>"
    return (
        f'<article><div class="views">{views}</div><p><b>{escape(card.name)}</b><br>'
        f'<small>{escape(card.note)}</small></p><p class="caption">{caption}</p></article>'
    )
