"""AdamW with a byte for each of its two moments.

It works on whatever elements a rank holds, so every strategy can use it. bitsandbytes takes no
sharded tensor, and torchao's state is a tensor subclass, which a checkpoint's pieces cannot hold.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from videodit.parallel.holdings import local

BLOCK = 256
"""Neighbours that share a scale, which is their largest magnitude."""
_CHUNK = BLOCK * 2**16  # how many elements are decoded at once
_CODES_PER_OCTAVE = 8


class AdamW8bit(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)
        return loss

    def decoded_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """On the host, as AdamW's own, which any layout of ranks can load. It loses nothing."""
        if not (state := self.state.get(parameter)):
            return {}
        own = local(parameter)
        mean, square = (torch.empty(own.numel()) for _ in range(2))
        for span, moments in _chunks(own, state):
            size = len(mean[span])
            mean[span], square[span] = (x.flatten()[:size] for x in _decode(*moments))
        step = torch.tensor(float(state["step"]))
        return {"exp_avg": mean.view(own.shape), "exp_avg_sq": square.view(own.shape), "step": step}

    def load_decoded_state(self, parameter: Tensor, decoded: dict[str, Tensor]) -> None:
        state = self._state_of(parameter)
        state["step"] = int(decoded["step"])
        mean, square = (local(decoded[name]).view(-1) for name in ("exp_avg", "exp_avg_sq"))
        for span, moments in _chunks(local(parameter), state):
            _encode(_blocks(mean[span]), _blocks(square[span]), (0.5, 0.5), *moments)

    def _update(self, parameter: Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2), rate = self._state_of(parameter), group["betas"], group["lr"]
        state["step"] = step = state["step"] + 1
        weights, gradients = local(parameter).view(-1), local(parameter.grad).reshape(-1)  # type: ignore[arg-type]
        # Seeded by the step alone: copies of a weight on other ranks must round in the same way.
        random = torch.Generator(weights.device).manual_seed(step)
        for span, moments in _chunks(weights, state):
            own, gradient, (mean, square) = (
                weights[span],
                _blocks(gradients[span]),
                _decode(*moments),
            )
            mean.lerp_(gradient, 1 - beta1)
            square.lerp_(gradient.square(), 1 - beta2)
            direction = mean / ((square / (1 - beta2**step)).sqrt() + group["eps"])
            own.mul_(1 - rate * group["weight_decay"])
            own.sub_(direction.view(-1)[: len(own)], alpha=rate / (1 - beta1**step))
            # To nearest, a moment that moves by less than half a code a step would never change.
            dither = torch.rand(2, *mean.shape, generator=random, device=mean.device)
            _encode(mean, square, dither, *moments)

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        if not (state := self.state[parameter]):
            own = local(parameter)
            blocks = -(-own.numel() // BLOCK)
            state["step"] = 0
            state["mean"] = own.new_zeros(blocks, BLOCK, dtype=torch.int8)
            state["square"] = own.new_zeros(blocks, BLOCK, dtype=torch.uint8)
            state["scales"] = own.new_zeros(blocks, 2)
        return state


def _chunks(own: Tensor, state: dict[str, Any]) -> Iterator[tuple[slice, list[Tensor]]]:
    for start in range(0, own.numel(), _CHUNK):
        blocks = slice(start // BLOCK, (start + _CHUNK) // BLOCK)
        yield slice(start, start + _CHUNK), [state[k][blocks] for k in ("mean", "square", "scales")]


def _blocks(flat: Tensor) -> Tensor:
    return F.pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def _decode(mean: Tensor, square: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The first's codes are square roots. The second's are logarithms, so none is ever 0."""
    root = mean.float() / 127
    octaves = (square.float() - 255) / _CODES_PER_OCTAVE
    return root * root.abs() * scales[:, :1], octaves.exp2() * scales[:, 1:]


def _encode(
    mean: Tensor,
    square: Tensor,
    dither: Tensor | tuple[float, float],
    means: Tensor,
    squares: Tensor,
    scales: Tensor,
) -> None:
    """Into the last three."""
    scales.copy_(torch.stack([mean.abs().amax(dim=1), square.amax(dim=1)], dim=1))
    mean, square = (mean / scales[:, :1]).nan_to_num(0), (square / scales[:, 1:]).nan_to_num(0)
    means.copy_((mean.abs().sqrt() * 127 + dither[0]).floor().clamp(max=127).copysign(mean))
    squares.copy_(((square.log2() * _CODES_PER_OCTAVE + dither[1]).floor() + 255).clamp(0, 255))
