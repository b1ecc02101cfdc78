# @package _global_
# Fine-tuning Wan 2.1 VACE 14B. Add data.train, and a precision.
# `videodit plan`: 8 GPUs of 34 GiB with strategy.ulysses=4.
defaults:
  - override /task: vace
  - override /strategy: fsdp

model: {variant: vace-14b}
data: {frames: 81, height: 720, width: 1280, global_batch_size: 8, caption_dropout: 0.1}
