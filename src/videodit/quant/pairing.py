"""Paired rounding: a layer rounds the mean and the difference of guidance's two passes.

Guidance multiplies whatever differs between its passes, and so any error that each has by itself.
Here the mean's error is common to both, and the difference is small, so its error is too. This is
the rotation of GCBT (Jiang et al., arXiv 2610.00930), with its angle fixed at 45 degrees.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from videodit.core.errors import UserError


def mean_and_difference(x: Tensor) -> Tensor:
    """Turn a batch [positive, negative] into [their mean, half their difference], in its dtype."""
    # Halving is exact, and torch adds narrow floats in fp32, so each result is rounded once.
    positive, negative = (0.5 * x).chunk(2)
    return torch.cat([positive + negative, positive - negative])


def both_passes(y: Tensor, bias: Tensor | None = None) -> Tensor:
    """Undo `mean_and_difference` on a product, and add the bias to both passes."""
    mean, difference = y.chunk(2)
    if bias is not None:
        mean = mean + bias.to(y.dtype)
    return torch.cat([mean + difference, mean - difference])


def rounds_activations(model: nn.Module) -> bool:
    """Return whether any layer that can pair rounds its input at this moment."""
    layers = (layer for layer in model.modules() if hasattr(layer, "is_paired"))
    return any(getattr(layer, "rounds_inputs", True) for layer in layers)


@contextmanager
def paired(model: nn.Module) -> Iterator[None]:
    """Take the two halves of each batch for guidance's two passes, and round them as a pair.

    The halves are along the first axis, and either pass may come first. Enclose backward too, if
    blocks are checkpointed. Raise UserError if no linear of `model` rounds its input.
    """
    if not rounds_activations(model):
        raise UserError(
            "there is nothing to pair, since no linear of this model rounds its input: call "
            "quant.prepare or quant.calibrate first, without weight_only"
        )
    layers = [layer for layer in model.modules() if not getattr(layer, "is_paired", True)]
    for layer in layers:
        vars(layer)["is_paired"] = True
    try:
        with model.register_forward_pre_hook(_check_batch, with_kwargs=True):
            yield
    finally:
        for layer in layers:
            if hasattr(type(layer), "is_paired"):  # or what was compiled before would compile again
                del layer.is_paired
            else:
                vars(layer)["is_paired"] = False


def _check_batch(model: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    batches = [x for x in (*arguments, *options.values()) if isinstance(x, Tensor) and x.ndim]
    if batches and len(batches[0]) % 2:
        raise UserError(
            f"quant.paired needs both of guidance's passes in one batch, and this one has "
            f"{len(batches[0])} samples: join the positive and the negative inputs with torch.cat"
        )
