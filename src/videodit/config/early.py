"""The checks that need no torch, so that the commonest mistakes are reported at once.

The whole config is checked after these. It repeats them, with the model's own geometry.
"""

from collections.abc import Mapping
from typing import Any, cast

from pydantic import ConfigDict, field_validator

from videodit.config.optim import OptimSettings
from videodit.config.sections import CheckpointSpec, EmaSpec, LogSpec, ProfileSpec, SlurmSpec
from videodit.config.trainer import TrainerSpec
from videodit.core.shapes import Geometry
from videodit.core.spec import Spec
from videodit.data.spec import DataSpec

_OWN_SIZES = ("transformer", "vae", "revision")
"""Keys of `model` that may bring another geometry than the variant's."""


class EarlySections(Spec):
    """The sections of the config that can be checked without importing torch."""

    model_config = ConfigDict(extra="ignore")

    seed: int
    trainer: TrainerSpec
    data: DataSpec
    optim: OptimSettings
    checkpoint: CheckpointSpec
    ema: EmaSpec
    slurm: SlurmSpec
    log: LogSpec
    profile: ProfileSpec

    @field_validator("trainer", mode="before")
    @classmethod
    def _any_count_for_auto(cls, trainer: Any) -> object:
        if not isinstance(trainer, dict):
            return trainer
        return trainer | {k: 1 for k in ("devices", "num_nodes") if trainer.get(k) in ("auto", -1)}


def check_early(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Raise what `Config` would for these sections. `defaults` are the variant's, by dotted key."""
    early, model = EarlySections.model_validate(settings), settings["model"]
    grid = {k.removeprefix("grid."): v for k, v in defaults.items() if k.startswith("grid.")}
    is_the_variants = model.get("pretrained") == defaults.get("model.pretrained")
    if grid and is_the_variants and not any(map(model.get, _OWN_SIZES)):
        early.data.check_shapes(Geometry(latents=cast(Any, None), **grid))  # sizes need no latents
