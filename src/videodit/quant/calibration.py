"""A layer's static activation scale, and the observations that it is made from."""

import torch
from torch import Tensor


class StaticAmax:
    """Dynamic until it has been frozen, at the largest amax that it observed."""

    def __init__(self) -> None:
        self.observing = False
        self.amax: Tensor | None = None
        self.frozen = False

    def observe(self, amax: Tensor) -> None:
        largest = amax.amax()
        self.amax = largest if self.amax is None else torch.maximum(self.on(amax), largest)

    def on(self, x: Tensor) -> Tensor:
        assert self.amax is not None
        if self.amax.device != x.device:
            self.amax = self.amax.to(x.device)
        return self.amax

    def freeze(self) -> None:
        """A layer that has seen nothing, or only zeros, stays dynamic."""
        self.frozen = self.amax is not None and bool(self.amax > 0)

    def state_dict(self) -> dict[str, Tensor]:
        if self.amax is None:
            return {}
        return {"input_amax" if self.frozen else "observed_amax": self.amax.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.amax = state.get("input_amax", state.get("observed_amax"))
        self.frozen = "input_amax" in state
