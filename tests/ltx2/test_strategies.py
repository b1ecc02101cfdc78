"""Layouts of ranks against one process, on a dataset of silent and sounding clips."""

import functools

import pytest

from tests.support.layouts import LAYOUTS, assert_same_training
from tests.support.ltx2 import SHORT
from tests.support.runs import QAT, series, train
from tests.support.sounds import write_mixed

CI, LONG = pytest.mark.ci, pytest.mark.long
KINDS = {
    "joint": ["task.first_frame=0.5"],
    "video": ["model.audio=false", "task=i2v", "trainer.activation_checkpointing=none"],
    "lora": ["adapter=lora", "adapter.rank=4"],
}
PRECISIONS = {
    "nvfp4": [*QAT, "precision.layers=all"],
    "attention": [*QAT, "precision=nvfp4_attn_qat"],
    "lora": [*QAT, *KINDS["lora"]],
    "fp8": ["precision=fp8", "precision.layers=all"],
    "mxfp4": ["precision=mxfp4"],
}


@pytest.fixture(scope="module")
def base(tiny_ltx2, tmp_path_factory):
    """2.3 has all the layers of 2.0's blocks, and more. Its 27 tokens do not divide."""
    clips = write_mixed(tmp_path_factory.mktemp("clips"))
    return [
        "model=ltx2", f"model.pretrained={tiny_ltx2('2.3')}", *SHORT, f"data.train={clips}",
        "data.frames=17", "data.fps=24", "data.height=96", "data.width=96",
        "data.global_batch_size=2",
        "trainer.max_steps=3", "optim.lr=1e-3", "log.sample_keys=true", "validation.every=3",
        "validation.steps=1", "validation.guidance=1", "validation.loss_clips=0",
    ]  # fmt: skip


@pytest.fixture(scope="module")
def alone(base, tmp_path_factory):
    return functools.cache(
        lambda *more: train(tmp_path_factory.mktemp("one"), *more, base=base).dir
    )


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param("joint", "ulysses", marks=CI),
        pytest.param("joint", "fsdp", marks=CI),
        pytest.param("joint", "zero3", marks=CI),
        pytest.param("video", "ddp", marks=CI),
        *(pytest.param("joint", n, marks=LONG) for n in ("ddp", "ring", "ulysses-ring", "tensor")),
        *(pytest.param("video", n, marks=LONG) for n in ("fsdp", "ulysses", "zero2", "zero3")),
        pytest.param("lora", "shard-tensor", marks=LONG),
    ],
)
def test_fp32_training_equals_one_process(base, alone, kind, layout):
    train("run", *KINDS[kind], *LAYOUTS[layout], base=base)
    assert_same_training("run", alone(*KINDS[kind]), tolerance=2e-5)


@pytest.mark.parametrize(
    ("precision", "layout"),
    [
        pytest.param("attention", "ulysses", marks=CI),
        pytest.param("fp8", "ulysses", marks=CI),
        pytest.param("mxfp4", "fsdp", marks=LONG),
        pytest.param("lora", "fsdp", marks=LONG),
        pytest.param("nvfp4", "tensor", marks=LONG),
        pytest.param("nvfp4", "zero3", marks=LONG),
    ],
)
def test_a_quantized_step_equals_one_process_and_differs_from_dense(base, alone, precision, layout):
    once = ["trainer.max_steps=1", "validation.every=0"]
    train("run", *once, *PRECISIONS[precision], *LAYOUTS[layout], base=base)
    for key in ("train/loss", "train/grad_norm"):
        runs = "run", alone(*once, *PRECISIONS[precision]), alone(*once)
        found, expected, dense = (series(run, key)[1] for run in runs)
        assert abs(found - expected) < 0.1 * abs(dense - expected)


@pytest.mark.parametrize(
    "layout", [pytest.param("ulysses", marks=CI), pytest.param("tensor", marks=LONG)]
)
def test_25_with_clean_frames_equals_one_process(base, alone, tiny_ltx2, layout):
    settings = (f"model.pretrained={tiny_ltx2('2.5')}", "task=i2v", "validation.every=0")
    train("run", *settings, *LAYOUTS[layout], base=base)
    assert_same_training("run", alone(*settings))
