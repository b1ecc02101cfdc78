"""The denoiser that training, validation and export all share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from videodit.core.batch import Conditions, Latents
from videodit.core.device import Compute
from videodit.models.attention import using
from videodit.models.blocks.offload import CPUOffload
from videodit.models.family import Family
from videodit.models.sparse.vsa import tiler_of
from videodit.quant import Prepared, paired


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
        self.offloads: dict[str, CPUOffload] = {}
        """Each expert's offloader, if only the one in use has its frozen weights on the device."""
        self.forwards = self.backwards = 0
        """How many forward passes it has run, and how many of them built a graph."""
        self.attention: str | None = None
        """The backend of a model that only samples. A run sets its own around all its steps."""

    def add_expert(self, name: str, model: nn.Module, prepared: Prepared) -> None:
        self.add_module(name, model)
        self.prepared[name] = prepared

    def expert_at(self, sigma: float) -> str:
        """Return the name of the expert that serves this noise level."""
        return next(name for name, (lowest, _) in self.windows.items() if sigma >= lowest)

    def forward(
        self, expert: str, latents: Latents, sigma: Tensor, conditions: Conditions
    ) -> Latents:
        """Return the velocity that one expert predicts, in fp32. sigma: [B], 1 is pure noise."""
        model, learning = self.get_submodule(expert), torch.is_grad_enabled()
        for name in sorted(self.offloads, key=expert.__eq__):  # the others make room first
            (self.offloads[name].to_device if name == expert else self.offloads[name].release)()
        if model.training != learning:  # for dropout
            model.train(learning)
        if learning:
            self.used.add(expert)
        self.forwards, self.backwards = self.forwards + 1, self.backwards + learning
        backend = using(self.attention, self.compute.device) if self.attention else nullcontext()
        with self.compute.autocast(), backend:
            velocity = self.family.velocity(model, latents, sigma, conditions)
        return {modality: v.to(torch.float32, copy=True) for modality, v in velocity.items()}

    def paired(
        self, expert: str, latents: Latents, sigma: Tensor, joined: Conditions
    ) -> tuple[Latents, Latents]:
        """Return guidance's positive and negative velocity, from one batch with paired rounding.

        `joined` has the conditions of both passes, and the latents and sigma are those of one.
        """
        doubled = {modality: torch.cat([x, x]) for modality, x in latents.items()}
        with paired(self.get_submodule(expert)):
            found, half = self(expert, doubled, sigma.repeat(2), joined), len(sigma)
        self.forwards += 1  # it did the work of two
        return {m: v[:half] for m, v in found.items()}, {m: v[half:] for m, v in found.items()}

    @contextmanager
    def quantizing(self, enabled: bool) -> Iterator[None]:
        """Turn quantization on or off. Enclose backward too, where checkpointed blocks rerun."""
        with ExitStack() as stack:
            for prepared in self.prepared.values():
                stack.enter_context(prepared.quantizing(enabled))
            yield

    @contextmanager
    def at_sparsity(self, sparsity: float) -> Iterator[None]:
        """Have sparse attention skip this share of the tiles inside the context."""
        with ExitStack() as stack:
            for tiler in filter(None, map(tiler_of, self.children())):
                stack.callback(setattr, tiler, "sparsity", tiler.sparsity)
                tiler.sparsity = sparsity
            yield

    @contextmanager
    def dense_activations(self) -> Iterator[None]:
        """Leave the inputs of every expert's NVFP4 layers unrounded inside the context."""
        with ExitStack() as stack:
            for prepared in self.prepared.values():
                stack.enter_context(prepared.dense_activations())
            yield
