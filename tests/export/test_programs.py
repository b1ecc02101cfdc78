"""What a card and a workflow say. `tests/engines` runs the engines' own code."""

import json
from pathlib import Path

import pytest
import torch

import videodit
from videodit.export.engines import Served, check_served, engines_for
from videodit.export.workflow import workflow_of


def nodes(words, kind, has_branch=False):
    graph = json.loads(workflow_of(videodit.compose(words.split()), "mine", has_branch))
    return [node["inputs"] for node in graph.values() if node["class_type"] == kind]


def test_each_of_two_experts_gets_its_own_file_branch_guidance_and_sigmas():
    words = "model.variant=t2v-a14b validation.steps=4 validation.shift=9"
    words += " validation.guidance=4 validation.guidance_2=3"
    sigmas = [json.loads(f"[{node['sigmas']}]") for node in nodes(words, "ManualSigmas")]
    assert sigmas == [[1, pytest.approx(27 / 28, abs=1e-6), 0.9, 0.75], [0.75, 0]]
    samplers = [(node["cfg"], node["add_noise"]) for node in nodes(words, "SamplerCustom")]
    assert samplers == [(4, True), (3, False)]
    for kind, key in [("UNETLoader", "unet_name"), ("LoraLoaderBypassModelOnly", "lora_name")]:
        high, low = (node[key] for node in nodes(words, kind, has_branch=True))
        assert "high_noise" in high and "low_noise" in low


def test_a_students_workflow_has_its_three_steps_and_no_guidance():
    words = "model.variant=t2v-1.3b method=dmd2"
    assert nodes(words, "KSamplerSelect") == [{"sampler_name": "lcm"}]
    assert json.loads(f"[{nodes(words, 'ManualSigmas')[0]['sigmas']}]") == [1, 0.757, 0.522, 0]
    assert nodes(words, "SamplerCustom")[0]["cfg"] == 1


@pytest.mark.parametrize(
    ("words", "form", "numbers", "engines"),
    [
        ("model.variant=t2v-14b", "modelopt", ["NVFP4"], ["SGLang", "TensorRT-LLM"]),
        ("model.variant=t2v-14b", "vllm-omni", ["NVFP4", "FP8"], ["vLLM-Omni"]),
        ("model.variant=t2v-14b", "modelopt", ["W4A16_NVFP4"], "--format vllm-omni for vLLM-Omni"),
        ("model.variant=t2v-1.3b model.sparsity=0.8", "vllm-omni", ["NVFP4"], "other tiles"),
        ("model.variant=vace-1.3b task=vace", "modelopt", ["NVFP4"], "cannot run"),
    ],
)
def test_an_export_names_the_engines_that_run_it_or_is_refused(words, form, numbers, engines):
    served = Served(videodit.compose(words.split()), form, numbers)
    if isinstance(engines, str):
        with pytest.raises(videodit.UserError, match=engines):
            check_served(served)
    else:
        check_served(served)
        assert list(engines_for(served)) == engines


def test_vllm_omnis_format_samples_here_as_the_stock_one_does(run):
    model = videodit.load(run())
    outs = [model.export(form, form, dtype="fp32") for form in ("nvfp4", "vllm-omni")]
    assert torch.equal(*(videodit.load(out).sample("a fox").pixels for out in outs))
    assert "vllm serve" in Path("vllm-omni/README.md").read_text()
