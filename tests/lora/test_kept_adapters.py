"""`RUN/adapters` has the LoRA of every save, however checkpoints are pruned."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import videodit
from tests.support.layouts import assert_same_training, layouts
from tests.support.pipelines import stock_pipeline
from tests.support.runs import QAT, SHORT, SMALL, exported_weights, listing, train
from videodit.cli.main import main

pytestmark = pytest.mark.ci

LORA = ["adapter=lora", "adapter.rank=4", "adapter.alpha=2", "optim.lr=0.02", "data.trigger=ohwx"]
STEPS = ["step-000002", "step-000004", "step-000006"]


@pytest.fixture(scope="module")
def pruned(tiny_wan, tmp_path_factory):
    settings = [*SHORT, *LORA, f"model.pretrained={tiny_wan}", "checkpoint.keep=1"]
    return train(tmp_path_factory.mktemp("pruned"), base=settings).dir


def test_each_save_has_files_for_diffusers_and_comfyui_that_say_what_they_are(pruned, tiny_wan):
    assert (listing(pruned / "checkpoints"), listing(pruned / "adapters")) == (STEPS[2:], STEPS)
    assert main(["export", str(pruned), "out", "--format=lora"]) == 0
    for name in ("adapter.safetensors", "comfyui.safetensors"):
        kept = pruned / "adapters" / STEPS[2] / name
        assert kept.read_bytes() == Path("out", name).read_bytes()
        with safe_open(kept, "pt") as file:
            metadata = file.metadata()
        settings = json.loads(metadata["videodit_lora"])
        assert metadata["modelspec.trigger_phrase"] == settings["trigger"] == "ohwx"
        assert (settings["step"], settings["rank"], settings["trained_alpha"]) == (6, 4, 2)
        assert str(tiny_wan.parent) not in str(metadata)

    assert main(["export", str(pruned / "checkpoints" / STEPS[0]), "merged", "--dtype=fp32"]) == 0
    pipeline = stock_pipeline(tiny_wan)
    pipeline.load_lora_weights(pruned / "adapters" / STEPS[0], weight_name="adapter.safetensors")
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    merged = load_file("merged/transformer/diffusion_pytorch_model.safetensors")
    torch.testing.assert_close(pipeline.transformer.state_dict(), merged)


def test_a_run_a_checkpoint_and_a_lone_file_all_serve_as_a_lora(pruned, tiny_wan):
    def sample(*lora):
        return videodit.load(tiny_wan, SHORT[:3], lora=lora).sample("a cat", steps=2).pixels

    second = pruned / "checkpoints" / STEPS[0]
    exporting = ["export", str(second), "ohwx.safetensors", "--format=lora"]
    assert [main(exporting), main(exporting), main([*exporting, "--force"])] == [0, 2, 0]
    assert next(iter(load_file("ohwx.safetensors"))).startswith("diffusion_model.")
    assert torch.equal(sample(second), sample("ohwx.safetensors"))
    assert torch.equal(sample(pruned), sample(pruned / "export"))
    assert not torch.equal(sample(pruned), sample(second))


def test_a_step_serves_as_the_lora_of_both_experts(tiny):
    model = tiny("t2v-a14b")
    train("run", *LORA, f"model.pretrained={model}", "method.shift=8", base=SHORT)
    step, sampler = f"run/adapters/{STEPS[2]}", {"steps": 3, "shift": 8, "guidance": 1}
    merged = videodit.load(step).sample("a cat", **sampler).pixels.float()
    errors = [
        (videodit.load(model, SHORT[:3], lora=lora).sample("a cat", **sampler).pixels - merged)
        .abs()
        .mean()
        for lora in (step, *sorted(Path(step).glob("comfyui*")))
    ]
    assert len(errors) == 3 and errors[0] < 0.01 < 0.1 < min(errors[1:])


def test_no_export_replaces_a_kept_adapter(pruned):
    for out in (STEPS[0], f"{STEPS[0]}/adapter.safetensors"):
        forced = [str(pruned / "adapters" / out), "--format=lora", "--force"]
        assert main(["export", str(pruned), *forced]) == 2


@pytest.mark.parametrize("more", [["ema.decay=0.5"], QAT], ids=["ema", "qat"])
def test_a_kept_adapter_is_the_model_of_its_step_after_the_run_has_moved(more):
    train("start", "trainer.max_steps=2")
    train(
        "run", *LORA, *more, "init_from=start", "adapter.also_train=proj_out", "checkpoint.keep=0"
    )
    expected = videodit.load(f"run/checkpoints/{STEPS[1]}").sample("a cat").pixels
    assert main(["export", f"run/checkpoints/{STEPS[1]}", "expected"]) == 0
    shutil.rmtree("start")
    shutil.rmtree("run/checkpoints")
    Path("run").rename("moved")
    assert main(["export", f"moved/adapters/{STEPS[1]}", "found"]) == 0
    assert torch.equal(exported_weights("found"), exported_weights("expected"))
    assert torch.equal(videodit.load(f"moved/adapters/{STEPS[1]}").sample("a cat").pixels, expected)


def test_a_runs_lora_export_cannot_start_a_run_without_what_trained_whole():
    train("start", "trainer.max_steps=2")
    lora = [*LORA, "adapter.also_train=proj_out", "callbacks.export.formats=[lora]"]
    train("run", *lora, "init_from=start", "trainer.max_steps=2")
    with pytest.raises(videodit.UserError, match="has no weights to train: use its run"):
        train("next", "init_from=run/export-lora")


@pytest.mark.parametrize("layout", layouts(ci="fsdp", long="ddp tensor ulysses zero2"))
def test_ranks_keep_the_adapter_of_one_process_under_both_extra_losses(layout, shared):
    settings = [*shared, *LORA, "method.preservation_weight=1", "method.guidance=2"]
    settings += ["optim.lr=1e-3", "trainer.max_steps=3", "checkpoint.asynchronous=true"]
    train("one", base=settings)
    train("many", *layout, base=settings)
    assert_same_training("many", "one", 1e-4)
    found, expected = (
        load_file(f"{n}/adapters/{STEPS[0]}/adapter.safetensors") for n in ("many", "one")
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"), [([], "add adapter=lora"), ([*LORA, "strategy=deepspeed"], "stage=2")]
)
def test_preservation_is_refused_where_it_cannot_run(settings, message):
    with pytest.raises(videodit.UserError, match=message):
        videodit.compose([*SMALL, "method.preservation_weight=1", *settings])


def test_a_resume_writes_a_missing_adapter_and_going_back_sets_the_later_ones_aside():
    train("run", *LORA)
    before = Path(f"run/adapters/{STEPS[2]}/adapter.safetensors").read_bytes()
    shutil.rmtree(f"run/adapters/{STEPS[1]}")
    train("run", *LORA, f"resume=run/checkpoints/{STEPS[1]}")
    assert listing("run/adapters") == STEPS
    assert Path(f"run/replaced/1/adapters/{STEPS[2]}/adapter.safetensors").read_bytes() == before


def test_nothing_is_pruned_while_its_adapter_cannot_be_written(capsys):
    Path("run").mkdir()
    Path("run/adapters").write_text("a file of mine")
    train("run", *LORA)
    assert listing("run/checkpoints") == STEPS
    assert "no checkpoint is pruned" in " ".join(capsys.readouterr().out.split())


def test_a_pruned_checkpoint_is_called_that():
    train("run")
    with pytest.raises(videodit.UserError, match=r"was pruned.* remain are 4, 6"):
        videodit.load(f"run/checkpoints/{STEPS[0]}")
    with pytest.raises(videodit.UserError, match="was pruned"):
        train("next", f"init_from=run/checkpoints/{STEPS[0]}")
    with pytest.raises(videodit.UserError, match=r"trained for TextToVideo .* task=i2v"):
        train("next", "init_from=run", "task=i2v", base=SMALL)
