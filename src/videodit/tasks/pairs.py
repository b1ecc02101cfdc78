"""Image to image and video to video, from pairs of a source and a target."""

from dataclasses import replace
from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from videodit.core.batch import Batch, Clip, Conditions, Latents, Needs
from videodit.core.device import to_device
from videodit.models.encoders import Encoders
from videodit.models.family import Codec, Inputs
from videodit.tasks.task import Problem, Task, encode_target


class Pairs(Task):
    """`task=pairs`: generate a target from a source, whose clean latents precede its tokens."""

    label: ClassVar[str] = "pairs"
    reads: ClassVar[Needs] = Needs(roles=("source",), source=True)
    guides_by_text: ClassVar[bool] = False
    shows_source: ClassVar[bool] = True

    source_dropout: float = Field(ge=0, lt=1)
    flow_from: Literal["noise", "source"]
    source_noise: PositiveFloat = 0.5

    @model_validator(mode="after")
    def _noise_has_an_effect(self) -> Self:
        self.only_under("flow_from", ["source"], "source_noise")
        return self

    @classmethod
    def suits(cls, inputs: Inputs) -> bool:
        return inputs.is_plain and inputs.takes_prefix

    @property
    def can_be_guided(self) -> bool:
        return self.source_dropout > 0

    def condition(self, clip: Clip, encoders: Encoders) -> tuple[Latents, Conditions]:
        sources = [encoders.codec.encode(encoders.on_device(s)) for s in clip.all_of("source")]
        conditions = {"prefix": torch.cat(sources, dim=2), "parallel": sources[0].new_ones(1)}
        return {"video": encode_target(clip, encoders)}, conditions

    def start(self, noise: Latents, conditions: Conditions) -> Latents:
        if self.flow_from == "noise":
            return noise
        video = _first_source(noise, conditions) + self.source_noise * noise["video"]
        return noise | {"video": video}

    def varied(self, problem: Problem, batch: Batch) -> Problem:
        """Zero some samples' source, so that the model learns what guidance steers away from."""
        prefix = problem.conditions["prefix"]
        kept = [slot.uniform("source dropout") >= self.source_dropout for slot in batch.slots]
        prefix = prefix * to_device(torch.tensor(kept), prefix.device).view(-1, 1, 1, 1, 1)
        return replace(problem, conditions=problem.conditions | {"prefix": prefix})

    def negative(self, conditions: Conditions) -> Conditions:
        return {"prefix": torch.zeros_like(conditions["prefix"])}

    def source(self, latents: Latents, conditions: Conditions, codec: Codec) -> Tensor:
        return codec.decode(_first_source(latents, conditions))


def _first_source(latents: Latents, conditions: Conditions) -> Tensor:
    """Return the source's latents if they are as long as the target's, or else the first frame."""
    prefix = conditions["prefix"]
    return prefix if prefix.shape == latents["video"].shape else prefix[:, :, :1]
