# @package _global_
# Wan 2.2 TI2V 5B, from text. Add data.train, and a precision.
# `videodit plan`: 4 GPUs of 39 GiB.
defaults:
  - override /task: t2v
  - override /strategy: fsdp

model: {variant: ti2v-5b}
data: {frames: 121, height: 704, width: 1280, global_batch_size: 8, caption_dropout: 0.1}
