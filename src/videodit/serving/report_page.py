"""A comparison as one self-contained HTML page."""

from html import escape
from importlib.resources import files
from typing import Any

from videodit.core.console import counted
from videodit.evaluation.generation import Video
from videodit.media.embed import embedded
from videodit.serving.charts import line_chart, smoothed
from videodit.serving.comparison import ARMS, Comparison

_METRICS = {
    "ms_ssim": "MS-SSIM", "ssim": "SSIM", "psnr": "PSNR", "loss": "Loss",
    "nearest_ms_ssim": "Nearest MS-SSIM", "clips_reached": "Clips reached", "fid": "FID",
    "fd_dinov2": "FD DINOv2",
}  # fmt: skip
_STYLES = {"psnr": ".2f", "clips_reached": "d", "fid": ".1f", "fd_dinov2": ".1f"}
_OPERANDS = ("weight", "input")
_METHOD = (
    "± in the table is the standard deviation over the sampler's seeds, and above it the 95% "
    "interval of the paired difference. Neither covers the luck of training or the choice of "
    "clips. PTQ is the dense run under QAT's quantizer. Sizes count whatever is not packed in "
    "bf16, and the runs themselves timed their training steps."
)
_NEAREST = (
    "Nearest MS-SSIM scores each sample against the real clip that it is most like, and clips "
    "reached counts the different ones. The speed-up is on the device that made this report."
)
_PLAYER = '<button>Pause</button><input type="range" max="1" step="any" aria-label="Time">'


def render(comparison: Comparison) -> str:
    summary = comparison.summary
    style, script = (
        files(__package__).joinpath(f"report.{kind}").read_text() for kind in ("css", "js")
    )
    warnings = "".join(f'<p class="warning">{escape(text)}</p>' for text in summary["warnings"])
    title = "Did distillation help?" if summary["distilled"] else "Did QAT help?"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f"<title>{title}</title><style>{style}</style><h1>{title}</h1>"
        f'<p class="verdict">{escape(summary["verdict"])}</p>{warnings}'
        f"<h2>Scores</h2>{_table(summary)}<h2>Samples</h2>{_samples(comparison)}"
        f"{_curves(comparison)}{_layers(summary)}<script>{script}</script></html>\n"
    )


def scope(summary: dict[str, Any]) -> str:
    clips, seeds = counted(summary["clips"], "clip"), counted(len(summary["seeds"]), "seed")
    return f"Scored with {seeds} on {clips} of {summary['data']}."


def score_rows(summary: dict[str, Any]) -> list[list[str]]:
    """With their header, as text."""

    def score(own: dict[str, Any], metric: str) -> str:
        style, std = _STYLES.get(metric, ".4f"), own["std"].get(metric)
        return f"{own[metric]:{style}}" + ("" if std is None else f" ± {std:{style}}")

    def seconds(value: float | None) -> str:
        return (
            "-" if value is None else f"{value:.2f} s" if value >= 1 else f"{value * 1000:.0f} ms"
        )

    def size(count: int) -> str:
        return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"

    metrics = {key: name for key, name in _METRICS.items() if key in summary["qat"]}
    timed = {"training_step_time": "Training step", "sampling_step_time": "Sampling step"}
    if summary["distilled"]:
        metrics = {key: name for key, name in metrics.items() if key not in ("ssim", "psnr")}
        timed = {"sampling_time": "Sampling"}
    rows = [["", *metrics.values(), "Size", *timed.values()]]
    for own in (summary[arm] for arm in ARMS):
        scores, times = (score(own, key) for key in metrics), (seconds(own[key]) for key in timed)
        rows.append([own["name"], *scores, size(own["bytes"]), *times])
    return rows


def _table(summary: dict[str, Any]) -> str:
    header, *rows = score_rows(summary)
    lines = ["".join(f"<th>{cell}</th>" for cell in header)]
    for arm, (name, *cells) in zip(ARMS, rows, strict=True):
        lines.append(f'<th class="{arm}">{name}</th>' + "".join(f"<td>{c}</td>" for c in cells))
    sources = "".join(
        f"<li>{own['name']}: {escape(own['model'])}; {escape(own['served'])}</li>"
        for own in (summary[arm] for arm in ARMS)
    )
    note = f"{escape(scope(summary))} {_METHOD} {_NEAREST if summary['distilled'] else ''}"
    return f'{_rows("scores", lines)}<p class="note">{note}</p><ul class="note">{sources}</ul>'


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
                figure(comparison.summary[arm]["name"], comparison.videos[arm][number, seed], seed)
                for arm in ARMS
            ]
        options = "".join(f"<option>{seed}</option>" for seed in seeds)
        controls = (
            _PLAYER * (clip.shape.frames > 1) + f"<label>Seed <select>{options}</select></label>"
        )
        sections.append(
            f'<section class="clip"><p><b>{escape(clip.name)}</b> {escape(clip.caption)}</p>'
            f'<div class="row">{"".join(figures)}</div><p class="controls">{controls}</p></section>'
        )
    return "".join(sections)


def _curves(comparison: Comparison) -> str:
    def series(key: str) -> dict[str, Any]:
        runs = comparison.curves.items()
        return {
            arm: smoothed([(r["step"], r[key]) for r in rows if key in r]) for arm, rows in runs
        }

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
    errors = {arm: summary[arm]["layers"] for arm in ("ptq", "qat")}
    names = [
        key.removesuffix("/weight_error") for key in errors["qat"] if key.endswith("/weight_error")
    ]
    if not names:
        return ""
    columns = [(arm, operand) for operand in _OPERANDS for arm in errors]
    table = {
        n: [errors[arm].get(f"{n}/{operand}_error") for arm, operand in columns] for n in names
    }
    largest = max(value or 1e-9 for row in table.values() for value in row)
    lines = [
        "<th>Layer</th>" + "".join(f"<th>{ARMS[arm]} {operand}</th>" for arm, operand in columns)
    ]
    for name, row in sorted(table.items(), key=lambda item: -sum(v or 0 for v in item[1])):
        cells = (_bar(arm, value, largest) for (arm, _), value in zip(columns, row, strict=True))
        lines.append(f"<th>{escape(name)}</th>{''.join(cells)}")
    note = "The relative error of rounding each layer's weight and its input, from the worst down."
    return f'<h2>Layers</h2><p class="note">{note}</p>{_rows("layers", lines)}'


def _bar(arm: str, value: float | None, largest: float) -> str:
    if value is None:
        return "<td>-</td>"
    return f'<td><i class="{arm}" style="width:{5 * value / largest:.2f}em"></i>{value:.3f}</td>'
