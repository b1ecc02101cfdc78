"""`videodit plan`."""

import json
import re
from pathlib import Path

import pytest
import torch

import videodit
from tests.support.memory import measured_peak
from tests.support.runs import QAT, ROOT, SHORT, SMALL, series, train
from tests.support.tiers import tiers
from tests.support.videos import write_clips
from videodit.cli.main import main
from videodit.core.device import empty_on_host
from videodit.models.parts import Part, SavedPart
from videodit.planning import estimate as estimating
from videodit.planning.estimate import GIB, Workload, estimate
from videodit.planning.memory_tracker import MemoryTracker

BASE = [
    *SMALL, "data=synthetic", "data.synthetic=2", "data.height=256", "data.width=256",
    "model.heads=4", "model.head_dim=32", "model.ffn_dim=512", "trainer.max_steps=2",
    "checkpoint.every=0", "callbacks.export=null", "precision.compute_dtype=fp32",
]  # fmt: skip
MODE, FSDP = "trainer.activation_checkpointing", "strategy=fsdp trainer.devices=2"
ZERO = "strategy=deepspeed trainer.devices=2 strategy.bucket_size=100000"
CASES = {
    "quick": [f"{' '.join(QAT)} {MODE}=attention data.global_batch_size=2"],
    "ci": [
        "precision.compute_dtype=bf16",
        f"{FSDP} {MODE}=full ema.decay=0.9",
        f"adapter=lora adapter.base=nvfp4 {MODE}=offload trainer.offload_weights=blocks",
    ],
    "long": [
        f"{MODE}=matmul optim=adamw8bit",
        "method=dmd2 method.student_every=1 precision=nvfp4_attn_qat",
        f"model.variant=nano-a14b {MODE}=full trainer.max_steps=8",
        "task=i2v precision=fp8 precision.start=0",
        "strategy=ddp trainer.devices=2",
        *(f"{FSDP} strategy.{size}=2" for size in ("ulysses", "ring", "tensor")),
        f"{FSDP} strategy.cpu_offload=true",
        ZERO,
        f"{ZERO} strategy.stage=2",
    ],
}


def planned(*overrides):
    return estimate(*Workload.of(videodit.compose(overrides)))


@pytest.mark.parametrize("case", tiers(**CASES))
def test_the_estimate_is_within_a_tenth_of_what_the_allocator_holds(case, tmp_path):
    settings = [*BASE, *case.split()]
    peak = planned(*settings).phases["training"]
    measured = measured_peak(tmp_path / "run", settings)
    print(f"{case}: {(peak.device + peak.host) / measured:.3f}")
    assert peak.device + peak.host == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    "case", ["ema.decay=0.9", pytest.param("adapter=lora optim=adamw8bit", marks=pytest.mark.ci)]
)
def test_its_sizes_are_those_of_the_run_and_it_reads_no_weights(tiny_wan, monkeypatch, case):
    clips = write_clips(Path("clips").absolute(), 2)
    write_clips(clips, 1, "longer", frames=12)
    settings = [*SHORT, *QAT, f"model.pretrained={tiny_wan}", f"data.train={clips}", *case.split()]
    settings += ["data.buckets.frames=[9]", "validation.every=2", "trainer.max_steps=3"]
    settings += ["checkpoint.every=3"]
    with monkeypatch.context() as patches:
        for owner, name in [(Part, "weights"), (Part, "load"), (SavedPart, "load")]:
            patches.setattr(owner, name, None)
        assert main(["plan", *settings, "--json=plan.json"]) == 0
    assert not Path("runs").exists()
    train("run", base=settings)
    found = json.loads(Path("plan.json").read_text())
    record = json.loads(Path("run/checkpoints/step-000003/checkpoint.json").read_text())
    files = Path("run/checkpoints/step-000003/student").iterdir()
    data = sum(f.stat().st_size - int.from_bytes(f.read_bytes()[:8], "little") for f in files)
    assert found["checkpoint_bytes"] == pytest.approx(data, rel=0.01)
    assert found["roles"]["student"]["quantized_layers"] == len(
        record["quantized_layers"]["transformer"]
    )
    assert (found["bucket"]["frames"], found["tokens"]) == (9, 3 * 2 * 2)
    speeds, seconds = (series("run", f"perf/{key}") for key in ("tflops", "step_time"))
    assert found["step_flops"] == pytest.approx(1e12 * max(speeds[n] * seconds[n] for n in speeds))


@pytest.mark.ci
def test_the_overrides_that_it_suggests_make_the_run_fit(monkeypatch, capsys):
    monkeypatch.setattr(estimating, "_CUDA_BYTES", 0)
    settings = [*BASE, "trainer.accelerator=auto", "data.batch_size=4", "model.layers=4"]
    gpu = f"--gpu-memory={planned(*settings).gpu_bytes() / GIB / 4.5}"
    assert main(["plan", *settings, gpu, "--json=plan.json"]) == 0
    advice = json.loads(Path("plan.json").read_text())["advice"]
    assert advice["overrides"] == ["data.batch_size=1", "data.global_batch_size=4", f"{MODE}=full"]
    assert "does not fit" in capsys.readouterr().out
    assert main(["plan", *settings, *advice["overrides"], gpu]) == 0
    assert "It fits" in capsys.readouterr().out
    assert main(["plan", *settings, "data.batch_size=1", "--gpu-memory=0.001"]) == 0
    assert "adapter=lora" in capsys.readouterr().out


def test_sharding_two_experts_divides_their_memory():
    sizes = ["model.variant=nano-a14b", "model.ffn_dim=4096", "data.height=32", "data.width=32"]
    found = planned(*BASE, *sizes, "model.layers=8", "strategy=fsdp", "trainer.devices=8")
    assert found.phases["training"].device < 16 * found.roles["student"].parameters / 4


@pytest.mark.parametrize(
    ("offload", "least"), [("blocks", 0.6), pytest.param("idle_expert", 0.4, marks=pytest.mark.ci)]
)
def test_offloaded_weights_count_for_the_host(offload, least):
    sizes = ["model.variant=nano-a14b", "model.ffn_dim=8192", "data.height=32", "data.width=32"]
    settings = [*BASE, *sizes, "adapter=lora", "adapter.rank=1", f"{MODE}=full"]
    before, after = (planned(*settings, f"trainer.offload_weights={o}") for o in ("none", offload))
    weights = 4 * before.roles["student"].parameters
    before, after = before.phases["training"], after.phases["training"]
    assert before.device - after.device > least * weights
    unused = 2 * 2**24  # at most, of the last slab of each expert
    assert 0.9 * weights < after.host - before.host < weights + unused


RECIPES = sorted(ROOT.glob("configs/hydra/experiment/*_*.yaml"))
NEEDS = re.compile(r"# `videodit plan`: (\d+) GPUs? of (\d+) GiB(?: with (.*))?\.\n")


@pytest.mark.parametrize(("pins", "expected"), [(True, 4096), (False, 2400)])
def test_pinned_memory_counts_in_powers_of_two(pins, expected):
    with MemoryTracker.faking(pins) as tracker:
        held = empty_on_host(torch.empty(600), torch.device("cpu"))
        assert (held.nbytes, tracker.now.host) == (2400, expected)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda file: file.stem)
def test_each_recipe_states_its_hardware(recipe):
    assert NEEDS.search(recipe.read_text())


@pytest.mark.long
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda file: file.stem)
def test_each_recipe_fits_the_hardware_that_it_states(recipe):
    gpus, gib, more = NEEDS.search(recipe.read_text()).groups()
    nodes = -(-int(gpus) // 8)
    ranks = [f"trainer.devices={int(gpus) // nodes}", f"trainer.num_nodes={nodes}"]
    trigger = ["data.trigger=ohwx"] * recipe.stem.startswith("lora_")  # turns preservation on
    found = planned(f"experiment={recipe.stem}", *ranks, *trigger, *(more or "").split())
    assert 0.8 * int(gib) < found.gpu_bytes() / GIB <= int(gib)


def planned_as_json(*words):
    assert main(["plan", *words, "--json=plan.json"]) == 0
    return json.loads(Path("plan.json").read_text())


def test_its_hours_have_previews_and_its_verdict_the_host(capsys):
    size = ["data.frames=1", "data.height=64", "data.width=64", "model.layers=1", "--gpu=RTX4080"]
    found = planned_as_json(*size, "--host-memory=0.01")
    assert not found["fits"] and "not fit a host of 0.01 GiB" in capsys.readouterr().out
    # Nine previews of 16 passes, beside 2,400 steps of three.
    hours = found["estimated_hours"]
    assert hours["previews"] / hours["training"] == pytest.approx(9 * 16 / 7200, rel=0.05)


@pytest.mark.long
@pytest.mark.parametrize(
    ("gpu", "advised"),
    [
        ("RTX4090", {"adapter.base=fp8"}),
        ("RTX4080", {"data.offload_text_encoder=true", "data.frames=49"}),
    ],
)
def test_its_advice_fits_a_14b_lora_on_a_small_machine(gpu, advised):
    machine = [f"--gpu={gpu}", "--host-memory=31"]
    advice = planned_as_json("experiment=lora_wan_14b", *machine)["advice"]
    assert advice["fits"] and not advice["encode_first"]
    assert advised <= set(advice["overrides"])
