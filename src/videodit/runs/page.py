"""A run's `index.html`: its curves, its previews by prompt and step, and how to export each."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from urllib.parse import quote

from videodit.config.sections import CheckpointSpec
from videodit.config.specs import Config
from videodit.files.store import Store
from videodit.media.html import PLAYER, Points, document, line_chart, smoothed
from videodit.runs.checkpoints import Best, step_folders, step_name
from videodit.runs.folder import METRICS, RunFolder, parse_rows
from videodit.runs.record import ADAPTERS

MARK = '<meta name="generator" content="videodit run">'
_CHARTED = ("train", "val")
_LAST = ("train/lr",)


@dataclass
class Contents:
    """What a run's folder holds, by step. It is kept, so that only what is new is read."""

    form: str
    """The format in which the page offers to export a step."""
    videos: dict[int, list[str]] = field(default_factory=dict)
    """The stems of each validation's videos."""
    adapters: dict[int, list[str]] = field(default_factory=dict)
    """The names of each save's LoRA files."""
    checkpoints: dict[int, Store] = field(default_factory=dict)
    best: Best | None = None
    curves: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    """The steps and values of each training and validation number."""
    _metrics_bytes: int = 0

    def read_metrics(self, run: RunFolder) -> None:
        """Add the rows that `metrics.jsonl` has gained since the last call."""
        with (run.path / METRICS).open("rb") as file:
            file.seek(self._metrics_bytes)
            for line in file:
                self._metrics_bytes += len(line)
                for row in parse_rows(line):
                    for key, value in row.items():
                        if key.rpartition("/")[0] in _CHARTED and isinstance(value, int | float):
                            self.curves.setdefault(key, []).append((row["step"], value))

    def list_files(self, run: RunFolder, settings: CheckpointSpec) -> None:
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
        self.best = run.checkpoints.best(settings)


def render(
    run: RunFolder,
    config: Config,
    contents: Contents,
    captions: Mapping[str, str],
    progress: tuple[int, int],
) -> str:
    """Return the page. `progress` is the step and the last step."""
    (step, last), name = progress, run.store.name
    model = re.sub(r"(^|=)/.*/", r"\1", config.model.origin())  # of a path, only its last name
    facts = [f"Step {step:,} of {last:,}", model]
    if lora := config.trainable.lora:
        facts.append(f"a LoRA of rank {lora.rank}")
    if config.data.trigger:
        facts.append(f"trigger: {config.data.trigger}")
    reloads = " data-unfinished" if step < last else ""
    body = f"<p{reloads}>{escape(' · '.join(facts))}</p>"
    if best := contents.best:
        body += f"<p>The best is {escape(str(best))}."
        if step == last != best.step and config.callbacks.get("export"):
            body += f" The run's export is of step {last:,}. In the run's folder, export the best: "
            body += "".join(_commands(run, contents, best.step)[:1])
        body += "</p>"
    body += (
        f"<h2>Previews</h2>{_grid(run, contents, captions)}"
        f'<h2>Curves</h2><div class="charts">{_curves(contents.curves)}</div>'
    )
    return document(name, body, head=MARK, wide=True)


def export_command(source: str, name: str, form: str) -> str:
    """Return the command that exports a saved step as `name`."""
    out = f"./{name}.safetensors" if form == "lora" else f"./{name}"
    return shlex.join(["videodit", "export", source, out, "--format", form])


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
    lines.append("<tr><th>To keep it, in the run's folder")
    for step in steps:
        links = (
            f'<a href="{quote(f"{ADAPTERS}/{step_name(step)}/{file}")}">{escape(file)}</a> '
            for file in contents.adapters.get(step, ())
        )
        shown = _commands(run, contents, step)
        none = '<p class="note">The run has no weights of this step.</p>'
        lines.append(f"<td>{''.join([*links, *shown]) or none}")
    hint = "" if stems else "<p>There are none yet: validation.every says how often.</p>"
    return f'{hint}<div class="steps"><table>{"".join(lines)}</table></div>'


def _video(step: int, stem: str) -> str:
    source = quote(f"videos/{step_name(step)}/{stem}.mp4", errors="surrogateescape")
    return f'<figure><video data-src="{source}" muted playsinline></video></figure>'


def _commands(run: RunFolder, contents: Contents, step: int) -> list[str]:
    """Return the commands that export and quantize a step, as HTML, if the run has its weights."""
    if not (contents.adapters.get(step) or step in contents.checkpoints):
        return []
    source = f"{ADAPTERS if contents.adapters.get(step) else 'checkpoints'}/{step_name(step)}"
    if run.is_remote:
        source = f"{run.store}/{source}"
    name = f"{run.store.name}-{step}"
    quantize = shlex.join(["videodit", "quantize", source, f"./{name}-fp4"])
    commands = (export_command(source, name, contents.form), quantize)
    return [f"<code>{escape(command)}</code>" for command in commands]


def _curves(lines: Mapping[str, Points]) -> str:
    """Return a chart of each number that changes, the losses first."""
    keys = [key for key, points in lines.items() if any(y != points[0][1] for _, y in points)]
    keys.sort(key=lambda key: (not key.endswith("/loss"), key in _LAST))
    return "".join(
        line_chart(key, {"qat": smoothed(lines[key])}, key.endswith("/loss")) for key in keys
    )
