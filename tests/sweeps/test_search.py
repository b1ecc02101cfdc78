import json
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from lightning.pytorch import Callback

import videodit
from tests.support.layouts import free_port
from tests.support.runs import (
    ROOT,
    SMALL,
    callback,
    exit_code,
    listing,
    series,
    signal_at,
    start_in_child,
    train,
)
from videodit import RunError, UserError
from videodit.cli.main import main
from videodit.config.overrides import config_dir_override
from videodit.core.signals import Stopped
from videodit.runs.settings import run_dir
from videodit.sweeps.parse import read_sweep
from videodit.training.preflight import check_optimized_metrics

QUICK = [*SMALL, "trainer.max_steps=2", "callbacks.export=null"]
OPTUNA = [*QUICK, "hydra/sweeper=optuna", "optimized_metric=train/loss", "hydra.sweeper.n_trials=2"]
LR = "optim.lr=interval(1e-4,1e-2)"
VALIDATED = ["validation.every=2", "validation.loss_clips=1", "validation.timesteps=[500]"]
GRID = "hydra/sweeper/sampler=grid"
SIX_DRAWS = ["hydra/sweeper/sampler=random", "hydra.sweeper.n_trials=6"]


def found(folder):
    return yaml.safe_load(Path(folder, "optimization_results.yaml").read_text())


def trials(folder):
    return [json.loads(line) for line in Path(folder, "trials.jsonl").read_text().splitlines()]


def write_experiment(text):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/search.yaml").write_text(f"# @package _global_\n{text}")
    return ["experiment=search"]


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_optuna_prints_and_stores_the_settings_with_the_lowest_metric(capsys):
    assert main(["train", "-m", *OPTUNA, *VALIDATED, "optimized_metric=val/loss", LR]) == 0
    (folder,) = Path("runs").iterdir()
    losses = {run: series(run, "val/loss")[2] for run in folder.glob("trial-*")}
    best = min(losses, key=losses.get).absolute()
    lr = yaml.safe_load((best / "config.yaml").read_text())["optim"]["lr"]
    assert len(set(losses.values())) == 2
    assert found(folder)["best_params"] == {"optim.lr": lr}
    assert found(folder)["best_value"] == min(losses.values())
    row = {"dir": str(best), "varied": [f"optim.lr={lr}"], "val/loss": min(losses.values())}
    assert row in trials(folder)
    line = f"Best val/loss: {row['val/loss']:.6g}, with optim.lr={lr} in {best}"
    assert line in capsys.readouterr().out


@pytest.mark.ci
def test_a_yaml_file_may_choose_the_sweeper_its_space_and_its_direction():
    experiment = write_experiment("""
defaults:
  - override /hydra/sweeper: optuna
  - override /hydra/sweeper/sampler: grid
optimized_metric: train/lr
hydra:
  sweeper:
    direction: maximize
    params:
      optim.lr: choice(0.001,0.002)
      seed: range(5)
""")
    jobs = videodit.sweep([*QUICK, *experiment, "seed=7", "run.dir=s"], config_dir="mine")
    assert sorted(job.varied for job in jobs) == [["optim.lr=0.001"], ["optim.lr=0.002"]]
    assert {videodit.compose(job.overrides).seed for job in jobs} == {7}
    assert found("s")["best_params"] == {"optim.lr": 0.002}


def test_a_yaml_file_may_list_the_values_of_a_plain_sweep(capsys):
    experiment = write_experiment("hydra: {sweeper: {params: {seed: '3,4', optim.lr: '1,2'}}}")
    assert main(["train", "-m", "--config-dir=mine", *experiment, "optim.lr=5", "--cfg=job"]) == 0
    configs = yaml.safe_load_all(capsys.readouterr().out)
    assert [(each["seed"], each["optim"]["lr"]) for each in configs] == [(3, 5), (4, 5)]


@pytest.mark.ci
def test_the_same_command_takes_up_an_interrupted_search_where_it_stopped(capsys):
    # With one random trial, Optuna's later ones depend on the results that it is told.
    search = [*OPTUNA, LR, "trainer.max_steps=4", "hydra.sweeper.n_jobs=1"]
    search += ["hydra.sweeper.sampler.n_startup_trials=1"]
    unbroken = videodit.sweep([*search, "hydra.sweeper.n_trials=3", "run.dir=unbroken"])
    videodit.sweep([*search, "hydra.sweeper.n_trials=1"])
    search += ["hydra.sweeper.n_trials=3"]
    with pytest.raises(Stopped):
        videodit.sweep([*search, signal_at(3, "SIGTERM")])
    assert main(["train", "-m", *search, signal_at(3, "SIGINT")]) == 130
    capsys.readouterr()
    jobs = videodit.sweep(search)
    log = capsys.readouterr().out
    assert (log.count("finished earlier"), log.count("resuming from step 3")) == (2, 1)
    assert [series(job.dir) for job in jobs] == [series(job.dir) for job in unbroken]
    (folder,) = Path("runs").iterdir()
    assert found(folder) == found("unbroken")


@pytest.mark.ci
def test_a_rerun_with_another_fixed_setting_is_refused_and_keeps_the_scores():
    videodit.sweep([*OPTUNA, LR, "run.dir=search"])
    scores = Path("search/trials.jsonl").read_text()
    with pytest.raises(UserError, match=r"(?s)optim\.weight_decay.*a run\.dir of its own"):
        videodit.sweep([*OPTUNA, LR, "run.dir=search", "optim.weight_decay=0.3"])
    assert Path("search/trials.jsonl").read_text() == scores


def test_a_study_with_storage_gains_new_trials_each_time():
    storage = ["hydra.sweeper.storage=sqlite:///${hydra.sweep.dir}/study.db"]
    search = [*OPTUNA, LR, *storage, "hydra.sweeper.study_name=lr", "run.dir=s"]
    jobs = [*videodit.sweep(search), *videodit.sweep(search)]
    assert len({job.dir for job in jobs}) == 4
    assert found("s")["best_value"] == min(job.metrics["train/loss"] for job in jobs)
    assert Path("s/study.db").exists()


@pytest.mark.ci
def test_a_diverged_trial_stops_the_search_only_beyond_the_sweepers_failure_rate(capsys):
    search = ["train", "-m", *OPTUNA, *SIX_DRAWS, "trainer.max_steps=6", "optim.lr=1e15,1e-3"]
    search += ["run.dir=s"]
    assert main(search) == 1
    assert "add hydra.sweeper.max_failure_rate=1" in capsys.readouterr().err
    assert main([*search, "hydra.sweeper.max_failure_rate=1"]) == 0
    assert found("s")["best_params"] == {"optim.lr": 0.001}
    assert ["try a lower optim.lr" in row["error"] for row in trials("s") if "error" in row] == [
        True
    ]


@pytest.mark.ci
def test_a_search_in_which_every_trial_fails_says_so():
    diverging = ["trainer.max_steps=6", "optim.lr=interval(1e15,2e15)"]
    with pytest.raises(RunError, match=r"every trial failed.*try a lower optim\.lr"):
        videodit.sweep([*OPTUNA, *diverging, "hydra.sweeper.max_failure_rate=1"])


@pytest.mark.ci
def test_values_that_do_not_go_together_are_a_failed_trial(capsys):
    search = [*OPTUNA, *SIX_DRAWS, "data.frames=5,6", "hydra.sweeper.max_failure_rate=1"]
    (job,) = videodit.sweep(search)
    assert job.varied == ["data.frames=5"]
    assert "counts as failed: data.frames=6" in capsys.readouterr().out


@pytest.mark.ci
def test_several_metrics_give_optuna_a_pareto_front():
    metrics = ["optimized_metric=[train/loss,train/lr]", "run.dir=s"]
    jobs = videodit.sweep([*OPTUNA, LR, *metrics, "hydra.sweeper.direction=[minimize,minimize]"])
    values = [[job.metrics["train/loss"], job.metrics["train/lr"]] for job in jobs]
    front = [solution["values"] for solution in found("s")["solutions"]]
    assert min(values) in front
    assert all(point in values for point in front)


def listed(*batch):
    """The overrides for a plugin other than Optuna's, which launches just these trials."""
    sys.path.append(str(ROOT / "tests/support/plugin"))
    Plugins.instance().register(resolve_name(target := "hydra_plugins.listed.Listed"))
    node = {"_target_": target, "batch": list(batch)}
    ConfigStore.instance().store(group="hydra/sweeper", name="listed", node=node)
    return [*QUICK, "hydra/sweeper=listed"]


def told():
    return json.loads(Path("told.json").read_text())


def test_any_sweeper_plugin_is_told_the_metric_of_each_trial_and_a_repeated_one_runs_once():
    search = listed(["optim.lr=0.5"], ["optim.lr=0.25"], ["optim.lr=0.5"])
    fixed = ["optim.warmup_steps=0", "optim.schedule=constant", "validation.negative_prompt=a, b"]
    jobs = videodit.sweep([*search, *fixed, "optimized_metric=train/lr"])
    assert told() == [0.5, 0.25, 0.5]
    assert [job.varied for job in jobs] == [["optim.lr=0.5"], ["optim.lr=0.25"]]


@pytest.mark.ci
def test_trials_that_differ_in_no_training_key_are_runs_of_their_own():
    search = listed(["validation.timesteps=[100]"], ["validation.timesteps=[900]"])
    videodit.sweep([*search, *VALIDATED[:2], "optimized_metric=val/loss"])
    assert told()[0] != told()[1]


@pytest.mark.ci
def test_a_sweeper_may_search_the_keys_of_a_role():
    search = listed(["roles.critic.optim.lr=0.001"], ["roles.critic.optim.lr=0.002"])
    videodit.sweep([*search, "method=dmd2", "optimized_metric=train/critic/lr"])
    assert told()[1] == pytest.approx(2 * told()[0])


class Reports(Callback):
    def __init__(self, value):
        self.value = float(value)

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        module.context.logger.log(module.step, {"mine/score": self.value})


def test_a_metric_that_a_users_callback_never_logs_ends_the_search_at_its_first_trial():
    search = [*OPTUNA, LR, callback(Reports, value=1), "hydra.sweeper.max_failure_rate=1"]
    with pytest.raises(UserError, match=r"mine/scor was never logged: use one of .*mine/score"):
        videodit.sweep([*search, "optimized_metric=mine/scor", "run.dir=s"])
    assert len(listing("s")) == 1


@pytest.mark.ci
def test_a_metric_that_is_not_finite_fails_its_trial():
    search = [*listed(["seed=1"]), callback(Reports, value="nan"), "optimized_metric=mine/score"]
    with pytest.raises(RunError, match="seed=1: its last mine/score is nan"):
        videodit.sweep(search)


@pytest.mark.ci
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimized_metric=null", "needs a metric to optimize"),
        ("optimized_metric=loss", "is not a metric of this run: use one of train/loss, train/lr"),
        ("optimized_metric=val/loss", r"would not be logged: set validation\.every"),
        ("optimized_metric=val/loss validation.every=2 validation.loss_clips=0", "loss_clips"),
        ("optimized_metric=train/loss,train/lr", "is the same for all trials"),
        ("optimized_metric=[train/loss,train/lr]", "minimize or maximize for each metric"),
        ("hydra.sweeper.direction=down", "minimize or maximize for each metric"),
        ("hydra.sweeper.n_trails=1", r"did you mean hydra\.sweeper\.n_trials"),
        ("hydra.sweeper.max_failure_rate=2", "hydra/sweeper=optuna cannot start"),
        ("hydra/sweeper=ax", "is not installed: install its plugin, or use one of .*optuna"),
        ("hydra/sweeper=basic", "needs a sweeper plugin"),
        ("optim.lrr=interval(1,2)", r"did you mean optim\.lr\?"),
        ("optim.lr=1e-3", "has nothing to search"),
        (f"{GRID} strategy=ddp trainer.num_nodes=2", "would propose different trials"),
        (GRID, "only supports discrete"),
    ],
)
def test_a_mistake_in_a_search_is_found_before_any_trial_trains(overrides, message):
    with pytest.raises(UserError, match=message):
        videodit.sweep([*OPTUNA, LR, *overrides.split()])
    assert not list(Path().glob("runs/*/*"))


def test_a_missing_plugin_says_what_to_install(monkeypatch):
    Plugins.instance()  # which stores the plugins' configs
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["sweeper"], "optuna.yaml")
    with pytest.raises(UserError, match=r"optuna needs a Hydra plugin: .*pip install.*\[optuna\]"):
        videodit.sweep([*OPTUNA, LR])


def test_a_sweeper_without_the_flag_says_what_to_add():
    with pytest.raises(UserError, match="add -m"):
        videodit.compose(["hydra/sweeper=optuna"])


def test_a_yaml_file_may_choose_and_set_up_the_launcher():
    experiment = write_experiment("""
defaults: [override /hydra/launcher: submitit_slurm]
hydra: {launcher: {partition: big, nodes: 2}}
""")
    command = [config_dir_override("mine"), *experiment, "hydra.launcher.nodes=3"]
    launcher = read_sweep(command).launcher
    wanted = {"partition": "big", "nodes": 3, "name": "videodit", "submitit_folder": ""}
    assert launcher.cluster == "slurm"
    assert wanted.items() <= launcher.settings.items()


def test_minimizing_a_score_is_refused(capsys):
    search = [*OPTUNA, LR, *VALIDATED, "optimized_metric=val/psnr"]
    assert main(["train", "-m", *search, "--cfg=job"]) == 2
    assert "use maximize" in capsys.readouterr().err
    assert main(["train", "-m", *search, "hydra.sweeper.direction=maximize", "--cfg=job"]) == 0


def test_every_number_that_a_run_logs_may_be_optimized():
    settings = [*QUICK, *VALIDATED, "precision=nvfp4_qat", "log.quantization_every=1"]
    logged = set(train("run", base=settings).metrics) - {"step"}
    assert {"train/loss", "val/loss/500", "perf/tflops"} <= logged
    check_optimized_metrics(videodit.compose([*settings, f"optimized_metric={sorted(logged)}"]))


def test_the_optimized_metric_is_no_part_of_a_runs_identity():
    assert run_dir(videodit.compose(["optimized_metric=val/loss"])) == run_dir(videodit.compose())


def test_a_single_run_ends_with_its_optimized_metric(capsys):
    train("run", "optimized_metric=[train/loss,val/loss]", base=QUICK)
    log = capsys.readouterr().out
    assert f"train/loss = {series('run')[2]:.6g}" in log
    assert "optimized_metric=val/loss was never logged: use one of train/" in log


@pytest.mark.ci
def test_a_plain_sweep_shows_the_optimized_metric_and_names_its_best_job(capsys):
    jobs = videodit.sweep([*QUICK, *VALIDATED, "optimized_metric=val/loss", "optim.lr=1e-4,1e-2"])
    best = min(jobs, key=lambda job: series(job.dir, "val/loss")[2])
    header, *_, last = capsys.readouterr().out.partition("Sweep\n")[2].splitlines()
    assert header.split()[:3] == ["optim.lr", "step", "val/loss"]
    assert last.startswith("Lowest val/loss")
    assert last.endswith(f"{best.varied[0]} in {best.dir}")


@pytest.mark.ci
def test_submitit_runs_a_searchs_trials_and_gets_no_finished_one_again(monkeypatch):
    search = [text for text in OPTUNA if text != "callbacks.export=null"]
    search += [LR, "hydra/launcher=submitit_local", "run.dir=s"]
    jobs = videodit.sweep(search)
    assert len(list(Path("s/.submitit").rglob("*_result.pkl"))) == 2
    assert found("s")["best_value"] == min(series(job.dir)[2] for job in jobs)
    monkeypatch.setattr("submitit.AutoExecutor", None)
    assert videodit.sweep(search) == jobs


@pytest.mark.ci
def test_the_tasks_of_srun_agree_on_each_trial():
    srun = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    srun |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    search = ["-m", *OPTUNA, LR, "strategy=ddp", "run.dir=s"]
    tasks = [start_in_child(*search, **srun, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"]
    assert [exit_code(task) for task in tasks] == [0, 0]
    assert len(trials("s")) == len(list(Path("s").glob("trial-*"))) == 2
