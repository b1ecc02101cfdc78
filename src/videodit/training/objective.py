"""Checking `optimized_metric` against the metrics that a run will log, or has logged."""

from collections.abc import Mapping
from typing import Any

from videodit.config.specs import Config
from videodit.core.errors import UserError
from videodit.core.nesting import flatten
from videodit.methods.method import STUDENT

_OF_EACH_ROLE = ("loss", "lr", "grad_norm", "max_abs_grad")
_OF_EACH_STEP = (
    "perf/step_time", "perf/data_wait", "perf/tflops", "perf/mfu", "perf/peak_memory", "data/epoch",
)  # fmt: skip
_OF_SAMPLES = ("val/ms_ssim", "val/ssim", "val/psnr", "val/ms_ssim_ceiling")


def check_optimized_metrics(config: Config) -> None:
    """Raise UserError for a metric that the run is sure not to log.

    A user's own class may log anything, so with one of those only the finished run can tell.
    """
    if _has_own_code(config):
        return
    known = _built_in_metrics(config)
    for metric in config.optimized_metrics:
        # Some have parts under them, such as val/loss/500 and train/loss/high_noise.
        found = [name for name in known if f"{metric}/".startswith(f"{name}/")]
        if not found:
            logged = ", ".join(name for name, lacks in known.items() if not lacks)
            raise UserError(
                f"optimized_metric={metric} is not a metric of this run: "
                + (f"use one of {logged}" if logged else "set log.every or validation.every")
            )
        if lacks := known[found[0]]:
            raise UserError(f"optimized_metric={metric} would not be logged: set {lacks}")


def not_logged(metric: str, latest: Mapping[str, Any]) -> str:
    """Return the message for a metric that a finished run lacks, with the ones that it has."""
    logged = [k for k, value in latest.items() if k != "step" and isinstance(value, int | float)]
    fix = f"use one of {', '.join(logged)}" if logged else "set log.every or validation.every"
    return f"optimized_metric={metric} was never logged: {fix}"


def _built_in_metrics(config: Config) -> dict[str, str | None]:
    """Return each metric of videodit's own, with the setting that this run lacks for it, if any."""

    def first_unset(*keys: str) -> str | None:
        return next((key for key in keys if not settings[key]), None)

    settings = flatten(config.model_dump(include={"log", "validation"}))
    prefixes = [
        "train/" if name == STUDENT else f"train/{name}/"
        for name, role in config.method.roles().items()
        if role.trains
    ]
    per_step = [prefix + name for prefix in prefixes for name in _OF_EACH_ROLE]
    frechet = first_unset("validation.every", "validation.fid_network")
    return {
        "val/loss": first_unset("validation.every", "validation.loss_clips"),
        **dict.fromkeys(_OF_SAMPLES, first_unset("validation.every")),
        **dict.fromkeys(("val/fid", "val/fd_dinov2"), frechet),
        **dict.fromkeys([*per_step, *_OF_EACH_STEP], first_unset("log.every")),
        "quant": first_unset("log.quantization_every"),
    }


def _has_own_code(config: Config) -> bool:
    settings = flatten(config.model_dump(mode="json", include={"method", "callbacks"}))
    targets = [value for key, value in settings.items() if key.endswith("._target_")]
    return not all(str(target).startswith("videodit.") for target in targets)
