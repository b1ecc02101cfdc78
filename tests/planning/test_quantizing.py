"""`videodit plan --quantize`."""

import json
from pathlib import Path

import pytest

import videodit
from tests.support.runs import SMALL
from videodit.cli.main import main
from videodit.ptq.plan import Machine, Plan
from videodit.ptq.report import ReportSize
from videodit.quant import NVFP4QAT
from videodit.quant.calibration.effort import EFFORTS

GIB = 2**30


def planned(*arguments):
    assert main(["plan", *arguments, "--json=plan.json"]) == 0
    return json.loads(Path("plan.json").read_text())


@pytest.mark.parametrize(
    ("steps", "prompts", "seeds", "expected"),
    [
        (50, 4, None, (2, 1, 10, 1000)),
        (12, 4, None, (4, 2, 40, 960)),
        (2, 4, None, (4, 3, 60, 240)),
        (200, 4, None, (1, 1, 5, 2000)),
        (50, 4, 2, (4, 2, 40, 4000)),
    ],
)
def test_a_report_of_five_guided_rows_keeps_to_its_budget(steps, prompts, seeds, expected):
    config = videodit.compose([*SMALL, "validation.guidance=4", f"validation.steps={steps}"])
    assert ReportSize.of(config, NVFP4QAT(), prompts, seeds) == expected


@pytest.mark.ci
def test_it_offloads_unpairs_and_refuses_as_the_gpu_shrinks():
    config = videodit.compose(
        [*SMALL, "validation.guidance=4", "data.height=2048", "data.width=2048"]
    )

    def plan_for(gpu_bytes, ranks=1):
        machine = Machine("H100", 1e12, gpu_bytes, ranks=ranks)
        size = ReportSize.of(config, NVFP4QAT(), seeds=0)
        return Plan.of(config, NVFP4QAT(), EFFORTS["standard"], 0, size, machine)

    roomy = plan_for(80 * GIB)
    assert roomy.has_pairs and not (roomy.offloads_sampling or roomy.offloads_calibration)
    alone, shared = roomy.phases, plan_for(80 * GIB, ranks=2).phases
    assert shared["sampling"].seconds == pytest.approx(alone["sampling"].seconds / 2)
    assert shared["tuning"].seconds == alone["tuning"].seconds
    tiny = plan_for(GIB)
    with pytest.raises(videodit.UserError, match=r"of the GPU's 1\.0 GiB: .*data\.frames"):
        tiny.check(2**60, "here")
    tight = plan_for(tiny.gpu_bytes("tuning") - 1)
    assert tight.offloads_calibration and not tight.has_pairs
    assert tight.phases["tuning"].passes == alone["tuning"].passes // 2


@pytest.mark.ci
def test_more_blocks_take_more_of_the_host_and_hardly_more_of_the_device():
    few, many = (
        planned(*SMALL, "model.ffn_dim=4096", f"model.layers={n}", "--quantize=quick")["phases"]
        for n in (2, 8)
    )
    block = 4 * 2 * 32 * 4096
    for phase in ("sampling", "folding", "rounding", "tuning"):
        assert many[phase]["device"] - few[phase]["device"] < block
        assert many[phase]["host"] > few[phase]["host"]


@pytest.mark.long
def test_a_14b_model_is_quantized_on_a_card_of_24_gb():
    size = ["data.height=480", "data.width=832"]
    found = planned("model.variant=t2v-14b", *size, "--quantize=thorough", "--gpu-memory=24")
    assert found["fits"] and found["gpu_bytes"] < 22 * GIB
