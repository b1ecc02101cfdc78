"""The `validation` section: a sampler, and what it is scored on."""

from pathlib import Path
from typing import Annotated, Self

import torch
from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from videodit.core.paths import absolute_if_present
from videodit.evaluation.frechet import Frechet
from videodit.sampling.sampler import Sampler


class ValidationSpec(Sampler):
    every: NonNegativeInt
    clips: PositiveInt
    videos: PositiveInt = 16
    seed: int
    loss_clips: NonNegativeInt = 0
    timesteps: tuple[Annotated[int, Field(gt=0, le=1000)], ...] = Field(
        default=(500,), min_length=1
    )
    fid_network: str | None = None
    fid_statistics: str | None = None

    @field_validator("fid_network", "fid_statistics")
    @classmethod
    def _absolute(cls, location: str | None) -> str | None:
        return None if location is None else absolute_if_present(location)

    @model_validator(mode="after")
    def _fid_has_both(self) -> Self:
        if (self.fid_network is None) != (self.fid_statistics is None):
            raise ValueError("validation.fid_network and validation.fid_statistics go together")
        return self

    def frechet(self, device: torch.device) -> Frechet | None:
        if self.fid_network is None or self.fid_statistics is None:
            return None
        return Frechet(self.fid_network, Path(self.fid_statistics), device)
