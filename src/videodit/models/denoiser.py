"""The denoiser that training, validation and export all share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents
from videodit.core.device import Compute
from videodit.execution.offload import Visitors
from videodit.models.family import Family
from videodit.quant import Prepared


class Denoiser(nn.Module):
    """A family's experts under one precision. Each is a child, named as its diffusers folder."""

    def __init__(self, family: Family, compute: Compute) -> None:
        super().__init__()
        self.family, self.compute = family, compute
        self.windows, self.geometry = family.experts(), family.geometry()
        self.prepared: dict[str, Prepared] = {}
        self.trained: dict[str, frozenset[str]] = {}
        """The experts that learn, each with the names of its parameters that do."""
        self.used: set[str] = set()
        """The experts that have run with gradients since this was cleared."""
        self.visitors: dict[str, Visitors] = {}
        """Of each expert, if only the one in use has its frozen weights on the device."""
        self.forwards = self.backwards = 0
        """Counts of its passes, the second of those that built a graph."""
        self.run: Callable[[Callable[[], Latents]], Latents] = lambda forward: forward()
        """A strategy that must see each forward pass of a trained expert puts itself here."""

    def add_expert(self, name: str, model: nn.Module, prepared: Prepared) -> None:
        self.add_module(name, model)
        self.prepared[name] = prepared

    def expert_at(self, sigma: float) -> str:
        return next(name for name, (lowest, _) in self.windows.items() if sigma >= lowest)

    def forward(
        self, expert: str, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        """The velocity, in fp32."""
        model, learning = self.get_submodule(expert), torch.is_grad_enabled()
        for name in sorted(self.visitors, key=expert.__eq__):  # the others make room first
            (self.visitors[name].arrive if name == expert else self.visitors[name].leave)()
        if model.training != learning:  # for dropout
            model.train(learning)
        if learning:
            self.used.add(expert)
        self.forwards, self.backwards = self.forwards + 1, self.backwards + learning

        def forward() -> Latents:
            with self.compute.autocast():
                velocity = self.family.velocity(model, latents, sigma, conditions)
            return {modality: v.to(torch.float32, copy=True) for modality, v in velocity.items()}

        return self.run(forward) if expert in self.trained else forward()

    @contextmanager
    def quantizing(self, enabled: bool) -> Iterator[None]:
        """Keep it open over the backward pass too, where checkpointed blocks run again."""
        with ExitStack() as stack:
            for prepared in self.prepared.values():
                stack.enter_context(prepared.quantizing(enabled))
            yield
