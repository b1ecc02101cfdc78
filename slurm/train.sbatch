#!/usr/bin/env bash
# One job, with a task for each rank. launch.sh fills this in. By hand, from the checkout:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 slurm/train.sbatch strategy=hsdp
#
#SBATCH --job-name=videodit
#SBATCH --requeue
#SBATCH --signal=USR1@300
#SBATCH --open-mode=append
set -euo pipefail

if [[ -z ${PYTHON:-} ]]; then
  PYTHON=$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)
fi
export PYTHONUNBUFFERED=1
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
  export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # some versions of srun do not inherit it
fi

# Slurm signals the ranks itself, and they need this shell and srun to stay until they have saved.
# `scancel --batch --signal=USR1` reaches only this shell, so that is passed on.
trap 'scancel --signal=USR1 "$SLURM_JOB_ID.0" || true' USR1
trap : TERM
srun --kill-on-bad-exit=1 "$PYTHON" -m videodit "${VIDEODIT_COMMAND:-train}" "$@" &
step=$!
while true; do
  status=0
  wait "$step" || status=$?
  kill -0 "$step" 2>/dev/null || break
done

# A run that has saved requeues itself. This is for one that was preempted while it started.
if ((status == 143)) && [[ " $* " != *" slurm.requeue=false "* ]]; then
  job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
  if [[ $(scontrol show job "$job") =~ JobState=RUNNING.*Requeue=1.*PreemptTime=[0-9] ]]; then
    scontrol requeue "$job"
  fi
fi
exit "$status"
