# @package _global_
# FastVideo's recipe for overfitting the distilled LTX-2 on one clip, on four GPUs. Add data.train,
# and precision=bf16 or nvfp4_qat; or run slurm/ltx2_overfit.sh, which does both.
# `videodit plan`: 4 GPUs of 69 GiB.
defaults:
  - override /model: ltx2
  - override /task: t2v
  - override /strategy: fsdp

seed: 42
model: {variant: 19b-distilled, audio: false}
data: {global_batch_size: 4, buckets: {auto: false}, window: start}  # the one clip, as they cut it
method: {guidance: 1.0}  # their loss is the plain one
task: {first_frame: 0.0}
optim: {lr: 5.0e-5, betas: [0.9, 0.999], weight_decay: 0.0, warmup_steps: 0, schedule: constant}
trainer: {max_steps: 300, activation_checkpointing: full}
validation: {every: 50, clips: 1}
checkpoint: {every: 0}  # each would take 180 GB
