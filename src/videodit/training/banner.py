"""The banner that opens a run and the summary that closes it."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from videodit.config.specs import Config
from videodit.core.console import counted, print_rows, warn
from videodit.core.device import has_bf16
from videodit.data.open import batch_multiples, describe_source
from videodit.export.packed import export_format
from videodit.files.cache import cache_dir
from videodit.lora.layer import DOWN
from videodit.methods.method import STUDENT, TEACHER
from videodit.models.blocks.wrap import describe_level
from videodit.models.sparse.tiles import count_tiles, kept_tiles
from videodit.models.sparse.vsa import select_kernel, tiler_of
from videodit.parallel.strategy import DistributedStrategy
from videodit.quant import Prepared
from videodit.runs.checkpoints import step_folders
from videodit.runs.folder import METRICS, PAGE
from videodit.runs.page import export_command
from videodit.runs.record import IN_EXPORT, Record
from videodit.training.context import RunContext
from videodit.training.datamodule import TEACHER_CACHE, VideoDataModule
from videodit.training.module import TrainingModule
from videodit.training.preflight import not_logged

Rows = Iterator[tuple[str, str]]


def print_banner(
    module: TrainingModule, data: VideoDataModule, meta_model: list[tuple[nn.Module, Prepared]]
) -> None:
    """Print what the run will do. `meta_model` holds each expert as the precision prepared it."""
    parameters = sum(p.numel() for model, _ in meta_model for p in model.parameters())
    first, *more = module.config.model.describe()
    rows = [
        ("model", f"{first} ({parameters / 1e6:,.1f}M parameters)"),
        *(("", line) for line in more),
        *_what_trains(module.config, [model for model, _ in meta_model]),
        *_arithmetic(module, [prepared for _, prepared in meta_model]),
        ("blocks", _blocks(module.config, module.context.attention, module.checkpointing_level)),
        *_sparse_attention(module, meta_model[0][0]),
        *_other_roles(module),
        *_data(module, data),
        ("run", str(module.context.folder.store)),
        *(("", line) for line in _start(module, data)),
    ]
    print_rows("videodit", rows)


def print_summary(
    title: str, context: RunContext, latest: dict[str, Any], data: VideoDataModule
) -> None:
    """Print a finished run's scores and files. `latest` is each metric's last value."""
    config, folder, rows = context.config, context.folder, []
    if "val/ms_ssim" in latest:
        ceiling = latest.get("val/ms_ssim_ceiling")
        beside = (
            f", where the VAE's ceiling is {ceiling:.3f}"
            if ceiling
            else ", against decoded latents"
        )
        rows.append(("MS-SSIM", f"{latest['val/ms_ssim']:.3f}{beside}"))
    if "val/prompt_match" in latest:
        rows.append(("judge", f"a prompt match of {latest['val/prompt_match']:.2f}"))
    for metric in config.optimized_metrics:
        if isinstance(value := latest.get(metric), int | float):
            rows.append(("objective", f"{metric} = {value:.6g}"))
        else:
            warn(not_logged(metric, latest))
    if videos := folder.newest_videos():
        rows += [("video", str(video)) for video in videos]
    if videos and "val/ms_ssim" in latest:
        order = "the target is on the left and the sample on the right"
        rows.append(
            ("", "from the left: source, sample, target" if config.task.shows_source else order)
        )
    for name in sorted(folder.store.names()):
        if name.partition("-")[0] == "export" and (folder.store / name).size(IN_EXPORT) is not None:
            rows.append(("export", str(folder.store / name)))
    exported = Record.load_if_whole(folder.export, IN_EXPORT)
    if exported and (errors := exported.held_out):
        start = f"{errors['start']:.4g}"
        verdict = f"never fell below the start's {start}, so the export keeps the START unchanged"
        if errors["best"] < errors["start"]:
            verdict = (
                f"fell from {start} to {errors['best']:.4g} at step {exported.served_step:,}, "
                "which is the one exported"
            )
        rows.append(("held out", f"the error {verdict}"))
    if checkpoints := step_folders(folder.checkpoints.folder):
        rows.append(("checkpoint", str(checkpoints[max(checkpoints)])))
    if best := folder.checkpoints.best(config.checkpoint.resolved(data.loss_is_held_out)):
        rows.append(("best", f"{best}, in {best.folder}"))
        if exported and exported.served_step != best.step:
            name = f"{folder.store.name}-{best.step}"
            command = export_command(str(best.folder), name, export_format(config))
            rows.append(
                ("", f"the export is of step {exported.served_step:,}; for the best: {command}")
            )
    if adapters := step_folders(folder.adapters):
        rows.append(("adapters", f"{folder.adapters}, of {counted(len(adapters), 'step')}"))
    if folder.store.size(PAGE) is not None:
        rows.append(("page", str(folder.store / PAGE)))
    rows.append(("metrics", str(folder.store / METRICS)))
    if dashboard := context.logger.location:
        rows.append(("dashboard", dashboard))
    if data.skipped:
        rows.append(("skipped", f"{counted(data.skipped, 'sample')}, named in the warnings above"))
    if data.truncated:
        rows.append(("truncated", f"{counted(len(data.truncated), 'caption')}, at the token limit"))
    print_rows(title, rows)


def _start(module: TrainingModule, data: VideoDataModule) -> Iterator[str]:
    start, config, ranks = module.context.start, module.config, module.context.world.size
    if start.weights:
        yield f"starting from the weights of {config.init_from}"
    if config.validation.keep_best is True:
        yield "exports the step with the least held-out error, which may be the start"
    elif start.calibration and not config.trainable.lora:
        yield "exports its last step UNCHECKED, which may be worse than its calibrated start"
    if start.checkpoint is None:
        return
    yield f"resuming from step {module.step}, in {start.checkpoint.folder}"
    if (before := start.checkpoint.record.ranks) != ranks:
        yield (
            f"saved by {counted(before, 'rank')} and loaded by {ranks}; the data goes on unchanged "
            f"after {counted(sum(data.stream.samples_read(module.step)), 'sample')}, with "
            f"{config.global_batch_size} in each step"
        )
    if not start.checkpoint.has(f"{STUDENT}/optimizer"):
        yield "it holds no optimizer state, so AdamW's moments start again from zero"


def _what_trains(config: Config, models: list[nn.Module]) -> Rows:
    family, lora = config.model, config.trainable.lora
    if len(experts := family.experts()) > 1:
        for number, (expert, (low, high)) in enumerate(experts.items()):
            does = "trains" if expert in family.trained_experts() else "is left as it is"
            line = f"{family.expert_labels[expert]} serves sigma {low:g} to {high:g}, and {does}"
            yield "" if number else "experts", line
    yield "task", config.task.label
    named = [(name, p) for model in models for name, p in model.named_parameters()]
    if not all(p.requires_grad for _, p in named):
        factors = [p for name, p in named if name.endswith(DOWN)]
        count = sum(p.numel() for _, p in named if p.requires_grad)
        what = f": LoRA of rank {lora.rank} on {counted(len(factors), 'layer')}" if lora else ""
        if lora and config.trainable.untrained_base and lora.also_train is None:
            what += ", and the layers outside the blocks, since the base is untrained"
        if config.trainable.fixed_codes:
            what = " in norms, tables and biases, and any branch; the codes stay fixed"
        yield "trainable", f"{count / 1e6:,.2f}M parameters{what}"
    yield from (("merged", f"{file.path} at {file.scale:g}") for file in config.adapter.merge)


def _arithmetic(module: TrainingModule, prepared: list[Prepared]) -> Rows:
    layers, idle = sum(map(len, prepared)), sum(len(each.idle) for each in prepared)
    compute, precision = module.context.compute, module.config.precision
    note = ""
    if not has_bf16(compute.device):
        emulated = compute.dtype == torch.bfloat16
        note = f" ({'emulated, ' if emulated else ''}this device has no bf16 instructions)"
    yield "device", compute.device_name
    if isinstance(strategy := module.config.strategy, DistributedStrategy):
        trainer = module.config.trainer
        ranks = (
            f"{counted(trainer.devices, 'rank')} on each of {counted(trainer.num_nodes, 'node')}"
        )
        if trainer.num_nodes == 1:
            ranks = counted(trainer.devices, "rank")
        layout, backend = (
            strategy.describe(module.context.mesh.shape),
            strategy.backend_on(compute.device),
        )
        yield "strategy", f"{layout} ({ranks}, {backend})"
    yield "compute", f"{compute.dtype_name}{note}, with fp32 master weights"
    yield "precision", f"{counted(layers, 'quantized layer')}: {precision.describe(compute.device)}"
    if idle:
        yield "", f"{idle:,} more of the set are not quantized: they see only a dummy, or nothing"
    if (rounding := module.config.lora_rounding) == "after":
        yield "", "trains and validates dense; the FP4 export merges the LoRA, and calibrates"
    elif rounding == "beside":
        yield "", "the calibrated codes stay fixed, and the LoRA runs beside them, unmerged"
    elif module.dense_steps:
        yield "", f"trains dense for {counted(module.dense_steps, 'step')} first (precision.start)"
    if window := precision.static_scale_steps(module.config.trainer.max_steps):
        yield (
            "",
            f"calibrates over steps {window.start} to {window[-1]}, and then keeps those scales",
        )


def _sparse_attention(module: TrainingModule, model: nn.Module) -> Rows:
    config, tiler = module.config, tiler_of(model)
    if not (tiler and tiler.sparsity):
        return
    grid, steps = config.model.geometry().grid(config.data.shape), config.trainer.max_steps
    kept, tiles = kept_tiles(grid, tiler.sparsity), count_tiles(grid)
    ramp = bisect_left(range(steps + 1), tiler.sparsity, key=config.sparsity_at)
    rising = f", which training reaches at step {ramp:,}" if ramp > 1 else ""
    kernel = select_kernel(config.trainer.sparse_attention, module.context.compute, tiler.head_dim)
    yield "sparse", f"each tile attends to {kept} of {tiles}{rising}; kernel: {kernel}"


def _blocks(config: Config, attention: str, level: float | None) -> str:
    trainer, lora = config.trainer, config.trainable.lora
    chosen = "" if level is None else f", which takes {describe_level(level)}"
    facts = {
        "ring attention" if config.mesh_shape.ring > 1 else f"{attention} attention": True,
        f"activation checkpointing: {trainer.activation_checkpointing}{chosen}": True,
        "compiled at the first step": trainer.compile is True,
        f"frozen weights in {lora and lora.base}": lora and lora.base != "auto",
        f"offloaded: {trainer.offload_weights}": trainer.changed("offload_weights"),
        "deterministic": trainer.deterministic,
        "TF32": trainer.tf32,
    }
    return "; ".join(fact for fact, holds in facts.items() if holds)


def _other_roles(module: TrainingModule) -> Rows:
    config = module.config
    for name, role in config.method.roles().items():
        if name == STUDENT:
            continue
        own = config.role(name)
        lora, lr = own.trainable.lora, own.optim.peak_lr(config.global_batch_size)
        learns = f"trains{f' a LoRA of rank {lora.rank}' if lora else ''} at lr {lr:g}"
        facts = [learns if role.trains else "frozen", f"from {own.init_from or own.model.origin()}"]
        yield name, "; ".join([*facts, own.precision.describe(module.context.compute.device)])
        if own.trainable.untrained_base and not role.trains:
            yield "", "it is UNTRAINED, and has nothing to teach: add init_from=RUN"
        if name == TEACHER and config.teacher_samples:
            sampler = config.validation
            how = f"{counted(sampler.steps, 'step')} at guidance {sampler.guidance:g}"
            yield "", f"samples each prompt when a step first draws it, in {how}"
            yield "", f"and keeps the samples in {cache_dir(TEACHER_CACHE)}"


def _data(module: TrainingModule, data: VideoDataModule) -> Rows:
    config = module.config
    lines = []
    if config.data.train is None and not config.data.synthetic:
        demo = ("sketches", "pairs.tar") if config.task.needs.source else ("clip", "my.mp4")
        lines.append("the demo's {}; for your own, add data.train={}".format(*demo))
    for source, share in zip(data.sources, data.stream.shares, strict=True):
        title, *facts = describe_source(source, share if len(data.sources) > 1 else None)
        lines += [title, *(f"  {fact}" for fact in facts)]
    yield from (("" if number else "data", line) for number, line in enumerate(lines))
    steps, batch = config.trainer.max_steps, counted(config.global_batch_size, "sample")
    if config.micro_batches > 1:
        batch += f" in {config.micro_batches} passes"
    if (most := max(batch_multiples(config.data_settings, data.sources).values())) > 1:
        batch += f", or up to {most} times as many small ones"
    epochs = data.stream.epochs(steps)
    length = "the same batch each time" if config.data.repeat_batch else f"{epochs:,.5g} epochs"
    lr = config.optim.peak_lr(config.global_batch_size)
    relative = " of each tensor's size" if config.trainable.fixed_codes else ""
    yield "training", f"{counted(steps, 'step')} of {batch} ({length}) at lr {lr:g}{relative}"
