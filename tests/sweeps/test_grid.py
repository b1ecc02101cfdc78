from pathlib import Path

import pytest
import yaml

import videodit
from tests.support.runs import SMALL, listing, series, signal_at, train
from videodit import UserError
from videodit.cli.main import main
from videodit.core.signals import Stopped

pytestmark = pytest.mark.ci

GRID = [*SMALL, "trainer.max_steps=4", "precision=bf16,nvfp4_qat", "optim.lr=1e-3,2e-3"]


def test_each_job_has_its_own_resumable_folder_and_a_row_in_the_table(capsys):
    with pytest.raises(Stopped):
        main(["train", "-m", *GRID, signal_at(3, "SIGTERM")])
    assert len(listing("runs")) == 1
    capsys.readouterr()
    assert main(["train", "-m", *GRID]) == 0
    log = capsys.readouterr().out
    assert log.count("resuming from step 3") == 1

    header, *rows = (line.split() for line in log.partition("Sweep\n")[2].splitlines())
    assert header == ["precision", "optim.lr", "step", "train/loss", "folder"]
    assert [row[:3] for row in rows] == [
        [precision, rate, "4"] for precision in ("bf16", "nvfp4_qat") for rate in ("0.001", "0.002")
    ]
    for precision, rate, _, loss, folder in rows:
        assert float(loss) == pytest.approx(series(folder)[4], rel=1e-3)
        alone = train("null", "trainer.max_steps=4", f"precision={precision}", f"optim.lr={rate}")
        assert alone.dir == Path(folder)
    assert capsys.readouterr().out.count("finished earlier") == 4


def test_a_job_that_fails_does_not_stop_the_rest(capsys):
    assert main(["train", "-m", *SMALL, "optim.lr=1e15,1e-3", "run.dir=sweep"]) == 1
    assert Path("sweep/optim.lr-0.001/export").exists()
    assert "failed: step" in capsys.readouterr().out
    with pytest.raises(UserError, match="holds the jobs of a wider sweep"):
        videodit.sweep([*SMALL, "optim.lr=1e-3", "run.dir=sweep"])


def test_folders_never_collide_and_data_paths_never_sweep(capsys):
    def folders(*overrides):
        assert main(["train", "-m", "--cfg=job", *overrides]) == 0
        return [Path(job["run"]["dir"]).name for job in yaml.safe_load_all(capsys.readouterr().out)]

    assert folders("run.dir=a,b", "data.train=x{0,1}.tar, y.tar", "seed=range(2)") == [
        "seed-0",
        "seed-1",
    ]
    assert folders("run.dir=s", "precision=glob(*,exclude=*qat*)")[:2] == [
        "precision-bf16",
        "precision-fp32",
    ]
    assert len(set(folders("data.num_workers=0,1"))) == 2
    assert len(set(folders("run.dir=s", "validation.negative_prompt=choice('a b','a-b')"))) == 2
    assert folders("run.dir=s", "optim.betas=[0.8,0.9],[0.7,0.9]", "seed=1,2", "seed=3") == [
        "optim.betas-0.8-0.9",
        "optim.betas-0.7-0.9",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.frames=5,6", r"data\.frames=6: data\.frames=6 does not fit"),
        ("optim.lr=interval(0,1)", "no list of values"),
        ("seed=1,2 optim.lrr=1", r"seed=1: optim\.lrr is not a setting: did you mean optim\.lr"),
        ("hydra/launcher=ray", "is not supported"),
        ("hydra.launcher.partition=gpu", "needs a launcher"),
        ("hydra.sweep.dir=x", r"run\.dir sets the folder"),
        ("hydra/launcher=submitit_slurm hydra.launcher.partiton=x", "partiton is not a setting"),
    ],
)
def test_a_mistake_in_any_job_is_found_before_the_first_starts(overrides, message):
    with pytest.raises(UserError, match=message):
        videodit.sweep([*SMALL, *overrides.split()])
    assert not Path("runs").exists()


@pytest.mark.parametrize("override", ["seed=1,2", "hydra/launcher=submitit_slurm"])
def test_sweep_syntax_without_the_flag_says_what_to_add(override):
    with pytest.raises(UserError, match="add -m"):
        videodit.compose([override])


@pytest.mark.ci
def test_a_sweep_runs_through_submitit_locally():
    good, bad = videodit.sweep([*SMALL, "hydra/launcher=submitit_local", "optim.lr=1e-3,1e15"])
    assert (good.step, good.error, good.metrics["train/loss"]) == (6, None, series(good.dir)[6])
    assert "try a lower optim.lr" in Path(bad.error.partition("see ")[2]).read_text()
