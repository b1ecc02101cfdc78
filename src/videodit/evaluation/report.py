"""Writing a comparison as `report.html` and `report.json`, and printing its table."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from videodit.cluster.world import World
from videodit.core.console import console, counted, print_table, warn
from videodit.core.errors import UserError
from videodit.evaluation.candidates import Candidates
from videodit.evaluation.compare import (
    CompareOptions,
    Comparison,
    Sampled,
    compare,
    sample_candidates,
    short_name,
)
from videodit.evaluation.findings import size_text
from videodit.evaluation.significance import share_text
from videodit.files import outputs
from videodit.files.atomic import write_text
from videodit.files.inventory import IN_REPORT, is_report
from videodit.files.store import Store
from videodit.inference.generation import Video
from videodit.media import html
from videodit.quant.calibration.finished import FinishedParts

SUMMARY, PAGE = IN_REPORT, "report.html"
_OURS = re.compile(r"report\.(html|json)|ptq|qat(_\d+)?")


@dataclass(frozen=True)
class Report:
    """What `videodit.compare` returns. A notebook shows its page."""

    dir: Path | str
    """The folder of `report.html` and `report.json`."""
    summary: dict[str, Any]
    """What `report.json` holds."""

    @property
    def verdict(self) -> str:
        return self.summary["verdict"]

    @property
    def findings(self) -> list[str]:
        """The sentences on the shipped model: its scores, its worst prompt and its worst layers."""
        return self.summary["findings"]

    @property
    def scores(self) -> dict[str, dict[str, float]]:
        """The mean of each score, by the name of its row."""
        rows = (self.summary[key] for key in self.summary["arms"])
        return {row["name"]: {m: row[m] for m in _METRICS if m in row} for row in rows}

    def _repr_html_(self) -> str:
        page = (Store.at(self.dir).read(PAGE) or b"").decode()
        return html.render("notebook_page.html", page=page)

    def __repr__(self) -> str:
        return f"<Report in {self.dir}: {self.verdict}>"


def write_report(
    candidates: Candidates, out: Path, options: CompareOptions, **more: Any
) -> dict[str, Any]:
    """Compare the models, and write the report in the place of `out`.

    Return what `report.json` holds, with `more` in it.
    """

    def check() -> None:
        if not (options.force and is_report(out)):
            outputs.check_new(out)

    with outputs.folder(out, SUMMARY, check) as folder:
        sampled = sample_candidates(candidates, folder, options, World(), FinishedParts())
        return write_report_in(folder, sampled, **more)


def write_report_in(folder: Path, sampled: Sampled, **more: Any) -> dict[str, Any]:
    """Score the samples and write the report in a folder, which the caller moves into place."""
    comparison = compare(sampled)
    comparison.summary |= more
    write_text(folder / PAGE, _page(comparison))
    write_text(folder / SUMMARY, json.dumps(comparison.summary, indent=2))
    return comparison.summary


def check_report_folder(out: Path, force: bool, models: Sequence[str]) -> None:
    """Raise UserError unless `out` is new or, with `force`, a report with none of `models`."""
    if not (all(map(_OURS.fullmatch, outputs.names_in(out))) and is_report(out)):
        outputs.check_new(out)
    elif not force:
        raise UserError(f"{out} holds a report: choose another --out, or add --force")
    elif inside := [m for m in models if Path(m).resolve().is_relative_to(out.resolve())]:
        raise UserError(f"replacing {out} would delete {inside[0]}: choose another --out")


def print_report(summary: dict[str, Any], out: Path | Store) -> None:
    """Print the verdict and the table of the report in the folder `out`."""
    header, *rows = score_rows(summary)
    for number, sentence in enumerate(summary["findings"]):
        console.print(sentence, style=None if number else "bold")
    print_table(summary["verdict"], header, rows)
    console.print(scope(summary))
    for text in summary["warnings"]:
        warn(text)
    console.print(f"Open {out / PAGE}")


_METRICS = {
    "prompt_match": "Prompt match", "ms_ssim": "MS-SSIM", "ssim": "SSIM", "psnr": "PSNR",
    "dinov2": "DINOv2 distance",
    "loss": "Loss", "nearest_ms_ssim": "Nearest MS-SSIM", "clips_reached": "Clips reached",
    "flicker": "Flicker", "motion": "Motion", "fid": "FID", "fd_dinov2": "FD DINOv2",
}  # fmt: skip
_STYLES = {
    "psnr": ".2f", "dinov2": ".5f", "flicker": ".2f", "motion": ".2f", "clips_reached": "d",
    "fid": ".1f", "fd_dinov2": ".1f", "prompt_match": ".3f",
}  # fmt: skip
_LIKENESS = ("ms_ssim", "psnr", "dinov2")
_MORE_COLOURS = 6
"""How many classes page.css has for rows that are not the first of their kind."""


def scope(summary: dict[str, Any]) -> str:
    """Return the sentences that say what was scored, and which times are of an emulation."""
    on_prompts = summary["against"] == "dense"
    count = counted(summary["clips"], "prompt" if on_prompts else "clip")
    text = f"Scored with {counted(len(summary['seeds']), 'seed')} on {count} of {summary['data']}"
    is_likeness = on_prompts and not summary["distilled"]
    text += ", against the dense model's sample of the same seed." if is_likeness else "."
    if (baseline := summary.get("baseline", "ptq")) != "ptq":
        text += f" The baseline is {summary[baseline]['name']}: shares are of what it loses."
    if paired := [own["name"] for own in _entries(summary).values() if own.get("paired")]:
        text += (
            f" Guidance's two passes are rounded as a pair in {' and '.join(paired)}, which takes "
            "videodit's sampler. The other rows are as other programs run them."
        )
    if any(own["emulated"] for own in _entries(summary).values()):
        text += " An emulated kernel's time says nothing of the format's speed on its own hardware."
    return text


def score_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Return the table of scores as text, with its header as the first row."""
    entries, gains = _entries(summary), summary.get("gains", {})
    on_prompts, distilled = summary["against"] == "dense", summary["distilled"]
    hidden = {"ssim", "ms_ssim"} if on_prompts else set()
    if distilled:
        hidden |= {"ssim", "psnr"}
    columns = [["", *(own["name"] for own in entries.values())]]
    for metric, title in _METRICS.items():
        if metric in hidden or not all(metric in own for own in entries.values()):
            continue
        scores = [_score(own, metric) for own in entries.values()]
        if on_prompts and metric in _LIKENESS and not distilled:
            scores[0] = "-"  # the dense samples against themselves
        columns.append([title, *scores])
        found = [gains.get(key, {}).get(metric, {}) for key in entries]
        shares = [share_text(gain.get("share"), gain.get("share_interval")) for gain in found]
        if set(shares) != {"-"}:
            columns.append(["Won back", *shares])
    columns.append(["Size", *(size_text(own["bytes"]) for own in entries.values())])
    if _has_training_times(summary):
        times = (_seconds(own["training_step_time"]) for own in entries.values())
        columns.append(["Training step", *times])
    title, time = (
        ("Sampling", "sampling_time") if distilled else ("Sampling step", "sampling_step_time")
    )
    marks = {key: ", emulated" if own["emulated"] else "" for key, own in entries.items()}
    columns.append([title, *(_seconds(own[time]) + marks[key] for key, own in entries.items())])
    return [list(row) for row in zip(*columns, strict=True)]


def _entries(summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {key: summary[key] for key in summary["arms"]}


def _has_training_times(summary: dict[str, Any]) -> bool:
    times = (
        own["training_step_time"] for key, own in _entries(summary).items() if _kind(key) == "qat"
    )
    return not summary["distilled"] and any(times)


def _kind(key: str) -> str:
    """Return the kind of a key such as `qat_2`, which is also its CSS class."""
    return key.partition("_")[0]


def _score(own: dict[str, Any], metric: str) -> str:
    style, std = _STYLES.get(metric, ".4f"), own["std"].get(metric)
    return f"{own[metric]:{style}}" + ("" if std is None else f" ± {std:{style}}")


def _seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.0f} ms"


def _page(comparison: Comparison) -> str:
    """Return the report as one HTML page that loads nothing."""
    summary = comparison.summary
    tried = [n for key, n in [("calibrated", "calibration"), ("qat", "QAT")] if key in summary]
    if summary["distilled"]:
        tried = ["distillation"]
    colours = {key: key for key in summary["arms"]}
    for number, key in enumerate(key for key in summary["arms"] if key != _kind(key)):
        colours[key] = f"more{number % _MORE_COLOURS}"

    errors = {key: own["layers"] for key, own in _entries(summary).items() if own["layers"]}
    columns = [(key, operand) for operand in ("weight", "input") for key in errors]
    measured = dict.fromkeys(key for own in errors.values() for key in own)
    names = [key.removesuffix("/weight_error") for key in measured if key.endswith("/weight_error")]
    layers = [(n, [errors[key].get(f"{n}/{part}_error") for key, part in columns]) for n in names]
    return html.render(
        "report.html",
        title=f"Did {' and '.join(tried)} help?" if tried else "What does rounding lose?",
        summary=summary,
        colours=colours,
        scores=score_rows(summary),
        scope=scope(summary),
        has_training_times=_has_training_times(summary),
        clips=[_clip(comparison, number) for number in comparison.targets],
        worst_layers=[
            (layer["name"], layer["share"], size_text(layer["bytes"]))
            for layer in summary[summary["shipped"]]["worst_layers"]
            if "share" in layer
        ],
        trained=[key for key, rows in comparison.curves.items() if rows],
        charts=[chart for chart in _charts(comparison, colours) if chart],
        columns=columns,
        layers=sorted(layers, key=lambda layer: -sum(error or 0 for error in layer[1])),
        largest_error=max((error or 1e-9 for _, row in layers for error in row), default=1),
    )


def _clip(comparison: Comparison, number: int) -> dict[str, Any]:
    """Return one clip of the page. Each of its figures is a name, any seed, and a video."""
    summary, target = comparison.summary, comparison.targets[number]
    clip, videos = target.encoded, list[tuple[str, int | None, Video]]()
    if target.source is not None:
        videos.append(("Source", None, Video(target.source, clip.shape.fps)))
    if target.video is not None:
        videos.append(("Target", None, target.video))
    for seed in summary["seeds"]:
        for key, samples in comparison.videos.items():
            videos.append((summary[key]["name"], seed, samples[number, seed]))
    figures = [(n, seed, html.Media.encode(v.pixels, v.fps, v.sound)) for n, seed, v in videos]
    name, frames = short_name(clip.name), clip.shape.frames
    if number == summary["worst_clip"]:
        name += ", the worst"
    return {"name": name, "caption": clip.caption, "frames": frames, "figures": figures}


def _charts(comparison: Comparison, colours: dict[str, str]) -> list[html.Chart | None]:
    """Return the charts of how the runs trained, or none if only the dense model is a run."""

    def curves(metric: str) -> list[tuple[str, html.Points]]:
        return [(colours[key], html.curve(rows, metric)) for key, rows in runs.items() if rows]

    runs = comparison.curves
    if not runs.keys() - {"dense"}:
        return []
    if comparison.summary["distilled"]:  # the two runs' losses and steps have nothing in common
        student = runs.get("qat", [])
        critic, score = html.curve(student, "train/critic/loss"), html.curve(student, "val/ms_ssim")
        return [
            html.line_chart("The critic's loss", [("dense", critic)], logarithmic=True),
            html.line_chart("The student's validation MS-SSIM", [("qat", score)]),
        ]
    return [
        html.line_chart("Training loss", curves("train/loss"), logarithmic=True),
        html.line_chart("Validation loss", curves("val/loss"), logarithmic=True),
        html.line_chart("Validation MS-SSIM", curves("val/ms_ssim")),
    ]
