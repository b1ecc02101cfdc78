"""What packed weights cost or gain: forward passes in each precision, and a LoRA's step."""

import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from videodit import quant
from videodit.bench.block import NO_TORCHAO, BlockSize, block_pass, new_block
from videodit.bench.timing import Result, at_least, at_most, race, result, seconds, summarise
from videodit.config.overrides import key_of
from videodit.core.device import Compute
from videodit.core.errors import UserError
from videodit.core.imports import quiet_import
from videodit.inference.loading import load_denoiser
from videodit.lora.layer import adapt, pack, swap_for_base
from videodit.planning.dry_run import noise_clip
from videodit.quant.packed import packed_for, runs_packed, swap_for_packed
from videodit.quant.recipe import Anatomy, choose_linears
from videodit.runs.saved import SavedModel

INT8, NVFP4, TORCHAO = "int8", "packed nvfp4", "torchao's int8"
NANO = BlockSize("nano", heads=4, head_dim=48, ffn_dim=768, text_tokens=16)
NANO_TOKENS = 363
_RECIPES = {INT8: quant.Int8QAT(), NVFP4: quant.NVFP4QAT()}
_LORA_RANK = 32


def bench_forward(size: BlockSize, compute: Compute, tokens: int, rounds: int) -> Result:
    """Time one block's forward pass as `videodit sample` runs it."""
    blocks = {"dense": (dense := _frozen_block(size, compute))}
    for name, recipe in _RECIPES.items():
        blocks[name] = _as_served(copy.deepcopy(dense), recipe)
    runs = {n: block_pass(block, size, tokens, compute, False) for n, block in blocks.items()}
    steps, notes = race(runs, compute, rounds), []
    limit = 1.3 if size is NANO else 1.1
    targets = [at_most("packed NVFP4 over dense", steps[NVFP4]["ratio"], limit)]
    if size is not NANO:
        targets.append(at_least("INT8's speed over dense", 1 / steps[INT8]["ratio"], 1.3))
        if find_spec("torchao"):  # in one round, since without VNNI it takes many seconds
            rival = block_pass(_torchaos(dense), size, tokens, compute, False)
            steps[TORCHAO] = race({"dense": runs["dense"], TORCHAO: rival}, compute, 1)[TORCHAO]
            ratio = steps[INT8]["ratio"] / steps[TORCHAO]["ratio"]
            targets.append(at_most("INT8 over torchao's", ratio, 1))
        else:
            notes.append(NO_TORCHAO)
    notes += [recipe.describe(compute.device) for recipe in _RECIPES.values()]
    title = f"One {size.name} block, forward, {tokens:,} tokens"
    facts = {"block": size.name, "tokens": tokens, "notes": notes}
    return result("forward", title, compute, steps, targets, **facts)


def bench_paired(size: BlockSize, compute: Compute, tokens: int, rounds: int) -> Iterator[Result]:
    """Time a guided step of one block with paired rounding, beside its two passes one by one."""
    for name, recipe in (_RECIPES | {"fp8": quant.FP8()}).items():
        block = _as_served(_frozen_block(size, compute), recipe)
        one, both = (block_pass(block, size, tokens, compute, False, batch) for batch in (1, 2))

        def paired(block: nn.Module = block, both: Callable[[], None] = both) -> None:
            with quant.paired(block):
                both()

        def apart(one: Callable[[], None] = one) -> None:
            one()
            one()

        steps = race({"two passes": apart, "one batch": both, "paired": paired}, compute, rounds)
        targets = [
            at_most(f"a paired step in {name} over two passes", steps["paired"]["ratio"], 1.05)
        ]
        title = f"A guided step of one {size.name} block in {name}, {tokens:,} tokens"
        facts = {"block": size.name, "tokens": tokens, "notes": [recipe.describe(compute.device)]}
        yield result("paired", title, compute, steps, targets, **facts)


def bench_lora(size: BlockSize, compute: Compute, tokens: int, rounds: int) -> Result:
    """Time one block's forward and backward pass under a LoRA, on a dense base and on INT8."""
    runs, held = {}, {}
    for base in ("dense", INT8):
        block, held[base] = _frozen_block(size, compute), 0
        layer: Any
        for layer in choose_linears(block, "", None).values():
            adapt(layer, _LORA_RANK, 1.0)
            for factor in layer.lora.float().parameters():
                nn.init.normal_(factor, std=0.01)
            if base == INT8:
                parts = pack(layer.weight, base)
                swap_for_base(layer, base)
                layer.hold(parts)
                held[base] += sum(part.nbytes for part in parts)
            else:  # as bf16, which it is on any GPU
                held[base] += 2 * layer.weight.numel()
        runs[f"on {base}"] = block_pass(block, size, tokens, compute)
    steps = race(runs, compute, rounds)
    targets = [
        at_most("the step on INT8 over that on a dense base", steps[f"on {INT8}"]["ratio"], 1),
        at_most("the INT8 base's memory over bf16's", held[INT8] / held["dense"], 0.6),
    ]
    title = f"A LoRA of one {size.name} block, forward and backward, {tokens:,} tokens"
    return result("lora", title, compute, steps, targets, block=size.name, tokens=tokens)


def bench_saved(source: str, overrides: Sequence[str], compute: Compute, rounds: int) -> Result:
    """Time a forward pass of a user's model at its own size, in each precision that it can take.

    Each precision has all its rounds in a row, so that only one is loaded at a time.
    """
    if "precision" in map(key_of, overrides):
        raise UserError("every precision is timed: leave out precision=")
    own, notes = SavedModel.open(source, overrides), []
    choices = {"bf16": "dense", "int8": INT8, "fp8": "fp8", "nvfp4_qat": NVFP4}
    versions = {"as it is packed": own} if own.is_packed else {}
    for choice, name in choices.items():
        if choice == "int8" or not own.is_packed:
            start = ["precision.start=0"] if choice != "bf16" else []
            try:
                versions[name] = SavedModel.open(
                    source, [f"precision={choice}", *start, *overrides]
                )
            except UserError as error:
                notes.append(f"{name} was not timed: {error}")
    times = {}
    for name, saved in versions.items():
        run = _forward(saved, compute)
        times[name] = [seconds(run, compute) for _ in range(1 + rounds)][1:]  # after a warm-up
        notes.append(f"{name}: {saved.config.precision.describe(compute.device)}")
        del run
        gc.collect()  # its blocks are held in reference cycles
    steps = summarise(times)
    title = f"A forward pass of {own.describe()}, {own.config.data.shape}"
    return result("saved", title, compute, steps, [], model=own.describe(), notes=notes)


def _forward(saved: SavedModel, compute: Compute) -> Callable[[], object]:
    config, scales = saved.config, {e: saved.input_amax(e) for e in saved.config.model.experts()}
    denoiser = load_denoiser(saved, compute, scales)
    clip = noise_clip(config, compute, config.data.shape)
    arguments = (denoiser.expert_at(0.5), clip.latents, compute.tensor([0.5]), clip.conditions)
    return partial(torch.no_grad()(denoiser), *arguments)


def _frozen_block(size: BlockSize, compute: Compute) -> nn.Module:
    block = new_block(size).requires_grad_(False).to(compute.device)
    for layer in choose_linears(block, "", None).values():
        layer.to(compute.dtype)
    return block


def _as_served(block: nn.Module, recipe: quant.Recipe) -> nn.Module:
    for path, gemm in recipe.prepare(block, Anatomy()).gemms.items():
        if runs_packed(gemm, has_codes=False):
            layer: Any = block.get_submodule(path)
            packed = packed_for(gemm, layer.weight)
            swap_for_packed(layer)
            layer.hold(vars(packed).values())
    return block


def _torchaos(dense: nn.Module) -> nn.Module:
    with quiet_import():
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(
        block := copy.deepcopy(dense),
        Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    )
    return block
