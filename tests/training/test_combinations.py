"""Tasks, adapters, optimizers and precisions together, sharded and resumed."""

from itertools import combinations, product
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.conditions import picture, write_dataset
from tests.support.fp4 import relative_error
from tests.support.layouts import LAYOUTS
from tests.support.runs import QAT, SMALL, series, train, train_in_child
from videodit.cli.main import main

FORMS = {
    "t2v": "task=t2v",
    "i2v": "task=i2v",
    "flf2v": "task=flf2v",
    "ti2v": "task=i2v model.variant=nano-ti2v",
    "a14b": "task=i2v model.variant=nano-a14b method.shift=9",
    "vace": "task=vace model.layers=3",
    "pairs": "task=pairs task.flow_from=source",
}
SWITCHES = {
    "qat": QAT,
    "lora": ["adapter=lora", "adapter.rank=4"],
    "8bit": ["optim=adamw8bit"],
    "ema": ["ema.decay=0.5", "optim.schedule=cosine", "optim.max_grad_value=0.01"],
    "dropout": [
        "model.attention_dropout=0.1", "model.ffn_dropout=0.1", "data.caption_dropout=0.3",
        "trainer.activation_checkpointing=full",
    ],
    "weighted": ["method.weighting=midpoint", "method.timesteps=mode", r"optim.freeze=^blocks\.0"],
}  # fmt: skip
# Each form runs with these switches on, and again with the others on.
HALVES = {
    "t2v": "qat lora 8bit",
    "i2v": "qat ema dropout",
    "flf2v": "lora ema weighted",
    "ti2v": "8bit dropout weighted",
    "a14b": "qat lora 8bit ema dropout",
    "vace": "qat lora weighted",
    "pairs": "qat 8bit ema",
}
ROWS = [(form, set(on.split())) for form, on in HALVES.items()]
ROWS += [(form, SWITCHES.keys() - on) for form, on in ROWS]


def test_the_rows_cover_every_pair_of_switches():
    for a, b in combinations(SWITCHES, 2):
        assert {(a in on, b in on) for _, on in ROWS} == set(product([True, False], repeat=2))


@pytest.fixture
def base(tmp_path):
    """An odd number of tokens, and fewer validation clips than two turns of two ranks."""
    rows = [
        {"video": [picture(5 * n + t, 48, 48) for t in range(5)]}
        | {"source_image": picture(n, 48, 48)}
        for n in range(3)
    ]
    return [
        *SMALL, f"data.train={write_dataset(tmp_path / 'data', rows)}", "data.height=48",
        "data.width=48", "data.global_batch_size=2", "trainer.max_steps=5", "validation.every=5",
        "validation.clips=1", "validation.loss_clips=3", "validation.timesteps=[250,950]",
        "validation.steps=1", "checkpoint.keep=0", "data.num_workers=0",
    ]  # fmt: skip


def exports(folder):
    return {f.relative_to(folder): load_file(f) for f in Path(folder).rglob("*.safetensors")}


def assert_same_exports(found, expected, tolerance=0):
    found, expected = exports(found), exports(expected)
    assert found.keys() == expected.keys()
    for file, tensors in expected.items():
        joined = [
            torch.cat([each[name].flatten() for name in tensors]) for each in (found[file], tensors)
        ]
        assert relative_error(*joined) <= tolerance, file


def tier(number):
    return () if number in (0, 4) else pytest.mark.long


@pytest.mark.parametrize(
    ("form", "on"),
    [
        pytest.param(form, on, id="-".join([form, *sorted(on)]), marks=tier(number))
        for number, (form, on) in enumerate(ROWS)
    ],
)
@pytest.mark.ci
def test_an_fsdp_run_resumes_exactly(base, form, on):
    switched = [setting for name in sorted(on) for setting in SWITCHES[name]]
    command = [*base, *FORMS[form].split(), *switched, *LAYOUTS["fsdp"]]
    assert train_in_child(*command, "run.dir=unbroken") == 0
    assert train_in_child(*command, "run.dir=run", "resume=unbroken/checkpoints/step-000002") == 0
    for key in ("train/loss", "val/loss", "val/ms_ssim"):
        assert series("run", key) == {n: v for n, v in series("unbroken", key).items() if n > 2}
    assert_same_exports("run/export", "unbroken/export")
    assert main(["export", "run", "offline"]) == 0
    assert_same_exports("offline", "run/export")


LORA, ONE_EXPERT = "adapter=lora adapter.rank=4", "model.train_experts=low_noise"
PARITY = [
    ("a14b", "fsdp", "ema.decay=0.5 optim.max_grad_value=0.01", pytest.mark.ci),
    ("vace", "ulysses", "", pytest.mark.ci),
    ("flf2v", "tensor", LORA, pytest.mark.ci),
    ("a14b", "zero3", f"{LORA} {ONE_EXPERT} ema.decay=0.5", pytest.mark.ci),
    ("a14b", "ddp", LORA, pytest.mark.long),
    ("ti2v", "ring", LORA, pytest.mark.long),
    ("pairs", "ulysses", "", pytest.mark.long),
    ("i2v", "ulysses-tensor", "model.heads=4", pytest.mark.long),
    ("vace", "tensor", LORA, pytest.mark.long),
    ("vace", "zero2", "optim.freeze=^blocks", pytest.mark.long),
    ("vace", "zero3", "optim.freeze=^blocks", pytest.mark.long),
    ("i2v", "offload", LORA, pytest.mark.long),
    ("t2v", "zero2", "optim=custom +optim.options.momentum=0.9", pytest.mark.long),
]


@pytest.mark.parametrize(
    ("form", "layout", "extra"), [pytest.param(*row, marks=mark) for *row, mark in PARITY]
)
def test_several_ranks_train_and_validate_as_one_process_does(base, form, layout, extra):
    command = [*base, *FORMS[form].split(), *extra.split(), "precision=fp32"]
    train("one", base=command)
    assert train_in_child(*command, *LAYOUTS[layout], "run.dir=run") == 0
    for key in ("train/loss", "train/grad_norm", "val/loss", "val/loss/950"):
        assert series("run", key) == pytest.approx(series("one", key), rel=2e-5), key
    assert_same_exports("run/export", "one/export", tolerance=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("layout", ["ddp", "tensor", "zero2", "zero3"])
def test_8_bit_state_and_dropout_resume_exactly_and_load_under_another_layout(base, layout):
    command = [*base, *SWITCHES["8bit"], *SWITCHES["dropout"], "optim.lr=0.02"]
    assert train_in_child(*command, *LAYOUTS[layout], "run.dir=unbroken") == 0
    resumed = [*command, "resume=unbroken/checkpoints/step-000002"]
    assert train_in_child(*resumed, *LAYOUTS[layout], "run.dir=run") == 0
    assert_same_exports("run/export", "unbroken/export")
    train("one", base=resumed)
    assert series("one")[5] == pytest.approx(series("run")[5], rel=0.02)
