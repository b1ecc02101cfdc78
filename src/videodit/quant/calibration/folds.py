"""Exact rewrites of a block that make its layers' inputs easier to round.

A constant mean can come out of an input, each of its channels can be scaled, or the channels can be
reordered, wherever some parameter before it can do that and the layers after it can undo it. Which
parameters can is found by trial, so this knows no architecture: one is changed at random, and it
counts only if, once the layers have been changed to match, the block's output stays the same on
every one of its probes.

One input proves little. If its text rows are all alike, say, every head attends alike, and moving
values from one head to another changes nothing. So the probes are real calls of every shape that
was seen, and random ones made from those.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from videodit.core.seeding import generator
from videodit.quant.calibration.blocks import floats_in
from videodit.quant.linear import Gemm
from videodit.quant.low_rank import is_branch

Probe = Callable[[], list[Tensor]]
"""Runs a block in fp32 on inputs of its own, and returns its outputs."""


@dataclass(frozen=True)
class _Call:
    block: nn.Module
    structure: TreeSpec
    leaves: list[Any]
    """The flattened arguments. Tensors wait on the host."""
    devices: list[torch.device | None]

    def __call__(self) -> list[Tensor]:
        leaves = [
            x.to(device, torch.float32 if x.is_floating_point() else x.dtype, copy=True)
            if device
            else x
            for x, device in zip(self.leaves, self.devices, strict=True)
        ]
        arguments, options = tree_unflatten(leaves, self.structure)
        outputs = floats_in(self.block(*arguments, **options))
        return [y.float().masked_fill(y.abs() > 1e30, 0) for y in outputs]  # a mask may be infinite


class Probes:
    """Collects a block's probes while `passes` forward passes run, with `note` as its pre-hook."""

    def __init__(self, passes: int) -> None:
        self._wanted, self._seen = {0, passes // 2, passes - 1}, 0
        self._real: list[_Call] = []
        self._by_form: dict[Any, _Call] = {}

    def note(self, block: nn.Module, arguments: Any, options: Any) -> None:
        leaves, structure = tree_flatten((arguments, options))
        form = (str(structure), *map(_form_of, leaves))
        if self._seen in self._wanted or form not in self._by_form:
            copies = [x.to("cpu", copy=True) if isinstance(x, Tensor) else x for x in leaves]
            devices = [x.device if isinstance(x, Tensor) else None for x in leaves]
            self._real.append(call := _Call(block, structure, copies, devices))
            self._by_form.setdefault(form, call)
        self._seen += 1

    def made(self) -> list[Probe]:
        """Return the probes, with the random ones first."""
        return [*map(_randomised, self._by_form.values()), *self._real]


def _form_of(leaf: Any) -> Any:
    """Return what may decide which way an argument takes: a flag, or roughly a tensor's shape."""
    if isinstance(leaf, Tensor):
        return tuple(size.bit_length() for size in leaf.shape)
    return leaf if isinstance(leaf, bool) else type(leaf)


def _randomised(call: _Call) -> _Call:
    """Replace each tensor in turn by a random one, wherever the block accepts that."""
    source = generator("probes")
    for place, leaf in enumerate(call.leaves):
        for other in _random_like(leaf, source) if isinstance(leaf, Tensor) else ():
            tried = replace(call, leaves=[*call.leaves[:place], other, *call.leaves[place + 1 :]])
            try:
                is_accepted = not any(y.isnan().any() for y in tried())
            except Exception:  # a model may refuse an input in any way
                continue
            if is_accepted:
                call = tried
                break
    return call


def _random_like(x: Tensor, source: torch.Generator) -> Iterator[Tensor]:
    """Yield the random tensors to try in the place of `x`. There are none for indices."""
    if x.is_floating_point():
        # A sequence of one token is as telling as one of equal tokens, so it is lengthened.
        grown = [
            3 if size == 1 and 0 < axis < x.ndim - 1 else size for axis, size in enumerate(x.shape)
        ]
        for shape in dict.fromkeys([tuple(grown), tuple(x.shape)]):
            noise = torch.randn(shape, generator=source)
            yield noise if (x < 0).any() else noise.abs()
    elif not x.is_complex() and (x.dtype == torch.bool or (x.any() and x.equal(x.bool().to(x)))):
        yield torch.randint(2, x.shape, generator=source).to(x)  # a mask


_MOST_TABLE_ROWS = 16
_COMPARED_ROWS, _JUDGED_ROWS = 32, 512
_FP32_NOISE = 1e-4
"""The most that an exact rewrite may move an output by, as a share of its size."""
_WEIGHT_ERROR_LEFT = 0.4
"""About how much of the weights' squared error remains after rounding with feedback."""


@dataclass(frozen=True)
class Fold:
    """One exact rewrite. Names are those inside the block."""

    kind: Literal["mean", "scale", "order"]
    source: str
    """The parameter that shifts the input, or the module whose outputs are scaled or reordered."""
    row: int
    """The row of that parameter, if it is a table."""
    layers: tuple[str, ...] = ()
    """The linears that take the input."""

    def transform(self, x: Tensor, amount: Tensor) -> Tensor:
        """Return an input [..., K] as it is after the fold."""
        if self.kind == "mean":
            return x - amount
        return x / amount if self.kind == "scale" else x[..., amount]

    def matched(self, weight: Tensor, amount: Tensor) -> Tensor:
        """Return the weight [N, K] that undoes it."""
        if self.kind == "mean":
            return weight
        return weight * amount if self.kind == "scale" else weight[:, amount]

    def apply(self, block: Any, amount: Tensor) -> None:
        for parameter in self._sources(block):
            along = parameter.movedim(0, -1)
            along.copy_(self.transform(along, amount))
        for layer in map(block.get_submodule, self.layers):
            if self.kind == "mean":
                layer.bias += layer.weight @ amount
            else:
                layer.weight.copy_(self.matched(layer.weight, amount))

    def _sources(self, block: Any) -> list[Tensor]:
        """Return the tensors that make the input, each with its channels along the first axis."""
        if self.kind == "mean":
            parameter = block.get_parameter(self.source)
            return [parameter.view(-1, parameter.shape[-1])[self.row]]
        return list(block.get_submodule(self.source).parameters(recurse=False))


def find_folds(
    block: nn.Module, probes: Sequence[Probe], free: Mapping[str, nn.Parameter], layers: set[str]
) -> list[Fold]:
    """Return the block's exact folds that change only `free` parameters and the `layers`."""
    call, is_unchanged = probes[0], watch_outputs(probes)
    inputs, output = _observe(block, call)
    generator, folds = torch.Generator().manual_seed(0), list[Fold]()
    for fold in _candidates(block, free, layers):
        width = len(fold._sources(block)[0])
        if not any(inputs[name].shape[-1] == width for name in layers & inputs.keys()):
            continue
        amount = _random_amount(fold, width, generator).to(output.device)
        with _undone(block, fold):
            fold.apply(block, amount)
            changed, unmatched = _observe(block, call)
        takers = tuple(
            name
            for name, x in inputs.items()
            if x.shape[-1] == width and _is_moved_to(x, fold.transform(x, amount), changed[name])
        )
        if not takers or not layers.issuperset(takers):
            continue
        if fold.kind == "mean" and any(block.get_submodule(name).bias is None for name in takers):
            continue
        if any((fold.kind, takers) == (other.kind, other.layers) for other in folds):
            continue
        fold = Fold(fold.kind, fold.source, fold.row, takers)
        with _undone(block, fold):
            fold.apply(block, amount)
            if _is_moved_to(unmatched, output, _observe(block, call)[1]) and is_unchanged():
                folds.append(fold)
    return folds


def watch_outputs(probes: Sequence[Probe]) -> Callable[[], bool]:
    """Return a function that says whether every probe still has the outputs that it has now."""
    before = [[y.cpu() for y in probe()] for probe in probes]
    return lambda: all(
        (y.cpu() - then).norm() <= _FP32_NOISE * then.norm()
        for probe, outputs in zip(probes, before, strict=True)
        for y, then in zip(probe(), outputs, strict=True)
    )


def apply_folds(
    block: Any, folds: list[Fold], rows: dict[str, Tensor], gemms: Mapping[str, Gemm]
) -> list[tuple[Fold, Tensor]]:
    """Apply each fold that lowers the error, update `rows`, and list those with their amounts."""
    applied = []
    for fold in folds:
        x, gemm = rows[fold.layers[0]], gemms[fold.layers[0]]
        weight = torch.cat([block.get_submodule(name).weight for name in fold.layers])
        amount = _best_amount(fold, x, weight)
        some = x[:: max(1, len(x) // _JUDGED_ROWS)].to(weight)
        after = _error(gemm, fold.transform(some, amount), fold.matched(weight, amount))
        if after < _error(gemm, some, weight):
            fold.apply(block, amount)
            rows |= dict.fromkeys(fold.layers, fold.transform(x, amount.to(x.device)))
            applied.append((fold, amount))
    return applied


def folded_channels(applied: Sequence[tuple[Fold, Tensor]]) -> dict[str, Tensor]:
    """Return what these folds did to each layer, by which a LoRA can be moved into its channels.

    A layer now takes `((x - input_mean) / input_scale)[..., input_order]`, and up to a constant
    a layer or a norm gives `(y / output_scale)[..., output_order]`. Each is named
    `MODULE.NAME`, and is left out if it changes nothing. Folds are applied in that order of kinds.
    """
    found: dict[str, Tensor] = {}
    for fold, amount in applied:
        sides = [f"{layer}.input" for layer in fold.layers]
        sides += [f"{fold.source}.output"] if fold.kind != "mean" else []
        for key in (f"{side}_{fold.kind}" for side in sides):
            if (earlier := found.get(key)) is None:
                found[key] = amount.to("cpu", copy=True)
            elif fold.kind == "order":
                found[key] = earlier[amount.cpu()]
            else:
                found[key] = (torch.add if fold.kind == "mean" else torch.mul)(
                    earlier, amount.cpu()
                )
    return found


def _candidates(block: Any, free: Mapping[str, nn.Parameter], layers: set[str]) -> Iterator[Fold]:
    """Yield the folds to try, without their layers, in the order in which they are applied."""
    for name, parameter in free.items():
        if not name.endswith("weight"):
            for row in range(parameter.numel() // parameter.shape[-1]):
                yield Fold("mean", name, row)
    for name, module in block.named_modules():
        own = [f"{name}.{leaf}" for leaf, _ in module.named_parameters(recurse=False)]
        is_norm = f"{name}.weight" in own and all(n in free and free[n].ndim == 1 for n in own)
        if is_norm or name in layers:
            yield Fold("scale", name, 0)
    for name in sorted(layers):
        yield Fold("order", name, 0)


def _random_amount(fold: Fold, width: int, generator: torch.Generator) -> Tensor:
    if fold.kind == "order":
        return torch.randperm(width, generator=generator)
    noise = torch.randn(width, generator=generator)
    return noise if fold.kind == "mean" else noise.tanh().exp()


def _best_amount(fold: Fold, x: Tensor, weight: Tensor) -> Tensor:
    """Return the mean, the scales or the order to fold.

    A block of 16 channels adds an error in proportion to its inputs' energy times its weights'. So
    scaling should make each channel's two equal, and ordering should group channels of like ratio.
    """
    if fold.kind == "mean":
        return x.mean(dim=0).to(weight.device)
    sizes = (t.norm(dim=0).to(weight.device) for t in (x, weight))
    inputs, weights = (size.clamp(min=0.01 * float(size.median()) or 1e-12) for size in sizes)
    ratio = inputs / weights
    return (ratio / ratio.median()).sqrt() if fold.kind == "scale" else ratio.argsort(stable=True)


def _error(gemm: Gemm, x: Tensor, weight: Tensor) -> float:
    """Estimate the squared error that rounding will leave in the output."""
    from_input = (gemm.rounded_input(x[None])[0] - x) @ weight.T
    from_weight = x @ (gemm.rounded_weight(weight) - weight).T
    return float(from_input.square().sum() + _WEIGHT_ERROR_LEFT * from_weight.square().sum())


def _observe(block: nn.Module, call: Probe) -> tuple[dict[str, Tensor], Tensor]:
    """Run the block, and return some rows of each linear's input, and all of its output."""
    inputs: dict[str, Tensor] = {}
    names = {layer: name for name, layer in block.named_modules() if isinstance(layer, nn.Linear)}

    def note(layer: Any, arguments: Any) -> None:
        x = arguments[0].reshape(-1, arguments[0].shape[-1])
        inputs.setdefault(names[layer], x[:: max(1, len(x) // _COMPARED_ROWS)].clone())

    with ExitStack() as stack:
        for layer in names:
            stack.enter_context(layer.register_forward_pre_hook(note))
        return inputs, torch.cat([y.flatten() for y in call()])


def _is_moved_to(start: Tensor, goal: Tensor, found: Tensor) -> bool:
    """Return whether `found` is at `goal`, compared with how far `start` is from it."""
    if found.shape != goal.shape or start.shape != goal.shape:
        return False
    return bool((found - goal).norm() < 1e-3 * (start - goal).norm())


@contextmanager
def _undone(block: Any, fold: Fold) -> Iterator[None]:
    tensors = fold._sources(block)
    tensors += [p for name in fold.layers for p in block.get_submodule(name).parameters()]
    before = [tensor.clone() for tensor in tensors]
    try:
        yield
    finally:
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)


def small_parameters(block: nn.Module, layers: set[str]) -> dict[str, nn.Parameter]:
    """Return the norms, tables and biases of a block, without those of linears that stay dense."""
    found = {}
    for name, parameter in block.named_parameters():
        owner = name.rpartition(".")[0]
        if isinstance(block.get_submodule(owner), nn.Linear):
            is_small = owner in layers and name.endswith("bias")
        else:
            is_table = parameter.ndim > 1 and not name.endswith("weight")
            is_small = parameter.ndim == 1 or (
                is_table and parameter.numel() <= _MOST_TABLE_ROWS * parameter.shape[-1]
            )
        if is_small and not is_branch(name):
            found[name] = parameter
    return found
