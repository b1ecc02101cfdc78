"""Layouts of ranks, and one run that all of them must reproduce."""

import socket

import pytest
from lightning.pytorch import Callback

from tests.support.fp4 import relative_error
from tests.support.runs import SMALL, exported_weights, series

TWO, FOUR = "trainer.devices=2", "trainer.devices=4"
LAYOUTS = {
    "ddp": f"strategy=ddp {TWO}",
    "fsdp": f"strategy=fsdp {TWO}",
    "offload": f"strategy=fsdp {TWO} strategy.cpu_offload=true",
    "ulysses": f"strategy=fsdp {TWO} strategy.ulysses=2",
    "ring": f"strategy=fsdp {TWO} strategy.ring=2",
    "tensor": f"strategy=fsdp {TWO} strategy.tensor=-1",
    "hsdp": f"strategy=hsdp {FOUR} strategy.shard=2",
    "ring-of-3": "strategy=fsdp trainer.devices=3 strategy.ring=3",
    "ulysses-ring": f"strategy=fsdp {FOUR} strategy.ulysses=2 strategy.ring=2",
    "ulysses-tensor": f"strategy=fsdp {FOUR} strategy.ulysses=2 strategy.tensor=2",
    "shard-tensor": f"strategy=fsdp {FOUR} strategy.tensor=2",
    "replicate-ulysses": f"strategy=hsdp {FOUR} strategy.replicate=2 strategy.ulysses=2",
    "zero2": f"strategy=deepspeed {TWO} strategy.stage=2 strategy.bucket_size=10000",
    "zero3": f"strategy=deepspeed {TWO} strategy.bucket_size=10000",
}
LAYOUTS["zero2-offload"] = f"{LAYOUTS['zero2']} strategy.offload=optimizer"
LAYOUTS["zero3-offload"] = f"{LAYOUTS['zero3']} strategy.offload=all"
LAYOUTS = {name: text.split() for name, text in LAYOUTS.items()}

# 25 tokens, which no number of ranks here divides; fewer validation clips than some have ranks.
SHARED = [
    *SMALL, "model.heads=4", "model.ffn_dim=96", "data.frames=1", "data.height=80",
    "data.width=80", "data.global_batch_size=4", "optim.max_grad_norm=0.05", "ema.decay=0.5",
    "log.sample_keys=true", "validation.every=6", "validation.clips=3",
    "precision.compute_dtype=fp32",
]  # fmt: skip


def layouts(quick="", ci="", long=""):
    """Parameters named by layout, each in its tier."""
    tiers = [(quick, ()), (ci, pytest.mark.ci), (long, pytest.mark.long)]
    return [
        pytest.param(LAYOUTS[name], id=name, marks=marks)
        for names, marks in tiers
        for name in names.split()
    ]


def assert_same_training(found, expected, tolerance=1e-5):
    assert series(found, "data/keys") == series(expected, "data/keys")
    assert series(found, "train/lr") == series(expected, "train/lr")
    for key in ("train/loss", "train/grad_norm", "train/max_abs_grad"):
        assert series(found, key) == pytest.approx(series(expected, key), rel=tolerance), key
    # A pixel that rounds the other way moves the score by more than its own size.
    scores = series(expected, "val/ms_ssim")
    assert series(found, "val/ms_ssim") == pytest.approx(scores, abs=10 * tolerance)
    weights = (exported_weights(f"{run}/export") for run in (found, expected))
    assert relative_error(*weights) < tolerance


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


class Reorder(Callback):
    """Accumulates the same micro-batches in another order."""

    def __init__(self, order):
        self.order = order

    def on_train_batch_start(self, trainer, module, batch, index):
        batch[:] = [batch[number] for number in self.order]
