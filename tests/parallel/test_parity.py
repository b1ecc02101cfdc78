"""Every layout against one process that accumulates the same global batch."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

from tests.support.layouts import LAYOUTS, Reorder, assert_same_training, layouts
from tests.support.runs import QAT, callback, listing, series, train
from videodit.files.store import Store
from videodit.parallel.local_shards import local

FOUR_RANKS = "ulysses-ring ulysses-tensor shard-tensor replicate-ulysses"
OFFLOADED_ZERO = "zero2-offload zero3-offload"


@pytest.mark.parametrize(
    "layout",
    layouts(
        quick="ddp offload ulysses",
        ci="ring tensor hsdp ring-of-3 ulysses-tensor zero2 zero3-offload",
        long="fsdp ulysses-ring shard-tensor replicate-ulysses zero2-offload zero3",
    ),
)
def test_fp32_training_equals_one_process(shared, one_process, layout):
    train("run", *layout, "trainer.activation_checkpointing=full", base=shared)
    assert min(series("run", "train/grad_norm").values()) > 0.05  # so every step was clipped
    assert_same_training("run", one_process)
    assert listing("run/videos/step-000006") == listing(one_process / "videos/step-000006")


# Wide enough, and fast enough, for last-bit differences to flip FP4 codes within a few steps.
CHAOTIC = [
    *QAT, "init_from=null", "model.head_dim=32", "model.ffn_dim=256", "optim.lr=1e-2",
    "optim.max_grad_norm=1", "trainer.max_steps=24", "validation.every=0", "checkpoint.every=0",
]  # fmt: skip


def drift(found, expected):
    pairs = zip(series(found).values(), series(expected).values(), strict=True)
    return max(abs(a / b - 1) for a, b in pairs)


@pytest.fixture(scope="module")
def reordered(shared, tmp_path_factory):
    """A one-process QAT run, and how far from it another order of accumulation ends up."""
    folder = tmp_path_factory.mktemp("reordered")
    reference = train(folder / "plain", *CHAOTIC, base=shared).dir
    orders = [[3, 2, 1, 0], [2, 0, 3, 1], [1, 3, 0, 2]]
    others = [
        train(folder / str(n), *CHAOTIC, callback(Reorder, order=order), base=shared).dir
        for n, order in enumerate(orders)
    ]
    return reference, max(drift(other, reference) for other in others)


@pytest.mark.long
@pytest.mark.parametrize(
    "layout",
    layouts(
        ci="fsdp zero3",
        long=f"ddp offload ulysses ring tensor hsdp {FOUR_RANKS} zero2 {OFFLOADED_ZERO}",
    ),
)
def test_qat_stays_within_the_spread_of_reordered_accumulation(shared, reordered, layout):
    reference, spread = reordered
    train("run", *CHAOTIC, *layout, base=shared)
    print(f"drift {drift('run', reference):.1e}, spread {spread:.1e}")
    assert drift("run", reference) <= 3 * spread


FIRST_STEP = [*QAT, "trainer.max_steps=1", "validation.every=0"]


@pytest.mark.parametrize(
    "layout",
    layouts(
        quick="ulysses tensor",
        ci="ddp ring hsdp zero2",
        long=f"fsdp offload {FOUR_RANKS} zero3 {OFFLOADED_ZERO}",
    ),
)
def test_the_first_qat_step_equals_one_process(shared, layout):
    train("one", *FIRST_STEP, base=shared)
    train("run", *FIRST_STEP, *layout, base=shared)
    for key in ("train/loss", "train/grad_norm"):
        assert series("run", key) == pytest.approx(series("one", key), rel=1e-5)


class Probe(Callback):
    """Writes what its rank held, read and passed to the model."""

    def __init__(self):
        self.seen, read = {"bytes": 0}, Store.read_range

        def counted(store, name, start, stop):
            self.seen["bytes"] += stop - start if start > 8 else 0
            return read(store, name, start, stop)

        Store.read_range = counted

    def on_train_start(self, trainer, module):
        model, seen = module.student.transformer, self.seen
        held = (local(getattr(p, "ds_tensor", p)) for p in model.parameters())
        seen["held"] = sum(tensor.nbytes for tensor in held)
        model.condition_embedder.timesteps_proj.register_forward_pre_hook(
            lambda _, inputs: seen.update(time=str(inputs[0].dtype), timestep=inputs[0].item())
        )
        model.blocks[1].attn1.register_forward_pre_hook(
            lambda _, inputs: seen.update(rope=[str(x.dtype) for x in inputs[3]])
        )

    def on_train_end(self, trainer, module):
        Path(f"rank-{trainer.global_rank}.json").write_text(json.dumps(self.seen))


@pytest.mark.parametrize("layout", layouts(quick="fsdp", ci="zero3"))
def test_sharded_bf16_loads_only_shards_and_keeps_timesteps_and_rope_in_fp32(shared, layout):
    settings = [*FIRST_STEP, "precision.compute_dtype=bf16", "ema.decay=0"]
    train("one", *settings, base=shared)
    no_export = "callbacks.export=null"  # which reads itself back
    train("run", *settings, *layout, callback(Probe), no_export, base=shared)
    assert series("run") == pytest.approx(series("one"), rel=1e-6)
    whole = Path("one/checkpoints/step-000001/student/transformer.safetensors").stat().st_size
    for rank in (0, 1):
        seen = json.loads(Path(f"rank-{rank}.json").read_text())
        assert {seen["time"], *seen["rope"]} == {"torch.float32"}
        assert seen["timestep"] != torch.tensor(seen["timestep"]).bfloat16().item()
        assert 0.4 * whole < seen["held"] <= seen["bytes"] < 0.6 * whole


class Inputs(Callback):
    def on_train_start(self, trainer, module):
        def note(_, inputs):
            with Path(f"inputs-{trainer.global_rank}").open("a") as file:
                print(inputs[0].sum().item(), inputs[1].item(), file=file)

        module.student.transformer.register_forward_pre_hook(note)


@pytest.mark.ci
def test_noise_and_timesteps_differ_across_data_ranks_and_agree_in_a_context_group(shared):
    alone = ["data.train=null", *FIRST_STEP]
    train("run", *alone, *LAYOUTS["replicate-ulysses"], callback(Inputs), base=shared)
    seen = [set(Path(f"inputs-{rank}").read_text().split()) for rank in range(4)]
    assert seen[0] == seen[1]
    assert seen[2] == seen[3]
    assert len(seen[0] | seen[2]) == 8


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [
        "strategy=ddp",
        "strategy=fsdp",
        "strategy=fsdp strategy.cpu_offload=true checkpoint.asynchronous=true",
        "strategy=fsdp trainer.devices=2 strategy.backend=gloo strategy.tensor=2",
        "strategy=fsdp trainer.devices=2 strategy.backend=gloo strategy.ulysses=2",
        "strategy=deepspeed strategy.stage=2",
        "strategy=deepspeed strategy.offload=all",
    ],
)
def test_qat_on_gpus_equals_one_process_and_resumes(shared, layout):
    if "deepspeed" in layout:
        pytest.importorskip("deepspeed")
    settings = [*QAT, "trainer.accelerator=cuda", "precision.compute_dtype=bf16"]
    train("one", *settings, base=shared)
    train("run", *settings, *layout.split(), base=shared)
    train("resumed", *settings, "resume=run/checkpoints/step-000004", base=shared)
    assert series("run") == pytest.approx(series("one"), rel=2e-3)
    assert series("resumed")[5] == pytest.approx(series("run")[5], rel=2e-3)
