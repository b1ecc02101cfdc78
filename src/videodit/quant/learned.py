"""The trainable parameters that a precision gives its layers, such as a learned clip.

They are parameters of the model, named `LAYER.quantizer.NAME`, so every strategy, the optimizer,
the EMA and checkpoints treat them as they do the others. An export keeps them apart from the
weights, with the rest of the precision's state.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class LearnedParameters(nn.Module):
    """One layer's parameters. They are a module so that FSDP leaves them whole and in fp32."""

    def __init__(self, values: Mapping[str, Tensor], requires_grad: bool = True) -> None:
        super().__init__()
        for name, value in values.items():
            self.register_parameter(name, nn.Parameter(value, requires_grad))
        self.shared: dict[str, Callable[[Tensor], Tensor]] = {}
        """Tensor parallelism passes each one that it does not split through its entry here."""

    def forward(self, name: str) -> Tensor:
        # A copy, since ZeRO stage 3 may release the parameter when this returns.
        parameter = getattr(self, name).clone()
        return self.shared[name](parameter) if name in self.shared else parameter


def is_learned(name: str) -> bool:
    """Return whether a tensor of a model is one of a precision's parameters."""
    return name.split(".")[-2:-1] == ["quantizer"]


def split_learned(tensors: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Return a model's own tensors, and the parameters that its precision added."""
    learned = {name: tensor for name, tensor in tensors.items() if is_learned(name)}
    return {name: tensor for name, tensor in tensors.items() if name not in learned}, learned
