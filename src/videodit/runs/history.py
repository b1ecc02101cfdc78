"""Runs in a notebook: their metrics as rows, and their videos and curves as HTML."""

from dataclasses import dataclass
from html import escape
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Protocol

from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.files.paths import location
from videodit.media.html import LOOPING, line_chart, smoothed, video_tag
from videodit.runs.folder import METRICS, RunFolder, parse_rows
from videodit.runs.settings import run_dir

_COLOURS = ("#1d63d8", "#c2570c", "#1a8a4a", "#8a3ac4", "#c42b4b", "#0e8f9c", "#8a7a12", "#4b5563")
_CURVES = ("train/loss", "val/loss", "val/ms_ssim")
_MOST_VIDEOS = 4
_STYLE = (
    "<style>.videodit svg{width:22rem} .videodit text{font-size:13px;fill:currentColor}"
    ".videodit polyline{fill:none;stroke:currentColor;stroke-width:2}"
    ".videodit .grid{stroke:#8884}"
    ".videodit video{margin-right:.5rem;max-width:100%;min-width:16rem}"
    + "".join(f".videodit .run{n}{{color:{colour}}}" for n, colour in enumerate(_COLOURS))
    + "</style>"
)


class HasFolder(Protocol):
    @property
    def dir(self) -> Path | str: ...


Run = Config | HasFolder | str | PathLike[str]
"""A run's config or folder, or what `train` or `sweep` returned for it."""


@dataclass(frozen=True)
class Shown:
    """The page that `show` returns. A notebook displays it, and `html` is its text."""

    html: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "<videos and curves: a notebook shows them, and `.html` is the page>"


def history(run: Run) -> list[dict[str, Any]]:
    """Return a run's metrics, with one dict for each step that logged any.

    `run` is a config, a result or a folder. The run need not have finished.
    """
    rows: dict[int, dict[str, Any]] = {}
    for row in parse_rows(_folder(run).store.read(METRICS)):
        rows.setdefault(row["step"], {}).update(row)
    return list(rows.values())


def show(*runs: Run, keys: tuple[str, ...] = _CURVES) -> Shown:
    """Return the runs' curves of `keys` on shared axes, and their newest videos, for a notebook."""
    styles, rows = [f"run{n % len(_COLOURS)} n{n}" for n in range(len(runs))], [*map(history, runs)]
    parts = []
    for key in [keys] if isinstance(keys, str) else keys:
        points = (smoothed([(row["step"], row[key]) for row in own if key in row]) for own in rows)
        parts.append(line_chart(key, dict(zip(styles, points, strict=True)), "loss" in key))
    for folder, style, own in zip(map(_folder, runs), styles, rows, strict=True):
        step = f", to step {own[-1]['step']:,}" if own else ""
        parts.append(f'<p><b class="{style}">{escape(folder.store.name)}</b>{step}</p>')
        for video in folder.newest_videos()[:_MOST_VIDEOS]:
            parts.append(video_tag(video.parent.read(video.name) or b"", LOOPING))
    return Shown(f'<div class="videodit">{_STYLE}{"".join(parts)}</div>')


def _folder(run: Run) -> RunFolder:
    if isinstance(run, Config):
        run = run_dir(run)
    place = fspath(run if isinstance(run, str | PathLike) else run.dir)
    if (folder := RunFolder(location(place))).store.size(METRICS) is None:
        raise UserError(f"{place} has no {METRICS}: give a run that has started")
    return folder
