"""What a precision has changed in a model, and the switches for it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from videodit.core.chunks import Chunk, Lazy
from videodit.core.errors import UserError
from videodit.quant.attention import FP4Attention
from videodit.quant.damping import damp
from videodit.quant.learned import is_learned
from videodit.quant.linear import Gemm, StaticAmax, starting_values
from videodit.quant.storage import Weight, values_of
from videodit.quant.weight_scales import WeightScales


@dataclass(frozen=True)
class Prepared:
    """The layers that a precision has changed in a model, with switches and calibration for them.

    Iterating gives their names: the linears, then the attention modules.
    """

    gemms: Mapping[str, Gemm] = field(default_factory=dict)
    attention: Mapping[str, FP4Attention] = field(default_factory=dict)
    damped: Mapping[str, nn.Module] = field(default_factory=dict)
    """The layers whose weights `damp` moves: those in NVFP4, with the shipped rounding."""
    idle: tuple[str, ...] = ()
    """The linears that were chosen and yet left dense, since nothing uses their results."""
    fused: Sequence[Sequence[str]] = ()
    """The groups of NVFP4 layers whose weights share a global scale."""

    @property
    def layers(self) -> tuple[str, ...]:
        """The names of the changed linears, followed by those of the attention modules."""
        return (*self.gemms, *self.attention)

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[str]:
        return iter(self.layers)

    @property
    def enabled(self) -> bool:
        """Whether any layer quantizes. One that does not computes what the plain layer does."""
        return any(switch.enabled for switch in self._switches().values())

    def enable(self, enabled: bool = True) -> None:
        """Switch quantization on or off in every layer."""
        for switch in self._switches().values():
            switch.enabled = enabled

    @contextmanager
    def quantizing(
        self, enabled: bool = True, only: Collection[str] | None = None
    ) -> Iterator[None]:
        """Switch quantization on or off inside the context. With `only`, all others are dense."""
        switches = self._switches()
        before = {name: switch.enabled for name, switch in switches.items()}
        for name, switch in switches.items():
            switch.enabled = enabled and (only is None or name in only)
        try:
            yield
        finally:
            for name, switch in switches.items():
                switch.enabled = before[name]

    @contextmanager
    def dense_activations(self) -> Iterator[None]:
        """Leave the inputs of NVFP4 layers unrounded inside the context. Weights stay in NVFP4."""
        gemms: list[Any] = [gemm for gemm in self.gemms.values() if hasattr(gemm, "weight_only")]
        before = [gemm.weight_only for gemm in gemms]
        for gemm in gemms:
            gemm.weight_only = True
        try:
            yield
        finally:
            for gemm, weight_only in zip(gemms, before, strict=True):
                gemm.weight_only = weight_only

    @contextmanager
    def calibrating(self) -> Iterator[None]:
        """Set the static activation scales from the passes in the context, and then use them."""
        if not (statics := self._statics()):
            raise UserError('there is nothing to calibrate: prepare with activation_scale="static"')
        for static in statics:
            static.load_state_dict({})
        with self.quantizing(), self.observing():
            yield
        self.freeze_scales()
        if not self.calibrated:
            raise UserError("no quantized layer ran while calibrating: run the model in there")

    @property
    def calibrated(self) -> bool:
        """Whether any layer uses a calibrated static scale."""
        return any(static.frozen for static in self._statics())

    @contextmanager
    def observing(self, shared_max: Callable[[Tensor], Tensor] | None = None) -> Iterator[None]:
        """Record input maxima over a part of a calibration. `shared_max` merges the ranks'."""
        statics = self._statics()
        for static in statics:
            static.observing = True
        try:
            yield
        finally:
            for static in statics:
                static.observing = False
        seen = [(static, static.amax) for static in statics if static.amax is not None]
        if shared_max is not None and seen:
            merged = shared_max(torch.stack([amax.cpu() for _, amax in seen]))
            for (static, _), amax in zip(seen, merged, strict=True):
                static.amax = amax

    def freeze_scales(self) -> None:
        """End a calibration: each layer uses the largest amax that it observed from now on."""
        for static in self._statics():
            static.freeze()

    def damp(self, rate: float) -> None:
        """After an optimizer step, move whole NVFP4 weights `rate` of the way to their codes."""
        layers = self.damped.items()
        chunks = [
            Chunk.whole(name, layer.get_parameter("weight").detach()) for name, layer in layers
        ]
        damp(chunks, rate, None, self.weight_scales, self.fused)

    @property
    def weight_scales(self) -> dict[str, WeightScales]:
        """The scales that calibration chose, by layer."""
        found = {name: getattr(gemm, "weight_scales", None) for name, gemm in self.gemms.items()}
        return {name: scales for name, scales in found.items() if scales is not None}

    def state_dict(self) -> dict[str, Tensor]:
        """Return the recipe's own state, such as calibrated scales, which is not the model's."""
        states = {name: gemm.state_dict() for name, gemm in self.gemms.items()}
        return {f"{name}.{key}": t for name, state in states.items() for key, t in state.items()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""
        by_layer: dict[str, dict[str, Tensor]] = {name: {} for name in self.gemms}
        for key, tensor in state.items():
            layer, _, leaf = key.rpartition(".")
            if layer not in by_layer:
                raise UserError(f"the saved {key} is for a layer that is not quantized here")
            by_layer[layer][leaf] = tensor
        for layer, own in by_layer.items():
            self.gemms[layer].load_state_dict(own)

    @property
    def has_own_state(self) -> bool:
        """Whether any Gemm is a user's, and has parameters or a `state_dict` of its own."""
        return any(
            g.learned is not None or "state_dict" in g.overridden for g in self.gemms.values()
        )

    def own_state(self) -> dict[str, Tensor]:
        """Return those parameters and that state, of a model that is whole on one device."""
        state: dict[str, Tensor] = {}
        for layer, gemm in self.gemms.items():
            if "state_dict" in gemm.overridden:
                state |= {f"{layer}.{key}": t for key, t in gemm.state_dict().items()}
            if gemm.learned is not None:
                state |= gemm.learned.state_dict(prefix=f"{layer}.quantizer.")
        return state

    def load_own_state(
        self, state: Mapping[str, Tensor], weights: Lazy[Weight], device: torch.device | None = None
    ) -> None:
        """Take what `own_state` returns from a saved state, to serve or to pack.

        A parameter that is in neither that nor memory is initialised from `weights`. With a
        `device`, the parameters move there.
        """
        for layer, gemm in self.gemms.items():
            own = {
                k.removeprefix(f"{layer}."): t
                for k, t in state.items()
                if k.startswith(f"{layer}.")
            }
            learned = {k.removeprefix("quantizer."): own.pop(k) for k in list(own) if is_learned(k)}
            if gemm.static is None:  # a packed file has the scale that other programs need
                own.pop("input_amax", None)
            if own and "state_dict" in gemm.overridden:
                gemm.load_state_dict(own)
            if gemm.learned is None:
                continue
            is_meta = next(gemm.learned.parameters()).is_meta
            if is_meta and not learned:
                learned = starting_values(gemm, values_of(weights[f"{layer}.weight"]()))
            try:
                gemm.learned.load_state_dict(learned, strict=bool(learned), assign=is_meta)
            except RuntimeError:
                raise UserError(
                    f"the saved parameters of {layer} are not those that {type(gemm).__name__} "
                    "makes now: use the class as it was when it trained"
                ) from None
            gemm.learned.requires_grad_(False).to(device)

    def _switches(self) -> dict[str, Gemm | FP4Attention]:
        return {**self.gemms, **self.attention}

    def _statics(self) -> list[StaticAmax]:
        return [gemm.static for gemm in self.gemms.values() if gemm.static is not None]
