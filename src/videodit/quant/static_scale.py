"""A layer's static activation scale, and the observations that it is made from."""

import torch
from torch import Tensor

from videodit.core.device import to_device


class StaticAmax:
    """A layer's calibrated input amax. The scale stays dynamic until this has been frozen."""

    def __init__(self) -> None:
        self.observing = False
        self.amax: Tensor | None = None
        self.frozen = False

    def observe(self, amax: Tensor) -> None:
        largest = amax.amax()
        self.amax = largest if self.amax is None else torch.maximum(self.on(amax), largest)

    def on(self, x: Tensor) -> Tensor:
        """Return the amax on the device of `x`."""
        assert self.amax is not None
        if self.amax.device != x.device:
            self.amax = to_device(self.amax, x.device)
        return self.amax

    def freeze(self) -> None:
        """Fix the scale at the largest amax observed. One that saw only zeros stays dynamic."""
        self.frozen = self.amax is not None and bool(self.amax > 0)

    def state_dict(self) -> dict[str, Tensor]:
        if self.amax is None:
            return {}
        return {"input_amax" if self.frozen else "observed_amax": self.amax.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.amax = state.get("input_amax", state.get("observed_amax"))
        self.frozen = "input_amax" in state
