"""Runs with several roles: DMD2, and flow matching with a teacher."""

import shutil
from pathlib import Path

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from lightning.pytorch import Callback
from safetensors.torch import load_file

import videodit
from tests.support import ltx2
from tests.support.layouts import LAYOUTS, assert_same_training, layouts
from tests.support.runs import QAT, SHORT, SMALL, callback, exported_weights, listing, series, train
from tests.support.sounds import write_mixed
from videodit import UserError
from videodit.cli.main import main
from videodit.parallel.local_shards import local
from videodit.quant.linear import GemmLinear
from videodit.sampling import sample

DMD2 = [
    "method=dmd2", "method.rollout=data", "method.student_every=3", "method.guidance=2",
    "method.shift=3", "method.clamp=[0.02,0.98]", "optim.lr=2e-4", "validation.steps=3",
]  # fmt: skip
KEYS = ("train/loss", "train/critic/loss", "train/critic/grad_norm")


def weights(run, step, role):
    stored = load_file(f"{run}/checkpoints/step-{step:06d}/{role}/transformer.safetensors")
    return torch.cat([stored[name].flatten() for name in sorted(stored)])


class Look(Callback):
    def on_train_end(self, trainer, module):
        roles = {name: role.transformer for name, role in module.denoisers.items()}
        weights = {name: local(model.blocks[0].ffn.net[2].weight) for name, model in roles.items()}
        found = {
            "copies": len({weight.data_ptr() for weight in weights.values()}),
            "quantized": [
                name
                for name, model in roles.items()
                if any(isinstance(m, GemmLinear) and m.gemm.enabled for m in model.modules())
            ],
            "optimizers": [type(optimizer).__name__ for optimizer in trainer.optimizers],
        }
        torch.save(found, f"seen-{trainer.global_rank}")


def test_each_role_updates_in_its_turn_and_only_the_student_is_quantized(shared):
    settings = [*DMD2, *QAT, "checkpoint.every=1", "checkpoint.keep=0", "validation.every=0"]
    train("run", *settings, callback(Look), base=shared)
    assert list(series("run")) == [3, 6]
    for role, moves in [("student", [3, 6]), ("critic", [2, 3, 4, 5, 6])]:
        states = {step: weights("run", step, role) for step in range(1, 7)}
        assert [n for n in range(2, 7) if not states[n].equal(states[n - 1])] == moves
    assert listing("run/checkpoints/step-000006")[1:] == ["critic", "parts.txt", "student"]
    assert torch.load("seen-0")["quantized"] == ["student"]


def test_an_unguided_teacher_that_equals_the_critic_gives_no_gradient(shared):
    settings = ["method.guidance=1", "method.student_every=1", "trainer.max_steps=2"]
    train("run", *DMD2, *settings, "validation.every=0", base=shared)
    first, second = series("run", "train/grad_norm").values()
    assert first == 0 < second


@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_it_resumes_exactly_inside_the_cycle_after_its_teachers_run_is_gone(shared, adapter):
    shutil.copytree(shared[-1].partition("=")[2], "teacher")
    settings = [*shared, *DMD2, *QAT, "init_from=teacher", f"adapter={adapter}"]
    train("whole", "method.rollout=simulate", "validation.every=0", base=settings)
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("export", "step-000006"))
    shutil.rmtree("teacher")
    train("run", "method.rollout=simulate", "validation.every=0", base=settings)
    assert [series("run", key) for key in KEYS] == [series("whole", key) for key in KEYS]
    assert exported_weights("run/export").equal(exported_weights("whole/export"))
    assert len([name for name in listing("run") if name.startswith("base")]) == 1


@pytest.mark.parametrize("layout", [pytest.param([], id="single"), *layouts(ci="fsdp ddp")])
def test_adapted_roles_hold_their_base_once_and_recomputation_sees_the_right_one(shared, layout):
    settings = [*shared, *DMD2, "adapter=lora", "optim.lr=0.01"]
    train("plain", base=settings)
    recomputing = ["trainer.activation_checkpointing=full", callback(Look), *layout]
    train("run", *recomputing, base=settings)
    assert torch.load("seen-0")["copies"] == 1
    assert_same_training("run", "plain", 1e-4)


def test_a_role_has_its_own_weights_precision_adapter_optimizer_and_clipping(shared):
    settings = [*shared, *DMD2, "validation.every=0", "trainer.max_steps=3", "checkpoint.every=1"]
    own = [
        "roles.critic.optim=custom", "roles.critic.optim.lr=1", "roles.critic.optim.warmup_steps=0",
        "roles.critic.optim.max_grad_norm=0.01", "roles.critic.optim.decay_fraction=0",
        "roles.critic.precision=int8_qat", "roles.critic.adapter=lora",
        "roles.critic.adapter.rank=2",
        "roles.critic.init_from=model", "roles.critic.adapter.also_train=proj_out",
    ]  # fmt: skip
    train("run", *own, callback(Look), base=settings)
    seen = torch.load("seen-0")
    assert seen == {"copies": 3, "quantized": ["critic"], "optimizers": ["AdamW", "SGD"]}
    moved = weights("run", 3, "critic") - weights("run", 2, "critic")
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)
    with pytest.raises(UserError, match=r"roles\.critic\.optim\.lr: was 1\.0, is now 2\.0"):
        train("run", *own, "roles.critic.optim.lr=2", base=settings)


def test_the_teacher_may_be_a_larger_model(shared):
    train("large", "model.layers=3", "init_from=null", "validation.every=0", base=shared)
    larger = ["roles.teacher.model.layers=3", "roles.teacher.init_from=large"]
    train("run", *DMD2, *larger, "validation.every=0", base=shared)
    assert len(weights("run", 6, "critic")) > len(weights("run", 6, "student"))


@pytest.mark.parametrize(
    "layout", layouts(quick="ulysses", ci="fsdp ddp", long="ring tensor hsdp shard-tensor offload")
)
def test_layouts_equal_one_process(shared, layout):
    settings = [*shared, *DMD2, "method.rollout=simulate", "trainer.activation_checkpointing=full"]
    train("one", base=settings)
    train("run", *layout, base=settings)
    assert_same_training("run", "one", 1e-4)
    assert series("run", KEYS[1]) == pytest.approx(series("one", KEYS[1]), rel=1e-5)


@pytest.mark.ci
@pytest.mark.parametrize("rollout", ["data", "simulate"])
def test_two_sharded_experts_equal_one_process(shared, rollout):
    two = [*shared, "model.variant=nano-a14b", "model.boundary=0.7"]
    train("teacher", "init_from=null", "optim.lr=0.02", "validation.every=0", base=two)
    settings = [*two, *DMD2, "init_from=teacher", f"method.rollout={rollout}"]
    train("one", "method.student_every=1", base=settings)
    train("run", "method.student_every=1", *LAYOUTS["fsdp"], base=settings)
    assert_same_training("run", "one", 1e-4)
    assert series("run", "train/loss/high_noise") and series("run", "train/loss/low_noise")


@pytest.mark.parametrize(
    "layout", [pytest.param([], id="single"), *layouts(ci="ulysses", long="fsdp")]
)
def test_ltx2_distills_video_and_sound(tiny_ltx2, tmp_path, layout):
    settings = ["model=ltx2", f"model.pretrained={tiny_ltx2('2.3')}", *ltx2.SHORT, *DMD2]
    settings += [f"data.train={write_mixed(tmp_path / 'clips')}", "data.global_batch_size=2"]
    settings += ["trainer.max_steps=3", "task.first_frame=0.5", "precision.compute_dtype=fp32"]
    train("one", base=settings)
    if layout:
        train("run", *layout, base=settings)
        assert series("run") == pytest.approx(series("one"), rel=1e-4)
    else:
        train("run", "method.audio_guidance=7", base=settings)
        assert series("run")[3] != series("one")[3]
        assert videodit.load("run").sample("a tone").sound is not None


def test_prompts_alone_are_enough_to_distill_pack_and_sample(shared):
    Path("prompts.txt").write_text("a cat\na dog\n")
    settings = [*shared, *DMD2, *QAT, "data.train=prompts.txt", "method.sigmas=[1,0.6,0.3]"]
    with pytest.raises(UserError, match=r"method\.rollout=simulate"):
        train("run", base=settings)
    train("run", "method.rollout=simulate", base=settings)
    assert main(["export", "run", "packed", "--format=nvfp4", "--calibration-passes=2"]) == 0

    model, seen = videodit.load("packed"), []
    model.denoiser.register_forward_pre_hook(lambda _, given: seen.append(given[2].item()))
    assert model.sample("a cat").pixels.equal(model.sample("a cat").pixels)
    model.sample("a cat", steps=2)
    assert seen == pytest.approx([1, 0.6, 0.3] * 2 + [1, 0.6])


def test_the_exported_scheduler_and_the_cards_code_sample_as_we_do(tiny_wan):
    exact = ["trainer.max_steps=3", "callbacks.export.dtype=fp32"]
    train("run", *DMD2, f"model.pretrained={tiny_wan}", *exact, base=SHORT)
    card, scope = Path("run/export/README.md").read_text().replace("THIS_FOLDER", "run/export"), {}
    for block in card.split("```python")[1:]:
        exec(block.partition("```")[0], scope)
    pipeline, denoiser = scope["pipeline"], videodit.load("run", ["precision=fp32"]).denoiser
    assert isinstance(pipeline.scheduler, FlowMatchEulerDiscreteScheduler)
    latents = denoiser.geometry.latents
    noise, text = torch.randn(1, latents.channels, 2, 4, 4), torch.randn(1, 512, latents.text_width)
    options = {"num_inference_steps": 3, "guidance_scale": 1, "output_type": "latent"}
    torch.manual_seed(1)
    theirs = pipeline(prompt_embeds=text, latents=noise, height=32, width=32, **options).frames
    torch.manual_seed(1)
    ours = sample(
        denoiser, {"video": noise}, {"text": text}, [1, 0.757, 0.522, 0], solver="renoise",
        fresh_noise=lambda: {"video": torch.randn_like(noise)},
    )  # fmt: skip
    torch.testing.assert_close(ours["video"], theirs, atol=1e-4, rtol=1e-4)


def test_the_negative_prompt_is_encoded_with_the_data_and_has_an_effect(shared, monkeypatch):
    settings = [*shared, *DMD2, "validation.every=0", "trainer.max_steps=3"]
    train("plain", base=settings)
    settings += ["method.negative_prompt=dull, grey"]
    assert main(["encode", *settings, "--out=encoded"]) == 0
    train("pixels", base=settings)
    monkeypatch.setattr("videodit.models.nano.HashedText.encode", None)
    train("latents", "data.train=encoded", base=settings)
    assert series("latents") == pytest.approx(series("pixels"), rel=1e-3)
    assert series("plain") != pytest.approx(series("pixels"), rel=1e-3)


def test_flows_teacher_is_mixed_into_the_target(shared):
    """The student starts as its teacher, so the share that is left of the error is the data's."""
    first = [*shared, "trainer.max_steps=1", "validation.every=0"]
    losses = [
        train(f"run{weight}", f"method.teacher_weight={weight}", base=first).metrics["train/loss"]
        for weight in (0, 0.75, 1)
    ]
    assert losses == pytest.approx([losses[0], losses[0] / 16, 0], abs=1e-6)
    quantized = train("qat", "method.teacher_weight=1", *QAT, base=first).metrics["train/loss"]
    assert 0 < quantized < losses[0] / 16


@pytest.mark.ci
def test_deepspeed_takes_a_frozen_teacher_and_refuses_a_second_optimizer(shared):
    settings = [*shared, "method.teacher_weight=0.5"]
    train("one", base=settings)
    train("run", *LAYOUTS["zero3"], base=settings)
    assert_same_training("run", "one")
    with pytest.raises(UserError, match="drives one optimizer"):
        train("dmd2", *DMD2, *LAYOUTS["zero2"], base=shared)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("roles.critic.optim.lr=1", "has no critic: use method=dmd2"),
        ("method=dmd2 roles.critic.optim.lrr=1", r"roles\.critic\.optim: lrr .* did you mean lr"),
        ("method=dmd2 roles.critic.precision=fp5", "fp5 does not exist"),
        ("method=dmd2 roles.teacher.adapter=lora", "the teacher does not train"),
        ("method=dmd2 roles.teacher.init_from=nowhere", "the teacher's init_from=.* is not a run"),
        ("method=dmd2 roles.teacher.model.boundary=0.5", "has other experts"),
        ("method=dmd2 method.sigmas=[1000,757]", "should fall from 1"),
        ("method=dmd2 model.variant=nano-a14b method.sigmas=[1,0.9]", "has no step"),
        ("method=dmd2 method.negative_prompt=dull", "no effect without guidance"),
        ("method=dmd2 method.rollout=simulate task.loss_mask=true", "needs the videos"),
    ],
)
def test_mistakes_are_explained(overrides, message):
    with pytest.raises(UserError, match=message):
        train("run", *overrides.split(), base=SMALL)
