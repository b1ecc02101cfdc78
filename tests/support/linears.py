"""One quantized linear, and what it computes forward and backward."""

import torch
from torch import nn

from videodit.quant import prepare


def linear(recipe, inputs=64, outputs=96, device="cpu", **options):
    layer = nn.Linear(inputs, outputs).to(device)
    layer.weight.data.copy_(layer.weight.bfloat16())
    return layer, prepare(layer, recipe, **options)


def bf16_randn(*shape, device="cpu"):
    """In fp32, but unchanged by the rounding to bf16 that every format starts with."""
    return torch.randn(shape, device=device).bfloat16().float()


def products(layer, x, grad):
    """The output without its bias, and the gradients of the input and the weight."""
    x = x.detach().requires_grad_()
    y = layer(x)
    return y.detach() - layer.bias.detach(), *torch.autograd.grad(y, [x, layer.weight], grad)
