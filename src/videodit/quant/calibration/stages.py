"""A calibration from start to end: fold and round each block in turn, then tune the whole model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from videodit.core.console import counted, warn, with_progress
from videodit.core.errors import UserError
from videodit.core.seeding import generator
from videodit.quant.calibration.blocks import Block, BlockRunner, find_blocks, output_sizes
from videodit.quant.calibration.branch import choose_branch
from videodit.quant.calibration.effort import Effort
from videodit.quant.calibration.finished import FinishedParts
from videodit.quant.calibration.folds import (
    Fold,
    Probe,
    Probes,
    apply_folds,
    find_folds,
    folded_channels,
    small_parameters,
    watch_outputs,
)
from videodit.quant.calibration.rounding import round_layers
from videodit.quant.calibration.sensitivity import sketches
from videodit.quant.calibration.tuning import Example, RoundedLinear, mean_error, tune
from videodit.quant.linear import Gemm
from videodit.quant.low_rank import Factors
from videodit.quant.nvfp4_qat import NVFP4Gemm
from videodit.quant.pairing import paired, rounds_activations
from videodit.quant.storage import PackedWeight

FEWEST_ROWS = 32
"""A layer that sees fewer input rows than this in all cannot be calibrated."""
_BRANCH_PROBES = 8


@dataclass(frozen=True)
class Outcome:
    """What a calibration has made."""

    weights: dict[str, PackedWeight]
    """Each layer's rounded weight, on the host."""
    small: dict[str, nn.Parameter]
    """The biases, norms and tables that it may have changed, in place."""
    branches: dict[str, Factors]
    """Each layer's low-rank branch, if a rank was asked for. Its weight is wrong without it."""
    folds: dict[str, Tensor]
    """How the folds changed each layer's channels, as `folded_channels` names that."""
    summary: dict[str, Any]
    """The folds and refits that were kept, and the held-out error before and after tuning."""


@dataclass
class Calibration:
    """One model's calibration. The model is in fp32, frozen and in eval mode."""

    model: nn.Module
    gemms: Mapping[str, Gemm]
    """The format of each layer to round, by its name. The layers are still plain linears."""
    examples: Sequence[Example]
    held_out: Sequence[Example]
    effort: Effort
    device: torch.device
    finished: FinishedParts
    load: Callable[[nn.Linear], None] | None = None
    """Gives a layer its dense weight, if the model is too large to hold all of them."""
    fused: Sequence[Sequence[str]] = ()
    """The groups of NVFP4 layers whose weights are to share a global scale."""
    rank: int = 0
    """The rank of each layer's branch. With 0 there is none."""
    guidance: float | None = None
    """Guidance's scale, if the two halves of each example's batch are its two passes."""

    @torch.no_grad()
    def run(self) -> Outcome:
        sizes = output_sizes(self.model, self.examples[0].run)
        blocks = find_blocks(self.model, self.gemms, list(sizes))
        passes = self.effort.passes_of(max(sizes[block.name] for block in blocks))
        held = self.held_out[: passes // 8]
        runs = [e.run for e in (*self.examples[: passes - len(held)], *held)]
        self._folds: dict[tuple[Any, ...], list[Fold]] = {}
        self._channels: dict[str, Tensor] = {}
        plain = {name: self.model.get_submodule(name) for name in self.gemms}
        in_fp4 = {n: layer for n, layer in plain.items() if isinstance(self.gemms[n], NVFP4Gemm)}
        probes = self.examples[: self.effort.probes or _BRANCH_PROBES * bool(self.rank)]
        self._sketches = sketches(in_fp4, probes) if in_fp4 and probes else {}
        runner, counts = BlockRunner(runs, blocks, self.device), Counter[str]()
        for block in with_progress(blocks, len(blocks), "Rounding blocks"):
            counts.update(self._round_block(block, runner, len(runs), alone=len(blocks) == 1))
        del runner
        if short := counts.pop("short of rows", 0):
            warn(
                f"{counted(short, 'layer')} saw fewer rows than they have inputs, which limits "
                "what calibration wins there: give it more data"
            )

        layers = {name: cast(RoundedLinear, self.model.get_submodule(name)) for name in self.gemms}
        small = {
            f"{block.name}.{name}".lstrip("."): parameter
            for block in blocks
            for name, parameter in self._small(block, len(blocks) == 1).items()
        }
        branches = {name: layer.branch for name, layer in layers.items()} if self.rank else {}
        facts: dict[str, Any] = {"layers": len(layers), "kept": dict(sorted(counts.items()))}
        tensors = {name: p for p, name in {p: n for n, p in small.items()}.items()}  # once each
        for name, branch in branches.items():
            tensors |= dict(branch.named_parameters(f"{name}.branch"))
        pairs = self.guidance is not None and rounds_activations(self.model)
        with paired(self.model) if pairs else nullcontext():
            if self.held_out and self.effort.steps and tensors:
                errors = tune(tensors, self.examples, self.held_out, self.effort, self.finished)
                facts |= dict(zip(("error_before_tuning", "error"), errors, strict=True))
            elif self.held_out:
                facts["error"] = mean_error(self.held_out)
        for factor in (factor for branch in branches.values() for factor in branch.parameters()):
            factor.copy_(factor.bfloat16())  # as it is stored
        weights = {name: layer.packed for name, layer in layers.items()}
        return Outcome(weights, small, branches, self._channels, facts)

    def _round_block(
        self, block: Block, runner: BlockRunner, passes: int, alone: bool
    ) -> Counter[str]:
        """Round a block's layers, or take them from an earlier try, and count what was kept."""
        prefix = f"{block.name}." if block.name else ""
        layers: dict[str, Any] = {
            name.removeprefix(prefix): self.model.get_submodule(name) for name in block.layers
        }
        gemms = {name: self.gemms[prefix + name] for name in layers}
        small = self._small(block, alone)
        costs = {n: self._sketches.pop(prefix + n) for n in layers if prefix + n in self._sketches}
        if self.load:
            for layer in layers.values():
                self.load(layer)

        key = f"block-{block.name or 'rest'}"
        if (saved := self.finished.load(key)) is not None:
            runner.through(block)
        else:
            probes = Probes(passes)
            with block.module.register_forward_pre_hook(probes.note, with_kwargs=True):
                rows = _collect(block, layers, runner, self.effort.rows // passes, self.guidance)
            counts = Counter({"short of rows": sum(len(x) < x.shape[1] for x in rows.values())})
            applied = []
            if block.name or alone:
                applied = self._fold(block, probes.made(), rows, gemms, small, costs)
            counts.update(f"{fold.kind} folds" for fold, _ in applied)
            saved = {f"fold/{key}": t for key, t in folded_channels(applied).items()}
            for name, layer in layers.items() if self.rank else ():
                down, up = choose_branch(rows[name], layer.weight, costs.get(name), self.rank)
                layer.weight.addmm_(up, down, alpha=-1)
                saved |= {f"branch/{name}/down": down, f"branch/{name}/up": up}
            maxima: dict[str, Tensor] = {}
            for group in (group for group in self.fused if group[0] in block.layers):
                own = [name.removeprefix(prefix) for name in group]
                amax = torch.stack([layers[name].weight.abs().max() for name in own]).max()
                maxima |= dict.fromkeys(own, amax)
            in_pairs = self.guidance is not None
            saved |= _round_all(layers, rows, gemms, costs, maxima, counts, in_pairs)
            saved |= {f"small/{name}": parameter for name, parameter in small.items()}
            saved |= {f"count/{kind}": torch.tensor(n) for kind, n in counts.items()}
            self.finished.save(key, saved)

        for name, parameter in small.items():
            parameter.copy_(saved[f"small/{name}"])
        for name, layer in layers.items():
            storage = gemms[name].storage
            assert storage is not None
            weight = storage.packed_type(**_under(f"weight/{name}/", saved))
            RoundedLinear.take_over(layer, gemms[name], weight, keeps=self.load is None)
            if self.rank:
                down, up = (saved[f"branch/{name}/{key}"] for key in ("down", "up"))
                layer.branch = Factors(nn.Parameter(down.clone()), nn.Parameter(up.clone()))
                layer.branch.to(self.device).requires_grad_(False)
        self._channels |= {prefix + key: t for key, t in _under("fold/", saved).items()}
        return Counter({kind: int(n) for kind, n in _under("count/", saved).items()})

    def _small(self, block: Block, alone: bool) -> dict[str, nn.Parameter]:
        """Return the parameters of a block that folds and tuning may change."""
        own = {name.removeprefix(f"{block.name}.") for name in block.layers}
        small = small_parameters(block.module, own)
        if block.name or alone:
            return small
        return {name: p for name, p in small.items() if name.removesuffix(".bias") in own}

    def _fold(
        self,
        block: Block,
        probes: Sequence[Probe],
        rows: dict[str, Tensor],
        gemms: Mapping[str, Gemm],
        small: Mapping[str, nn.Parameter],
        costs: dict[str, Tensor],
    ) -> list[tuple[Fold, Tensor]]:
        """Apply the folds that help. Blocks of a kind share one search, but each is checked."""
        module, is_unchanged = block.module, watch_outputs(probes)
        # Another user of a tied parameter would not be changed to match.
        uses = Counter(p for _, p in self.model.named_parameters(remove_duplicate=False))
        free = {name: p for name, p in small.items() if uses[p] == 1}
        own = [n for n in gemms if all(uses[p] == 1 for p in module.get_submodule(n).parameters())]
        kind = (type(module), *own, *((name, p.shape) for name, p in free.items()))
        if kind not in self._folds:
            self._folds[kind] = find_folds(module, probes, free, set(own))
        changed = [*small.values(), *(module.get_parameter(f"{name}.weight") for name in gemms)]
        originals, folded = [tensor.to("cpu", copy=True) for tensor in changed], dict(rows)
        applied = apply_folds(module, self._folds[kind], folded, gemms)
        if not is_unchanged():
            warn(f"folds would change what {block.name or 'the model'} computes, and are left out")
            for tensor, original in zip(changed, originals, strict=True):
                tensor.copy_(original)
            return []
        rows |= folded
        for fold, amount in applied:  # a gradient changes as the weight that takes the output does
            if fold.source in costs:
                costs[fold.source] = fold.matched(costs[fold.source], amount.cpu())
        return applied


def _collect(
    block: Block,
    layers: Mapping[str, nn.Module],
    runner: BlockRunner,
    rows_a_pass: int,
    guidance: float | None,
) -> dict[str, Tensor]:
    """Return rows of each layer's input. Layers that are given one tensor share one object.

    Under `guidance`, each token's two passes are neighbouring rows, with their difference enlarged.
    Guidance multiplies an error in that by 2g - 1, and a single pass by 1. The geometric mean of
    the two did better than either.
    """
    kept: dict[str, list[Tensor]] = defaultdict(list)
    latest: list[tuple[Tensor, Tensor]] = []

    def note(name: str, x: Tensor) -> None:
        if not (latest and latest[0][0] is x):
            passes = 1 if guidance is None else 2
            is_split = x.ndim > 1 and len(x) % passes == 0  # or else the passes share it
            flat = x.reshape(passes if is_split else 1, -1, x.shape[-1]).expand(passes, -1, -1)
            chosen = torch.randperm(flat.shape[1], generator=generator("rows", len(kept[name])))
            some = flat[:, chosen[: rows_a_pass // passes].sort().values.to(x.device)].cpu()
            if guidance is not None:
                mean = some.float().mean(dim=0)
                some = mean + max(1, 2 * guidance - 1) ** 0.5 * (some - mean)
            latest[:] = [(x, some.transpose(0, 1).flatten(0, 1))]
        kept[name].append(latest[0][1])

    with ExitStack() as stack:
        stack.enter_context(block.module.register_forward_pre_hook(lambda *_: latest.clear()))
        for name, layer in layers.items():
            hook = lambda _, arguments, name=name: note(name, arguments[0])  # noqa: E731
            stack.enter_context(layer.register_forward_pre_hook(hook))
        runner.through(block)

    joined: dict[tuple[int, ...], Tensor] = {}
    rows = {}
    for name in layers:
        full = f"{block.name}.{name}".lstrip(".")
        if (count := sum(map(len, kept[name]))) < FEWEST_ROWS:
            raise UserError(too_few_rows(full, count))
        if (key := tuple(map(id, kept[name]))) not in joined:
            joined[key] = torch.cat(kept[name]).float()
        rows[name] = joined[key]
        if not rows[name].isfinite().all():
            raise UserError(f"the input of {full} is not finite: check the weights and the data")
    return rows


def too_few_rows(layer: str, count: int) -> str:
    if not count:
        return f"{layer} never ran on the calibration data: leave it out, or add data that uses it"
    return (
        f"{layer} saw {counted(count, 'row')} of input, too few to calibrate it: give it at least "
        f"{FEWEST_ROWS}, and better several times as many as it has inputs"
    )


def _round_all(
    layers: Mapping[str, Any],
    rows: Mapping[str, Tensor],
    gemms: Mapping[str, Gemm],
    costs: Mapping[str, Tensor],
    maxima: Mapping[str, Tensor],
    counts: Counter[str],
    in_pairs: bool,
) -> dict[str, Tensor]:
    """Round each group of layers that share an input and a format, and correct their biases."""
    groups = defaultdict(list)
    for name in layers:
        groups[id(rows[name]), type(gemms[name])].append(name)
    tensors: dict[str, Tensor] = {}
    for names in groups.values():
        weights, biases = zip(*((layers[n].weight, layers[n].bias) for n in names), strict=True)
        own = ([table.get(name) for name in names] for table in (costs, maxima))
        found = round_layers(
            rows[names[0]], weights, biases, gemms[names[0]], *own, in_pairs=in_pairs
        )
        for name, rounded in zip(names, found, strict=True):
            tensors |= {f"weight/{name}/{k}": t.cpu() for k, t in vars(rounded.weight).items()}
            counts["refits"] += rounded.refit > 0
            if rounded.bias is not None:
                layers[name].bias.copy_(rounded.bias)
    return tensors


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}
