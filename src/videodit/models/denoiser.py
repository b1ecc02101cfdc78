"""The denoiser that training, validation and export all share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents
from videodit.core.device import Compute
from videodit.models.family import Family
from videodit.quant import Prepared


class Denoiser(nn.Module):
    """A family's experts under one precision. Each is a child, named as its diffusers folder."""

    def __init__(self, family: Family, compute: Compute) -> None:
        super().__init__()
        self.family, self.compute = family, compute
        self.windows = family.experts()
        self.prepared: dict[str, Prepared] = {}
        self.run: Callable[[Callable[[], Latents]], Latents] = lambda forward: forward()
        """A strategy that must see each forward pass puts itself here."""

    def add_expert(self, name: str, model: nn.Module, prepared: Prepared) -> None:
        self.add_module(name, model)
        self.prepared[name] = prepared

    def expert_at(self, sigma: float) -> str:
        return next(name for name, (lowest, _) in self.windows.items() if sigma >= lowest)

    def forward(
        self, expert: str, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        """The velocity, in fp32."""
        model = self.get_submodule(expert)

        def forward() -> Latents:
            with self.compute.autocast():
                velocity = self.family.velocity(model, latents, sigma, conditions)
            return {modality: v.to(torch.float32, copy=True) for modality, v in velocity.items()}

        return self.run(forward)

    @contextmanager
    def quantizing(self, enabled: bool) -> Iterator[None]:
        """Keep it open over the backward pass too, where checkpointed blocks run again."""
        with ExitStack() as stack:
            for prepared in self.prepared.values():
                stack.enter_context(prepared.quantizing(enabled))
            yield
