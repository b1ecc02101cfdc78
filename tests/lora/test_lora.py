import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from diffusers import WanTransformer3DModel
from lightning.pytorch import Callback
from safetensors.torch import load_file, save_file

from tests.support.fp4 import relative_error
from tests.support.models import denoiser
from tests.support.original import original_name
from tests.support.pipelines import stock_pipeline
from tests.support.runs import QAT, callback, exported_weights, series, train
from videodit import UserError, quant
from videodit.cli.main import main
from videodit.lora.layer import LoRALinear

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]
TINY = [
    "data.demo_clips=1", "callbacks.export.formats=[]",
    "data.frames=1", "data.height=32", "data.width=32", "trainer.max_steps=4", "log.every=1",
    "validation.every=0", "optim.lr=0.01", "optim.warmup_steps=0", "trainer.accelerator=cpu",
    "precision.compute_dtype=fp32", "checkpoint.every=2",
]  # fmt: skip


@pytest.fixture
def base(tiny_wan):
    return [*TINY, f"model.pretrained={tiny_wan}"]


@pytest.fixture
def theirs(tiny_wan):
    """peft's model, of rank 4 and alpha 8, with an update that is not zero."""
    model = WanTransformer3DModel.from_pretrained(tiny_wan / "transformer")
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=TARGETS, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def factors_of(model):
    state = peft.get_peft_model_state_dict(model)
    return {name.removeprefix("base_model.model."): tensor for name, tensor in state.items()}


class Keep(Callback):
    """The model's output and gradients on fixed inputs, and the weights that its GEMMs take."""

    def on_train_end(self, trainer, module):
        model, layers = module.student.transformer, module.student.transformer.named_modules()
        merged = {n: m.effective_weight() for n, m in layers if isinstance(m, LoRALinear)}
        output = model(*inputs()).sample
        output.square().sum().backward()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        torch.save({"merged": merged, "output": output, "gradients": gradients}, "kept.pt")


def inputs():
    random = torch.Generator().manual_seed(0)
    latents, text = (torch.randn(s, generator=random) for s in [(1, 16, 1, 4, 4), (1, 512, 32)])
    return latents, torch.tensor([400.0]), text


def test_against_pefts_output_and_gradients(base, theirs):
    theirs.save_pretrained("peft")
    lora = ["adapter=lora", "adapter.rank=4", "adapter.alpha=8", "adapter.init_from=peft"]
    train("run", *lora, "optim.lr=0", callback(Keep), base=base)
    ours, expected = torch.load("kept.pt"), theirs(*inputs()).sample
    expected.square().sum().backward()
    assert relative_error(ours["output"], expected) < 1e-5
    gradients = {
        name[17:].replace("_A.default.weight", ".down").replace("_B.default.weight", ".up"): p.grad
        for name, p in theirs.named_parameters()
        if p.requires_grad
    }
    torch.testing.assert_close(ours["gradients"], gradients, rtol=1e-3, atol=1e-4)


def test_a_new_adapter_changes_nothing_at_first_and_only_it_is_saved(base):
    train("full", base=base)
    train("run", "adapter=lora", "adapter.targets=attn1", "adapter.also_train=^proj_out", base=base)
    assert series("run")[1] == pytest.approx(series("full")[1], rel=1e-6)
    saved = load_file("run/checkpoints/step-000004/student/transformer.safetensors")
    assert len(saved) == 2 * 4 * 2 + 2
    assert all(".attn1." in name and ".lora." in name for name in saved if "proj_out" not in name)


def test_stock_diffusers_reproduces_the_run_from_the_adapter_and_from_the_merged_model(
    base, tiny_wan
):
    train("run", "adapter=lora", "adapter.rank=4", "adapter.alpha=2", callback(Keep), base=base)
    stock, expected = stock_pipeline(tiny_wan), torch.load("kept.pt")["output"]
    assert relative_error(stock.transformer(*inputs()).sample, expected) > 0.01
    stock.load_lora_weights("run/export", weight_name="adapter.safetensors")
    for model in (
        stock.transformer,
        WanTransformer3DModel.from_pretrained("run/export/transformer"),
    ):
        assert relative_error(model(*inputs()).sample, expected) < 1e-5


def test_under_qat_the_merged_export_is_exactly_what_was_trained(base):
    train("run", "adapter=lora", *QAT, callback(Keep), base=base)
    assert main(["export", "run", "again"]) == 0
    assert torch.equal(exported_weights("again"), exported_weights("run/export"))
    model, kept = WanTransformer3DModel.from_pretrained("again/transformer"), torch.load("kept.pt")
    assert len(kept["merged"]) == 20
    for name, weight in kept["merged"].items():
        assert torch.equal(model.get_submodule(name).weight, weight)
    ours = denoiser(*base, *QAT, "precision.fused_scales=true", "init_from=run").transformer
    assert torch.equal(ours(*inputs()).sample, kept["output"])
    quant.prepare(model, "nvfp4_qat", include=r"^blocks\.", fused_scales=True)
    assert relative_error(model(*inputs()).sample, kept["output"]) < 1e-2


def in_format(kind, factors):
    """With alpha 8 wherever the format can say so, and folded into B where it cannot."""
    tensors, metadata = {}, None
    for name, tensor in factors.items():
        layer, factor, _ = name.rsplit(".", 2)
        original, side = original_name(layer), {"lora_A": "lora_down", "lora_B": "lora_up"}[factor]
        kohya = f"lora_unet_{original.replace('.', '_')}"
        key, alpha = {
            "diffusers": (f"transformer.{name}", None),
            "metadata": (f"transformer.{name}", None),
            "comfyui": (f"diffusion_model.{original}.{factor}.weight", None),
            "comfyui-alpha": (
                f"diffusion_model.{original}.{side}.weight",
                f"diffusion_model.{original}",
            ),
            "kohya": (f"{kohya}.{side}.weight", kohya),
            "peft": (f"base_model.model.{name}", None),
            "bare": (name, None),
            "diffsynth": (f"{original}.{factor}.default.weight", None),
        }[kind]
        tensors[key] = tensor * (
            2 if factor == "lora_B" and not alpha and kind != "metadata" else 1
        )
        tensors |= {f"{alpha}.alpha": torch.tensor(8.0)} if alpha else {}
    if kind == "metadata":
        metadata = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 8})}
    save_file(tensors, f"{kind}.safetensors", metadata)
    return f"{kind}.safetensors"


@pytest.mark.parametrize(
    "kind",
    ["diffusers", "metadata", "comfyui", "comfyui-alpha", "kohya", "peft", "bare", "diffsynth"],
)
def test_every_format_merges_as_peft_does(base, theirs, kind):
    ours = denoiser(*base, f"adapter.merge={in_format(kind, factors_of(theirs))}")
    torch.testing.assert_close(
        ours.transformer.state_dict(), theirs.merge_and_unload().state_dict()
    )


def test_differences_and_scales_reach_the_expert_that_the_files_name_says(tiny):
    base = [f"model.pretrained={tiny('t2v-a14b')}"]
    changes = {"blocks.0.norm3.diff": torch.ones(32), "head.head.diff_b": torch.ones(64)}
    changes["blocks.1.diff_m"] = torch.ones(1, 6, 32)
    save_file({f"diffusion_model.{k}": v for k, v in changes.items()}, "fast_LowNoise.safetensors")
    before = denoiser(*base).state_dict()
    after = denoiser(
        *base, "adapter.merge=[{path: fast_LowNoise.safetensors, scale: 0.5}]"
    ).state_dict()
    moved = {
        n: (after[n] - t).mean().item() for n, t in before.items() if not torch.equal(after[n], t)
    }
    names = ["blocks.0.norm2.weight", "proj_out.bias", "blocks.1.scale_shift_table"]
    assert moved == pytest.approx({f"transformer_2.{name}": 0.5 for name in names})
    shutil.move("fast_LowNoise.safetensors", "fast.safetensors")
    with pytest.raises(UserError, match="does not say which expert"):
        denoiser(*base, "adapter.merge=fast.safetensors")


def test_each_expert_has_its_own_adapter_and_a_run_goes_on_from_the_pair(tiny):
    base = [*TINY, f"model.pretrained={tiny('t2v-a14b')}", "adapter=lora", "method.shift=7"]
    train("run", "adapter.rank=2", "trainer.max_steps=6", base=base)
    pair = [f"run/export/adapter_{label}_noise.safetensors" for label in ("high", "low")]
    train(
        "next", "adapter.rank=4", f"adapter.init_from=[{','.join(pair)}]", "optim.lr=0", base=base
    )
    for expert in ("transformer", "transformer_2"):
        models = [
            WanTransformer3DModel.from_pretrained(f"{r}/export/{expert}") for r in ("run", "next")
        ]
        torch.testing.assert_close(*(model.state_dict() for model in models))
    assert all(
        load_file(file)["transformer.blocks.0.attn1.to_q.lora_B.weight"].any() for file in pair
    )


def factors(layer, width=32, rank=4):
    return {
        f"{layer}.lora_A.weight": torch.ones(rank, width),
        f"{layer}.lora_B.weight": torch.ones(width, rank),
    }


QUERY = "blocks.0.attn1.to_q"


@pytest.mark.parametrize(
    ("key", "tensors", "message"),
    [
        ("merge", factors("unet.down.0.to_q"), "attaches to nothing"),
        ("init_from", factors("blocks.7.attn1.to_q"), "attaches to nothing"),
        ("merge", {}, "attaches to nothing"),
        ("merge", factors(QUERY, width=48), "for a model of another size"),
        ("merge", dict(list(factors(QUERY).items())[:1]), "only one of the two factors"),
        ("merge", factors(QUERY) | {f"{QUERY}.dora_scale": torch.ones(32)}, "is a DoRA"),
        ("init_from", factors(QUERY, rank=64), "use adapter.rank=64"),
        ("init_from", {f"{QUERY}.diff_b": torch.ones(32)}, "widen adapter.also_train"),
    ],
)
def test_an_unfit_adapter_is_refused_before_the_run_begins(base, key, tensors, message):
    save_file(tensors, "file.safetensors")
    with pytest.raises(UserError, match=message):
        train("run", "adapter=lora", f"adapter.{key}=file.safetensors", base=base)
    assert not Path("run/config.yaml").exists()


def test_a_run_outlives_the_one_that_it_started_from_and_can_be_moved():
    lora = ["adapter=lora", "init_from=start", "optim.decay_fraction=0"]
    train("start")
    train("unbroken", *lora, "trainer.max_steps=8")
    train("run", *lora)
    shutil.rmtree("start")
    shutil.move("run", "moved")
    train("moved", *lora, "trainer.max_steps=8")
    assert main(["export", "moved", "out"]) == 0
    assert torch.equal(exported_weights("out"), exported_weights("unbroken/export"))
    shutil.rmtree("moved/base")
    with pytest.raises(UserError, match="needs the frozen weights in"):
        train("moved", *lora, "trainer.max_steps=9")


def test_a_merged_file_may_neither_change_under_an_adapter_nor_be_merged_twice():
    settings = ["adapter=lora", "adapter.merge=style.safetensors"]
    save_file(factors(QUERY), "style.safetensors")
    train("run", *settings)
    with pytest.raises(UserError, match=r"style\.safetensors would be applied twice"):
        train("next", *settings, "init_from=run")
    save_file(factors(QUERY, rank=2), "style.safetensors")
    with pytest.raises(UserError, match=r"style\.safetensors, of adapter\.merge, has changed"):
        train("run", *settings, "trainer.max_steps=8")
