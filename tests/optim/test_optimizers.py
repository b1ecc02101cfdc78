import math
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch import Callback

import videodit
from tests.support.fp4 import relative_error
from tests.support.runs import SMALL, callback, exported_weights, series, train
from videodit import UserError
from videodit.optim import AdamW8bit
from videodit.runs import checkpoints
from videodit.training.preflight import check_optimizer


def rates(*overrides):
    optim = videodit.compose(["optim.lr=1", *overrides]).optim
    return [optim.lr_at(step, 10, batch_size=4) for step in range(1, 11)]


def test_against_torchs_schedules():
    def after_warmup(make):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=1)
        scheduler, found = make(optimizer), [0.5, 1]
        for _ in range(8):
            found += scheduler.get_last_lr()
            optimizer.step()
            scheduler.step()
        return pytest.approx(found)

    schedulers = torch.optim.lr_scheduler
    cosine = rates("optim.warmup_steps=0.2", "optim.schedule=cosine", "optim.final_lr_ratio=0.1")
    assert cosine == after_warmup(lambda o: schedulers.CosineAnnealingLR(o, 8, eta_min=0.1))
    linear = rates("optim.warmup_steps=2", "optim.schedule=linear")
    assert linear == after_warmup(lambda o: schedulers.LinearLR(o, 1, 0, 8))
    assert rates("optim.warmup_steps=2", "optim.schedule=constant") == [0.5] + [1] * 9


def test_the_rate_scales_with_the_global_batch():
    assert [
        max(rates("optim.warmup_steps=0", f"optim.scale_lr={s}")) for s in ("linear", "sqrt")
    ] == [4, 2]


def descend(kind, steps=300):
    """On gradients whose sizes differ a hundredfold inside a block, and fall as it goes."""
    torch.manual_seed(0)
    weight, sizes = torch.nn.Parameter(torch.zeros(7, 100)), torch.logspace(-2, 0, 100)
    optimizer, target = kind([weight], lr=0.01), torch.randn(7, 100)
    for _ in range(steps):
        weight.grad = (weight.detach() - target + 0.3 * torch.randn(7, 100)) * sizes
        optimizer.step()
    return weight, optimizer


def test_8_bit_adamw_follows_adamw_with_a_quarter_of_the_state():
    (found, ours), (expected, theirs) = descend(AdamW8bit), descend(torch.optim.AdamW)
    assert relative_error(found, expected) < 0.05
    moments = ours.decoded_state(found)["exp_avg_sq"] / theirs.state[expected]["exp_avg_sq"]
    assert moments.log().mean().abs() < 0.05
    stored = sum(t.nbytes for t in ours.state[found].values() if torch.is_tensor(t))
    assert stored == 3 * (2 * 256 + 8)


def test_8_bit_momentum_dies_away_beside_an_element_that_stays_busy():
    def drift(kind):
        weight = torch.nn.Parameter(torch.zeros(256))
        optimizer = kind([weight], lr=1e-3)
        for step in range(300):
            weight.grad = torch.full([256], 0.05 * (step < 5)).index_fill(0, torch.tensor(0), 1)
            optimizer.step()
        return weight[1:].mean().item()

    assert drift(AdamW8bit) == pytest.approx(drift(torch.optim.AdamW), rel=0.1)


def test_8_bit_state_survives_decoding_exactly():
    weight, optimizer = descend(AdamW8bit, steps=20)
    other = AdamW8bit([weight])
    other.load_decoded_state(weight, optimizer.decoded_state(weight))
    torch.testing.assert_close(other.state[weight], optimizer.state[weight], rtol=0, atol=0)


class Counting(torch.optim.Optimizer):
    """Keeps Python numbers in its state and its groups, as many published optimizers do."""

    def __init__(self, params, lr, slowing=1.0):
        super().__init__(params, {"lr": lr, "slowing": slowing, "calls": 0})

    @torch.no_grad()
    def step(self, closure=None):
        closure and closure()
        for group in self.param_groups:
            group["calls"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                self.state[p]["sum"] = self.state[p].get("sum", 0.0) + group["slowing"]
                p -= group["lr"] * p.grad.sign() / math.sqrt(self.state[p]["sum"] * group["calls"])


@pytest.mark.parametrize(
    "choice",
    [
        "optim=adamw8bit",
        "optim=custom +optim.options.momentum=0.9",
        "optim=custom optim._target_=torch.optim.Adafactor",
        f"optim=custom optim._target_={__name__}.Counting +optim.options.slowing=0.7",
    ],
)
def test_any_optimizer_resumes_exactly(choice, monkeypatch):
    monkeypatch.setattr(checkpoints, "FILE_BYTES", 50_000)  # so that a part takes several files
    train("unbroken", *choice.split(), "checkpoint.keep=0")
    train("resumed", *choice.split(), "resume=unbroken/checkpoints/step-000002")
    train("adamw")
    found = [exported_weights(f"{run}/export") for run in ("unbroken", "resumed", "adamw")]
    assert torch.equal(found[0], found[1])
    assert not torch.equal(found[0], found[2])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim._target_=torch.optim.SGD", "takes no betas: remove it with optim.betas=null"),
        ("optim._target_=torch.nn.Linear", "not a concrete subclass of Optimizer"),
        ("+optim.options.speed=2", "remove optim.options.speed"),
        ("optim=custom +optim.options.momentum=-1", "fails a trial step"),
        ("optim.freeze=nothing", "matches nothing"),
        ("optim.freeze=.", "leaves nothing to train"),
        ("optim.freeze=(", "not a regular expression"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(overrides, message):
    with pytest.raises(UserError, match=message):
        train("run", *overrides.split())


@pytest.mark.parametrize(("name", "fits"), [("Adafactor", False), ("RMSprop", True)])
def test_only_an_elementwise_optimizer_may_take_parts_of_weights(name, fits):
    optim = videodit.compose(["optim=custom", f"optim._target_=torch.optim.{name}"]).optim
    with nullcontext() if fits else pytest.raises(UserError, match="use strategy=ddp"):
        check_optimizer(name, optim.build, torch.device("cpu"), sharded=True)


class Gradients(Callback):
    def __init__(self, file):
        self.file = file

    def on_before_optimizer_step(self, trainer, module, optimizer):
        torch.save([p.grad for p in module.parameters()], self.file)


def test_against_torchs_clipping_by_value_and_then_by_norm():
    one_step = [*SMALL, "trainer.max_steps=1"]
    train("free", "optim.max_grad_norm=0", callback(Gradients, file="free.pt"), base=one_step)
    limits = ["optim.max_grad_value=0.002", "optim.max_grad_norm=0.05"]
    train("clipped", *limits, callback(Gradients, file="clipped.pt"), base=one_step)
    expected = [torch.nn.Parameter(grad) for grad in torch.load("free.pt")]
    for parameter in expected:
        parameter.grad = parameter.data
    torch.nn.utils.clip_grad_value_(expected, 0.002)
    assert torch.nn.utils.clip_grad_norm_(expected, 0.05) > 0.05
    torch.testing.assert_close(torch.load("clipped.pt"), [p.grad for p in expected])
    assert series("clipped", "train/grad_norm") == series("free", "train/grad_norm")


def test_8_bit_weights_of_one_size_step_together_as_each_would_alone():
    start, gradients = torch.randn(4, 300), torch.randn(3, 4, 300)
    together, alone = ([torch.nn.Parameter(row.clone()) for row in start] for _ in range(2))
    optimizers = [AdamW8bit(together), *(AdamW8bit([parameter]) for parameter in alone)]
    for rows in gradients:
        for parameter, row in zip(together + alone, [*rows, *rows], strict=True):
            parameter.grad = row
        for optimizer in optimizers:
            optimizer.step()
    assert torch.stack(together).equal(torch.stack(alone))
