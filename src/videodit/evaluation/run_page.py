"""A run's `index.html`: its curves, its previews by prompt and step, and how to export each."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any
from urllib.parse import quote

from videodit.config.specs import Config
from videodit.evaluation.charts import line_chart, smoothed
from videodit.evaluation.page import PLAYER, document
from videodit.runs.checkpoints import ADAPTERS, step_folders, step_name
from videodit.runs.folder import RunFolder
from videodit.runs.store import Store

MARK = '<meta name="generator" content="videodit run">'
_LAST = ("train/lr",)


@dataclass
class Contents:
    """What a run's folder holds, by step. Listing an object store is slow, so it is kept."""

    videos: dict[int, list[str]] = field(default_factory=dict)
    """The stems of each validation's videos."""
    adapters: dict[int, list[str]] = field(default_factory=dict)
    """The names of each save's LoRA files."""
    checkpoints: dict[int, Store] = field(default_factory=dict)

    def update(self, run: RunFolder) -> None:
        """Add what is new. A remote run's newest videos may not have been uploaded yet."""
        for parent in (Store.at(run.path), run.store):
            for step, folder in step_folders(parent / "videos").items():
                if not self.videos.get(step):
                    self.videos[step] = [n[:-4] for n in folder.names() if n.endswith(".mp4")]
        for step, folder in step_folders(run.adapters).items():
            if not self.adapters.get(step):
                names = folder.names()
                self.adapters[step] = [n for n in names if n.startswith(("adapter", "comfyui"))]
        self.checkpoints = step_folders(run.checkpoints.folder)


def render(
    run: RunFolder,
    config: Config,
    contents: Contents,
    rows: Sequence[Mapping[str, Any]],
    captions: Mapping[str, str],
    progress: tuple[int, int],
) -> str:
    """Return the page. `rows` are the metrics, and `progress` the step and the last step."""
    (step, last), name = progress, run.store.name
    facts = [f"Step {step:,} of {last:,}", config.model.origin()]
    if lora := config.trainable.lora:
        facts.append(f"a LoRA of rank {lora.rank}")
    if config.data.trigger:
        facts.append(f"trigger: {config.data.trigger}")
    reloads = " data-unfinished" if step < last else ""
    body = (
        f"<p{reloads}>{escape(' · '.join(facts))}</p>"
        f'<h2>Previews</h2>{_grid(run, contents, captions)}<h2>Curves</h2><div class="charts">'
        f"{_curves(rows)}</div>"
    )
    return document(name, body, head=MARK, wide=True)


def _grid(run: RunFolder, contents: Contents, captions: Mapping[str, str]) -> str:
    """Return a table with a row for each prompt and a column for each step, the newest first."""
    steps = sorted({*contents.videos, *contents.adapters, *contents.checkpoints}, reverse=True)
    if not steps:
        return "<p>Nothing has been sampled or saved yet.</p>"
    stems = {stem for own in contents.videos.values() for stem in own}
    lines = ["<tr><th>" + "".join(f"<th>Step {step:,}" for step in steps)]
    for stem in sorted(stems, key=lambda stem: (len(stem.partition("-")[0]), stem)):
        cells = (
            _video(step, stem) if stem in contents.videos.get(step, ()) else "" for step in steps
        )
        head = f'<p>{escape(captions.get(stem) or stem)}</p><p class="controls">{PLAYER}</p>'
        lines.append(f'<tr class="clip"><th>{head}<td>{"<td>".join(cells)}')
    lines.append("<tr><th>To keep it<td>" + "<td>".join(_commands(run, contents, s) for s in steps))
    hint = "" if stems else "<p>There are none yet: validation.every says how often.</p>"
    return f'{hint}<div class="steps"><table>{"".join(lines)}</table></div>'


def _video(step: int, stem: str) -> str:
    source = quote(f"videos/{step_name(step)}/{stem}.mp4", errors="surrogateescape")
    return f'<figure><video data-src="{source}" muted playsinline></video></figure>'


def _commands(run: RunFolder, contents: Contents, step: int) -> str:
    folder, out = step_name(step), f"./{run.store.name}-{step}"
    if files := contents.adapters.get(step):
        source = str(run.adapters / folder)
        commands = [["export", source, f"{out}.safetensors", "--format", "lora"]]
    elif step in contents.checkpoints:
        source = str(contents.checkpoints[step])
        commands = [["export", source, out]]
    else:
        return '<p class="note">The run has no weights of this step.</p>'
    commands.append(["quantize", source, f"{out}-fp4"])
    links = (
        f'<a href="{quote(f"{ADAPTERS}/{folder}/{file}")}">{escape(file)}</a> '
        for file in files or ()
    )
    shown = (f"<code>{escape(shlex.join(['videodit', *words]))}</code>" for words in commands)
    return "".join([*links, *shown])


def _curves(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return a chart of each training and validation number that changes, the losses first."""
    lines: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for key, value in row.items():
            if key.rpartition("/")[0] in ("train", "val") and isinstance(value, int | float):
                lines.setdefault(key, []).append((row["step"], value))
    keys = [key for key, points in lines.items() if len({y for _, y in points}) > 1]
    keys.sort(key=lambda key: (not key.endswith("/loss"), key in _LAST))
    return "".join(
        line_chart(key, {"qat": smoothed(lines[key])}, key.endswith("/loss")) for key in keys
    )
