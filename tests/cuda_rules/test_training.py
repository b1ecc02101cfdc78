"""Training under CUDA's rules: see `device.py`."""

from pathlib import Path

import pytest

from tests.support import ltx2
from tests.support.layouts import LAYOUTS
from tests.support.runs import QAT, SMALL, series, train

pytestmark = pytest.mark.ci

STEPS = [
    "trainer.accelerator=cuda", "trainer.max_steps=4", "checkpoint.every=0", "data.num_workers=0",
    "precision.compute_dtype=auto", "run.dir=run",
]  # fmt: skip
VALIDATED = ["validation.every=4", "validation.timesteps=[500]"]
WAN, LTX2 = ["train", *SMALL, *STEPS], ["train", *ltx2.NANO, *ltx2.SHORT, *STEPS]
FP4 = " ".join(QAT)
DIAGNOSED = "log.quantization_every=4"
LAYERS = 20
"""The linears in the two blocks of `SMALL`."""

SETTINGS = {
    "dense": "",
    "qat": f"{FP4} ema.decay=0.9 {DIAGNOSED} checkpoint.asynchronous=true",
    "sparse": f"{FP4} model.sparsity=0.5 data.width=160 trainer.sparse_attention=gathered",
    "damped": "precision=nvfp4_qat precision.start=0",
    "static": f"{FP4} precision.activation_scale=static precision.static_start=2 {DIAGNOSED}",
    "fp8": f"precision=fp8 {DIAGNOSED}",
    "mxfp4": f"precision=mxfp4 precision.stochastic_rounding=true {DIAGNOSED}",
    "int8": f"precision=int8 precision.rotate=false {DIAGNOSED}",
    "rotated": f"precision=int8 {DIAGNOSED} callbacks.export.formats=[comfyui]",
    "int8-base": "adapter=lora adapter.base=int8 trainer.activation_checkpointing=full",
    "attention": "precision=nvfp4_attn_qat precision.start=0 "
    "trainer.activation_checkpointing=attention",
    "lora": f"{FP4} adapter=lora optim=adamw8bit callbacks.export.formats=[nvfp4,comfyui,lora]",
    "nvfp4-base": "adapter=lora adapter.base=nvfp4 trainer.offload_weights=blocks "
    "trainer.activation_checkpointing=offload",
    "preserved": "adapter=lora method.preservation_weight=1 method.guidance=3 "
    "method.guidance_schedule=sigma trainer.activation_checkpointing=full",
    "fp8-base": "adapter=lora adapter.base=fp8 trainer.activation_checkpointing=matmul",
    "experts": "task=i2v model.variant=nano-a14b method.shift=9 adapter=lora "
    "trainer.offload_weights=idle_expert",
    "flf2v": "task=flf2v method.weighting=midpoint method.timesteps=mode data.caption_dropout=0.5",
    "ti2v": "task=i2v model.variant=nano-ti2v method.weighting=min_snr model.attention_dropout=0.1 "
    "trainer.activation_checkpointing=full",
    "vace": f"task=vace {FP4} validation.guidance=3 validation.solver=unipc validation.cache=cfg",
    "pairs": "task=pairs task.flow_from=source data.frames=1 validation.guidance=2 "
    "validation.cache=sen validation.guidance_rescale=0.5",
}


def assert_lean(rank, waits=1):
    """A step waits for the device once, and all attention is in bf16."""
    assert rank.in_step("wait").total() == waits, rank.in_step("wait")
    assert not [kind for kind in rank.in_step("attention") if "float32" in kind]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return train(tmp_path_factory.mktemp("dense"), "optim.lr=0.02").dir


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_step_of_wan_waits_once_and_attends_in_bf16(cuda, settings):
    assert_lean(*cuda(WAN, VALIDATED, settings))


@pytest.mark.parametrize(
    "settings",
    [
        f"{FP4} task.first_frame=0.5 validation.guidance=3",
        "task=i2v adapter=lora trainer.activation_checkpointing=full",
    ],
    ids=["qat", "i2v"],
)
def test_a_step_of_ltx2_waits_once_and_attends_in_bf16(cuda, settings):
    assert_lean(*cuda(LTX2, VALIDATED, settings))


@pytest.mark.parametrize(
    ("settings", "roles"),
    [
        (f"{FP4} method.teacher_weight=0.5 data.batch_size=2", 1),
        (f"method=dmd2 {FP4} method.student_every=1 method.guidance=2", 2),
        ("method=dmd2 method.rollout=simulate method.student_every=1 adapter=lora", 2),
    ],
    ids=["teacher", "dmd2", "dmd2-lora"],
)
def test_a_step_with_a_teacher_waits_once_for_each_role_that_learns(cuda, dense, settings, roles):
    assert_lean(*cuda(WAN, VALIDATED, settings, [f"init_from={dense}"]), waits=roles)


@pytest.mark.parametrize("name", ["qat", "static", "lora"])
def test_a_resumed_run_has_the_losses_of_an_unbroken_one(cuda, name):
    settings = f"{SETTINGS[name]} checkpoint.every=2 checkpoint.keep=0"
    cuda(WAN, settings)
    cuda(WAN, settings, "run.dir=fork resume=run/checkpoints/step-000002")
    assert series("fork")[4] == series("run")[4]


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        ("ddp", SETTINGS["qat"]),
        ("ddp", SETTINGS["nvfp4-base"]),
        ("fsdp", SETTINGS["static"]),
        ("ulysses", ""),
        ("ring", ""),
        ("tensor", f"{FP4} adapter=lora"),
        ("ulysses-ring", ""),
        ("hsdp", ""),
    ],
    ids=lambda value: value if value in LAYOUTS else "",
)
def test_every_rank_waits_once_and_sends_activations_in_bf16(cuda, layout, settings):
    count = 4 if "trainer.devices=4" in LAYOUTS[layout] else 2
    for rank in cuda(WAN, LAYOUTS[layout], settings, ranks=count):
        assert_lean(rank)
        sent = [kind for kind in rank.in_step("collective") if kind.startswith("alltoall")]
        assert sent == ["alltoall_base_ BFloat16"] * ("ulysses" in layout or layout == "ring")


def test_fsdp_offloads_to_the_host_with_an_ema_and_clipping(cuda):
    settings = f"{FP4} ema.decay=0.9 optim.max_grad_value=0.1"
    cuda(WAN, LAYOUTS["offload"], VALIDATED, settings, ranks=2)
    assert list(series("run")) == [1, 2, 3, 4]


@pytest.mark.parametrize("family", [WAN, LTX2], ids=["wan", "ltx2"])
def test_ulysses_gives_flash_attention_3_bf16(cuda, family):
    for rank in cuda(family, LAYOUTS["ulysses"], "trainer.attention=flash3", ranks=2, flash3=True):
        assert rank.in_step("attention")["flash3 torch.bfloat16"] >= 4


def test_every_rank_uses_the_chosen_attention_backend(cuda):
    for rank in cuda(WAN, LAYOUTS["ddp"], "trainer.attention=flash", ranks=2):
        assert rank.in_step("attention") == {"FLASH_ATTENTION torch.bfloat16": 4}


@pytest.mark.parametrize("precision", ["", FP4, "precision=int8"], ids=["dense", "nvfp4", "int8"])
def test_checkpointing_repeats_only_the_gemms_that_its_mode_drops(cuda, precision):
    def gemms(mode):
        (rank,) = cuda(WAN, precision, f"trainer.activation_checkpointing={mode} run.dir={mode}")
        found = rank.in_step("gemm")  # INT8's rotations are small GEMMs too, and always repeat
        return found["_int_mm Char"] if "int8" in precision else found.total()

    once = gemms("none")
    repeated = {mode: gemms(mode) - once for mode in ("matmul", "attention", "full")}
    assert repeated == {"matmul": 0, "attention": LAYERS, "full": LAYERS}


@pytest.mark.parametrize(("mode", "passes"), [("none", 1), ("matmul", 1), ("full", 2)])
def test_on_blackwell_checkpointing_keeps_the_fp4_products(cuda, mode, passes):
    (rank,) = cuda(WAN, FP4, f"trainer.activation_checkpointing={mode}", capability=(10, 0))
    assert rank.in_step("flashinfer")["mm_fp4"] == passes * LAYERS
    assert_lean(rank)


@pytest.mark.long
def test_auto_has_every_rank_keep_what_a_plan_says_fits(cuda):
    """Nothing fits the smaller card, and all of this run the larger."""
    settings = "trainer.activation_checkpointing=auto data.height=128 data.width=128"
    counts = []
    for mib in (256, 80_000):
        ranks = cuda(
            WAN,
            LAYOUTS["fsdp"],
            settings,
            f"run.dir={mib} data.frames=121 trainer.max_steps=2",
            ranks=2,
            memory=mib * 2**20,
        )
        counts.append([rank.in_step("gemm", step=1).total() for rank in ranks])
    assert counts[0] == [count + LAYERS for count in counts[1]]
    assert "could not be planned" not in Path("log").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (WAN, "precision=nvfp4_attn_qat precision.start=0 trainer.activation_checkpointing=matmul"),
        (WAN, "precision=int8 precision.layers=ffn adapter=lora"),
        (WAN, "precision=fp8 precision.layers=ffn"),
        (LTX2, FP4),
    ],
    ids=["nvfp4", "int8-lora", "fp8", "ltx2"],
)
def test_a_compiled_block_has_nothing_that_a_cuda_graph_cannot_replay(cuda, family, settings):
    (rank,) = cuda(family, settings, "trainer.compile=true")
    assert_lean(rank)
    assert set(rank.in_all("graph")) == {"safe"}
