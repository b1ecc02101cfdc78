"""Trying an optimizer on a small matrix, so that one that cannot work is refused at the start."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from videodit.core.errors import UserError, first_line
from videodit.core.seeding import generator
from videodit.optim.rate import set_rate

Make = Callable[[list[dict[str, Any]]], Optimizer]
_WIDTH = 4096  # low-bit optimizers leave a smaller tensor in fp32


def check_optimizer(name: str, make: Make, device: torch.device, *, sharded: bool) -> None:
    start = torch.randn(2, _WIDTH, generator=generator("trial")).to(device)
    try:
        whole, optimizer = _stepped(make, [start, start[0]])
        rows, _ = _stepped(make, [start[:1], start[1:]])
    except Exception as error:  # some optimizers raise that very class
        reason = first_line(error)
        raise UserError(f"optim._target_={name} fails a trial step: {reason}") from None
    values = [value for state in optimizer.state.values() for value in state.values()]
    if not all(type(value) in (Tensor, int, float, type(None)) for value in values):
        raise UserError(f"optim._target_={name} has state that no checkpoint holds: use another")
    is_local = torch.allclose(whole[0], torch.cat(rows), rtol=1e-5, atol=1e-7)
    shapes = {value.shape for value in values if isinstance(value, Tensor)}
    is_ours = hasattr(optimizer, "decoded_state")
    if sharded and not is_ours and not (is_local and shapes <= {(), start.shape, start[0].shape}):
        raise UserError(
            f"optim._target_={name} looks at a whole weight at once, and this strategy cuts "
            "weights up: use strategy=ddp"
        )


def _stepped(make: Make, weights: list[Tensor]) -> tuple[list[Tensor], Optimizer]:
    parameters = [nn.Parameter(weight.clone()) for weight in weights]
    optimizer = make([{"params": parameters}])
    set_rate(optimizer, 0.1)
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = parameter.detach().exp()
        optimizer.step()
    return [parameter.detach() for parameter in parameters], optimizer
