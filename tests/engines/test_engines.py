"""A card's commands, through the engines' own code: see `host.py`."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import videodit
from tests.support.conditions import picture
from tests.support.models import FP32
from tests.support.pipelines import save_tiny_wan
from tests.support.runs import ROOT
from tests.support.videos import write_clips
from videodit.assembly import assemble
from videodit.cli.main import main
from videodit.core.chunks import as_chunks, read_each
from videodit.parallel import SingleDevice
from videodit.parallel.mesh import Mesh
from videodit.quant.calibration import effort
from videodit.runs.saved import SavedModel
from videodit.sampling import sample

pytestmark = pytest.mark.ci
HOSTS = {"vLLM-Omni": "vllm_omni_host", "SGLang": "sglang_host"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
OFFLINE |= {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture(scope="module")
def engine():
    """From an engine's name and an export to the calls of its transformers, under the card."""
    with ExitStack() as stack:

        @cache
        def host(name):
            read, write = os.pipe()
            command = [sys.executable, "-m", f"tests.engines.{HOSTS[name]}", str(write)]
            options = {"cwd": ROOT, "env": os.environ | OFFLINE, "pass_fds": [write], "text": True}
            process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, **options)
            )
            os.close(write)
            return process.stdin, stack.enter_context(os.fdopen(read))

        def run(name, folder):
            Image.fromarray(picture(0)).save("start.png")
            jobs, answers = host(name)
            job = {"folder": str(Path.cwd()), "commands": commands_in(folder, name)}
            print(json.dumps(job), file=jobs, flush=True)
            status = answers.readline()
            assert status, "the host has ended"
            assert status == "0\n", Path("engine.log").read_text()[-1200:]
            return torch.load("calls.pt")

        yield run


def commands_in(folder, engine):
    """Have a shell split the card's commands for an engine into their words."""
    card = Path(folder, "README.md").read_text()
    script = re.search(rf"\*\*{engine}\.\*\*.*?```sh\n(.*?)```", card, re.S)[1]
    echoes = (
        f"{n}() {{ printf '%s\\0' {n} \"$@\"; printf '\\1'; }}" for n in ("vllm", "curl", "sglang")
    )
    script = "\n".join([*echoes, script.replace("THIS_FOLDER", str(Path(folder).absolute()))])
    printed = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=True)
    return [command.split("\0")[:-1] for command in printed.stdout.split("\1")[:-1]]


def export(source, form, *words):
    rounding = [] if form == "diffusers" else ["--nearest", "--calibration-passes=1"]
    flags = [f"--format={form}", "--dtype=fp32", *rounding]
    assert main(["export", str(source), "out", *flags, *words]) == 0
    return Path("out")


def decoded_model(folder):
    """Our denoiser on the export's decoded weights and branch, with activations left dense."""
    saved = SavedModel.open(str(folder.absolute()))
    family = saved.config.model.attending_to_all()
    return saved.config, assemble(
        family, videodit.compose(["precision=bf16"]).precision, SingleDevice(), FP32, Mesh(),
        experts=dict.fromkeys(family.experts()),
        weights=lambda expert: as_chunks(read_each(saved.merged_weights((), expert))),
    )  # fmt: skip


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def check_steps(calls, config, model):
    """Assert that the engine went through our sigmas, each with our expert."""
    sigmas = config.validation.schedule(model.geometry.tokens(config.data.shape))
    steps = list({float(c["timestep"].max()): c["expert"] for c in calls}.items())
    assert [step for step, _ in steps] == pytest.approx([1000 * s for s in sigmas[:-1]], abs=2)
    assert [expert for _, expert in steps] == list(map(model.expert_at, sigmas[:-1]))
    return sigmas


@torch.no_grad()
def check_wan(calls, folder):
    config, model = decoded_model(folder)
    keys = ("hidden_states", "timestep", "encoder_hidden_states", "encoder_hidden_states_image")
    errors = [
        error(c["result"], model.get_submodule(c["expert"])(**{k: c[k] for k in keys if k in c})[0])
        for c in calls
    ]
    print(f"largest error of a forward pass: {max(errors):.1e}")
    assert max(errors) < 1e-3
    sigmas, sampler = check_steps(calls, config, model), config.validation
    assert len(calls) == sampler.steps * (1 + sampler.is_guided)
    if config.task.label == "t2v" and sampler.solver != "renoise":  # the guidance and the solver
        seen, (positive, negative) = [], ({"text": c["encoder_hidden_states"]} for c in calls[:2])
        model.register_forward_pre_hook(lambda _, given: seen.append(given[1]["video"]))
        guidance, noise = sampler.guide(list(model.windows), negative), calls[0]["hidden_states"]
        sample(model, {"video": noise}, positive, sigmas, guidance, solver=sampler.solver)
        # Their UniPC starts from a slightly lower sigma, which shows in so few steps.
        assert error(calls[-1]["hidden_states"] - noise, seen[-1] - noise) < 0.06


STEPS = "validation.steps=5"
STUDENT = "validation.solver=renoise validation.steps=3 validation.sigmas=[1,0.757,0.522] "
STUDENT += "validation.shift=1 validation.guidance=1"
DENSE_LAYERS = "precision=nvfp4_qat precision.first_blocks=1 precision.exclude=ffn.net.2|attn1.to_"
MIXED = "precision=nvfp4_qat precision.first_blocks=1 precision.edge_precision=fp8"
TWO_SCALES = "validation.guidance_2=2 validation.shift=8"
FOR_BOTH = {
    "nvfp4": ("t2v", ""),
    "fp8": ("t2v", "precision=fp8"),
    "dense layers": ("t2v", DENSE_LAYERS),
    "mixed": ("t2v", MIXED),
    "two experts": ("t2v-a14b", TWO_SCALES),
    "student": ("t2v", STUDENT),
    "i2v": ("i2v", "task=i2v"),
    "i2v with two experts": ("i2v-a14b", f"task=i2v {TWO_SCALES}"),
    "ti2v from text": ("ti2v", "task=t2v"),
    "ti2v from a picture": ("ti2v", "task=i2v"),
}
FOR_VLLM_OMNI = {
    "rows": ("t2v", "precision=fp8 precision.scaling=row"),
    "weight_only": ("t2v", "precision=nvfp4_qat precision.weight_only=true"),
    "euler": ("t2v", "validation.solver=euler"),
}
FORMATS = {"vLLM-Omni": "vllm-omni", "SGLang": "modelopt"}
WANS = [
    pytest.param(name, *case, id=f"{name} {n}") for name in HOSTS for n, case in FOR_BOTH.items()
]
WANS += [pytest.param("vLLM-Omni", *case, id=f"vLLM-Omni {n}") for n, case in FOR_VLLM_OMNI.items()]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    clips = write_clips(tmp_path_factory.mktemp("clips"), 1, frames=9)
    return [f"data.train={clips}", "data.frames=9", "data.height=64", "data.width=64", STEPS]


@pytest.mark.parametrize(("name", "kind", "words"), WANS)
def test_a_packed_wan_is_sampled_as_ours(engine, tiny, small, name, kind, words):
    source = tiny(kind)
    if kind == "i2v":  # SGLang counts on the real number of CLIP's tokens
        source = save_tiny_wan(Path("base"), kind, image_size=224)
    folder = export(source, FORMATS[name], *small, *words.split())
    check_wan(engine(name, folder), folder)


@pytest.mark.parametrize("name", HOSTS)
def test_a_dense_wan_is_too_and_its_texts_stay_texts(engine, tiny_wan, small, name):
    text = "@a 'b' $(c) `d` \"e\" --f"
    folder = export(tiny_wan, "diffusers", *small, f"validation.negative_prompt={text}")
    assert any(word.endswith(f"prompt={text}") for word in commands_in(folder, name)[-1])
    check_wan(engine(name, folder), folder)


@pytest.mark.parametrize(
    ("name", "kind"), [("vLLM-Omni", "t2v"), ("vLLM-Omni", "t2v-a14b"), ("SGLang", "t2v")]
)
def test_a_branch_runs_beside_the_packed_weights(engine, tiny, small, name, kind, monkeypatch):
    monkeypatch.setitem(effort.EFFORTS, "quick", effort.Effort(4, 512, 2))
    flags = ["--rank=2", "--effort=quick", "--samples=2", "--seeds=0", "--dtype=fp32"]
    assert (
        main(["quantize", str(tiny(kind)), "out", f"--format={FORMATS[name]}", *flags, *small]) == 0
    )
    assert SavedModel.open("out").has_branch
    check_wan(engine(name, Path("out")), Path("out"))


@pytest.mark.parametrize(
    ("name", "version", "form", "words"),
    [
        ("vLLM-Omni", "2.0", "vllm-omni", ""),
        ("vLLM-Omni", "2.0", "diffusers", ""),
        ("vLLM-Omni", "2.0", "vllm-omni", "task=i2v"),
        ("vLLM-Omni", "2.0", "vllm-omni", "model.variant=distilled validation.steps=8"),
        ("vLLM-Omni", "2.3", "vllm-omni", f"{MIXED} precision.layers=all"),
        ("SGLang", "2.0", "modelopt", "validation.shift=tokens"),
        (
            "SGLang",
            "2.0",
            "modelopt",
            "validation.shift=tokens task=i2v model.cross_timestep=false",
        ),
    ],
)
@torch.no_grad()
def test_an_ltx2_is_sampled_as_ours(engine, tiny_ltx2, small, name, version, form, words):
    folder = export(tiny_ltx2(version), form, *small, *words.split())
    if name == "SGLang":  # the released Gemma has these names, which transformers has since changed
        file = folder / "text_encoder/model.safetensors"
        tensors = {
            k.replace("tower.", "tower.vision_model."): t for k, t in load_file(file).items()
        }
        save_file(tensors, "renamed")
        Path("renamed").replace(file)
    calls, (config, model) = engine(name, folder), decoded_model(folder)
    check_steps(calls, config, model)
    sampler, encoder = config.validation, config.model.load_text_encoder(FP32)
    texts = [encoder.encode(text) for text in ("PROMPT", sampler.negative_prompt)]
    for call in calls[:2]:
        assert len(call["result"]) == 1 + sampler.is_guided  # and no other kind of guidance
        video = call["hidden_states"][:1].transpose(1, 2).unflatten(2, (2, 2, 2))
        latents = {"video": video, "audio": call["audio_hidden_states"][:1]}
        others = {"fps": torch.tensor([config.data.fps]).float(), "sounding": torch.tensor([True])}
        if config.task.label == "i2v":
            others["given"] = torch.tensor([[True, False]])
        sigma = call["timestep"].max().view(1) / 1000
        for text in texts[: len(call["result"])]:
            ours = model("transformer", latents, sigma, text | others)["video"].flatten(2)[0].T
            least = min(error(theirs, ours) for theirs in call["result"])
            print(f"error of a forward pass: {least:.1e}")
            assert least < 2e-3
