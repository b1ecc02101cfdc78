"""`VideoModule` and `VideoDataModule` under a stock `lightning.Trainer`."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging

import videodit
from tests.support.lightning import Memory, fit
from tests.support.runs import QAT, SMALL, exported_weights, listing, series
from tests.support.tiers import tiers
from tests.support.videos import write_clips
from videodit.training.callbacks import DiffusersExport

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(srun|Checkpoint directory|dirpath|ckpt_path|max_epochs`)"
)
VALIDATE = ["validation.every=3", "validation.loss_clips=1", "validation.timesteps=[500]"]
RUNS = {
    "static qat": [
        *QAT,
        "precision.activation_scale=static",
        "precision.static_start=2",
        "precision.calibration_steps=2",
    ],
    "dmd2": ["method=dmd2", "method.student_every=2"],
    "lora": ["adapter=lora", "optim=adamw8bit"],
}


def own_fit(*overrides, ckpt_path=None, **options):
    config, logger = videodit.compose([*SMALL, *overrides]), Memory()
    options = {"logger": logger, "log_every_n_steps": 1, "accelerator": "cpu"} | options
    trainer = Trainer(**options)
    trainer.fit(videodit.VideoModule(config), videodit.VideoDataModule(config), ckpt_path=ckpt_path)
    return trainer, logger


def values(logger, key):
    return list(logger.series(key).values())


@pytest.mark.parametrize("kind", tiers(quick=["static qat", "dmd2"], ci=["lora"]))
def test_a_stock_trainer_has_the_losses_of_train_and_resumes_from_its_own_checkpoint(kind):
    settings = [*RUNS[kind], *VALIDATE, "ema.decay=0.5", "data.global_batch_size=2"]
    settings.append(f"data.train={write_clips(Path('clips'), 3)}")
    key = "train/critic/loss" if kind == "dmd2" else "train/loss"
    fit(*settings)

    saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer, logger = own_fit(*settings, callbacks=[saving])
    assert values(logger, key) == list(series("run", key).values())
    assert values(logger, "val/loss") == list(series("run", "val/loss").values())[1:]
    assert (trainer.global_step, trainer.max_steps) == (6, 6)
    assert listing("saved") == ["step=2.ckpt", "step=4.ckpt", "step=6.ckpt"]

    assert torch.load("saved/step=4.ckpt", weights_only=True)["global_step"] == 4
    options = {"callbacks": [DiffusersExport()], "default_root_dir": "resumed"}
    trainer, logger = own_fit(*settings, ckpt_path="saved/step=4.ckpt", **options)
    assert values(logger, key) == list(series("run", key).values())[4:]
    assert exported_weights("resumed/memory/0/export").equal(exported_weights("run/export"))
    assert videodit.load("resumed/memory/0/export").sample("a clip").pixels.shape == (5, 32, 32, 3)


def test_a_shorter_trainer_stops_early_and_a_longer_one_goes_on_from_its_last_checkpoint():
    expected = list(series(fit().dir).values())
    first, logger = own_fit(max_steps=3)
    assert values(logger, "train/loss") == expected[:3]
    _, logger = own_fit(ckpt_path=first.checkpoint_callback.best_model_path, max_steps=6)
    assert values(logger, "train/loss") == expected[3:]


def test_stock_callbacks_monitor_the_validation_loss():
    best = ModelCheckpoint("best", monitor="val/loss")
    settings = [*VALIDATE, "validation.every=2", "optim.lr=0", "trainer.max_steps=20"]
    trainer, _ = own_fit(*settings, callbacks=[best, EarlyStopping("val/loss", patience=2)])
    assert trainer.global_step == 6
    assert best.best_model_score == trainer.callback_metrics["val/loss"]


def test_the_trainers_own_interval_outranks_the_configs():
    class Steps(Callback):
        def on_validation_batch_end(self, trainer, module, outputs, *_):
            found.append(trainer.global_step)
            self.log("mine", outputs["val/loss"])

    found = []
    trainer, _ = own_fit(*VALIDATE, val_check_interval=4, callbacks=[Steps()])
    assert found == [0, 4, 6]
    assert trainer.callback_metrics["mine"] == trainer.callback_metrics["val/loss"]


def test_validate_scores_a_checkpoint_as_training_did():
    trainer, logger = own_fit(*VALIDATE, "trainer.max_steps=3", "ema.decay=0.5")
    config, path = trainer.lightning_module.config, trainer.checkpoint_callback.best_model_path
    (scores,) = Trainer(logger=False, accelerator="cpu", callbacks=[DiffusersExport()]).validate(
        videodit.VideoModule(config), videodit.VideoDataModule(config), ckpt_path=path
    )
    assert [scores["val/loss"]] == values(logger, "val/loss")
    fit("trainer.max_steps=3", "ema.decay=0.5")
    assert exported_weights("export").equal(exported_weights("run/export"))


def test_the_export_replaces_no_folder_of_the_users():
    Path("export").mkdir()
    Path("export/mine.txt").touch()
    with pytest.raises(videodit.UserError, match="is not an export of this run"):
        own_fit(logger=False, callbacks=[DiffusersExport()])
    assert listing("export") == ["mine.txt"]


def test_one_epoch_goes_on_from_a_last_checkpoint_and_says_what_has_changed(capsys):
    first, _ = own_fit(max_steps=3, max_epochs=1)
    path = first.checkpoint_callback.best_model_path
    assert own_fit("seed=1", ckpt_path=path, max_epochs=1)[0].global_step == 6
    assert "other values of seed" in capsys.readouterr().out


def test_a_checkpoint_is_refused_where_a_default_would_change_its_settings():
    first, _ = own_fit("seed=1", max_steps=3)
    path = first.checkpoint_callback.best_model_path
    with pytest.raises(videodit.UserError, match="add seed=1 to go on as it began, or seed=0 to"):
        own_fit(ckpt_path=path)
    assert own_fit("seed=1", ckpt_path=path)[0].global_step == 6


def test_after_step_is_called_once_for_each_step():
    class Counts(videodit.RunCallback):
        def after_step(self, module, metrics, batches):
            found[module.step] = [*found.get(module.step, []), metrics["train/loss"]]

    found = {}
    _, logger = own_fit("trainer.max_steps=2", callbacks=[Counts()])
    assert list(found.values()) == [[loss] for loss in values(logger, "train/loss")]


def test_a_subclass_keeps_the_rates_schedule_whatever_hooks_it_has():
    class Mine(videodit.VideoModule):
        def on_train_batch_end(self, *_):
            pass

        def training_step(self, batch, batch_idx):
            self.log("mine", float(batch_idx))
            return super().training_step(batch, batch_idx)

    config, logger = videodit.compose(SMALL), Memory()
    trainer = Trainer(logger=logger, log_every_n_steps=1, accelerator="cpu")
    trainer.fit(Mine(config), videodit.VideoDataModule(config))
    assert values(logger, "train/lr") == list(series(fit().dir, "train/lr").values())
    assert values(logger, "mine") == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("overrides", "options", "fix"),
    [
        (["strategy=fsdp", "trainer.devices=2"], {}, r"videodit\.train"),
        ([], {"strategy": "ddp", "devices": 1}, r"videodit\.train"),
        ([], {"precision": "bf16-mixed"}, "precision=bf16"),
        ([], {"max_steps": 7}, "trainer.max_steps=7"),
        ([], {"gradient_clip_val": 1}, "optim.max_grad_norm"),
        ([], {"overfit_batches": 1}, "data.repeat_batch"),
        ([], {"callbacks": [WeightAveraging()]}, r"WeightAveraging copies .* set ema\.decay"),
    ],
)
def test_a_trainer_that_cannot_work_is_refused_with_what_to_use(overrides, options, fix):
    # Lightning's launcher of ranks leaves its variables behind.
    with mock.patch.dict(os.environ), pytest.raises(videodit.UserError, match=fix):
        own_fit(*overrides, **options)


def test_a_module_and_data_of_different_configs_are_refused():
    one, other = (videodit.compose([*SMALL, f"seed={seed}"]) for seed in (0, 1))
    with pytest.raises(videodit.UserError, match="different configs"):
        Trainer(accelerator="cpu").fit(videodit.VideoModule(one), videodit.VideoDataModule(other))
