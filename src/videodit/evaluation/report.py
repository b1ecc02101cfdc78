"""Writing a comparison as `report.html` and `report.json`, and printing its table."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from videodit.core.console import console, counted, print_table, warn
from videodit.core.errors import UserError
from videodit.evaluation.candidates import Candidates
from videodit.evaluation.compare import CompareOptions, Comparison, compare, short_name
from videodit.evaluation.significance import share_text
from videodit.files import outputs
from videodit.files.atomic import write_text
from videodit.files.inventory import IN_REPORT, is_report
from videodit.files.store import Store
from videodit.inference.generation import Video
from videodit.media.html import PLAYER, document, embedded, line_chart, smoothed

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
    def scores(self) -> dict[str, dict[str, float]]:
        """The mean of each score, by the name of its row."""
        rows = (self.summary[key] for key in self.summary["arms"])
        return {row["name"]: {m: row[m] for m in _METRICS if m in row} for row in rows}

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and script stay out of the notebook's.
        page = escape((Store.at(self.dir).read(PAGE) or b"").decode())
        return f'<iframe srcdoc="{page}" style="width:100%;height:48rem;border:0"></iframe>'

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
        return write_report_in(folder, candidates, options, **more)


def write_report_in(
    folder: Path, candidates: Candidates, options: CompareOptions, **more: Any
) -> dict[str, Any]:
    """Do the work of `write_report` in an empty folder, which the caller moves into place."""
    comparison = compare(candidates, folder, options)
    comparison.summary |= more
    write_text(folder / PAGE, render(comparison))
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
    print_table(summary["verdict"], header, rows)
    console.print(scope(summary))
    for text in summary["warnings"]:
        warn(text)
    console.print(f"Open {out / PAGE}")


_METRICS = {
    "ms_ssim": "MS-SSIM", "ssim": "SSIM", "psnr": "PSNR", "dinov2": "DINOv2 distance",
    "loss": "Loss", "nearest_ms_ssim": "Nearest MS-SSIM", "clips_reached": "Clips reached",
    "flicker": "Flicker", "motion": "Motion", "fid": "FID", "fd_dinov2": "FD DINOv2",
}  # fmt: skip
_STYLES = {
    "psnr": ".2f", "dinov2": ".5f", "flicker": ".2f", "motion": ".2f", "clips_reached": "d",
    "fid": ".1f", "fd_dinov2": ".1f",
}  # fmt: skip
_LIKENESS = ("ms_ssim", "psnr", "dinov2")
_OPERANDS = ("weight", "input")
_METHOD = (
    "± in the table is the standard deviation over the sampler's seeds. In the verdict, and in "
    "brackets, is the 95% interval of the paired difference. Neither covers the luck of training "
    "or the choice of clips. PTQ is the dense model rounded to nearest by the same quantizer. "
    "Sizes count whatever is not packed in bf16."
)
_ON_PROMPTS = (
    "Won back is the share of rounding's squared error, or of its DINOv2 distance, that is gone. "
    "Flicker is the change between frames that the next frame takes back, and motion the change "
    "that lasts, in levels of 255: both are best near the dense model's."
)
_TRAINING = (
    "The runs timed their own training steps, where a quantized one is emulated too unless its "
    "device had units for the format."
)
_NEAREST = (
    "Nearest MS-SSIM scores each sample against the real clip that it is most like, and clips "
    "reached counts the different ones. The speed-up is on the device that made this report."
)


def render(comparison: Comparison) -> str:
    """Return the report as one HTML page that loads nothing."""
    summary = comparison.summary
    warnings = "".join(f'<p class="warning">{escape(text)}</p>' for text in summary["warnings"])
    body = (
        f'<p class="verdict">{escape(summary["verdict"])}</p>{warnings}'
        f"<h2>Scores</h2>{_table(summary)}<h2>Samples</h2>{_samples(comparison)}"
        f"{_curves(comparison)}{_layers(summary)}"
    )
    return document(_title(summary), body)


def scope(summary: dict[str, Any]) -> str:
    """Return the sentences that say what was scored, and which times are of an emulation."""
    on_prompts = summary["against"] == "dense"
    count = counted(summary["clips"], "prompt" if on_prompts else "clip")
    text = f"Scored with {counted(len(summary['seeds']), 'seed')} on {count} of {summary['data']}"
    text += ", against the dense model's sample of the same seed." if on_prompts else "."
    if (baseline := summary.get("baseline", "ptq")) != "ptq":
        text += f" The baseline is {summary[baseline]['name']}: shares are of what it loses."
    if any(own["emulated"] for own in _entries(summary).values()):
        text += " An emulated kernel's time says nothing of the format's speed on its own hardware."
    return text


def score_rows(summary: dict[str, Any]) -> list[list[str]]:
    """Return the table of scores as text, with its header as the first row."""
    entries, gains = _entries(summary), summary.get("gains", {})
    on_prompts, distilled = summary["against"] == "dense", summary["distilled"]
    hidden = ("ssim", "psnr") if distilled else ("ms_ssim", "ssim") if on_prompts else ()
    columns = [["", *(own["name"] for own in entries.values())]]
    for metric, title in _METRICS.items():
        if metric in hidden or metric not in summary["ptq"]:
            continue
        scores = [_score(own, metric) for own in entries.values()]
        if on_prompts and metric in _LIKENESS:
            scores[0] = "-"  # the dense samples against themselves
        columns.append([title, *scores])
        found = [gains.get(row_key, {}).get(metric, {}) for row_key in entries]
        shares = [share_text(gain.get("share"), gain.get("share_interval")) for gain in found]
        if set(shares) != {"-"}:
            columns.append(["Won back", *shares])
    columns.append(["Size", *(_size(own["bytes"]) for own in entries.values())])
    if _has_training_times(summary):
        times = (_seconds(own["training_step_time"]) for own in entries.values())
        columns.append(["Training step", *times])
    title, key = (
        ("Sampling", "sampling_time") if distilled else ("Sampling step", "sampling_step_time")
    )
    marks = {row_key: ", emulated" if own["emulated"] else "" for row_key, own in entries.items()}
    columns.append(
        [title, *(_seconds(own[key]) + marks[row_key] for row_key, own in entries.items())]
    )
    return [list(row) for row in zip(*columns, strict=True)]


def _entries(summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {row_key: summary[row_key] for row_key in summary["arms"]}


def _has_training_times(summary: dict[str, Any]) -> bool:
    times = (
        own["training_step_time"]
        for row_key, own in _entries(summary).items()
        if _kind(row_key) == "qat"
    )
    return not summary["distilled"] and any(times)


def _kind(row_key: str) -> str:
    """Return the kind of a key such as `qat_2`, which is also its CSS class."""
    return row_key.partition("_")[0]


def _title(summary: dict[str, Any]) -> str:
    if summary["distilled"]:
        return "Did distillation help?"
    tried = [
        name
        for row_key, name in [("calibrated", "calibration"), ("qat", "QAT")]
        if row_key in summary
    ]
    return f"Did {' and '.join(tried)} help?" if tried else "What does rounding lose?"


def _score(own: dict[str, Any], metric: str) -> str:
    style, std = _STYLES.get(metric, ".4f"), own["std"].get(metric)
    return f"{own[metric]:{style}}" + ("" if std is None else f" ± {std:{style}}")


def _seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f} s" if value >= 1 else f"{value * 1000:.0f} ms"


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"


def _table(summary: dict[str, Any]) -> str:
    (header, *rows), entries = score_rows(summary), _entries(summary)
    lines = ["".join(f"<th>{cell}</th>" for cell in header)]
    for row_key, (name, *cells) in zip(entries, rows, strict=True):
        # A cell may wrap before its spread or its interval, and not inside them.
        unbroken = (c.replace("± ", "±&nbsp;").replace(" to ", "&nbsp;to&nbsp;") for c in cells)
        scores = "".join(f"<td>{cell}</td>" for cell in unbroken)
        lines.append(f'<th class="{_kind(row_key)}">{name}</th>{scores}')
    sources = "".join(
        f"<li>{own['name']}: {escape(own['model'])}; {escape(own['served'])}</li>"
        for own in entries.values()
    )
    notes = [escape(scope(summary)), _METHOD]
    if summary["distilled"]:
        notes.append(_NEAREST)
    elif summary["against"] == "dense":
        notes.append(_ON_PROMPTS)
    if _has_training_times(summary):
        notes.append(_TRAINING)
    note = f'<p class="note">{" ".join(notes)}</p>'
    return f'{_rows("scores", lines)}{note}<ul class="note">{sources}</ul>'


def _rows(name: str, lines: list[str]) -> str:
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<div class="scroll"><table id="{name}">{body}</table></div>'


def _samples(comparison: Comparison) -> str:
    def figure(name: str, video: Video, seed: int | None = None) -> str:
        media = embedded(video.pixels, video.fps, video.sound, "muted playsinline")
        own = "" if seed is None else f' data-seed="{seed}"'
        return f"<figure{own}>{media}<figcaption>{name}</figcaption></figure>"

    seeds, sections = comparison.summary["seeds"], []
    for number, target in enumerate(comparison.targets):
        clip, figures = target.encoded, []
        if target.source is not None:
            figures.append(figure("Source", Video(target.source, clip.shape.fps)))
        if target.video is not None:
            figures.append(figure("Target", target.video))
        for seed in seeds:
            figures += [
                figure(
                    comparison.summary[row_key]["name"],
                    comparison.videos[row_key][number, seed],
                    seed,
                )
                for row_key in comparison.videos
            ]
        name = escape(short_name(clip.name))
        options = "".join(f"<option>{seed}</option>" for seed in seeds)
        player = PLAYER if clip.shape.frames > 1 else ""
        controls = f"{player}<label>Seed <select>{options}</select></label>"
        sections.append(
            f'<section class="clip"><p><b>{name}</b> {escape(clip.caption)}</p>'
            f'<div class="row">{"".join(figures)}</div><p class="controls">{controls}</p></section>'
        )
    return "".join(sections)


def _curves(comparison: Comparison) -> str:
    def series(key: str) -> dict[str, Any]:
        runs = {row_key: comparison.curves[row_key] for row_key in ("dense", "qat")}.items()
        return {
            row_key: smoothed([(r["step"], r[key]) for r in rows if key in r])
            for row_key, rows in runs
        }

    if "qat" not in comparison.curves:
        return ""
    charts = [
        line_chart("Training loss", series("train/loss"), logarithmic=True),
        line_chart("Validation loss", series("val/loss"), logarithmic=True),
        line_chart("Validation MS-SSIM", series("val/ms_ssim")),
    ]
    if comparison.summary["distilled"]:  # the two runs' losses and steps have nothing in common
        critic = {"dense": series("train/critic/loss")["qat"]}
        charts = [
            line_chart("The critic's loss", critic, logarithmic=True),
            line_chart("The student's validation MS-SSIM", {"qat": series("val/ms_ssim")["qat"]}),
        ]
    both = '<p class="note"><b class="dense">Dense</b> and <b class="qat">QAT</b>, by step.</p>'
    legend = "" if comparison.summary["distilled"] else both
    return (
        f'<h2>Training</h2>{legend}<div class="charts">{"".join(charts)}</div>'
        if any(charts)
        else ""
    )


def _layers(summary: dict[str, Any]) -> str:
    errors = {
        row_key: summary[row_key]["layers"]
        for row_key in summary["arms"]
        if summary[row_key]["layers"]
    }
    keys = dict.fromkeys(key for own in errors.values() for key in own)
    names = [key.removesuffix("/weight_error") for key in keys if key.endswith("/weight_error")]
    if not names:
        return ""
    columns = [(row_key, operand) for operand in _OPERANDS for row_key in errors]
    table = {
        n: [errors[row_key].get(f"{n}/{operand}_error") for row_key, operand in columns]
        for n in names
    }
    largest = max(value or 1e-9 for row in table.values() for value in row)
    titles = ["Layer", *(f"{summary[row_key]['name']} {operand}" for row_key, operand in columns)]
    lines = ["".join(f"<th>{title}</th>" for title in titles)]
    for name, row in sorted(table.items(), key=lambda item: -sum(v or 0 for v in item[1])):
        cells = (
            _bar(_kind(row_key), value, largest)
            for (row_key, _), value in zip(columns, row, strict=True)
        )
        lines.append(f"<th>{escape(name)}</th>{''.join(cells)}")
    note = "The relative error of rounding each layer's weight and its input, from the worst down."
    return f'<h2>Layers</h2><p class="note">{note}</p>{_rows("layers", lines)}'


def _bar(row_key: str, value: float | None, largest: float) -> str:
    if value is None:
        return "<td>-</td>"
    return (
        f'<td><i class="{row_key}" style="width:{5 * value / largest:.2f}em"></i>{value:.3f}</td>'
    )
