"""What a Lightning user expects of callbacks, hooks and `self.log`, under `videodit.train`."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file

import videodit
from tests.support.layouts import layouts
from tests.support.lightning import Hooks, Memory, StopAt, fit
from tests.support.runs import SMALL, callback, exported_weights, listing, rows, series, signal_at
from videodit import UserError

VALIDATE = ["validation.every=2", "validation.loss_clips=1", "validation.timesteps=[500]"]
DMD2 = ["method=dmd2", "method.student_every=2"]
EVERY_STRATEGY = [
    pytest.param([], id="single"),
    *layouts(ci="fsdp zero3", long="ddp zero2 tensor ulysses hsdp"),
]


class Counting(Callback):
    """Logs, keeps state, notes what it sees, and has the last rank alone stop the run at step 5."""

    def __init__(self):
        self.total, self.seen = torch.zeros(()), Counter()

    def on_before_backward(self, trainer, module, loss):
        self.seen["before backward"] += 1

    def on_after_backward(self, trainer, module):
        self.seen["after backward"] += 1

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen["optimizer"] += 1

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.seen["zero grad"] += 1

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.total += trainer.global_step
        self.log("mine/total", self.total)
        self.log("mine/rank", float(trainer.global_rank), sync_dist=True)
        loss = trainer.callback_metrics["train/loss"]
        module.log_dict({"mine/loss": loss, "mine/last": float(trainer.max_steps)})
        self.log("mine/index", float(index))
        if trainer.global_step == 5 and trainer.global_rank == trainer.world_size - 1:
            trainer.should_stop = True

    def on_validation_epoch_end(self, trainer, module):
        self.log("mine/score", trainer.callback_metrics["val/loss"], sync_dist=True)

    def on_train_end(self, trainer, module):
        Path(f"seen-{trainer.global_rank}.json").write_text(json.dumps(self.seen))

    def state_dict(self):
        return {"total": self.total, "seen": self.seen}

    def load_state_dict(self, state):
        self.total, self.seen = state["total"], state["seen"]


@pytest.mark.parametrize("layout", EVERY_STRATEGY)
def test_a_callback_logs_keeps_its_state_and_stops_the_run_under_every_strategy(layout):
    config = videodit.compose([*SMALL, *VALIDATE, *layout, "data.global_batch_size=4"])
    settings = [*VALIDATE, *layout, "data.global_batch_size=4"]
    monitors = [stock.LearningRateMonitor(), stock.Timer("00:01:00:00")]
    monitors.append(stock.EarlyStopping("val/loss", patience=9))
    with pytest.raises(SystemExit):
        fit(*settings, signal_at(3, "SIGTERM"), callbacks=[Counting(), *monitors])
    result = fit(*settings, callbacks=[Counting(), *monitors], logger=CSVLogger("csv"))

    assert series("run", "mine/total") == {1: 1, 2: 3, 3: 6, 4: 10, 5: 15}
    assert series("run", "mine/index") == {step: step - 1 for step in range(1, 6)}
    assert series("run", "mine/loss") == series("run")
    assert series("run", "mine/score") == series("run", "val/loss")
    assert list(series("run", "mine/score")) == [0, 2, 4, 5]
    assert result.metrics["mine/last"] == 6
    ranks = config.trainer.devices
    assert result.metrics["mine/rank"] == (ranks - 1) / 2
    passes = 5 * config.micro_batches
    expected = {"before backward": passes, "after backward": passes, "optimizer": 5, "zero grad": 5}
    assert json.loads(Path(f"seen-{ranks - 1}.json").read_text()) == expected
    assert "mine/total" in Path("csv/lightning_logs/version_0/metrics.csv").read_text()
    assert listing("csv/lightning_logs") == ["version_0"]
    assert (result.step, listing("run/checkpoints")[-1]) == (5, "step-000005")
    assert json.loads(Path("run/export/videodit.json").read_text())["step"] == 5


def test_hooks_fire_in_the_order_of_a_stock_trainer_on_a_plain_module():
    class Plain(LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.layer = False, torch.nn.Linear(1, 1)

        def training_step(self, batch):
            self.manual_backward(self.layer(batch).sum())
            self.optimizers().step()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    ours, theirs = Hooks(), Hooks()
    fit(*VALIDATE, "trainer.max_steps=4", "checkpoint.every=0", callbacks=ours)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=1, val_check_interval=2, callbacks=theirs, devices=1, **quiet)
    trainer.fit(Plain(), torch.ones(4, 1), torch.ones(1, 1))
    assert ours.calls == theirs.calls


@pytest.mark.parametrize("validation", [[], VALIDATE], ids=["alone", "with validation"])
def test_self_log_reaches_the_file_and_the_logger_at_the_logged_steps(validation):
    class Logs(videodit.RunCallback):
        def after_step(self, module, metrics, batches):
            self.log("every", float(module.step))
            self.log("mean", float(module.step), on_step=False, on_epoch=True)
            self.log("hidden", 1.0, logger=False)
            if module.step == 3:
                self.log("once", 7.0)

    logger = Memory()
    fit(*validation, "log.every=2", "trainer.max_steps=5", callbacks=Logs(), logger=logger)
    assert not series("run", "epoch") and not logger.series("epoch")
    expected = {"every": {1: 1, 2: 2, 4: 4, 5: 5}, "once": {4: 7}, "mean": {5: 3}, "hidden": {}}
    for key, values in (expected | {"train/loss": series("run")}).items():
        assert series("run", key) == logger.series(key) == values
    assert logger.hyperparameters["trainer"]["max_steps"] == 5
    assert logger.statuses == ["success"]


def test_a_callback_that_follows_log_every_n_steps_acts_at_the_logged_steps():
    class Follows(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step % trainer.log_every_n_steps == 0:
                found.append(trainer.global_step)

    found = []
    fit("log.every=3", "trainer.max_steps=5", callbacks=[Follows(), stock.LearningRateMonitor()])
    assert found == list(series("run")) == list(series("run", "lr-AdamW")) == [1, 3, 5]


def test_the_given_logger_is_the_trainers_own():
    class Looks(Callback):
        def on_train_start(self, trainer, module):
            found.append(trainer.logger)
            assert isinstance(trainer.logger, Memory) and "log_metrics" not in vars(logger)

    found, logger = [], Memory()
    fit("trainer.max_steps=1", "logger=csv", callbacks=Looks(), logger=logger)
    assert found == [logger]
    assert "train/loss" in Path("run/lightning_logs/version_0/metrics.csv").read_text()


def test_global_step_counts_steps_and_not_optimizers():
    class Steps(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            found.append(trainer.global_step)

    found = []
    fit(*DMD2, "trainer.max_steps=4", callbacks=Steps())
    assert found == [1, 2, 3, 4]


def test_a_resumed_run_has_its_last_scores_in_callback_metrics():
    class Looks(Callback):
        def on_train_start(self, trainer, module):
            found.update(trainer.callback_metrics, step=trainer.global_step)

    found, first = {}, fit(*VALIDATE, "trainer.max_steps=2")
    fit(*VALIDATE, "trainer.max_steps=3", callbacks=Looks())
    for key in ("step", "train/loss", "val/loss", "val/ms_ssim"):
        assert found[key] == first.metrics[key]


def test_the_checkpoint_hooks_carry_a_callbacks_own_keys():
    class Notes(Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["note"] = f"saved at {checkpoint['global_step']}"

        def on_load_checkpoint(self, trainer, module, checkpoint):
            found.append(checkpoint["note"])

    found = []
    fit("trainer.max_steps=2", "checkpoint.asynchronous=true", callbacks=Notes())
    fit("trainer.max_steps=3", callbacks=Notes())
    assert found == ["saved at 2"]
    assert load_file("run/checkpoints/step-000002/callbacks.safetensors")


def test_after_step_follows_the_save_unless_its_callback_has_state():
    class Sees(videodit.RunCallback):
        def after_step(self, module, metrics, batches):
            saved = Path(f"run/checkpoints/step-{module.step:06d}").exists()
            found.append((saved, "val/loss" in module.context.logger.numbers_at(module.step)))

    class Counts(videodit.RunCallback):
        steps = 0

        def after_step(self, module, metrics, batches):
            self.steps += 1

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    found = []
    fit(*VALIDATE, "trainer.max_steps=2", callbacks=[Sees(), Counts()])
    assert found == [(False, False), (True, True)]
    with pytest.raises(SystemExit):  # which cuts that step's validation short
        fit(*VALIDATE, signal_at(4, "SIGTERM"), callbacks=Counts())
    fit(callbacks=(counts := Counts()))
    assert counts.steps == 6


def test_a_value_that_waits_for_a_logged_step_is_written_before_a_requeue():
    class Once(Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2:
                self.log("once", 7.0)

    with pytest.raises(SystemExit):
        fit("log.every=5", signal_at(3, "SIGTERM"), callbacks=Once())
    assert series("run", "once") == {3: 7}


class Unsavable(Callback):
    def __init__(self, from_step):
        self.from_step, self.step = from_step, 0

    def on_train_batch_end(self, trainer, *_):
        self.step = trainer.global_step

    def state_dict(self):
        return {"thing": object() if self.step >= self.from_step else 1}


def test_state_that_would_need_pickle_is_refused_before_the_first_step():
    with pytest.raises(UserError, match=r"Unsavable.state_dict.*cannot be saved without pickle"):
        fit(callbacks=Unsavable(0))
    assert rows("run") == []


def test_state_that_turns_unsavable_later_costs_no_checkpoint(capsys):
    fit("trainer.max_steps=2", callbacks=Unsavable(1))
    assert listing("run/checkpoints") == ["step-000002"]
    assert "leaves out Unsavable" in capsys.readouterr().out


def test_a_stopped_run_has_the_weights_of_its_step_and_stays_finished(capsys):
    settings = ["checkpoint.every=0", "log.every=10"]
    assert fit(*settings, callbacks=StopAt(3)).step == 3
    assert list(series("run")) == [1, 3]
    fit("checkpoint.every=3", "run.dir=whole")
    videodit.load("run")
    saved = load_file("whole/checkpoints/step-000003/student/transformer.safetensors")
    assert exported_weights("run/export").equal(
        torch.cat([saved[k].flatten() for k in sorted(saved)])
    )
    assert fit(*settings, callbacks=StopAt(3)).step == 3
    assert "finished earlier, at step 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "callbacks"),
    [([], []), (["resume=run/checkpoints/step-000003"], [StopAt(3)])],
    ids=["without the callback", "resume"],
)
def test_a_stopped_run_trains_on_as_if_unbroken(change, callbacks):
    fit(callbacks=StopAt(3))
    assert fit(*change, callbacks=callbacks).step == 6
    assert exported_weights("run/export").equal(
        exported_weights(fit("run.dir=whole").dir / "export")
    )


def test_a_run_that_is_stopped_and_preempted_at_once_only_exports_on_its_next_launch():
    with pytest.raises(SystemExit):
        fit(signal_at(3, "SIGTERM"), callbacks=StopAt(3))
    assert not Path("run/export").exists()
    assert fit(signal_at(3, "SIGTERM"), callbacks=StopAt(3)).step == 3
    assert json.loads(Path("run/export/videodit.json").read_text())["step"] == 3


def test_a_launch_with_no_step_left_still_validates_and_calls_the_hooks_of_training():
    with pytest.raises(SystemExit):  # which cuts the last step's validation short
        fit(*VALIDATE, "trainer.max_steps=2", signal_at(2, "SIGTERM"))
    fit(*VALIDATE, "trainer.max_steps=2", callbacks=(hooks := Hooks()))
    watched = ("on_train_start", "on_train_batch_start", "on_validation_end", "on_train_end")
    assert [name for name, _ in hooks.calls if name in watched] == [watched[0], *watched[2:]]
    assert {step for _, step in hooks.calls} == {2}
    assert list(series("run", "val/loss")) == [0, 2]


def test_should_stop_tells_a_stopped_run_from_one_that_ran_to_its_end():
    seen = []
    notes = stock.LambdaCallback(on_train_end=lambda trainer, _: seen.append(trainer.should_stop))
    fit(*VALIDATE, "trainer.max_steps=1", callbacks=[notes])
    fit(*VALIDATE, "trainer.max_steps=3", callbacks=[notes, StopAt(2)])
    assert seen == [False, True]


@pytest.mark.parametrize("change", [{"limit_val_batches": 0}, {"val_check_batch": 100}])
def test_a_callback_that_changes_when_lightning_validates_costs_no_checkpoint(change):
    changes = stock.LambdaCallback(on_train_start=lambda trainer, _: vars(trainer).update(change))
    fit(*VALIDATE, "trainer.max_steps=3", "checkpoint.every=2", callbacks=[changes])
    assert listing("run/checkpoints") == ["step-000002", "step-000003"]


def test_a_stop_that_comes_after_the_save_is_recorded_too():
    class Late(videodit.RunCallback):
        def after_step(self, module, metrics, batches):
            module.trainer.should_stop = module.step == 2

    fit("callbacks.export=null", "validation.every=4", callbacks=Late())
    assert fit("callbacks.export=null", "validation.every=4", callbacks=Late()).step == 2
    assert list(series("run", "val/ms_ssim")) == [0, 2]


@pytest.mark.parametrize("preempted_at", [None, 3, 4])
def test_early_stopping_counts_its_patience_across_a_requeue(preempted_at):
    # Nothing learns, so step 2 sets the best score, and 4 and 6 use up the patience.
    stopping = "{_target_:lightning.pytorch.callbacks.EarlyStopping,monitor:val/loss,patience:2}"
    settings = [*VALIDATE, "optim.lr=0", "trainer.max_steps=20", f"+callbacks.stop={stopping}"]
    if preempted_at:
        with pytest.raises(SystemExit):
            fit(*settings, signal_at(preempted_at, "SIGTERM"))
    assert fit(*settings).step == 6


def test_the_timer_stops_the_run_with_a_checkpoint_and_an_export():
    class Clock(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            timer._offset += 1000

    timer = stock.Timer({"seconds": 2500})
    assert fit(callbacks=[Clock(), timer]).step == 3
    assert "step-000003" in listing("run/checkpoints")
    assert Path("run/export/videodit.json").exists()


def test_the_monitors_log_each_steps_own_rate_and_the_devices_load():
    monitors = [stock.LearningRateMonitor(), stock.DeviceStatsMonitor()]
    with pytest.raises(SystemExit):
        fit(signal_at(3, "SIGTERM"), callbacks=monitors)
    fit(callbacks=monitors)
    assert series("run", "lr-AdamW") == series("run", "train/lr")
    load = series("run", "DeviceStatsMonitor.on_train_batch_end/cpu_percent")
    assert list(load) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("bar", [stock.TQDMProgressBar, stock.RichProgressBar])
def test_lightnings_progress_bar_replaces_ours_and_goes_on_from_the_resumed_step(bar, capsys):
    fit(*VALIDATE, "trainer.max_steps=3", callbacks=bar())
    capsys.readouterr()
    fit(*VALIDATE, "trainer.max_steps=4", callbacks=bar())
    shown = capsys.readouterr().out
    assert "4/4" in shown
    assert "train/loss" in shown
    assert "step 4/4" not in shown


@pytest.mark.parametrize(
    ("refused", "fix"),
    [
        (stock.ModelCheckpoint(), "checkpoint.every"),
        (stock.OnExceptionCheckpoint("."), "checkpoint.every"),
        (stock.GradientAccumulationScheduler({0: 2}), "data.global_batch_size"),
        (stock.StochasticWeightAveraging(0.1), "ema.decay"),
        (stock.WeightAveraging(), "ema.decay"),
        (stock.BatchSizeFinder(), "data.batch_size"),
        (stock.LearningRateFinder(), "optim.lr"),
        (stock.BackboneFinetuning(), "optim.freeze"),
        (stock.EarlyStopping("val/loss"), "validation.every"),
        (stock.Timer(interval="epoch"), "interval=step"),
        ([stock.Timer(), stock.Timer()], "state_key"),
        ([stock.Timer], "objects of Callback"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_the_run_begins(refused, fix):
    with pytest.raises(UserError, match=fix):
        fit(callbacks=refused)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("override", "fix"),
    [
        ("strategy._target_=lightning.pytorch.strategies.DDPStrategy", "strategy=ddp"),
        ("logger._target_=pytorch_lightning.loggers.CSVLogger", "from lightning.pytorch"),
        ("+trainer.accumulate_grad_batches=2", "data.global_batch_size"),
        ("trainer.gradient_clip_val=1", "optim.max_grad_norm"),
        ("+trainer.plugins=[a]", "videodit.VideoModule"),
        (callback(stock.ModelCheckpoint), "checkpoint.every"),
    ],
)
def test_a_setting_of_lightnings_is_refused_with_ours(override, fix):
    with pytest.raises(UserError, match=fix):
        fit(override)


def test_an_object_that_cannot_reach_the_ranks_is_refused():
    class Local(Callback):
        pass

    with pytest.raises(UserError, match="top of a module"):
        fit("strategy=ddp", "trainer.devices=2", callbacks=Local())
