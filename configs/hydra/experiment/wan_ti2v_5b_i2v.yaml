# @package _global_
# Wan 2.2 TI2V 5B, from a first frame. Add data.train, and a precision.
# `videodit plan`: 4 GPUs of 45 GiB.
defaults:
  - override /task: i2v
  - override /strategy: fsdp

model: {variant: ti2v-5b}
data: {frames: 121, height: 704, width: 1280, global_batch_size: 8, caption_dropout: 0.1}
