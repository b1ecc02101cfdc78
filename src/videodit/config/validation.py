"""The `validation` section: a sampler, and what it is scored on."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from videodit.files.paths import absolute_if_present
from videodit.quant import Recipe
from videodit.sampling import Sampler

NO_DENSE_STEPS = {"dense_first_steps": 0, "dense_last_steps": 0}


class ValidationSpec(Sampler):
    """The `validation` section: when to validate, how to sample, and what to score."""

    every: NonNegativeInt
    preview_share: float | None = Field(gt=0, lt=1)
    clips: PositiveInt
    every_prompt: bool
    videos: PositiveInt
    seed: int
    loss_clips: NonNegativeInt
    timesteps: tuple[Annotated[int, Field(gt=0, le=1000)], ...] = Field(min_length=1)
    keep_best: bool | Literal["auto"] = "auto"
    """`auto` is off, until `runs.settings.with_start` has found a calibrated `init_from`."""
    judge: str | None
    fid_network: str | None
    fid_statistics: str | None

    def under(self, precision: Recipe) -> Self:
        """Return these settings, without the dense steps if the precision has no NVFP4 inputs."""
        if precision.can_leave_inputs_dense:
            return self
        return self.model_copy(update=NO_DENSE_STEPS)

    @field_validator("fid_network", "fid_statistics")
    @classmethod
    def _absolute(cls, location: str | None) -> str | None:
        return None if location is None else absolute_if_present(location)

    @field_validator("judge")
    @classmethod
    def _absolute_judge(cls, judge: str | None) -> str | None:
        return judge if judge in (None, "auto") else absolute_if_present(judge)

    @model_validator(mode="after")
    def _fid_has_both(self) -> Self:
        if (self.fid_network is None) != (self.fid_statistics is None):
            raise ValueError("validation.fid_network and validation.fid_statistics go together")
        return self
