"""Runs in a notebook: their metrics as rows, and their videos and curves as HTML."""

from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.files.paths import location
from videodit.media import html
from videodit.runs.folder import METRICS, RunFolder, parse_rows
from videodit.runs.settings import run_dir

_CURVES = ("train/loss", "val/loss", "val/ms_ssim")
_MOST_VIDEOS = 4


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


class _ShownRun(NamedTuple):
    name: str
    colour: str
    """The CSS class of its name and its curves."""
    rows: list[dict[str, Any]]
    videos: list[html.Media]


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
    shown = []
    for number, run in enumerate(runs):
        folder = _folder(run)
        mp4s = (file.parent.read(file.name) for file in folder.newest_videos()[:_MOST_VIDEOS])
        videos = [html.Media(html.data_url("video/mp4", mp4 or b"")) for mp4 in mp4s]
        shown.append(_ShownRun(folder.store.name, f"run{number}", history(run), videos))
    charts = []
    for key in [keys] if isinstance(keys, str) else keys:
        curves = [(run.colour, html.curve(run.rows, key)) for run in shown]
        charts.append(html.line_chart(key, curves, logarithmic="loss" in key))
    return Shown(html.render("notebook_runs.html", runs=shown, charts=charts))


def _folder(run: Run) -> RunFolder:
    if isinstance(run, Config):
        run = run_dir(run)
    place = fspath(run if isinstance(run, str | PathLike) else run.dir)
    if (folder := RunFolder(location(place))).store.size(METRICS) is None:
        raise UserError(f"{place} has no {METRICS}: give a run that has started")
    return folder
