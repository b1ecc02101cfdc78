"""Whether a comparison's differences exceed the noise, and its verdict in a sentence or two."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import NormalDist, fmean, stdev
from typing import Any

_STUDENT = (12.706, 4.303, 3.182, 2.776)  # its 97.5th percentile, from one degree of freedom up
_FEW_SAMPLES = 6


@dataclass(frozen=True)
class Difference:
    """The mean difference between two candidates' scores, with its confidence interval."""

    mean: float
    margin: float | None
    """Half of the 95% interval. None for a single seed."""
    within_noise: bool

    @classmethod
    def paired(cls, higher: Sequence[float], lower: Sequence[float]) -> "Difference":
        """Compare two candidates' scores at the same seeds, in the same order."""
        each = [a - b for a, b in zip(higher, lower, strict=True)]
        if len(each) < 2:
            return cls(fmean(each), None, True)
        margin = student_percentile(len(each) - 1) * stdev(each) / math.sqrt(len(each))
        return cls(fmean(each), margin, abs(fmean(each)) <= margin)


def student_percentile(freedom: int) -> float:
    """Return the 97.5th percentile of Student's t.

    Past the table it uses Cornish and Fisher's series, which is then right to 0.2%.
    """
    if freedom <= len(_STUDENT):
        return _STUDENT[freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96
    third = (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return z + terms[0] / freedom + terms[1] / freedom**2 + third / freedom**3


@dataclass(frozen=True)
class Gain(Difference):
    """How much better a candidate scores than the baseline, which by default is rounding."""

    share: float | None = None
    """The share of the baseline's loss that it wins back. None if that loses nothing."""
    share_interval: tuple[float, float] | None = None

    @classmethod
    def of(cls, own: Sequence[float], baseline: Sequence[float], dense: Sequence[float]) -> "Gain":
        """Compare scores of which higher is better.

        The share's interval is Fieller's, which allows for the noise of the loss too. It has no
        ends, and is None, unless the loss is beyond the noise.
        """
        gain, loss = Difference.paired(own, baseline), Difference.paired(dense, baseline)
        if loss.mean <= 0:
            return cls(**asdict(gain))
        share = gain.mean / loss.mean
        if gain.margin is None or loss.margin is None or loss.within_noise:
            return cls(**asdict(gain), share=share)
        # The ends are the shares s at which the paired interval of gain - s * loss touches zero.
        apart = Difference.paired(own, dense).margin or 0.0
        a, c = loss.mean**2 - loss.margin**2, gain.mean**2 - gain.margin**2
        b = gain.mean * loss.mean - (gain.margin**2 + loss.margin**2 - apart**2) / 2
        root = math.sqrt(max(0.0, b * b - a * c))
        return cls(**asdict(gain), share=share, share_interval=((b - root) / a, (b + root) / a))

    @classmethod
    def of_distances(cls, own: Sequence[float], baseline: Sequence[float]) -> "Gain":
        """Compare distances from the dense sample.

        The interval is that of the logarithm of the means' ratio, so it ends under 100%.
        """
        gain, means = Difference.paired(baseline, own), (fmean(own), fmean(baseline))
        if not all(means):
            return cls(**asdict(gain), share=1.0 if means[1] else None)
        left = means[0] / means[1]
        relative = [x / means[0] for x in own], [x / means[1] for x in baseline]
        if (margin := Difference.paired(*relative).margin) is None:
            return cls(**asdict(gain), share=1 - left)
        low, high = 1 - left * math.exp(margin), 1 - left * math.exp(-margin)
        return cls(gain.mean, gain.margin, low <= 0 <= high, 1 - left, (low, high))

    @classmethod
    def of_psnr(cls, own: Sequence[float], baseline: Sequence[float]) -> "Gain":
        """Compare PSNRs to the dense sample. The share is of the squared error."""

        def share(decibels: float) -> float:
            return 1 - 10 ** (-decibels / 10)

        gain, interval = Difference.paired(own, baseline), None
        if gain.margin is not None:
            interval = share(gain.mean - gain.margin), share(gain.mean + gain.margin)
        return cls(**asdict(gain), share=share(gain.mean), share_interval=interval)

    @property
    def won_back(self) -> float | None:
        """The share, if it is a gain beyond the noise."""
        return self.share if self.mean > 0 and not self.within_noise else None


_QAT = {"qat": "QAT"}
Baseline = tuple[str, str] | None
"""The key and name of the row that the others are tested against, or None for plain rounding."""


def verdict(
    scores: dict[str, list[float]], judged: Mapping[str, str] = _QAT, baseline: Baseline = None
) -> dict[str, Any]:
    """Return how much of the baseline's loss each row wins back, from its MS-SSIM at each seed.

    `judged` names the rows that get a sentence.
    """
    base, other = baseline or ("ptq", "PTQ" if judged.keys() == _QAT.keys() else "rounding")
    loss = Difference.paired(scores["dense"], scores[base])
    is_lost = loss.mean > 0 and not loss.within_noise
    rivals = [key for key in scores if key not in ("dense", base)]
    gains = {key: Gain.of(scores[key], scores[base], scores["dense"]) for key in rivals}
    if not is_lost:
        gains = {key: replace(g, share=None, share_interval=None) for key, g in gains.items()}
    sentences = []
    for key, name in judged.items():
        text = f"{name} scores {_against(gains[key], other, 'MS-SSIM')}"
        if (won_back := gains[key].won_back) is not None:
            share = "more than" if won_back > 1 else f"{won_back:.0%} of"
            text += f", and wins back {share} the {_amount(loss)} that {other} loses"
        sentences.append(f"{text}.")
    if {"qat", "calibrated"} <= judged.keys():
        added = Difference.paired(scores["qat"], scores["calibrated"])
        sentences.append(f"{judged['qat']} scores {_against(added, 'calibration', 'MS-SSIM')}.")
    if not judged and (is_lost or loss.margin is None):
        lost, name = (
            Difference.paired(scores[base], scores["dense"]),
            other if baseline else "Rounding",
        )
        sentences.append(f"{name} scores {_against(lost, 'dense', 'MS-SSIM')}.")
    if loss.margin is None:
        sentences.append("One seed cannot tell whether that is within the noise: use several.")
    elif not is_lost:
        where = "within the noise" if loss.within_noise else f"in {other}'s favour"
        sentences.append(
            f"The gap between dense and {other}, {_amount(loss)}, is {where}, so there is no share "
            "to win back."
        )
    found = _judgement({"ms_ssim": gains}, sentences)
    found["ptq_loss"] = asdict(Difference.paired(scores["dense"], scores["ptq"]))
    if "qat" in scores:
        found["qat_gain"] = asdict(Difference.paired(scores["qat"], scores["ptq"]))
    return found


def likeness_verdict(
    scores: Mapping[str, Mapping[str, list[float]]],
    judged: Mapping[str, str],
    baseline: Baseline = None,
) -> dict[str, Any]:
    """Return how much of the baseline's loss each row wins back, by likeness to the dense samples.

    `scores` holds each row's `psnr`, and perhaps its `dinov2` distance, for each sample.
    """
    base, other = baseline or ("ptq", "rounding")
    psnr = {key: own["psnr"] for key, own in scores.items()}
    rivals = [key for key in scores if key not in ("dense", base)]
    gains = {"psnr": {key: Gain.of_psnr(psnr[key], psnr[base]) for key in rivals}}
    if "dinov2" in scores[base]:
        far = {key: own["dinov2"] for key, own in scores.items()}
        gains["dinov2"] = {key: Gain.of_distances(far[key], far[base]) for key in rivals}
    name = other if baseline else "Rounding"
    sentences = [f"{name} leaves a PSNR of {fmean(psnr[base]):.1f} dB to the dense samples."]
    for key, name in judged.items():
        clauses = [_share_of(gains["psnr"][key], f"{other}'s squared error")]
        if "dinov2" in gains:
            clauses.append(_share_of(gains["dinov2"][key], f"{other}'s DINOv2 distance"))
        sentences.append(f"{name} {', and '.join(clauses)}.")
    if {"qat", "calibrated"} <= judged.keys():
        added = Difference.paired(psnr["qat"], psnr["calibrated"])
        sentences.append(f"{judged['qat']} scores {_against(added, 'calibration', 'PSNR', ' dB')}.")
    if (count := len(psnr[base])) == 1:
        sentences.append("One sample cannot tell whether that is within the noise: use several.")
    elif count < _FEW_SAMPLES and any(gains["psnr"][key].within_noise for key in judged):
        sentences.append(f"{count} samples of each can show only large gains: raise --seeds.")
    return _judgement(gains, sentences)


def share_text(share: float | None, interval: Sequence[float] | None) -> str:
    """Return a share and its interval, such as `58% (51 to 65)`."""
    if share is None:
        return "-"
    if interval is None:
        return f"{share:.0%}"
    return f"{share:.0%} ({100 * interval[0]:.0f} to {100 * interval[1]:.0f})"


def _judgement(gains: dict[str, dict[str, Gain]], sentences: list[str]) -> dict[str, Any]:
    """Return the keys of `report.json`. `gains` is by metric and row, and the first decides."""
    first = next(iter(gains.values()))
    chief = (first[key] for kind in ("qat", "calibrated") for key in first if key.startswith(kind))
    return {
        "won_back": next((gain.won_back for gain in chief), None),
        "gains": {key: {metric: asdict(gains[metric][key]) for metric in gains} for key in first},
        "verdict": " ".join(sentences),
    }


def _share_of(gain: Gain, what: str) -> str:
    if gain.share is None or (gain.within_noise and gain.margin is not None):
        return f"is within the noise of {what}"
    if gain.share >= 0:
        return f"wins back {share_text(gain.share, gain.share_interval)} of {what}"
    interval = gain.share_interval and sorted(-end for end in gain.share_interval)
    return f"adds {share_text(-gain.share, interval)} to {what}"


def _against(difference: Difference, other: str, metric: str, unit: str = "") -> str:
    side = "above" if difference.mean >= 0 else "below"
    is_noise = difference.within_noise and difference.margin is not None
    noise = ", which is within the noise" if is_noise else ""
    return f"{_amount(difference)}{unit} {side} {other} in {metric}{noise}"


def distillation_verdict(rows: dict[str, Any]) -> dict[str, Any]:
    """Return the student's speed-up, and a verdict on its samples.

    The rows are the teacher (`dense`), the teacher at the student's steps (`ptq`) and the student.
    """
    teacher, hurried, student = rows["dense"], rows["ptq"], rows["qat"]
    speed_up = teacher["sampling_time"] / student["sampling_time"]
    text = (
        f"In {student['steps']} steps the student samples {speed_up:.1f} times as fast as the "
        f"teacher in {teacher['steps']}{', on an emulated kernel' if student['emulated'] else ''}."
    )
    if "nearest_ms_ssim" in student:
        gain = Difference.paired(*(row["by_seed"]["nearest_ms_ssim"] for row in (student, hurried)))
        side = "above" if gain.mean >= 0 else "below"
        noise = ", which is within the noise" if gain.within_noise else ""
        text += (
            f" Against the nearest real clip, its MS-SSIM is {_amount(gain)} {side} the teacher's "
            f"in as many steps{noise}."
        )
    for metric in {"fid", "fd_dinov2"} & student.keys():
        text += f" Its Fréchet distance is {student[metric]:.4g}, against {hurried[metric]:.4g}."
    if student.get("clips_reached") == 1 < teacher.get("clips_reached", 0):
        text += " All of its samples are nearest to one clip: it may have collapsed."
    return {"won_back": None, "speed_up": speed_up, "verdict": text}


def _amount(difference: Difference) -> str:
    margin = "" if difference.margin is None else f" ± {difference.margin:.2g}"
    return f"{abs(difference.mean):.2g}{margin}"
