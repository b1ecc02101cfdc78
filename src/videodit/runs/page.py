"""A run's `index.html`: its curves, its previews by prompt and step, and how to export each."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from videodit.config.sections import CheckpointSpec
from videodit.config.specs import Config
from videodit.core.batch import EncodedClip
from videodit.files.store import Store
from videodit.media import html
from videodit.runs.checkpoints import Best, step_folders, step_name
from videodit.runs.folder import METRICS, RunFolder, parse_rows
from videodit.runs.record import ADAPTERS

MARK = '<meta name="generator" content="videodit run">'
_CHARTED = ("train", "val")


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
    labels: Mapping[str, tuple[str, str]],
    progress: tuple[int, int],
) -> str:
    """Return the page. `labels` are the previews', and `progress` is the step and the last step."""
    # Both kinds of save can be exported, and an adapter outlasts its step's checkpoint.
    saves = dict.fromkeys(contents.checkpoints, "checkpoints")
    saves |= {step: ADAPTERS for step, files in contents.adapters.items() if files}
    commands = {}
    for step, parent in saves.items():
        source, name = f"{parent}/{step_name(step)}", f"{run.store.name}-{step}"
        if run.is_remote:
            source = f"{run.store}/{source}"
        quantize = shlex.join(["videodit", "quantize", source, f"./{name}-fp4"])
        commands[step] = [export_command(source, name, contents.form), quantize]

    stems = list({stem for own in contents.videos.values() for stem in own})
    stems.sort(key=lambda stem: (len(stem.partition("-")[0]), stem))  # so that 100 follows 99
    curves = contents.curves
    changing = [key for key, points in curves.items() if any(y != points[0][1] for _, y in points)]
    changing.sort(key=lambda key: (not key.endswith("/loss"), key == "train/lr"))
    return html.render(
        "run.html",
        name=run.store.name,
        step=progress[0],
        last=progress[1],
        model=re.sub(r"(^|=)/.*/", r"\1", config.model.origin()),  # of a path, only its last name
        lora=config.trainable.lora,
        trigger=config.data.trigger,
        best=contents.best,
        exports=bool(config.callbacks.get("export")),
        steps=sorted({*contents.videos, *contents.adapters, *contents.checkpoints}, reverse=True),
        step_name=step_name,
        labels={stem: labels.get(stem, (stem, "")) for stem in stems},
        videos=contents.videos,
        adapters=contents.adapters,
        commands=commands,
        charts=[html.line_chart(k, [("qat", curves[k])], k.endswith("/loss")) for k in changing],
    )


def preview_labels(clips: Mapping[str, EncodedClip]) -> dict[str, tuple[str, str]]:
    """Return each preview's caption and its options, such as `seed 3, strength 0`.

    A size is named only where it sets apart previews of the same caption.
    """
    labels = {}
    for stem, clip in clips.items():
        options: dict[str, float | None] = asdict(clip.preview)
        alike = [other.shape for other in clips.values() if other.caption == clip.caption]
        for side in ("frames", "height", "width"):
            if len({getattr(shape, side) for shape in alike}) > 1:
                options[side] = getattr(clip.shape, side)
        named = [f"{k} {v}".removesuffix(".0") for k, v in options.items() if v is not None]
        labels[stem] = clip.caption or stem, ", ".join(named)
    return labels


def export_command(source: str, name: str, form: str) -> str:
    """Return the command that exports a saved step as `name`."""
    out = f"./{name}.safetensors" if form == "lora" else f"./{name}"
    return shlex.join(["videodit", "export", source, out, "--format", form])
