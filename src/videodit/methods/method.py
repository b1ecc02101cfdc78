"""The base class of a choice of `method`: which models take part, which learn, and the loss."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from videodit.core.batch import Batch
from videodit.core.errors import UserError
from videodit.core.spec import Component
from videodit.methods.timesteps import Timesteps
from videodit.models.denoiser import Denoiser
from videodit.models.family import SigmaWindow
from videodit.tasks.task import Task

STUDENT = "student"
"""The role that is validated and exported. Every method has it."""
TEACHER = "teacher"

Loss = Tensor | Mapping[str, Tensor | float]
"""A scalar to train on, or a dict that has it under `loss`, beside terms that are only logged."""
_LOGGED_ANYWAY = {"lr", "grad_norm", "max_abs_grad", "skipped"}


@dataclass(frozen=True)
class Role:
    """One model that a method uses, such as the student. The config's `roles` changes these."""

    trains: bool
    quantized: bool
    starts_as: str | None = None
    """The role whose model and initial weights it takes. None is the config's `model` as it is."""
    every_expert: bool | None = None
    """Whether it needs the experts that the run does not train. None means: if it is frozen."""


class Method(Component):
    """A training objective. A subclass needs only `loss`, and its fields are its settings."""

    @abstractmethod
    def loss(self, role: str, denoisers: Mapping[str, Denoiser], task: Task, batch: Batch) -> Loss:
        """Return a micro-batch's mean loss, or a dict of it as `loss` and more terms to log.

        Do not call `backward`. Draw random numbers only from `batch.slots`, so that a step is the
        same on any number of ranks.
        """

    def expert_and_sigma(self, denoiser: Denoiser, batch: Batch) -> tuple[str, Tensor]:
        """Return the expert that trains at this step, and a sigma in its window for each sample.

        Sigma is uniform, unless the method derives from `Timesteps`, as `FlowMatching` does.
        """
        uniform = Timesteps(shift=1.0, timesteps="uniform")
        timesteps = self if isinstance(self, Timesteps) else uniform
        expert, sigmas = timesteps.draw(denoiser, batch)
        return expert, denoiser.compute.tensor(sigmas)

    def roles(self) -> dict[str, Role]:
        """Return the models that take part. Each that trains gets an optimizer of its own."""
        return {STUDENT: Role(trains=True, quantized=True)}

    def updates(self, step: int) -> Sequence[str]:
        """Return the roles whose optimizers step at this step, in order."""
        return [STUDENT]

    @property
    def needs_videos(self) -> bool:
        """Whether it needs videos. If not, `data.train` may be prompts, whose latents are zeros."""
        return True

    @property
    def takes_teacher_samples(self) -> bool:
        """Whether the samples of its `teacher` role can stand in for the videos that it needs.

        If so, `data.train` may be prompts, whose latents are what the teacher samples for them.
        """
        return False

    @property
    def guidance_prompt(self) -> str | None:
        """The negative prompt, if it guides a role. Its embedding arrives as `Batch.negative`."""
        return None

    @property
    def other_prompts(self) -> tuple[str, ...]:
        """More texts that it runs a model on. Their embeddings arrive as `Batch.prompts`."""
        return ()

    @property
    def shortens_sampling(self) -> bool:
        """Whether the student is meant to sample in fewer steps than its teacher."""
        return False

    def check(self, windows: Mapping[str, SigmaWindow]) -> None:
        """Raise ValueError if the settings do not fit the sigma windows of the trained experts."""

    def check_shift(self, tokens: int) -> None:
        """Raise UserError if the sigmas of a clip of so many tokens would be shifted absurdly."""
        if isinstance(self, Timesteps):
            self.for_tokens(tokens)

    def check_task(self, task: Task, with_sound: bool) -> None:
        """Raise ValueError if this method cannot train the task."""


def compute_loss(
    method: Method, role: str, denoisers: Mapping[str, Denoiser], task: Task, batch: Batch
) -> tuple[Tensor, dict[str, Tensor]]:
    """Call `method.loss`. Return the scalar to train on, and all scalars to log, by name."""
    result = method.loss(role, denoisers, task, batch)
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    loss, name = terms.pop("loss", None), f"{type(method).__name__}.loss"
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UserError(
            f'{name} should return a scalar tensor, or a dict such as {{"loss": total, '
            '"my_term": term}'
        )
    losses = {"loss": loss.detach().reshape(())}
    for key, term in terms.items():
        if key in _LOGGED_ANYWAY:
            raise UserError(f"{name} returns the term {key}, which videodit logs: rename it")
        if isinstance(term, int | float):
            term = torch.full((), term, device=loss.device)
        if not isinstance(term, Tensor) or term.numel() != 1:
            raise UserError(f"{name} returns the term {key}, which is not a scalar: take its mean")
        losses[key] = term.detach().float().reshape(())
    return loss.reshape(()), losses
