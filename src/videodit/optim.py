"""The learning rate's schedule, the EMA of the weights and the 8-bit AdamW."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from videodit.core.chunks import Chunk
from videodit.parallel.local_shards import LocalShard, local
from videodit.quant.products import stacked

BLOCK = 256
"""How many neighbouring elements share a scale, which is their largest magnitude."""
_CHUNK = BLOCK * 2**16  # how many elements are decoded at once
_CODES_PER_OCTAVE = 8


def lr_factor(
    step: int,
    max_steps: int,
    warmup_steps: int,
    decay_fraction: float = 0.0,
    schedule: str = "plateau",
    floor: float = 0.0,
) -> float:
    """Return the multiple of the peak lr at a step: a linear warm-up to 1, then the schedule.

    Steps count from 1, and none gets 0.
    """
    rise = step / warmup_steps if warmup_steps else 1.0
    spans = {"plateau": decay_fraction * max_steps, "constant": 0}
    span = spans.get(schedule, max_steps - warmup_steps)
    left = min(1.0, (max_steps - step + 1) / span) if span > 0 else 1.0
    if schedule == "cosine":
        left = (1 - math.cos(math.pi * left)) / 2
    return min(rise, floor + (1 - floor) * left)


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr


class EMA:
    """The exponential moving average of this rank's shards of the weights that train."""

    def __init__(self, local_shards: Mapping[str, Sequence[LocalShard]], decay: float) -> None:
        """`local_shards` holds each expert's trainable shards. The average starts equal to them."""
        self._shards, self._decay = local_shards, decay
        self._values = {
            shard: local(shard.tensor).clone() for own in local_shards.values() for shard in own
        }

    def update(self, experts: Iterable[str], step: int) -> None:
        """Move these experts' averages towards their weights after a step, counted from 1.

        The decay warms up, or a short run would export mostly its initial weights.
        """
        decay = min(self._decay, (1 + step) / (10 + step))
        for expert in experts:
            averages = [self._values[shard] for shard in self._shards[expert]]
            weights = [local(shard.tensor) for shard in self._shards[expert]]
            torch._foreach_lerp_(averages, weights, 1 - decay)

    def chunks(self, expert: str, *, only_owned: bool) -> list[Chunk]:
        """Return views of an expert's average, to save or to load into."""
        shards = [shard for shard in self._shards[expert] if shard.owned or not only_owned]
        return [chunk for shard in shards for chunk in shard.chunks(self._values[shard])]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Put the average in the model's parameters, and restore the weights on leaving."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for shard, value in self._values.items():
            weight = local(shard.tensor)
            before = weight.clone()
            weight.copy_(value)
            value.copy_(before)


class AdamW8bit(Optimizer):
    """AdamW with both moments quantized to 8 bits, in blocks of 256 that share a scale.

    The arguments are those of `torch.optim.AdamW`. Each step decodes the moments, updates them, and
    rounds them stochastically. Checkpoints hold them decoded, under AdamW's names.

    It works on whatever elements a rank holds, so every strategy can use it. bitsandbytes takes no
    sharded tensor, and torchao's state is a tensor subclass that a checkpoint's chunks cannot hold.
    """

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
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    own, step = local(parameter), self._state_of(parameter)["step"]
                    alike[own.numel(), own.dtype, own.device, step].append(parameter)
            for (size, *_), parameters in alike.items():
                count = max(1, _CHUNK // max(1, size))
                for first in range(0, len(parameters), count):
                    self._update(parameters[first : first + count], group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state, and undo torch's cast of the one-byte codes to the parameter's dtype."""
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["mean"], state["square"] = state["mean"].char(), state["square"].byte()

    def decoded_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return a parameter's state as `torch.optim.AdamW` keeps it, on the host and losslessly.

        Blocks depend on how the parameter is sharded, and this form loads under any sharding.
        """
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
        """Set a parameter's state from the form that `decoded_state` returns."""
        state = self._state_of(parameter)
        state["step"] = int(decoded["step"])
        mean, square = (local(decoded[name]).view(-1) for name in ("exp_avg", "exp_avg_sq"))
        for span, moments in _chunks(local(parameter), state):
            _encode(_blocks(mean[span]), _blocks(square[span]), (0.5, 0.5), *moments)

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Step parameters of one size together, since each operator is a launch on a GPU."""
        states = [self._state_of(parameter) for parameter in parameters]
        (beta1, beta2), lr = group["betas"], group["lr"]
        for state in states:
            state["step"] = step = state["step"] + 1
        weights = [local(parameter).view(-1) for parameter in parameters]
        gradients = [local(parameter.grad).reshape(-1) for parameter in parameters]  # type: ignore[arg-type]
        # Seeded by the step alone: copies of a weight on other ranks must round in the same way.
        random = torch.Generator(weights[0].device).manual_seed(step)
        for chunks in zip(*map(_chunks, weights, states), strict=True):
            span, stored = chunks[0][0], list(zip(*(moments for _, moments in chunks), strict=True))
            moments = [stacked(each) for each in stored]
            own = [w[span] for w in weights]
            gradient = _blocks(stacked([g[span] for g in gradients]))
            mean, square = _decode(*moments)
            mean.lerp_(gradient, 1 - beta1)
            square.lerp_(gradient.square(), 1 - beta2)
            direction = mean / ((square / (1 - beta2**step)).sqrt() + group["eps"])
            directions = direction.flatten(1)[:, : len(own[0])].unbind()
            torch._foreach_mul_(own, 1 - lr * group["weight_decay"])
            torch._foreach_sub_(own, directions, alpha=lr / (1 - beta1**step))
            # Rounded to nearest, a moment that moves under half a code a step would never change.
            dither = torch.rand(2, *mean.shape[1:], generator=random, device=mean.device)
            _encode(mean, square, dither, *moments)
            if len(parameters) > 1:
                for each, together in zip(stored, moments, strict=True):
                    torch._foreach_copy_(each, together.unbind())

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
    """Yield slices of the elements, each with views of its two moments' codes and its scales."""
    for start in range(0, own.numel(), _CHUNK):
        blocks = slice(start // BLOCK, (start + _CHUNK) // BLOCK)
        yield slice(start, start + _CHUNK), [state[k][blocks] for k in ("mean", "square", "scales")]


def _blocks(flat: Tensor) -> Tensor:
    return F.pad(flat, (0, -flat.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))


def _decode(mean: Tensor, square: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return both moments in fp32 from their codes.

    The first moment's codes are square roots. The second's are logarithms, so none decodes to 0.
    """
    root = mean.float() / 127
    octaves = (square.float() - 255) / _CODES_PER_OCTAVE
    return root * root.abs() * scales[..., :1], octaves.exp2() * scales[..., 1:]


def _encode(
    mean: Tensor,
    square: Tensor,
    dither: Tensor | tuple[float, float],
    means: Tensor,
    squares: Tensor,
    scales: Tensor,
) -> None:
    """Quantize `mean` and `square` into `means`, `squares` and `scales`, in place.

    `dither` is added before rounding down: 0.5 rounds to nearest, and uniform noise stochastically.
    """
    scales.copy_(torch.stack([mean.abs().amax(dim=-1), square.amax(dim=-1)], dim=-1))
    mean, square = (mean / scales[..., :1]).nan_to_num(0), (square / scales[..., 1:]).nan_to_num(0)
    means.copy_((mean.abs().sqrt() * 127 + dither[0]).floor().clamp(max=127).copysign(mean))
    squares.copy_(((square.log2() * _CODES_PER_OCTAVE + dither[1]).floor() + 255).clamp(0, 255))
