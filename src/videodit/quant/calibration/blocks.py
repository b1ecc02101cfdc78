"""Running a model one block at a time, without knowing how its forward pass joins the blocks.

To reach a block, the model's own forward pass runs with the blocks before it replaced by the last
one's stored output, and is cut short afterwards. A trial shows whether that gives the true
outputs. Where it does not, as across a skip connection, the earlier blocks really run.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

Run = Callable[[], Any]
"""One forward pass of the whole model, on inputs of its own."""


@dataclass(frozen=True)
class Block:
    name: str
    module: nn.Module
    layers: list[str]
    """The layers in it that are quantized, by their names in the model."""
    earlier: list[nn.Module]
    """The blocks of the same list that run before it."""


def output_sizes(model: nn.Module, run: Run) -> dict[str, int]:
    """Return the bytes that each module returns in a pass, in the order of their first calls."""
    sizes = {"": 0}

    def begin(name: str, *call: Any) -> None:
        sizes.setdefault(name, 0)

    def end(name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        sizes[name] = sum(x.nbytes for x in floats_in(output))

    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(begin, name)))
            stack.enter_context(module.register_forward_hook(partial(end, name)))
        run()
    return sizes


def find_blocks(model: nn.Module, layers: Collection[str], order: Sequence[str]) -> list[Block]:
    """Group layers by their blocks, in the `order` in which modules were first called.

    A block is an item of the outermost list of modules. Any other layers make up a last block,
    which is the model itself.
    """
    owners = {layer: _block_of(model, layer) for layer in layers}
    blocks = []
    for name in (name for name in order if name and name in owners.values()):
        parent = name.rpartition(".")[0]
        before = (n for n in order[: order.index(name)] if n and n.rpartition(".")[0] == parent)
        own = [layer for layer, owner in owners.items() if owner == name]
        earlier = list(map(model.get_submodule, before))
        blocks.append(Block(name, model.get_submodule(name), own, earlier))
    if rest := [layer for layer, owner in owners.items() if not owner or owner not in order]:
        blocks.append(Block("", model, rest, []))
    return blocks


def _block_of(model: nn.Module, layer: str) -> str:
    parts = layer.split(".")
    for depth in range(len(parts) - 1):
        holder = model.get_submodule(".".join(parts[:depth]))
        if isinstance(holder, nn.ModuleList | nn.Sequential) and len(holder) > 1:
            return ".".join(parts[: depth + 1])
    return ""


class BlockRunner:
    """Takes some passes through the blocks in turn, and keeps only the last block's outputs.

    Those wait in host memory. They are the dense model's, since a block is rounded afterwards.
    """

    def __init__(self, runs: Sequence[Run], blocks: Sequence[Block], device: torch.device) -> None:
        self._runs, self._device = runs, device
        self._outputs: list[Any] = [None] * len(runs)
        self._last: nn.Module | None = None
        self._skips = self._can_skip(blocks)

    def through(self, block: Block) -> None:
        """Run each pass as far as the end of `block`."""
        for number, run in enumerate(self._runs):
            known = self._outputs[number] if self._skips else None
            self._outputs[number] = self._advance(run, block, known)
        self._last = block.module

    def _advance(self, run: Run, block: Block, known: Any) -> Any:
        outputs = []

        def stop(module: nn.Module, arguments: Any, output: Any) -> None:
            outputs.append(tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), output))
            raise _Reached

        with ExitStack() as stack:
            if known is not None and self._last in block.earlier:
                stored = tree_map_only(Tensor, lambda t: t.to(self._device, copy=True), known)
                for module in block.earlier[: block.earlier.index(self._last) + 1]:
                    stack.enter_context(_returning(module, stored))
            stack.enter_context(block.module.register_forward_hook(stop))
            with suppress(_Reached):
                run()
        return outputs[0] if outputs else None

    def _can_skip(self, blocks: Sequence[Block]) -> bool:
        """Return whether the first pass has the same outputs when earlier blocks are skipped."""
        if not any(block.earlier for block in blocks):
            return False
        true: dict[nn.Module, float] = {}

        def note(module: nn.Module, arguments: Any, output: Any) -> None:
            true.setdefault(module, _fingerprint(output))

        with ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.module.register_forward_hook(note))
            self._runs[0]()
        output = None
        try:
            for block in (block for block in blocks if block.module in true):
                output, self._last = self._advance(self._runs[0], block, output), block.module
                if abs(_fingerprint(output) - true[block.module]) > 1e-5 * true[block.module]:
                    return False
        except (RuntimeError, TypeError, ValueError, IndexError):  # blocks of unlike shapes
            return False
        finally:
            self._last = None
        return True


class _Reached(Exception):
    """Cuts a forward pass short."""


@contextmanager
def _returning(module: nn.Module, output: Any) -> Iterator[None]:
    before = vars(module).get("forward")
    vars(module)["forward"] = lambda *arguments, **options: output
    try:
        yield
    finally:
        del vars(module)["forward"]
        if before is not None:
            vars(module)["forward"] = before


def floats_in(output: Any) -> list[Tensor]:
    """Return the floating-point tensors in a tensor, tuple, dict or model output."""
    return [x for x in tree_leaves(output) if isinstance(x, Tensor) and x.is_floating_point()]


def _fingerprint(output: Any) -> float:
    """Return a sum that a change of any value would show in. Masks' huge values are left out."""
    return sum(
        float(x.float().clamp(-1e4, 1e4).sin().double().square().sum()) for x in floats_in(output)
    )
