"""NVFP4 quantization-aware training: the FP4 GEMM forward, straight-through backward."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from videodit.core.errors import UserError
from videodit.core.spec import Moment, steps_until
from videodit.quant import nvfp4
from videodit.quant.kernels import KernelChoice, kernel_for, select_kernel
from videodit.quant.kernels.reference import MOST_LAYERS, Kernel
from videodit.quant.linear import Gemm, GemmLinear, Rounding, Spread, StaticAmax
from videodit.quant.nvfp4 import BLOCK, UNIT_AMAX, NVFP4Tensor, quantize_nvfp4, reference_amax
from videodit.quant.prepared import Prepared
from videodit.quant.products import (
    compute_dtype,
    pad_to,
    some_rows,
    straight_through,
    straight_through_group,
)
from videodit.quant.recipe import Anatomy, LinearRecipe, fused_groups
from videodit.quant.weight_scales import WeightScales

_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


class NVFP4QAT(LinearRecipe):
    """The precision `nvfp4_qat`: NVFP4 weights and activations, with straight-through gradients."""

    label: ClassVar[str] = "nvfp4_qat"
    block_size: ClassVar[int] = BLOCK

    kernel: KernelChoice = "auto"
    weight_only: bool = False
    backward: Literal["unquantized", "dequantized"] = "unquantized"
    damping: NonNegativeFloat = 0.0
    activation_scale: Literal["dynamic", "static", "unit"] = "dynamic"
    static_start: Moment = 0.9
    calibration_steps: PositiveInt = 64
    fused_scales: bool = False

    @model_validator(mode="after")
    def _every_option_has_an_effect(self) -> Self:
        if self.weight_only and self.activation_scale != "dynamic":
            raise ValueError("weight_only leaves activations dense: remove activation_scale")
        if self.weight_only and self.kernel == "flashinfer":
            raise ValueError("weight_only has no FP4 GEMM for flashinfer to run: use kernel=auto")
        self.only_under("activation_scale", ["static"], "static_start", "calibration_steps")
        return self

    def calibration(self, max_steps: int) -> range:
        if self.activation_scale != "static":
            return range(0)
        dense, last = self.dense_steps(max_steps), steps_until(self.static_start, max_steps)
        if not dense < last <= max_steps:
            raise ValueError(
                f"precision.static_start={self.static_start} is step {last}, and calibration needs "
                f"a quantized step before it: use {dense + 1} to {max_steps}"
            )
        return range(max(dense, last - self.calibration_steps) + 1, last + 1)

    def damping_rate(self, progress: float, lr: float) -> float:
        return min(1.0, self.damping * lr * progress)

    def prepare(self, model: nn.Module, anatomy: Anatomy) -> Prepared:
        prepared = super().prepare(model, anatomy)
        own = [name for name, gemm in prepared.gemms.items() if isinstance(gemm, NVFP4Gemm)]
        layers: dict[str, Any] = {name: model.get_submodule(name) for name in own}
        groups = fused_groups(own, anatomy.fused) if self.fused_scales else []
        if self.fused_scales and not groups:
            raise UserError("fused_scales has no effect, since no engine fuses the chosen layers")
        for group in groups:
            for name in group:
                layers[name].gemm.fused_with = [layers[other] for other in group if other != name]
        return replace(prepared, nvfp4_layers=layers, fused=groups)

    def gemm(self) -> "NVFP4Gemm":
        return NVFP4Gemm(self)

    def pack(self, weight: Tensor) -> NVFP4Tensor:
        return quantize_nvfp4(weight)

    def describe_gemm(self, device: torch.device) -> str:
        kernel = select_kernel(device, self.gemm().kernel)
        scales = "" if self.activation_scale == "dynamic" else f", {self.activation_scale} scales"
        how = "on FP4 units" if kernel.is_native else "exact emulation"
        return f"NVFP4 W4A{16 if self.weight_only else 4}{scales}, {how}, kernel: {kernel.name}"


class _Input(NamedTuple):
    operand: Any
    amax: Tensor | None
    """Each sample's amax, if it was needed outside the kernel."""


class NVFP4Gemm(Gemm):
    """One layer's NVFP4 GEMM, on a master weight in training or on a packed one in serving."""

    bytes_per_weight = 1 / 2 + 1 / BLOCK

    def __init__(self, recipe: NVFP4QAT) -> None:
        self.weight_only, self.unit = recipe.weight_only, recipe.activation_scale == "unit"
        self.dequantized_backward = recipe.backward == "dequantized"
        self.static = StaticAmax() if recipe.activation_scale == "static" else None
        self.weight_scales: WeightScales | None = None
        """The scales that calibration chose. Without them they follow the weight's maxima."""
        self.fused_with: Sequence[GemmLinear] = ()
        """The other layers whose weights have the same global scale as this one's."""
        self.kernel = "emulated" if self.weight_only and recipe.kernel == "auto" else recipe.kernel

    def quantize_input(self, x: Tensor, spread: Spread) -> _Input | None:
        if self.weight_only:
            return None
        kernel, samples = self._kernel_for(x), _samples(x)
        amax = self._fixed_amax(samples)
        observing = self.static is not None and self.static.observing
        if amax is None and (observing or spread.splits("tokens", "inputs")):
            amax = spread.max(kernel.amax(samples), "tokens", "inputs")
        return _Input(kernel.operand(samples, kernel.operand_dtype(compute_dtype(x)), amax), amax)

    def __call__(
        self,
        x: Tensor,
        quantized: _Input | None,
        weight: Tensor | NVFP4Tensor,
        bias: Tensor | None,
        spread: Spread,
    ) -> Tensor:
        kernel, dtype = self._kernel_for(x), compute_dtype(x)
        if isinstance(weight, NVFP4Tensor):  # it is being served, and needs no gradient
            if quantized is None:
                return F.linear(x, weight.dequantize().to(dtype), bias)
            packed = kernel.packed_operand(weight, kernel.operand_dtype(dtype))
            y = kernel.matmul(quantized.operand, packed, bias, dtype)[..., : len(weight.codes)]
            return y.reshape(*x.shape[:-1], -1)
        # The weight is quantized afresh on every call. A cache would cost memory, and could not
        # tell when it is stale: fused AdamW updates a tensor without bumping its version.
        operand = self._weight_operand(kernel, weight, kernel.operand_dtype(dtype), spread)

        def dequantized(of: Any, like: Tensor) -> Tensor:
            rows = like.numel() // like.shape[-1] // len(of.global_scale)
            return kernel.dequantize(of)[:, :rows, : like.shape[-1]].reshape(like.shape).to(dtype)

        offset = None if bias is None else bias.detach()
        if quantized is None:  # as W4A16 is served: the weight is decoded for a dense GEMM
            y = F.linear(x.detach(), dequantized(operand, weight), offset)
        else:
            y = kernel.matmul(quantized.operand, operand, offset, dtype)[..., : len(weight)]
            if self.static is not None and self.static.observing and quantized.amax is not None:
                self.static.observe(quantized.amax)
        if not (self.dequantized_backward and torch.is_grad_enabled()):
            return straight_through(y, x, weight, bias)
        x_seen = None if quantized is None else dequantized(quantized.operand, x)
        return straight_through(y, x, weight, bias, x_seen, dequantized(operand, weight))

    def run_group(self, x: Tensor, layers: Sequence[GemmLinear]) -> Sequence[Tensor] | None:
        kernel = self._kernel_for(x)
        if not (kernel.runs_groups and x.numel() and len(layers) <= MOST_LAYERS):
            return None
        kinds = [_kind_in_a_group(layer, x.shape[-1]) for layer in layers]
        if kinds[0] is None or any(kind != kinds[0] for kind in kinds):
            return None
        weights = [layer.effective_weight() for layer in layers]
        biases = [layer.bias for layer in layers if layer.bias is not None]
        matrices = [weight.detach().contiguous() for weight in weights]
        y = kernel.group(
            _samples(x), matrices, [bias.detach() for bias in biases], compute_dtype(x)
        )
        return straight_through_group(y, x, weights, biases)

    def weight_as_used(self, weight: Tensor) -> Tensor:
        """Return a weight in fp32 as it is rounded by the kernel that trains on its device."""
        kernel = kernel_for(weight.device, "emulated")
        operand = self._weight_operand(kernel, weight, torch.float32, Spread())
        return kernel.dequantize(operand)[0, :, : weight.shape[1]]

    def roundings(self, x: Tensor, weight: Tensor, spread: Spread) -> dict[str, Rounding]:
        matrix, samples = _samples(weight[None]), _samples(x)
        found = {"weight": (matrix, self._weight_amax(reference_amax, matrix, spread))}
        if not self.weight_only:
            if (amax := self._fixed_amax(samples)) is None:
                amax = spread.max(reference_amax(samples), "tokens", "inputs")
            found["input"] = (samples, amax)
        roundings = {
            name: Rounding(some_rows(t), *nvfp4.values_and_limits(some_rows(t), amax))
            for name, (t, amax) in found.items()
        }
        if self.weight_scales is not None:
            rounded = some_rows(self.weight_scales.pack(weight).dequantize()[None])
            roundings["weight"] = Rounding(some_rows(matrix), rounded, torch.tensor(torch.inf))
        return roundings

    def state_dict(self) -> dict[str, Tensor]:
        holders = (self.static, self.weight_scales)
        return {key: t for holder in holders if holder for key, t in holder.state_dict().items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.weight_scales = WeightScales.from_state(state)
        state = {key: tensor for key, tensor in state.items() if not key.startswith("weight_")}
        if self.static is None:
            super().load_state_dict(state)
        else:
            self.static.load_state_dict(state)

    def _weight_operand(
        self, kernel: Kernel, weight: Tensor, dtype: torch.dtype, spread: Spread
    ) -> Any:
        if self.weight_scales is not None:
            return kernel.packed_operand(self.weight_scales.pack(weight), dtype)
        matrix, amax = _samples(weight[None]), None
        if self.fused_with or spread.splits("inputs", "outputs"):
            amax = self._weight_amax(kernel.amax, matrix, spread)
        return kernel.weight_operand(matrix, dtype, amax)

    def _weight_amax(
        self, amax_of: Callable[[Tensor], Tensor], matrix: Tensor, spread: Spread
    ) -> Tensor:
        """Return the amax of the whole weight, and of those that it is fused with."""
        amax = amax_of(matrix)
        with torch.no_grad():
            for other in self.fused_with:
                amax = amax.maximum(amax_of(_samples(other.effective_weight()[None])))
        return spread.max(amax, "inputs", "outputs")

    def _kernel_for(self, x: Tensor) -> Kernel:
        """Choose a kernel. Each row of a 2-D input is a sample, too small for flashinfer."""
        by_row = x.ndim < 3 and self.kernel in ("auto", "flashinfer")
        return kernel_for(x.device, "emulated" if by_row else self.kernel)

    def _fixed_amax(self, samples: Tensor) -> Tensor | None:
        if self.unit:
            return samples.new_full([len(samples)], UNIT_AMAX, dtype=torch.float32)
        if self.static is not None and self.static.frozen:
            return self.static.on(samples).repeat(len(samples))
        return None


def _kind_in_a_group(layer: Any, width: int) -> tuple[Any, ...] | None:
    """Return what the layers of a group must share, or None if this one runs alone.

    A kernel's group finds all scales by itself, on one rank, and keeps no operand.
    """
    gemm, weight, bias = layer.gemm, layer._parameters.get("weight"), layer.bias
    has_own_scales = gemm.unit or gemm.static is not None or gemm.weight_scales is not None
    if has_own_scales or gemm.fused_with or gemm.weight_only or gemm.dequantized_backward:
        return None
    if weight is None:
        return None
    if layer.spread.splits("tokens", "inputs", "outputs") or weight.dtype not in _KERNEL_DTYPES:
        return None
    if width != layer.in_features or width % BLOCK:
        return None
    return type(layer), layer.out_features, weight.dtype, None if bias is None else bias.dtype


def _samples(x: Tensor) -> Tensor:
    """Reshape to the kernels' [samples, rows, K]. Each has its own scale, so none interact."""
    x = x.detach()
    if x.dtype not in _KERNEL_DTYPES:
        x = x.to(torch.bfloat16)
    x = pad_to(x, BLOCK).contiguous()
    return x.view(len(x) if x.ndim > 1 else 1, -1, x.shape[-1])
