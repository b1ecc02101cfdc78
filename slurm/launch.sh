#!/usr/bin/env bash
# Submit one of videodit's commands to Slurm, by default `train`. The same command resumes it.
#
#   slurm/launch.sh [--dry-run] NODES [COMMAND] [ARGUMENTS...]
#   PARTITION=gpu NUM_GPUS=8 slurm/launch.sh 2 strategy=hsdp precision=nvfp4_qat data.train=clips/
#   NUM_GPUS=4 slurm/launch.sh 1 distill --recipe wan_1_3b data.train=clips/
#   slurm/launch.sh 4 encode model.variant=t2v-14b data.train=clips/ --out encoded/
#
# train, distill, quantize, encode and evaluate use every rank. caption, export, sample,
# compare, sensitivity, statistics and pack are one process.
#
# --dry-run, or DRY_RUN=1, checks the command, prints the batch script and submits nothing.
# From the environment:
#
#   NUM_GPUS        GPUs on each node (8 to train, distill or encode, and else 1); 0 is the CPU
#   TASKS_PER_NODE  ranks on each node (NUM_GPUS, or 1 on the CPU)
#   CPUS_PER_TASK   cores for each rank and its data workers (8)
#   PARTITION, ACCOUNT, QOS, TIME, MEM, EXCLUDE   as sbatch takes them (the cluster's defaults)
#   GRACE           seconds before the time limit at which the run saves and requeues
#                   (300, or a quarter of a TIME under 20 minutes)
#   JOB_NAME        (videodit)
#   LOG_DIR         (runs/slurm)
#   PYTHON          (the checkout's .venv, or else python3)
set -euo pipefail

fail() {
  echo "error: $1" >&2
  exit 2
}

# One line of the script's header, if the value is set.
directive() {
  [[ $2 != *[$'\n\r"\\']* ]] || fail "the value for --$1 holds a quote, a backslash or a line break"
  if [[ $2 =~ ^[][A-Za-z0-9_.,:/@%+-]+$ ]]; then
    echo "#SBATCH --$1=$2"
  elif [[ -n $2 ]]; then
    echo "#SBATCH --$1=\"$2\""
  fi
}

# Of a time as Slurm writes it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. 0 if it is none of those.
seconds() {
  [[ $1 =~ ^(([0-9]+)-)?([0-9]+)(:([0-9]+))?(:([0-9]+))?$ ]] || { echo 0 && return; }
  local days=${BASH_REMATCH[2]} a=${BASH_REMATCH[3]} b=${BASH_REMATCH[5]} c=${BASH_REMATCH[7]}
  if [[ -n $days$c ]]; then
    echo $((((10#0$days * 24 + 10#$a) * 60 + 10#0$b) * 60 + 10#0$c))
  else
    echo $((10#$a * 60 + 10#0$b))
  fi
}

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
dry_run=${DRY_RUN:-0}
words=()
for word in "$@"; do
  case $word in
    --dry-run) dry_run=1 ;;
    -h | --help) sed -n '2,/^set/s/^# \?//p' "${BASH_SOURCE[0]}" && exit ;;
    *) words+=("$word") ;;
  esac
done
nodes=${words[0]:-}
[[ $nodes =~ ^[1-9][0-9]*$ ]] || fail "give the number of nodes first: $0 2 strategy=fsdp"
command=train
if [[ ${words[1]:-} =~ ^[a-z]+$ ]]; then
  command=${words[1]} words=("$nodes" "${words[@]:2}")
fi
# How it is checked, whether it is one process, and whether it can go on after the time limit.
before=(--check) after=() alone=0 resumes=1 gpus=1
case $command in
  train | distill) before=() after=(--cfg job) gpus=8 ;;
  quantize) before=() after=(--check --ignore-plan) ;; # the login node is not the one to fit
  encode) gpus=8 ;;
  evaluate) resumes=0 ;;
  caption | export | sample) alone=1 ;;
  compare | sensitivity | statistics) alone=1 resumes=0 ;;
  pack) alone=1 resumes=0 gpus=0 ;;
  *) fail "$command is not a command that runs as a job: see $0 --help" ;;
esac

NUM_GPUS=${NUM_GPUS:-$gpus}
[[ $NUM_GPUS =~ ^(0|[1-9][0-9]*)$ ]] || fail "NUM_GPUS=$NUM_GPUS should be a whole number"
: "${TASKS_PER_NODE:=$((NUM_GPUS ? NUM_GPUS : 1))}" "${CPUS_PER_TASK:=8}"
limit=$(seconds "${TIME:-}")
: "${GRACE:=$((limit > 0 && limit < 1200 ? (limit + 3) / 4 : 300))}"
for name in TASKS_PER_NODE CPUS_PER_TASK GRACE; do
  [[ ${!name} =~ ^[1-9][0-9]*$ ]] || fail "$name=${!name} should be a positive whole number"
done
((!alone || nodes * TASKS_PER_NODE == 1)) || fail "$command is one process: ask for one node and GPU"
((limit == 0 || GRACE < limit)) || fail "GRACE=$GRACE leaves nothing of TIME=$TIME: lower it"
if [[ -z ${PYTHON:-} ]]; then
  PYTHON=$([[ -x $here/../.venv/bin/python ]] && echo "${here%/*}/.venv/bin/python" || echo python3)
fi
logs=${LOG_DIR:-runs/slurm}

# The user's overrides come last, and so win.
overrides=("trainer.num_nodes=$nodes" "trainer.devices=$TASKS_PER_NODE")
((NUM_GPUS)) || overrides+=(trainer.accelerator=cpu)
strategy=$((nodes * TASKS_PER_NODE > 1))
[[ $command == train ]] || strategy=0 # each stage chooses its own
for word in "${words[@]}"; do
  if [[ $word =~ ^trainer\.(devices|num_nodes)=[0-9] && " ${overrides[*]} " != *" $word "* ]]; then
    fail "$word is not what Slurm would start: set it with NODES, NUM_GPUS or TASKS_PER_NODE"
  fi
  experiment=$here/../configs/hydra/experiment/${word#experiment=}.yaml
  if [[ $word == strategy=* ]] || grep -qs '/strategy:' "$experiment"; then strategy=0; fi
done
((strategy == 0)) || overrides+=(strategy=fsdp)
[[ $command == train || $command == distill ]] || overrides=()
overrides+=("${words[@]:1}")

script=$(
  set -e
  echo '#!/usr/bin/env bash'
  directive job-name "${JOB_NAME:-videodit}"
  directive nodes "$nodes"
  directive ntasks-per-node "$TASKS_PER_NODE"
  ((NUM_GPUS == 0)) || directive gres "gpu:$NUM_GPUS"
  directive cpus-per-task "$CPUS_PER_TASK"
  directive partition "${PARTITION:-}"
  directive account "${ACCOUNT:-}"
  directive qos "${QOS:-}"
  directive time "${TIME:-}"
  directive mem "${MEM:-}"
  directive exclude "${EXCLUDE:-}"
  directive output "$logs/%j.log"
  ((!resumes)) || directive signal "USR1@$GRACE"
  grep -E '^#SBATCH --(requeue|open-mode)' "$here/train.sbatch"
  echo
  printf 'PYTHON=%q\n' "$PYTHON"
  echo "VIDEODIT_COMMAND=$command"
  printf 'set --'
  printf ' %q' "${overrides[@]}"
  printf '\n\n'
  sed -n '/^set -/,$p' "$here/train.sbatch"
)

# A mistake is found now, and not after hours in the queue.
"$PYTHON" -m videodit ${before[@]+"${before[@]}"} "$command" "${overrides[@]}" \
  ${after[@]+"${after[@]}"} >/dev/null
if [[ $dry_run != 0 ]]; then
  printf '%s\n' "$script"
  exit
fi
command -v sbatch >/dev/null || fail "there is no sbatch here: run this on a login node"
mkdir -p -- "$logs"
printf '%s\n' "$script" | sbatch
