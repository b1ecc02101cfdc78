"""What a comparison's numbers come to, in a sentence or two."""

from dataclasses import asdict
from typing import Any

from videodit.evaluation.spread import Difference

NO_VERDICT = (
    "There is no verdict, since no prompt has a video. The scores are of likeness to the dense "
    "model's sample, which favours PTQ, because it has the same weights."
)


def verdict(scores: dict[str, list[float]]) -> dict[str, Any]:
    """From each arm's MS-SSIM at each seed."""
    loss = Difference.paired(scores["dense"], scores["ptq"])
    gain = Difference.paired(scores["qat"], scores["ptq"])

    is_lost, won_back = loss.mean > 0 and not loss.within_noise, None
    text = f"QAT scores {_amount(gain)} {'above' if gain.mean >= 0 else 'below'} PTQ in MS-SSIM"
    if gain.margin is None:
        text += ". One seed cannot tell whether that is within the noise: use several."
    elif gain.within_noise:
        text += ", which is within the noise."
    elif gain.mean < 0 or not is_lost:
        text += "."
    elif (won_back := gain.mean / loss.mean) > 1:
        text += f", and wins back more than the {_amount(loss)} that PTQ loses."
    else:
        text += f", and wins back {won_back:.0%} of the {_amount(loss)} that PTQ loses."
    if loss.margin is not None and not is_lost:
        where = "within the noise" if loss.within_noise else "in PTQ's favour"
        text += f" The gap between dense and PTQ, {_amount(loss)}, is {where}"
        text += ", so there is no share to win back."
    return {
        "won_back": won_back,
        "ptq_loss": asdict(loss),
        "qat_gain": asdict(gain),
        "verdict": text,
    }


def distillation_verdict(arms: dict[str, Any]) -> dict[str, Any]:
    """From the teacher (`dense`), the teacher at the student's steps (`ptq`) and the student."""
    teacher, hurried, student = (arms[arm] for arm in ("dense", "ptq", "qat"))
    speed_up = teacher["sampling_time"] / student["sampling_time"]
    text = (
        f"In {student['steps']} steps the student samples {speed_up:.1f} times as fast as the "
        f"teacher in {teacher['steps']}."
    )
    if "nearest_ms_ssim" in student:
        gain = Difference.paired(*(arm["by_seed"]["nearest_ms_ssim"] for arm in (student, hurried)))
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
