"""What the low-precision GEMMs share: exact products, and the two kinds of backward pass."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from videodit.quant.linear import Gemm, Rounding, Spread, as_bf16_values, compute_dtype
from videodit.quant.storage import PackedWeight

_PROBED_ROWS = 256


class Scaled(NamedTuple):
    """A quantized matrix, `values * scale`."""

    values: Tensor
    """The quantized values [rows, K], which must be exact in bf16."""
    scale: Tensor
    """The fp32 scales, as [rows, 1] or [1, 1]."""

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scale

    def times(self, other: "Scaled") -> Tensor:
        """Return `self @ other.T` in fp32, with the scales applied last."""
        return exact_product(self.values, other.values) * self.scale * other.scale.T


class ByteGrid:
    """The grid of FP8 or INT8, which has no choice of scale: that follows from the largest code."""

    def __init__(
        self, nearest: Scaled, largest: float, packed_type: Callable[[Tensor, Tensor], PackedWeight]
    ) -> None:
        self._nearest, self.largest, self._packed_type = nearest, largest, packed_type
        self.dtype = nearest.values.dtype

    def candidates(self, block: Tensor) -> Tensor:
        return self._nearest.scale.T.expand(1, block.shape[1])

    def round(self, x: Tensor) -> Tensor:
        x = x.clamp(-self.largest, self.largest)
        return x.to(self.dtype).float() if self.dtype.is_floating_point else x.round()

    def packed(self, codes: Tensor, scales: Tensor) -> PackedWeight:
        nearest = self._nearest.values.float()
        codes = nearest.where(nearest.abs() == self.largest, codes)
        return self._packed_type(codes.to(self.dtype), self._nearest.scale)


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.T` in fp32, for matrices whose values bf16 holds exactly."""
    with torch.autocast(a.device.type, enabled=False):
        if a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 0):
            return torch.mm(a.bfloat16(), b.bfloat16().T, out_dtype=torch.float32)
        return a.float() @ b.float().T


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors along a new first axis. A lone one is viewed, and not copied."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def pad_to(x: Tensor, multiple: int, axis: int = -1) -> Tensor:
    """Pad an axis to a multiple with zeros, which change no scale or sum. Copy only if needed."""
    if missing := -x.shape[axis] % multiple:
        return F.pad(x, (0, 0) * (-axis - 1) + (0, missing))
    return x


def some_rows(x: Tensor) -> Tensor:
    """Return evenly spaced rows, enough for a statistic."""
    return x[..., :: max(1, x.shape[-2] // _PROBED_ROWS), :]


def with_bias(y: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Add the bias to an fp32 product, and round the sum once to `dtype`."""
    return (y if bias is None else y + bias.detach().to(dtype)).to(dtype)


def straight_through(
    y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    x_seen: Tensor | None = None,
    weight_seen: Tensor | None = None,
) -> Tensor:
    """Return `y`, with the gradients of the dense `F.linear(x, weight, bias)`.

    `x_seen` and `weight_seen`, if given, stand in for the operands in the backward pass.
    """
    return _StraightThrough.apply(
        y.reshape(*x.shape[:-1], -1), x, weight, bias, x_seen, weight_seen
    )


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, weight: Tensor, bias: Any, x_seen: Any, weight_seen: Any
    ) -> Tensor:
        x, weight = x if x_seen is None else x_seen, weight if weight_seen is None else weight_seen
        needs_x_grad, needs_weight_grad = ctx.needs_input_grad[1:3]
        ctx.save_for_backward(x if needs_weight_grad else None, weight if needs_x_grad else None)
        return _own(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        x_grad = None if weight is None else grad @ weight.to(grad.dtype)
        weight_grad = None if x is None else rows.T @ x.reshape(len(rows), -1).to(grad.dtype)
        bias_grad = rows.sum(dim=0) if ctx.needs_input_grad[3] else None
        return None, x_grad, weight_grad, bias_grad, None, None


def straight_through_group(
    y: Tensor, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Return each layer's part of `y`, with the gradients of dense linears that share `x`."""
    return _GroupStraightThrough.apply(y, x, *weights, *biases)


class _GroupStraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        layers, needed = y.shape[0], ctx.needs_input_grad
        weights = parameters[:layers] if needed[1] else ()
        ctx.save_for_backward(x if any(needed[2 : 2 + layers]) else None, *weights)
        return tuple(_own(part) for part in y.view(layers, *x.shape[:-1], -1).unbind())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        rows, dtype = [grad.reshape(-1, grad.shape[-1]) for grad in grads], grads[0].dtype
        x_grad = None
        for own, weight in zip(rows, weights, strict=False):
            weight = weight.to(dtype)
            x_grad = own @ weight if x_grad is None else x_grad.addmm_(own, weight)
        if x_grad is not None:
            x_grad = x_grad.view(*grads[0].shape[:-1], -1)
        if x is not None:
            x = x.reshape(-1, x.shape[-1]).to(dtype)
        weight_grads = [own.T @ x if needed[n] else None for n, own in enumerate(rows)]
        bias_grads = [
            rows[n].sum(dim=0) if wanted else None for n, wanted in enumerate(needed[len(rows) :])
        ]
        return None, x_grad, *weight_grads, *bias_grads


class RowwiseGemm(Gemm):
    """A QAT `Gemm` with a scale for each token and each weight row. A subclass writes `round`."""

    @abstractmethod
    def round(self, x: Tensor, amax: Tensor) -> Scaled:
        """Quantize fp32 rows [rows, K], given the largest magnitude of each as [rows, 1]."""

    def quantize_input(self, x: Tensor, spread: Spread) -> Scaled:
        rows = as_bf16_values(x).reshape(-1, x.shape[-1])
        return self.round(rows, spread.max(rows.abs().amax(dim=1, keepdim=True), "inputs"))

    def __call__(
        self, x: Tensor, quantized: Scaled, weight: Tensor, bias: Tensor | None, spread: Spread
    ) -> Tensor:
        y = quantized.times(self.quantize_input(weight, spread))
        return straight_through(with_bias(y, bias, compute_dtype(x)), x, weight, bias)

    def rounded_input(self, x: Tensor) -> Tensor:
        return self.quantize_input(x, Spread()).dequantize().view(x.shape)

    def rounded_weight(self, weight: Tensor) -> Tensor:
        return self.rounded_input(weight)

    def roundings(self, x: Tensor, weight: Tensor, spread: Spread) -> dict[str, Rounding]:
        rows = {"input": some_rows(x.reshape(-1, x.shape[-1])), "weight": some_rows(weight)}
        # A local amax: ranks may look at different numbers of rows.
        no_limit = torch.tensor(torch.inf)
        return {name: Rounding(t, self.rounded_input(t), no_limit) for name, t in rows.items()}


class ThreeGemms(Gemm):
    """A `Gemm` whose backward pass's two products are quantized too.

    Activations and their gradients are [samples, tokens, width], and everything is fp32 that has
    been rounded to bf16. The results are fp32.
    """

    quantizes_gradients = True
    takes_bf16: bool = False
    """Whether its operands may come in bf16 itself, which spares a copy of each."""

    @abstractmethod
    def output(self, x: Tensor, weight: Tensor, spread: Spread) -> Tensor:
        """Return `x @ weight.T`."""

    @abstractmethod
    def input_gradient(self, grad: Tensor, weight: Tensor, spread: Spread) -> Tensor:
        """Return `grad @ weight`."""

    @abstractmethod
    def weight_gradient(self, grad: Tensor, x: Tensor, spread: Spread) -> Tensor:
        """Return `grad.T @ x`, summed over the samples."""

    def __call__(
        self, x: Tensor, quantized: None, weight: Tensor, bias: Tensor | None, spread: Spread
    ) -> Tensor:
        return _ThreeGemms.apply(x, weight, bias, self, spread, compute_dtype(x))


def by_sample(x: Tensor) -> Tensor:
    """Reshape to [samples, tokens, width]. With fewer than three axes, it is one sample."""
    return x.reshape(len(x) if x.ndim > 2 else 1, -1, x.shape[-1])


def _operand_for(gemm: ThreeGemms, x: Tensor) -> Tensor:
    is_enough = gemm.takes_bf16 and not torch.compiler.is_compiling()
    return x.detach().bfloat16() if is_enough else as_bf16_values(x)


def _samples_for(gemm: ThreeGemms, x: Tensor) -> Tensor:
    return by_sample(_operand_for(gemm, x))


class _ThreeGemms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        gemm: ThreeGemms,
        spread: Spread,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.gemm, ctx.spread = gemm, spread
        y = gemm.output(_samples_for(gemm, x), _operand_for(gemm, weight), spread)
        return _own(with_bias(y, bias, dtype).reshape(*x.shape[:-1], -1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), samples = ctx.saved_tensors, _samples_for(ctx.gemm, grad)
        x_grad = weight_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = ctx.gemm.input_gradient(samples, _operand_for(ctx.gemm, weight), ctx.spread)
            x_grad = x_grad.reshape(x.shape).to(x.dtype)
        if ctx.needs_input_grad[1]:
            weight_grad = ctx.gemm.weight_gradient(samples, _samples_for(ctx.gemm, x), ctx.spread)
            weight_grad = weight_grad.to(weight.dtype)
        if ctx.needs_input_grad[2]:
            bias_grad = grad.reshape(-1, grad.shape[-1]).sum(dim=0, dtype=torch.float32)
        return x_grad, weight_grad, bias_grad, None, None, None


def _own(y: Tensor) -> Tensor:
    """Return a non-view, since autograd forbids changing a returned view in place, as ReLU may."""
    return y.clone() if torch.compiler.is_compiling() else y.detach()
