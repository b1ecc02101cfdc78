"""`videodit.quant.calibrate`: calibration of any `nn.Module`, in place."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from videodit.core.console import warn
from videodit.core.errors import UserError
from videodit.quant.calibration.blocks import floats_in
from videodit.quant.calibration.effort import EFFORTS, Effort
from videodit.quant.calibration.finished import FinishedParts
from videodit.quant.calibration.stages import FEWEST_ROWS, Calibration, too_few_rows
from videodit.quant.calibration.tuning import Example, RoundedLinear, mean_error
from videodit.quant.fp8 import FP8
from videodit.quant.int8_qat import Int8QAT
from videodit.quant.linear import run_layer_by_layer, swap_linear
from videodit.quant.nvfp4 import NVFP4Tensor
from videodit.quant.nvfp4_qat import NVFP4QAT, NVFP4Gemm
from videodit.quant.prepared import Prepared
from videodit.quant.recipe import choose_linears
from videodit.quant.weight_scales import WeightScales

_RECIPES = {"nvfp4": NVFP4QAT(), "fp8": FP8(), "int8": Int8QAT()}


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    include: str | None = None,
    to: str = "nvfp4",
    *,
    effort: str | Effort = "thorough",
    rank: int = 0,
) -> Prepared:
    """Quantize `model`'s linear layers in place, choosing their codes to suit `batches`.

    A batch is a tensor, a tuple of arguments or a dict of them. `include` is a regular expression,
    searched for in each layer's name; without it every `nn.Linear` is taken. `to` is `nvfp4`,
    `fp8` or the rotated `int8`, and `effort` is `quick`, `standard` or `thorough`. The last eighth
    of the batches is held out, to judge each step by. If plain rounding does better on those, the
    layers are only rounded, with a warning.

    With a `rank`, each layer gets a low-rank branch on its unrounded input, as the parameters
    `LAYER.branch.down` and `.up`. To load those, first call `prepare(model, rank=rank)`.

    The layers' weights become their rounded values, and the biases, norms and tables of their
    blocks change to match. The result's `state_dict()` has the chosen NVFP4 scales: keep it with
    the model's, since rounding those weights anew would lose what calibration won.
    """
    if to not in _RECIPES:
        raise UserError(f"calibrate cannot round to {to!r}: use {' or '.join(_RECIPES)}")
    if isinstance(effort, str) and effort not in EFFORTS:
        raise UserError(f"there is no effort {effort!r}: use {' or '.join(EFFORTS)}")
    if rank < 0:
        raise UserError(f"rank={rank} is negative: use 0 for no branch")
    if isinstance(batches, Tensor | Mapping):
        raise UserError("calibrate takes a list of batches: split yours into several")
    layers: dict[str, Any] = choose_linears(model, include or "", None)
    gemms = {name: _RECIPES[to].gemm() for name in layers}
    for gemm in gemms.values():
        gemm.storage = _RECIPES[to].storage
    device = next(iter(layers.values())).weight.device

    if any(parameter.is_inference() for parameter in model.parameters()):
        raise UserError("a model made under torch.inference_mode cannot be changed: use no_grad")
    run_layer_by_layer(model)

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        _in_fp32(model, layers) as weights,
    ):
        examples = _examples(model, batches, layers, device)
        held = max(1, len(examples) // 8) if len(examples) > 1 else 0
        if not held:
            warn("with one batch nothing is left to check a tuning on, so there is none: split it")
        fit, held_out = examples[: len(examples) - held], examples[len(examples) - held :]
        chosen = EFFORTS[effort] if isinstance(effort, str) else effort
        restore = _remember(model, layers)
        try:
            for name, layer in layers.items():
                swap_linear(layer, gemms[name])
            rounding_error = mean_error(held_out or fit)
            restore()
            work = (chosen, device, FinishedParts())
            found = Calibration(model, gemms, fit, held_out, *work, rank=rank).run()
            if not (helps := mean_error(held_out or fit) <= rounding_error):
                warn("calibration did worse than plain rounding, so the layers are only rounded")
                restore()
        except BaseException:
            restore()
            raise
        for name, layer in layers.items():
            packed, gemm = found.weights[name], gemms[name]
            RoundedLinear.give_back(layer, nn.Linear, weights[name])
            swap_linear(layer, gemm)
            if rank:
                layer.branch = found.branches[name]
                layer.branch.up.mul_(
                    helps
                )  # plain rounding has none, and must load in the same way
            if not helps:
                continue
            weights[name].data = packed.dequantize()[:, : layer.in_features].to(device).contiguous()
            if isinstance(packed, NVFP4Tensor) and isinstance(gemm, NVFP4Gemm):
                gemm.weight_scales = WeightScales.of(packed)
    for layer in layers.values() if rank else ():
        layer.branch.to(layer.weight.dtype).requires_grad_(layer.weight.requires_grad)
    return Prepared(gemms, damped=layers if to == "nvfp4" else {})


def _examples(
    model: nn.Module, batches: Iterable[Any], layers: Mapping[str, nn.Module], device: torch.device
) -> list[Example]:
    """Run the dense model on each batch, and refuse data that could not calibrate every layer."""
    rows, varied, examples = Counter[nn.Module](), set(), []
    first_rows: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, arguments: Any) -> None:
        x = arguments[0].reshape(-1, arguments[0].shape[-1])
        rows[layer] += len(x)
        if len(x) and (x != first_rows.setdefault(layer, x[:1].clone())).any():
            varied.add(layer)

    with ExitStack() as stack:
        for layer in layers.values():
            stack.enter_context(layer.register_forward_pre_hook(note))
        for number, batch in enumerate(batches):
            run = partial(_call, model, _own_copy(batch), device)
            if not (target := [output.cpu() for output in floats_in(run())]):
                raise UserError("the model returns no floating-point tensor to compare with")
            if not all(output.isfinite().all() for output in target):
                raise UserError(f"the model's output on batch {number} is not finite: check it")
            examples.append(Example(run, target))
    if not examples:
        raise UserError("there is nothing to calibrate on: give at least one batch")
    for name, layer in layers.items():
        if rows[layer] < FEWEST_ROWS:
            raise UserError(too_few_rows(name, rows[layer]))
    if not varied:
        raise UserError("all rows of the batches are the same: calibrate on real, varied inputs")
    return examples


def _own_copy(batch: Any) -> tuple[Any, dict[str, Any]]:
    """Return a batch as arguments and keywords, in fp32, and free of any inference mode."""
    if isinstance(batch, Mapping):
        call = (), dict(batch)
    else:
        call = (tuple(batch) if isinstance(batch, tuple | list) else (batch,)), {}

    def copy(x: Tensor) -> Tensor:
        return x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True)

    return tree_map_only(Tensor, copy, call)


def _call(model: nn.Module, call: tuple[Any, dict[str, Any]], device: torch.device) -> Any:
    arguments, options = tree_map_only(Tensor, lambda x: x.to(device, copy=True), call)
    return model(*arguments, **options)


def _remember(model: nn.Module, layers: Mapping[str, Any]) -> Callable[[], None]:
    """Keep a copy of the parameters on the host, and return a function that puts all back."""
    copies = {parameter: parameter.to("cpu", copy=True) for parameter in model.parameters()}
    before = [(layer, type(layer), layer.weight) for layer in layers.values()]

    def restore() -> None:
        for layer, kind, weight in before:
            RoundedLinear.give_back(layer, kind, weight)
        for parameter, values in copies.items():
            parameter.copy_(values)
            parameter.grad = None

    return restore


@contextmanager
def _in_fp32(model: nn.Module, layers: Mapping[str, Any]) -> Iterator[dict[str, nn.Parameter]]:
    """Hold the model in fp32, frozen and in eval mode, and yield the layers' weights.

    A weight that is tied to another module's gets a copy of its own.
    """
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    for layer in layers.values():
        if uses[layer.weight] > 1:
            layer.weight = nn.Parameter(layer.weight.clone(), layer.weight.requires_grad)
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    before = [(tensor, tensor.dtype, tensor.requires_grad) for tensor in tensors]
    modes = {module: module.training for module in model.modules()}
    for tensor in tensors:
        tensor.requires_grad_(False).data = tensor.data.float()
    model.eval()
    try:
        yield {name: layer.weight for name, layer in layers.items()}
    finally:
        for tensor, dtype, requires_grad in before:
            tensor.data = tensor.data.to(dtype)
            tensor.requires_grad_(requires_grad)
        for module, training in modes.items():
            module.training = training
