# @package _global_
# Fine-tuning Wan 2.1 FLF2V 14B 720P. Add data.train, and a precision.
# `videodit plan`: 8 GPUs of 56 GiB with strategy.ulysses=4.
defaults:
  - override /task: flf2v
  - override /strategy: fsdp

model: {variant: flf2v-14b}
data: {frames: 81, height: 720, width: 1280, global_batch_size: 8, caption_dropout: 0.1}
