"""What a report opens with: the shipped model's own scores, its worst prompt and its worst layers.

`significance.py` says what calibration won back. This says whether the result is good enough.
"""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from videodit.core.console import counted, listed
from videodit.evaluation.judge import METRIC as PROMPT_MATCH
from videodit.evaluation.significance import Difference

Row = Mapping[str, Any]
"""A candidate's entry in `report.json`."""
SPARED = 5
"""How many of the worst layers are named, with the cost of sparing them."""
_PHRASES = {
    PROMPT_MATCH: ("a prompt match of", "{:.2f}"),
    "psnr": ("a PSNR of", "{:.1f} dB"),
    "ms_ssim": ("an MS-SSIM of", "{:.4f}"),
    "nearest_ms_ssim": ("an MS-SSIM to the nearest real clip of", "{:.3f}"),
    "dinov2": ("a DINOv2 distance to the teacher's other seeds of", "{:.3f}"),
    "motion": ("motion of", "{:.1f}"),
    "flicker": ("flicker of", "{:.1f}"),
}
_LOWER_IS_BETTER = ("dinov2",)
_BEST_NEAR_DENSE = ("motion", "flicker")


def findings(summary: dict[str, Any], shipped: str) -> dict[str, Any]:
    """Return the keys of `report.json` that are about the row `shipped`."""
    own, dense, on_prompts = summary[shipped], summary["dense"], summary["against"] == "dense"
    rival = summary.get("ptq" if summary["distilled"] else "fp8")
    rival = None if rival is own else rival
    if summary["distilled"]:  # its samples differ from its teacher's by design
        wanted = [PROMPT_MATCH, "nearest_ms_ssim", "dinov2", *_BEST_NEAR_DENSE]
    else:
        wanted = [PROMPT_MATCH, "psnr" if on_prompts else "ms_ssim"]
    metrics = [
        metric for metric in wanted if all(metric in row for row in (own, dense, rival or own))
    ]
    ranked = [metric for metric in metrics if metric not in _BEST_NEAR_DENSE]

    clauses = []
    for metric in metrics:
        lead, style = _PHRASES[metric]
        rows = [row for row in (None if metric == "psnr" else dense, rival) if row]
        others = ", ".join(f"{row['name']}: {style.format(row[metric])}" for row in rows)
        clause = f"{lead} {style.format(own[metric])}"
        clause += " to the dense samples" * (metric == "psnr")
        clauses.append(f"{clause} ({others})" if others else clause)
    sentences = []
    if clauses:
        decision = _against(own, rival, ranked) if rival and ranked else ""
        sentences.append(f"{own['name']} has {listed(clauses)}{decision}.")
    if summary["distilled"] and not ranked:
        sentences.append("None of these scores says whether it is good: set validation.judge.")

    worst = None
    if ranked and summary["clips"] > 1:
        worst, text = _worst(summary, own, ranked)
        sentences.append(text)
    if layers := own["worst_layers"][:SPARED]:
        sentences.append(_sparing(layers, own))
    return {"shipped": shipped, "findings": sentences, "worst_clip": worst}


def _against(own: Row, rival: Row, metrics: list[str]) -> str:
    """Return the end of a sentence: whether the differences from `rival` exceed the noise."""
    sides = set()
    for metric in metrics:
        pairs = zip(own["by_sample"][metric], rival["by_sample"][metric], strict=True)
        ours, theirs = zip(*(pair for pair in pairs if None not in pair), strict=True)
        if (difference := Difference.paired(ours, theirs)).margin is None:
            return ""
        if not difference.within_noise:
            sides.add((difference.mean > 0) != (metric in _LOWER_IS_BETTER))
    if not sides:
        return f", so {counted(len(ours), 'sample')} cannot tell it from {rival['name']}"
    if len(sides) > 1:
        return f", so it beats {rival['name']} on one score and trails it on another"
    return f", so it {'beats' if sides.pop() else 'trails'} {rival['name']}, beyond the noise"


def _worst(summary: dict[str, Any], own: Row, metrics: list[str]) -> tuple[int, str]:
    """Return the number of the clip on which `own` is furthest under dense, and a sentence.

    A drop in prompt match decides if it is large. Otherwise the likeness does.
    """

    def by_clip(row: Row, metric: str) -> dict[int, float]:
        values = defaultdict(list)
        for number, value in zip(summary["sampled"], row["by_sample"][metric], strict=True):
            if value is not None:
                values[number].append(value)
        return {number: fmean(each) for number, each in values.items()}

    for metric in metrics:
        ours, dense = by_clip(own, metric), by_clip(summary["dense"], metric)
        sign = -1 if metric in _LOWER_IS_BETTER else 1
        number = max(sorted(ours.keys() & dense.keys()), key=lambda n: sign * (dense[n] - ours[n]))
        if dense[number] - ours[number] >= 0.1:
            break
    (lead, style), what = _PHRASES[metric], "prompt" if summary["against"] == "dense" else "clip"
    beside = f"{summary['dense']['name']}: {style.format(dense[number])}"
    if metric == "psnr":
        beside = f"all prompts: {style.format(own[metric])}"
    label = summary["labels"][number]
    label = label if len(label) <= 120 else f"{label[:117]}..."
    score = f"{lead} {style.format(ours[number])} ({beside})"
    return number, f'Its worst {what} is "{label}", with {score}.'


def _sparing(layers: list[dict[str, Any]], own: Row) -> str:
    added, names = sum(layer["bytes"] for layer in layers), listed([x["name"] for x in layers])
    cost = f"Leaving them in bf16 adds {size_text(added)}, or {added / own['bytes']:.0%}"
    if "share" not in layers[0]:
        return f"Rounding errs most in {names}. {cost}: `videodit sensitivity` tries that."
    share = sum(layer["share"] for layer in layers)
    size = (own["budget"] + added) * 1.001  # so that it is not rounded down
    flag = f"{size / 1e9:.4g}GB" if size >= 1e9 else f"{size / 1e6:.4g}MB"
    return (
        f"The layers that hurt most are {names}, with about {share:.0%} of plain rounding's "
        f"error. {cost}, and `videodit quantize --size {flag}` spends that where it helps most."
    )


def size_text(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"
