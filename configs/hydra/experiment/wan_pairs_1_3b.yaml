# @package _global_
# Image to image on FlowInOne's tars, with Wan 2.1 T2V 1.3B. Add data.train, and a precision.
# `videodit plan`: 1 GPU of 31 GiB.
defaults:
  - override /task: pairs
  - override /strategy: fsdp

model: {variant: t2v-1.3b}
data: {frames: 1, height: 256, width: 256, global_batch_size: 8}
method: {shift: 1.0, timesteps: logit_normal}
ema: {decay: 0.999}
validation: {clips: 8, shift: 1.0, guidance: 2.0}
