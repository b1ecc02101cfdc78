"""The frame of a report and of a run's page, which load nothing from outside their folder."""

from html import escape
from importlib.resources import files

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
