"""A whole step of a real run, with its data and logging, beside a bare loop."""

import gc
import json
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from videodit.bench.block import BlockSize
from videodit.bench.timing import Result, Timings, at_least, at_most, result, summarise
from videodit.config.compose import compose
from videodit.config.specs import Config
from videodit.core.batch import Batch
from videodit.core.console import silenced
from videodit.core.device import Compute, peak_memory
from videodit.core.imports import quiet_import
from videodit.files.atomic import write_text
from videodit.models import attention
from videodit.models.blocks.wrap import describe_level
from videodit.models.wan import released
from videodit.planning.flops import peak_tflops
from videodit.training.module import RunCallback, TrainingModule
from videodit.training.train import train

PLAIN, DENSE, QAT = "a bare loop", "dense", "nvfp4_qat"
TUNED = ("trainer.compile=true",)
FULL_SIZE = ("data.frames=81", "data.height=480", "data.width=832")
_WARM_ROUNDS = 2


def bench_nano_step(compute: Compute, rounds: int) -> Result:
    steps, _ = _race([], compute, 10 * rounds, [DENSE])
    targets = [at_most("our step over a bare loop's", steps[DENSE]["ratio"], 1.15)]
    return result("step", "A training step of nano", compute, steps, targets, model="nano")


def bench_block_step(size: BlockSize, compute: Compute, tokens: int, rounds: int) -> Result:
    """Time a step of a one-block model. `tokens` is rounded up to whole rows of 32."""
    rows = -(-tokens // 32)
    clip = ["data.frames=1", f"data.height={16 * rows}", "data.width=512"]
    with _random_wan(size, layers=1) as model:
        settings = [*model, *clip, "trainer.activation_checkpointing=none"]
        steps, _ = _race(settings, compute, rounds, [DENSE])
    title = f"A training step of {size.name} with one block, {32 * rows:,} tokens"
    targets = [at_most("our step over a bare loop's", steps[DENSE]["ratio"], 1.05)]
    return result("step", title, compute, steps, targets, model=size.name, tokens=32 * rows)


def bench_model(size: BlockSize, compute: Compute, rounds: int, tuned: bool) -> Result:
    """Time a full-size step, dense and QAT in turns in one run. The targets are for an H100."""
    with _random_wan(size, size.layers) as model:
        settings = [*model, *FULL_SIZE, "precision=nvfp4_qat", *(TUNED if tuned else ())]
        steps, config = _race(settings, compute, rounds, [DENSE, QAT])
        forward = config.model.forward_flops(shape := config.data.shape)
    assert forward is not None  # Wan states them
    if peak := peak_tflops(compute.device_name):
        for step in steps.values():
            step["mfu"] = 3 * forward / step["seconds"] / (1e12 * peak)
    targets = [
        at_most("QAT over dense", steps[QAT]["seconds"] / steps[DENSE]["seconds"], 1.05),
        at_most("QAT over a bare loop", steps[QAT]["ratio"], 1),
    ]
    if "bytes" in steps[QAT]:
        memory = steps[QAT]["bytes"] / steps[DENSE]["bytes"]
        targets.append(at_most("QAT's peak memory over dense", memory, 1.05))
    targets += [at_least("dense MFU", steps[DENSE]["mfu"], 0.45)] if peak and tuned else []
    title = (
        f"A training step of {size.name}, {shape}, {' '.join(TUNED) if tuned else 'as it comes'}"
    )
    ours = describe_level(steps[DENSE].pop("level"))
    notes = [f"activation checkpointing ended at {ours}; the bare loop's is full"]
    facts = {"model": size.name, "tuned": tuned, "notes": notes}
    return result("model", title, compute, steps, targets, **facts)


class Turns(RunCallback):
    """A callback that times the run's steps, and gives the bare loop one after each round."""

    def __init__(self, precisions: Sequence[str]) -> None:
        self._precisions = precisions
        self.steps: Timings = {}
        """The result, once the run has ended."""
        self._times: dict[str, list[float]] = {name: [] for name in (PLAIN, *precisions)}
        self._plain: Callable[[], float] | None = None
        self._peaks: dict[str, int] = {}
        """Each contender's peak GPU memory, beyond what was allocated before its step."""

    def before_training(self, module: TrainingModule) -> None:
        self._start(module)

    def after_step(
        self, module: TrainingModule, metrics: dict[str, Any], batches: list[Batch]
    ) -> None:
        precision = self._precisions[(module.step - 1) % len(self._precisions)]
        self._stop(module, precision)
        if precision == self._precisions[-1]:
            self._plain_turn(module, batches[0])
        self._start(module)

    def _plain_turn(self, module: TrainingModule, batch: Batch) -> None:
        (settings,), compute = module.context.models.values(), module.context.compute
        recomputes = bool(module.config.block_wrapper.saved)  # stock diffusers has only `full`
        plain = self._plain or _plain_step(settings, batch, compute, recomputes)
        self._start(module)
        with attention.as_torch_has_it(compute.device):
            plain()
        self._stop(module, PLAIN)
        # A run under `auto` has planned to fill the device, so the loop must leave it each time.
        self._plain = plain if module.checkpointing_level is None else None

    def after_training(self, module: TrainingModule) -> None:
        steps = summarise({name: own[_WARM_ROUNDS:] for name, own in self._times.items()})
        at_rest = 3 * sum(parameter.nbytes for parameter in module.student.parameters())
        for name, size in self._peaks.items():
            steps[name]["bytes"] = at_rest + size
        if (level := module.checkpointing_level) is not None:
            steps[DENSE]["level"] = level
        self.steps, self._plain = steps, None

    def _start(self, module: TrainingModule) -> None:
        is_dense = self._precisions[module.step % len(self._precisions)] == DENSE
        module.dense_steps = module.config.trainer.max_steps if is_dense else 0
        if (device := module.context.compute.device).type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
            self._allocated = torch.cuda.memory_allocated(device)
        self._started = time.perf_counter()

    def _stop(self, module: TrainingModule, name: str) -> None:
        module.context.compute.synchronize()
        self._times[name].append(time.perf_counter() - self._started)
        if (device := module.context.compute.device).type == "cuda":
            self._peaks[name] = peak_memory(device) - self._allocated


def _race(
    settings: list[str], compute: Compute, rounds: int, precisions: list[str]
) -> tuple[Timings, Config]:
    with tempfile.TemporaryDirectory() as folder, silenced(True):
        config = compose(
            [
                *settings,
                *("data=synthetic", "data.synthetic=2", "validation.every=0", "checkpoint.every=0"),
                *("callbacks.export=null", "callbacks.progress=null", f"run.dir={folder}/run"),
                "trainer.devices=1",
                f"trainer.max_steps={(_WARM_ROUNDS + rounds) * len(precisions)}",
                f"trainer.accelerator={compute.device.type}",
                f"precision.compute_dtype={compute.dtype_name}",
            ]
        )
        train(config, callbacks=[turns := Turns(precisions)])
        gc.collect()  # its models are held in reference cycles
        return turns.steps, config


@contextmanager
def _random_wan(size: BlockSize, layers: int) -> Iterator[list[str]]:
    """Yield the overrides of a random model with Wan's own latents and text."""
    sizes = {"num_attention_heads": size.heads, "attention_head_dim": size.head_dim}
    files = {
        "model_index.json": {},
        "vae/config.json": released.VAE_21,
        "transformer/config.json": released.DEFAULTS
        | sizes
        | {"ffn_dim": size.ffn_dim, "num_layers": layers},
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, settings in files.items():
            write_text(Path(folder, name), json.dumps(settings))
        yield [f"model.pretrained={folder}", "model.from_scratch=true"]


def _plain_step(
    model_config: dict[str, Any], batch: Batch, compute: Compute, recomputes: bool
) -> Callable[[], float]:
    """Return a bare training step on stock diffusers, with the same AdamW and no logging."""
    with quiet_import():
        from diffusers import WanTransformer3DModel

    warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")  # in its norms
    with compute.device:
        model = WanTransformer3DModel.from_config(model_config).train()
    if recomputes:
        model.enable_gradient_checkpointing()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()  # which makes its state, so that no timed step does
    optimizer.zero_grad()
    clean, text = batch.latents["video"], batch.conditions["text"]

    def step() -> float:
        noise, sigma = torch.randn_like(clean), torch.rand(len(clean), device=clean.device)
        noisy = clean.lerp(noise, sigma.view(-1, 1, 1, 1, 1))
        with torch.autocast(clean.device.type, torch.bfloat16, compute.dtype == torch.bfloat16):
            (velocity,) = model(noisy, 1000 * sigma, text, return_dict=False)
        loss = F.mse_loss(velocity.float(), noise - clean)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
