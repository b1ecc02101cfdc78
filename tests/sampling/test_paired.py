"""Paired rounding in the sampler, for each family and task, and in a stock diffusers pipeline."""

import re
from pathlib import Path

import pytest
import torch
from PIL import Image

import videodit
from tests.support.conditions import picture
from tests.support.fp4 import relative_error
from tests.support.pipelines import stock_pipeline
from tests.support.runs import ROOT
from videodit.cli.main import main
from videodit.sampling import Guidance, join_conditions, sample

CI = pytest.mark.ci
GUIDED = {"guidance": 5, "negative_prompt": "dull", "frames": 5, "height": 32, "width": 32}
LTX2_SIZES = {"frames": 9, "height": 64, "width": 64}


def calls(model, **options):
    """The arguments and the result of each pass of a guided sample."""
    found = []
    with model.denoiser.register_forward_hook(lambda _, *both: found.append(both)):
        model.sample("a cat", **GUIDED | options)
    return found


def batches(model, **options):
    return [len(sigma) for (_, _, sigma, _), _ in calls(model, **options)]


@pytest.mark.parametrize(
    ("kind", "precision"),
    [
        ("t2v", "nvfp4_qat"),
        pytest.param("t2v", "fp8", marks=CI),
        pytest.param("t2v", "int8", marks=CI),
        *(pytest.param(k, "nvfp4_qat", marks=CI) for k in ("2.0", "flf2v", "ti2v", "vace")),
    ],
)
def test_a_pair_is_the_two_passes_with_less_error_in_their_difference(
    tiny, tiny_ltx2, kind, precision
):
    source, exact = (tiny_ltx2 if kind == "2.0" else tiny)(kind), "precision.compute_dtype=fp32"
    Image.fromarray(picture(0)).save("still.png")
    files = {"flf2v": {"images": ["still.png"] * 2}, "ti2v": {"images": ["still.png"]}}
    files["vace"] = {"references": ["still.png"]}
    model = videodit.load(source, [f"precision={precision}", exact])
    dense = videodit.load(source, [exact])
    options = {"steps": 1, **files.get(kind, {})} | (LTX2_SIZES if kind == "2.0" else {})

    ((joined, paired),) = calls(model, **options)
    wanted, apart = (
        [velocity for _, velocity in calls(each, paired=each is dense, **options)]
        for each in (dense, model)
    )
    assert paired.keys() == ({"video", "audio"} if kind == "2.0" else {"video"})
    with torch.no_grad():
        unrounded = dense.denoiser(*joined)
    for modality, both in paired.items():
        right = torch.cat([velocity[modality] for velocity in wanted])
        torch.testing.assert_close(unrounded[modality], right, atol=1e-4, rtol=1e-4)
        errors = (
            relative_error(torch.sub(*found.chunk(2)), torch.sub(*right.chunk(2)))
            for found in (both, torch.cat([velocity[modality] for velocity in apart]))
        )
        assert next(errors) < next(errors)


def test_only_guided_steps_that_round_activations_pair_and_the_summary_says_so(run, capsys):
    model, said = videodit.load(run()), "guidance's passes paired"
    assert batches(model, steps=3, dense_first_steps=1) == [1, 1, 2, 2]
    assert batches(model, steps=1, guidance=1, negative_prompt="") == [1]
    assert batches(model, steps=1, paired=False) == [1, 1]
    assert said in model.describe(guidance=2) and said not in model.describe(guidance=1)
    for override in ("precision=bf16", "precision.weight_only=true", "validation.paired=false"):
        other = videodit.load(run(), [override])
        assert batches(other, steps=1) == [1, 1] and said not in other.describe(guidance=2)
    words = ["sample", str(run()), "--prompt=a cat", "--out=cat.mp4", "--guidance=2", "--force"]
    for flags in ([], ["--no-paired"]):
        capsys.readouterr()
        assert main([*words, *flags]) == 0
        assert (said in " ".join(capsys.readouterr().out.split())) == (not flags)


def test_a_cache_skips_what_it_would_and_each_step_with_both_passes_pairs(run):
    model = videodit.load(run())
    assert batches(model, steps=10, cache="cfg") == [2, 2, 2, 2, 1, 1, 1, 1, 2, 2]
    paired = batches(model, steps=20, shift=20, cache="sen")
    assert set(paired) == {2} and len(paired) < 20


def test_conditions_are_joined_positive_first_and_one_negative_serves_every_sample():
    positive = {"text": torch.tensor([[1.0], [2.0]]), "fps": torch.tensor([16, 24])}
    joined = join_conditions(positive, {"text": torch.tensor([[0.0]])})
    assert joined["text"].flatten().tolist() == [1, 2, 0, 0]
    assert joined["fps"].tolist() == [16, 24, 16, 24]
    assert join_conditions(positive, {"mask": torch.ones(1)}) is None


def test_texts_of_other_lengths_run_as_two_passes_with_one_warning(run, capsys):
    model = videodit.load(run())
    (((_, latents, _, conditions), _),) = calls(model, steps=1, guidance=1, negative_prompt="")
    guidance = Guidance(5.0, {"text": conditions["text"][:, :3].flip(1)})
    capsys.readouterr()
    found, expected = (
        sample(model.denoiser, latents, conditions, [1.0, 0.5, 0.0], guidance, paired=paired)
        for paired in (True, False)
    )
    assert torch.equal(found["video"], expected["video"])
    assert " ".join("".join(capsys.readouterr()).split()).count("are rounded apart") == 1


@pytest.mark.parametrize("paired", [True, False])
def test_a_pair_that_does_not_fit_names_the_setting(run, monkeypatch, capsys, paired):
    def no_room(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    words = ["sample", str(run()), "--prompt=a cat", "--out=cat.mp4", "--guidance=2"]
    monkeypatch.setattr("videodit.quant.linear.GemmLinear.forward", no_room)
    assert main([*words, "--paired" if paired else "--no-paired"]) != 0
    assert ("validation.paired=false" in "".join(capsys.readouterr())) == paired


def test_the_docs_example_guides_as_the_stock_pipeline_does_and_pairs(tiny_wan):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/precision.md").read_text(), re.DOTALL)
    (example,) = (block for block in blocks if "WanPipeline" in block)
    Path("RUN").mkdir()
    Path("RUN/export").symlink_to(tiny_wan)
    exec(example, names := {})

    def latents(pipeline, **options):
        sizes = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
        source = torch.Generator().manual_seed(0)
        return pipeline("A fox", generator=source, output_type="latent", **sizes, **options).frames

    stock, pipeline = stock_pipeline(tiny_wan), names["pipeline"]
    wanted = latents(stock, negative_prompt="blurry", guidance_scale=5)
    with names["prepared"].quantizing(False):
        torch.testing.assert_close(latents(pipeline, guidance_scale=1), wanted, atol=1e-4, rtol=0)
    with videodit.quant.paired(pipeline.transformer):
        paired = latents(pipeline, guidance_scale=1)
    assert (paired - wanted).norm() < (latents(pipeline, guidance_scale=1) - wanted).norm()
