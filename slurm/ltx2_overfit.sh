#!/usr/bin/env bash
# Submit FastVideo's LTX-2 overfit twice, in bf16 and with NVFP4 QAT, each on four GPUs of a node.
#
#   slurm/ltx2_overfit.sh [--dry-run] [OVERRIDES...]
#
# Unless data.train is given, it first downloads FastVideo's clip into CLIP_DIR (runs/cats). The
# runs go in RUN_DIR (runs/ltx2-overfit), as bf16/ and nvfp4_qat/. It takes launch.sh's variables.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
clips=${CLIP_DIR:-runs/cats}
data=("data.train=$clips/videos2caption_1_sample.json" "data.root=$clips/video")
for word in "$@"; do
  case $word in
    --dry-run) export DRY_RUN=1 ;;
    -h | --help) sed -n '2,/^set/s/^# \?//p' "${BASH_SOURCE[0]}" && exit ;;
    data.train=*) data=() ;;
    run.dir=* | precision=*) echo "error: $word would be the same for both runs" >&2 && exit 2 ;;
  esac
done
if ((${#data[@]})) && [[ ${DRY_RUN:-0} == 0 ]]; then
  PATH=$here/../.venv/bin:$PATH hf download wlsaidhi/cats-overfit-merged --repo-type dataset --local-dir "$clips"
fi
for precision in bf16 nvfp4_qat; do
  NUM_GPUS=${NUM_GPUS:-4} JOB_NAME=${JOB_NAME:-ltx2}-$precision "$here/launch.sh" 1 \
    experiment=ltx2_overfit "precision=$precision" "run.dir=${RUN_DIR:-runs/ltx2-overfit}/$precision" \
    ${data[@]+"${data[@]}"} "$@"
done
