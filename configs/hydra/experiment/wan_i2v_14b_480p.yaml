# @package _global_
# Fine-tuning Wan 2.1 I2V 14B 480P. Add data.train, and a precision.
# `videodit plan`: 8 GPUs of 60 GiB.
defaults:
  - override /task: i2v
  - override /strategy: fsdp

model: {variant: i2v-14b-480p}
data: {frames: 81, height: 480, width: 832, global_batch_size: 8, caption_dropout: 0.1}
