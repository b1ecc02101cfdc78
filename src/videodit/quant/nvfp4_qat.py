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
from videodit.quant.kernels import kernel_for, select_kernel
from videodit.quant.kernels.reference import MOST_LAYERS, Kernel
from videodit.quant.kernels.select import KernelChoice
from videodit.quant.linear import (
    Gemm,
    GemmLinear,
    Grid,
    Rounding,
    Spread,
    StaticAmax,
    as_bf16_values,
    compute_dtype,
)
from videodit.quant.nvfp4 import (
    BLOCK,
    UNIT_AMAX,
    NVFP4Grid,
    NVFP4Tensor,
    Operand,
    quantize_nvfp4,
    reference_amax,
)
from videodit.quant.pairing import both_passes
from videodit.quant.prepared import Prepared
from videodit.quant.products import pad_to, some_rows, straight_through, straight_through_group
from videodit.quant.recipe import Anatomy, LinearRecipe, fused_groups
from videodit.quant.storage import Storage, values_of
from videodit.quant.weight_scales import WeightScales

_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


class NVFP4QAT(LinearRecipe):
    """The precision `nvfp4_qat`: NVFP4 weights and activations, with straight-through gradients."""

    label: ClassVar[str] = "nvfp4_qat"
    format_name: ClassVar[str] = "NVFP4"
    block_size: ClassVar[int] = BLOCK

    kernel: KernelChoice = "auto"
    weight_only: bool = False
    backward: Literal["unquantized", "dequantized"] = "unquantized"
    damping: NonNegativeFloat = 0.0
    activation_scale: Literal["dynamic", "static", "unit"] = "dynamic"
    static_start: Moment = 0.9
    calibration_steps: PositiveInt = 64
    fused_scales: bool | Literal["auto"] = "auto"
    """`auto` is off, until a run that begins has found that it applies."""

    @model_validator(mode="after")
    def _every_option_has_an_effect(self) -> Self:
        if self.weight_only and self.activation_scale != "dynamic":
            raise ValueError("weight_only leaves activations dense: remove activation_scale")
        if self.weight_only and self.kernel == "flashinfer":
            raise ValueError("weight_only has no FP4 GEMM for flashinfer to run: use kernel=auto")
        self.only_under("activation_scale", ["static"], "static_start", "calibration_steps")
        return self

    def static_scale_steps(self, max_steps: int) -> range:
        if self.activation_scale != "static":
            return range(0)
        dense, last = self.steps_before_qat(max_steps), steps_until(self.static_start, max_steps)
        if not dense < last <= max_steps:
            raise ValueError(
                f"precision.static_start={self.static_start} is step {last}, and calibration needs "
                f"a quantized step before it: use {dense + 1} to {max_steps}"
            )
        return range(max(dense, last - self.calibration_steps) + 1, last + 1)

    def damping_rate(self, progress: float, lr: float) -> float:
        return min(1.0, self.damping * lr * progress)

    @property
    def can_leave_inputs_dense(self) -> bool:
        return not self.weight_only and isinstance(self.gemm(), NVFP4Gemm)

    @property
    def has_static_scales(self) -> bool:
        return self.activation_scale == "static"

    @property
    def fuses_scales(self) -> bool:
        return self.fused_scales is True

    @property
    def leaves_fusing_open(self) -> bool:
        return self.fused_scales == "auto"

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"fused_scales": self.fuses_scales}

    @property
    def keeps_calibrated_scales(self) -> bool:
        return _rounds_weights_as_shipped(self.gemm())

    def with_static_scales(self) -> Self:
        return self if self.weight_only else self.model_copy(update={"activation_scale": "static"})

    def with_dynamic_scales(self) -> Self:
        return self.model_copy(update={"activation_scale": "dynamic"})

    def with_fused_scales(self, fused: bool = True) -> Self:
        can_fuse = isinstance(self.gemm(), NVFP4Gemm)
        return self.model_copy(update={"fused_scales": fused}) if can_fuse else self

    def prepare(self, model: nn.Module, anatomy: Anatomy) -> Prepared:
        prepared = super().prepare(model, anatomy)
        own = [name for name, gemm in prepared.gemms.items() if isinstance(gemm, NVFP4Gemm)]
        layers: dict[str, Any] = {name: model.get_submodule(name) for name in own}
        groups = fused_groups(own, anatomy.fused) if self.fuses_scales else []
        if self.fuses_scales and not own:
            raise UserError("fused_scales needs a subclass of NVFP4Gemm: use one, or remove it")
        if self.fuses_scales and not groups:
            raise UserError("fused_scales has no effect, since no engine fuses the chosen layers")
        for group in groups:
            for name in group:
                layers[name].gemm.fused_with = [layers[other] for other in group if other != name]
        damped = {n: layer for n, layer in layers.items() if _rounds_weights_as_shipped(layer.gemm)}
        return replace(prepared, damped=damped, fused=groups)

    def gemm(self) -> Gemm:
        return NVFP4Gemm(self)

    def storage_of(self, gemm: Gemm) -> Storage | None:
        # The inherited `pack` knows nothing of a product that a subclass has rewritten.
        inherits_pack = isinstance(gemm, NVFP4Gemm) and "__call__" not in gemm.overridden
        can_pack = inherits_pack or "pack" in gemm.overridden
        return gemm.storage or (_Storage(self) if can_pack else None)

    def describe_gemm(self, device: torch.device) -> str:
        gemm = self.gemm()
        scales = "" if self.activation_scale == "dynamic" else f", {self.activation_scale} scales"
        text = f"NVFP4 W4A{16 if self.weight_only else 4}{scales}"
        if gemm.overridden:
            text += f", by {type(gemm).__name__}"
        if self.damping and not self.keeps_calibrated_scales:
            text += ", without damping, which knows only the shipped rounding"
        if not isinstance(gemm, NVFP4Gemm):
            return text
        kernel = select_kernel(device, gemm.kernel)
        how = "on FP4 units" if kernel.is_native else "exact emulation"
        return f"{text}, {how}, kernel: {kernel.name}"


def _rounds_weights_as_shipped(gemm: Gemm) -> bool:
    own = gemm.overridden & {"round_weight", "transform_weight", "pack"}
    return isinstance(gemm, NVFP4Gemm) and not own


class _Input(NamedTuple):
    operand: Any
    amax: Tensor | None
    """Each sample's amax, if it was needed outside the kernel."""
    is_paired: bool = False
    """Whether the operand holds the mean and the difference of the input's halves."""


class NVFP4Gemm(Gemm):
    """One layer's NVFP4 GEMM, on a master weight in training or on a packed one in serving.

    A subclass may choose codes and scales in its own way, in `round_weight` and `round_input`.
    """

    bytes_per_weight = 1 / 2 + 1 / BLOCK

    def __init__(self, recipe: NVFP4QAT) -> None:
        self.weight_only, self.unit = recipe.weight_only, recipe.activation_scale == "unit"
        self.dequantized_backward = recipe.backward == "dequantized"
        self.static = StaticAmax() if recipe.activation_scale == "static" else None
        self.weight_scales: WeightScales | None = None
        """The scales that calibration chose. Without them they follow the weight's maxima."""
        self.fused_with: Sequence[GemmLinear] = ()
        """The other layers whose weights have the same global scale as this one's."""
        self.kernel: str = recipe.kernel
        # flashinfer has no GEMM for dense inputs, and quantizes its inputs itself.
        if self.weight_only or "round_input" in self.overridden:
            self.kernel = "emulated" if self.kernel == "auto" else self.kernel
        if self.kernel == "flashinfer" and "round_input" in self.overridden:
            raise UserError("flashinfer cannot run your own round_input: use kernel=auto")

    def round_weight(self, weight: Tensor, amax: Tensor) -> NVFP4Tensor:
        """Quantize this rank's part of a weight: fp32 [N, K] of bf16 values, in whole blocks.

        `amax` is the largest magnitude of the whole weight, and of any that share its global
        scale. That scale must depend on nothing else.
        """
        return quantize_nvfp4(weight, amax.reshape(1))

    def round_input(self, x: Tensor, amax: Tensor) -> NVFP4Tensor:
        """Quantize one sample's tokens [rows, K] likewise. `amax` is the sample's, or static."""
        return quantize_nvfp4(x, amax.reshape(1))

    def quantize_input(self, x: Tensor, spread: Spread) -> _Input | None:
        if self.weight_only:
            return None
        kernel, samples = self._kernel_for(x), _samples(x)
        amax, dtype = self._fixed_amax(samples), kernel.operand_dtype(compute_dtype(x))
        is_own = "round_input" in self.overridden
        observing = self.static is not None and self.static.observing
        if amax is None and (is_own or observing or spread.splits("tokens", "inputs")):
            amax = spread.max(kernel.amax(samples), "tokens", "inputs")
        if not is_own:
            return _Input(kernel.operand(samples, dtype, amax), amax)
        assert amax is not None
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            packed = list(map(self.round_input, as_bf16_values(samples), amax))
        each = (kernel.packed_operand(sample, dtype) for sample in packed)
        return _Input(Operand(*map(torch.cat, zip(*each, strict=True))), amax)

    @property
    def rounds_inputs(self) -> bool:
        return not self.weight_only

    def quantize_pair(self, x: Tensor, spread: Spread) -> Any:
        if self.has_own_inputs:
            return super().quantize_pair(x, spread)
        kernel, samples, amax = self._kernel_for(x), _samples(x), None
        fixed, half = self._fixed_amax(samples), len(samples) // 2
        if fixed is not None or spread.splits("tokens", "inputs"):
            amax = spread.max(kernel.amax(samples, paired=True), "tokens", "inputs")
            if fixed is not None:  # under that, a small difference's block scales would underflow
                amax = torch.cat([fixed[:half], amax[half:]])
        dtype = kernel.operand_dtype(compute_dtype(x))
        return _Input(kernel.operand(samples, dtype, amax, paired=True), amax, is_paired=True)

    def __call__(
        self,
        x: Tensor,
        quantized: _Input | None,
        weight: Tensor,
        bias: Tensor | None,
        spread: Spread,
    ) -> Tensor:
        kernel, dtype = self._kernel_for(x), compute_dtype(x)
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
            y = kernel.matmul(quantized.operand, operand, offset, dtype, quantized.is_paired)
            y = y[..., : len(weight)]
            if self.static is not None and self.static.observing and quantized.amax is not None:
                self.static.observe(quantized.amax)
        if not (self.dequantized_backward and torch.is_grad_enabled()):
            return straight_through(y, x, weight, bias)
        x_seen = None
        if quantized is not None:
            x_seen = dequantized(quantized.operand, x)
            x_seen = both_passes(x_seen) if quantized.is_paired else x_seen
        return straight_through(y, x, weight, bias, x_seen, dequantized(operand, weight))

    def run_group(self, x: Tensor, layers: Sequence[GemmLinear]) -> Sequence[Tensor] | None:
        kernel = self._kernel_for(x)
        if self.overridden or not (kernel.runs_groups and x.numel()) or len(layers) > MOST_LAYERS:
            return None
        kinds = [_kind_in_a_group(layer, x.shape[-1]) for layer in layers]
        if kinds[0] is None or any(kind != kinds[0] for kind in kinds):
            return None
        # Weights that share a global scale must all be here, for the kernel to find it.
        others: Any = [layer.gemm.fused_with for layer in layers]  # type: ignore[attr-defined]
        if (fused := any(map(len, others))) and not all(
            len(own) == len(layers) - 1 and all(any(a is b for b in layers) for a in own)
            for own in others
        ):
            return None
        weights = [layer.effective_weight() for layer in layers]
        biases = [layer.bias for layer in layers if layer.bias is not None]
        matrices = [weight.detach().contiguous() for weight in weights]
        offsets = [bias.detach() for bias in biases]
        y = kernel.group(
            _samples(x), matrices, offsets, compute_dtype(x), layers[0].pairs(x), fused
        )
        return straight_through_group(y, x, weights, biases)

    def pack(self, weight: Tensor) -> NVFP4Tensor:
        return self.pack_under(weight, None)

    def pack_under(self, weight: Tensor, amax: Tensor | None) -> NVFP4Tensor:
        """Pack a weight under the global scale of `amax` [1], or else of its own largest value."""
        if self.weight_scales is not None:
            return self.weight_scales.pack(weight)
        if "round_weight" not in self.overridden:
            return quantize_nvfp4(weight, amax)
        amax = reference_amax(weight.detach()[None]) if amax is None else amax
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            return self.round_weight(pad_to(as_bf16_values(weight), BLOCK), amax[0])

    def run_packed(self, x: Tensor, quantized: Any, weight: Any, bias: Tensor | None) -> Tensor:
        if self._has_own_product:
            return super().run_packed(x, quantized, weight, bias)
        kernel, dtype = self._kernel_for(x), compute_dtype(x)
        if quantized is None:
            return F.linear(x, weight.dequantize().to(dtype), bias)
        packed = kernel.packed_operand(weight, kernel.operand_dtype(dtype))
        y = kernel.matmul(quantized.operand, packed, bias, dtype, quantized.is_paired)
        return y[..., : len(weight.codes)].reshape(*x.shape[:-1], -1)

    def rounded_input(self, x: Tensor) -> Tensor:
        if self.weight_only:
            return x.float()
        if self._has_own_product or "round_input" in self.overridden:
            return super().rounded_input(x)
        kernel = kernel_for(x.device, "emulated")
        values, global_scale = kernel.operand(_samples(x), torch.float32)
        return values.mul_(global_scale.view(-1, 1, 1))[..., : x.shape[-1]]

    def rounded_weight(self, weight: Tensor) -> Tensor:
        if self._has_own_product:
            return super().rounded_weight(weight)
        kernel = kernel_for(weight.device, "emulated")
        operand = self._weight_operand(kernel, weight, torch.float32, Spread())
        return kernel.dequantize(operand)[0, :, : weight.shape[1]]

    def grid(self, weight: Tensor, amax: Tensor | None = None) -> Grid:
        return NVFP4Grid(weight.abs().max() if amax is None else amax)

    @property
    def _has_own_product(self) -> bool:
        return "__call__" in self.overridden or "quantize_input" in self.overridden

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
        # Scales that do not follow the maxima give no limit to compare with.
        no_limit = torch.tensor(torch.inf)
        if self.weight_scales is not None or "round_weight" in self.overridden:
            rounded = self.pack_under(matrix[0], found["weight"][1]).dequantize()
            roundings["weight"] = Rounding(some_rows(matrix), some_rows(rounded[None]), no_limit)
        if "input" in found and "round_input" in self.overridden:
            rows = as_bf16_values(some_rows(samples[0]))
            rounded = self.round_input(rows, found["input"][1][0]).dequantize()
            roundings["input"] = Rounding(rows, rounded, no_limit)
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
        if "round_weight" in self.overridden:
            return kernel.packed_operand(self.pack_under(matrix[0], amax), dtype)
        return kernel.weight_operand(matrix, dtype, amax)

    def _weight_amax(
        self, amax_of: Callable[[Tensor], Tensor], matrix: Tensor, spread: Spread
    ) -> Tensor:
        """Return the amax of the whole weight, and of those that it is fused with."""
        amax = amax_of(matrix)
        with torch.no_grad():
            for other in self.fused_with:
                weight = other.gemm.weight_to_round(values_of(other.effective_weight()))
                if not weight.is_meta:  # calibration borrows the Gemms of a model with no weights
                    amax = amax.maximum(amax_of(_samples(weight[None])))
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
    if has_own_scales or gemm.weight_only or gemm.dequantized_backward:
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


class _Storage(Storage):
    formats = ("nvfp4", "modelopt", "vllm-omni", "comfyui")
    has_global_scale = stands_alone = True

    def __init__(self, recipe: NVFP4QAT) -> None:
        super().__init__(NVFP4Tensor)
        self._recipe, self.has_unit_scale = recipe, recipe.activation_scale == "unit"

    def needs_input_scale(self, form: str, has_dynamic_scales: bool) -> bool:
        if form == "comfyui":
            return self._recipe.activation_scale != "dynamic" or not has_dynamic_scales
        return form == "nvfp4" or not self._recipe.weight_only

    def input_amax(self, measured: Tensor | None) -> Tensor:
        return torch.tensor(UNIT_AMAX) if measured is None else measured

    def caveat(self, form: str) -> str | None:
        if form != "nvfp4" or not self._recipe.weight_only:
            return None
        return (
            "this layout cannot say weight_only: on Blackwell, diffusers quantizes the inputs too"
        )

    def modelopt_settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": BLOCK}
        if self._recipe.weight_only:
            return {"quant_algo": "W4A16_NVFP4", "group_size": BLOCK}, {"weights": fp4}
        group = {"input_activations": fp4, "weights": fp4}
        return {"quant_algo": "NVFP4", "group_size": BLOCK}, group

    def comfyui_label(self, inputs: int) -> dict[str, Any]:
        dense_inputs = {"full_precision_matrix_mult": True} if self._recipe.weight_only else {}
        return {"format": "nvfp4"} | dense_inputs
