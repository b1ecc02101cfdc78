"""The weights with which Wan starts when it is trained from scratch."""

import math
import re

import torch
from torch import Tensor, nn

from videodit.core.seeding import generator
from videodit.models.family import Weights

_ZERO = re.compile(r"bias$|proj_(in|out)\.weight$|pos_embed$")
_EMBEDDERS = re.compile(r"(text|time)_embedder\.")


def scratch_weights(model: nn.Module, *seed: int | str) -> Weights:
    """Yield random weights as Wan's own code draws them. `model` may be on the meta device."""
    for name, parameter in model.named_parameters():
        yield name, _draw(name, parameter.shape, generator(*seed, name))


def _draw(name: str, shape: torch.Size, random: torch.Generator) -> Tensor:
    if _ZERO.search(name):
        return torch.zeros(shape)
    if len(shape) == 1:  # a norm's gain
        return torch.ones(shape)
    if name.endswith("scale_shift_table"):
        return torch.randn(shape, generator=random) / math.sqrt(shape[-1])
    if _EMBEDDERS.search(name):
        return torch.randn(shape, generator=random) * 0.02
    matrix = torch.empty(shape[0], math.prod(shape[1:]))
    return nn.init.xavier_uniform_(matrix, generator=random).view(shape)
