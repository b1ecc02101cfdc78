"""The scripts in slurm/, and real jobs on a Slurm that these tests start."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import yaml

import videodit
from tests.support import slurm
from tests.support.layouts import LAYOUTS
from tests.support.runs import (
    QAT,
    ROOT,
    SMALL,
    Gate,
    RunsOutOnRankOne,
    callback,
    exported_weights,
    listing,
    series,
    train,
    wait_for,
)
from tests.support.slurm import call
from tests.support.videos import write_clips

AWKWARD = """validation.negative_prompt=it's "dull", $HOME; `grey`  & \\ *"""


def launch(*arguments, **environment):
    command = [ROOT / "slurm/launch.sh", *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def script(*arguments, **environment):
    """The batch script, without the seconds that the check of its command takes."""
    return launch("--dry-run", *arguments, PYTHON="true", **environment).stdout


def test_a_dry_run_prints_a_script_with_the_resources_and_submits_nothing():
    settings = {"PARTITION": "gpu", "NUM_GPUS": "4", "CPUS_PER_TASK": "12", "MEM": "200G"}
    settings |= {"EXCLUDE": "node[1-3]", "TIME": "1-00:00:00", "ACCOUNT": "my lab", "GRACE": "90"}
    lines = script("2", "seed=1", **settings).splitlines()
    options = {line.removeprefix("#SBATCH --") for line in lines}
    assert options >= {
        "nodes=2", "ntasks-per-node=4", "gres=gpu:4", "cpus-per-task=12", "partition=gpu",
        "mem=200G", "exclude=node[1-3]", "time=1-00:00:00", 'account="my lab"', "signal=USR1@90",
        "requeue", "open-mode=append",
    }  # fmt: skip
    assert listing(".") == []


@pytest.mark.parametrize(("given", "added"), [("seed=1", ["strategy=fsdp"]), ("strategy=ddp", [])])
def test_overrides_reach_the_ranks_intact_and_their_status_is_the_jobs(tmp_path, given, added):
    overrides = [given, AWKWARD, "data.train=a b/{0..3}.tar, c\nd", "run.dir="]
    Path("srun").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"; exit 7\n")
    Path("my python").write_text("#!/bin/sh\n")
    Path("srun").chmod(0o755), Path("my python").chmod(0o755)
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    Path("job").write_text(launch("2", *overrides, DRY_RUN="1", PYTHON="my python", **path).stdout)
    done = subprocess.run(["bash", "job"], env=os.environ | path, capture_output=True, text=True)
    counts = ["trainer.num_nodes=2", "trainer.devices=8"]
    expected = ["my python", "-m", "videodit", "train", *counts, *added, *overrides]
    assert (done.stdout.split("\0")[1:-1], done.returncode) == (expected, 7)


@pytest.mark.parametrize(
    ("nodes", "environment", "message"),
    [
        ("seed=1", {}, "number of nodes first"),
        ("1 trainer.devices=4", {}, "not what Slurm would start"),
        ("1", {"TIME": "0-00:05", "GRACE": "300"}, "leaves nothing"),
        ("2 sample run", {}, "sample is one process"),
        ("1 doctor", {}, "not a command that runs as a job"),
        ("1", {"NUM_GPUS": "all"}, "NUM_GPUS=all"),
        ("1", {"PARTITION": "a\necho b"}, "--partition"),
    ],
)
def test_the_launcher_refuses_bad_input(nodes, environment, message):
    done = launch("--dry-run", *nodes.split(), **environment)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize(("limit", "grace"), [("8", 120), ("08:00", 120), ("08:00:00", 300)])
def test_a_short_time_limit_is_not_all_grace(limit, grace):
    assert f"--signal=USR1@{grace}\n" in script("1", TIME=limit)


@pytest.mark.parametrize(("command", "is_warned"), [("encode", True), ("evaluate", False)])
def test_another_command_gets_only_its_own_arguments(command, is_warned):
    text = script("4", command, "a=b", "--out", "c")
    assert f"VIDEODIT_COMMAND={command}\nset -- a=b --out c\n" in text
    assert ("--signal=USR1@" in text) == is_warned


@pytest.mark.ci
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("4 experiment=wan_t2v_14b", "global_batch_size"),
        ("1 encode data.framez=5", "did you mean data.frames"),
        ("1 evaluate no-such-run", "no-such-run is not a run"),
    ],
)
def test_a_dry_run_checks_the_command(words, message):
    done = launch("--dry-run", *words.split(), PYTHON=sys.executable)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as monkeypatch, slurm.cluster(monkeypatch):
        settings = {"NUM_GPUS": "0", "TASKS_PER_NODE": "2", "CPUS_PER_TASK": "1"}
        settings |= {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        yield


def submit(*overrides):
    done = launch("1", *overrides, PARTITION="test", TIME="30", MEM="4G")
    assert done.returncode == 0, done.stderr
    return done.stdout.split()[-1]


def wait_at(step, job):
    wait_for(lambda: Path(f"at-{step}").exists() or not call("squeue", "--noheader", "-j", job))
    assert Path(f"at-{step}").exists(), [log.read_text() for log in Path().rglob("*.log")]


def end_of(job):
    wait_for(lambda: not call("squeue", "--noheader", "-j", job))
    fields = (field.partition("=") for field in call("scontrol", "show", "job", job).split())
    facts = {key: value for key, _, value in fields}
    return facts["JobState"], int(facts["Restarts"])


@pytest.mark.ci
def test_a_qat_job_that_is_preempted_twice_has_the_losses_of_an_unbroken_one(cluster, shared):
    settings = [*shared, *QAT, "checkpoint.every=0", "data.keep_encoded=0", AWKWARD]
    job = submit(*settings, "run.dir=run", "logger=wandb", callback(Gate, steps=[2, 5]))
    train("unbroken", *LAYOUTS["fsdp"], base=settings)
    for step, target in [(2, []), (5, ["--batch"])]:
        wait_at(step, job)
        call("scancel", "--signal=USR1", *target, job)
    assert end_of(job) == ("COMPLETED", 2)

    for key in ("train/loss", "train/lr", "data/keys", "val/ms_ssim"):
        assert series("run", key) == series("unbroken", key)
    assert torch.equal(exported_weights("run/export"), exported_weights("unbroken/export"))
    assert listing("run/checkpoints") == ["step-000002", "step-000005"]
    launches = [path.name for path in Path("run/wandb").glob("offline-run-*")]
    assert [name.rpartition("-")[2] for name in launches] == [Path("run/wandb-id").read_text()] * 3
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["validation"]["negative_prompt"] == AWKWARD.partition("=")[2]
    assert Path(f"runs/slurm/{job}.log").read_text().count("Requeueing job") == 2


@pytest.mark.long
def test_a_distillation_job_goes_through_all_its_stages_despite_preemption(cluster):
    gate = callback(Gate, steps=[4]).replace("+", "+dmd2.")
    job = submit("distill", *SMALL, "validation.clips=1", "run.dir=run", "--seeds=1", gate)
    wait_at(4, job)
    call("scancel", "--signal=USR1", job)
    assert end_of(job) == ("COMPLETED", 1)
    assert listing("run") == ["dmd2", "finetune", "packed", "report", "teacher"]
    assert list(series("run/dmd2", "train/critic/loss")) == [1, 2, 3, 4, 5, 6]


@pytest.mark.long
def test_a_quantizing_job_of_two_ranks_goes_on_after_preemption(cluster):
    run = train("run", "validation.steps=8", "checkpoint.every=0").dir
    job = submit("quantize", str(run), "packed", "--samples=4", "--seeds=0")
    wait_for(lambda: list(Path(".packed.quantizing").glob("*/sample-1.safetensors")))
    call("scancel", "--signal=USR1", job)
    assert end_of(job) == ("COMPLETED", 1)
    assert videodit.load("packed").describe().startswith("20 quantized layers")
    assert not Path(".packed.quantizing").exists()


@pytest.mark.ci
def test_two_ranks_encode(cluster):
    clips = write_clips(Path("clips"), 3)
    assert (
        end_of(submit("encode", *SMALL, f"data.train={clips}", "--out=encoded"))[0] == "COMPLETED"
    )
    assert train("run", "data.train=encoded").step == 6


@pytest.mark.long
def test_a_job_whose_one_rank_runs_out_of_memory_requeues_at_a_lower_level(cluster):
    auto = "trainer.activation_checkpointing=auto"
    job = submit(*SMALL, "run.dir=run", auto, callback(RunsOutOnRankOne))
    assert end_of(job) == ("COMPLETED", 1)
    assert list(series("run")) == [1, 2, 3, 4, 5, 6]
    assert Path("run/.checkpointing-level").read_text() == "2"


def preempt():
    """Have Slurm itself make room for a job that takes the whole node."""
    call("sbatch", "--partition=urgent", "--cpus-per-task=8", "--wrap=true")


@pytest.mark.long
def test_a_job_that_slurm_preempts_while_starting_and_while_training_completes(
    cluster, monkeypatch
):
    monkeypatch.setenv("TASKS_PER_NODE", "1")
    job = submit(*SMALL, "run.dir=run", callback(Gate, steps=[3]))
    wait_for(lambda: f"{job}.0" in call("squeue", "--steps", "--noheader", "--format=%i"))
    preempt()
    wait_at(3, job)
    preempt()
    assert end_of(job) == ("COMPLETED", 2)
    assert series("run") == series(train("unbroken").dir)
    assert "resuming from step 3" in Path(f"runs/slurm/{job}.log").read_text()


@pytest.mark.ci
def test_a_preempted_job_that_must_not_requeue_saves_and_ends(cluster, monkeypatch):
    monkeypatch.setenv("TASKS_PER_NODE", "1")
    job = submit(*SMALL, "run.dir=run", "slurm.requeue=False", callback(Gate, steps=[3]))
    wait_at(3, job)
    preempt()
    assert end_of(job)[1] == 0
    assert listing("run/checkpoints")[-1] == "step-000003"


@pytest.mark.ci
@pytest.mark.parametrize(("inside", "expected"), [("", "None"), ("srun -n2 --overlap", "Launcher")])
def test_an_interactive_shell_is_no_launcher_but_an_srun_from_it_is(cluster, inside, expected):
    Path("detect.py").write_text(
        "from videodit.cluster.placement import Launcher; import os\n"
        "open('found-' + os.environ['SLURM_PROCID'], 'w').write(repr(Launcher.detect()))"
    )
    shell = f'[ "$SLURM_PROCID" = 1 ] || {inside} "$PYTHON" detect.py; true'
    terminal, own = os.openpty()
    command = ["srun", "-n2", "--pty", "bash", "-c", shell]
    subprocess.run(command, stdin=own, stdout=own, stderr=own, check=True, timeout=120)
    os.close(own), os.close(terminal)
    assert Path("found-0").read_text().startswith(expected)


@pytest.mark.long
def test_a_cancelled_job_saves_and_stays_cancelled(cluster):
    job = submit(*SMALL, "run.dir=run", callback(Gate, steps=[3]))
    wait_at(3, job)
    call("scancel", job)
    assert end_of(job) == ("CANCELLED", 0)
    assert listing("run/checkpoints")[-1] == "step-000003"


@pytest.mark.ci
def test_a_mistake_is_found_before_the_job_is_queued(cluster):
    done = launch("1", "optim.lrr=1")
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean optim.lr?" in done.stderr


@pytest.mark.long
def test_a_submitit_sweep_survives_preemption(cluster, shared):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.tasks_per_node=2"]
    launcher += ["hydra.launcher.partition=test", "hydra.launcher.array_parallelism=1"]
    settings = [*shared, "strategy=fsdp", "run.dir=sweep", "precision=bf16,nvfp4_qat"]

    def preempt():
        wait_for(Path("at-3").exists)
        task = call("squeue", "--noheader", "--states=RUNNING", "--format=%i")
        call("scancel", "--signal=USR2", task)

    with ThreadPoolExecutor(1) as thread:
        preempted = thread.submit(preempt)
        jobs = videodit.sweep([*settings, *launcher, callback(Gate, steps=[3])])
        preempted.result()
    assert [(job.step, job.error) for job in jobs] == [(6, None)] * 2
    logs = "".join(log.read_text() for log in Path("sweep/.submitit").rglob("*_0_log.out"))
    assert logs.count("resuming from step 3") == logs.count("Requeueing job") == 1
    train("unbroken", *LAYOUTS["fsdp"], base=shared)
    assert series(jobs[0].dir) == series("unbroken")
