import pytest
import torch

import videodit
from tests.support.runs import SMALL, train
from videodit import UserError
from videodit.core.device import Compute
from videodit.runs.settings import run_dir


def compose(text):
    return videodit.compose(text.split())


@pytest.mark.parametrize(
    ("overrides", "mesh", "batch"),
    [
        ("strategy=ddp", "replicate 16", 16),
        ("strategy=fsdp", "shard 16", 16),
        ("strategy=fsdp strategy.ulysses=4 data.batch_size=2", "shard 4 x ulysses 4", 8),
        ("strategy=fsdp strategy.ring=-1 strategy.tensor=2", "ring 8 x tensor 2", 1),
        ("strategy=fsdp strategy.shard=2 strategy.ring=-1", "shard 2 x ring 8", 2),
        ("strategy=hsdp", "replicate 2 x shard 8", 16),
        ("strategy=hsdp strategy.ulysses=2", "replicate 2 x shard 4 x ulysses 2", 8),
        ("strategy=hsdp strategy.shard=4", "replicate 4 x shard 4", 16),
        ("strategy=hsdp strategy.replicate=8", "replicate 8 x shard 2", 16),
        ("strategy=deepspeed", "shard 16", 16),
    ],
)
def test_all_gpus_are_used_and_the_open_size_takes_the_rest(monkeypatch, overrides, mesh, batch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    config = compose(f"{overrides} trainer.num_nodes=2")
    assert (config.trainer.devices, str(config.mesh_shape)) == (8, mesh)
    assert (config.global_batch_size, config.micro_batches) == (batch, 1)
    assert compose(f"{overrides} trainer.num_nodes=2 data.global_batch_size=32").micro_batches == (
        32 // batch
    )
    assert compose("").trainer.devices == 1


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("strategy.shard=-1 strategy.ring=-1", "only one size can be left open"),
        ("strategy.ring=3", "strategy.ring=3 takes a multiple of 3 ranks, and the run has 8"),
        ("strategy.shard=2 strategy.ring=2", "takes 4 ranks, and the run has 8"),
        ("strategy.ring=0", "strategy.ring=0 should be a number of ranks"),
        ("strategy.ulysses=4 strategy.tensor=2", "does not divide the model's 4 heads"),
        ("strategy.tensor=4 model.ffn_dim=96 precision=nvfp4_qat", "whole blocks of 16"),
        ("data.global_batch_size=12", "use a multiple of 8"),
        ("strategy=ddp strategy.ulysses=2", "only under strategy=fsdp or strategy=hsdp"),
        ("strategy=deepspeed strategy.tensor=2", "only under strategy=fsdp or strategy=hsdp"),
        ("strategy=deepspeed strategy.stage=2 strategy.offload=all", "stage 2 has none"),
        ("trainer.devices=0", "trainer.devices=0 should be greater"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_reason(overrides, reason):
    with pytest.raises(UserError, match=reason):
        compose(f"strategy=fsdp trainer.devices=8 {overrides}")


def test_fewer_tokens_than_ranks_are_refused_before_the_folder_is_made(tmp_path):
    one_token = ["data.frames=1", "data.height=16", "data.width=16"]
    with pytest.raises(UserError, match="too few for 2 ranks"):
        train("run", *one_token, "strategy=fsdp", "trainer.devices=2", "strategy.ring=2")
    assert not (tmp_path / "run").exists()


@pytest.mark.ci
def test_deepspeed_refuses_several_experts():
    with pytest.raises(UserError, match="use strategy=fsdp"):
        compose("strategy=deepspeed").strategy.check(
            Compute.resolve("cpu", "fp32"), trained_roles=1, experts=2
        )


@pytest.mark.parametrize("batch", ["null", "8"])
def test_the_default_folder_does_not_depend_on_the_layout(batch):
    layouts = ["strategy=ddp trainer.devices=2", "strategy=fsdp trainer.devices=4 strategy.ring=2"]
    settings = [*SMALL, f"data.global_batch_size={batch}"]
    assert len({run_dir(videodit.compose([*settings, *x.split()])) for x in layouts}) == 1
