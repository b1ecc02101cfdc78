# @package _global_
# Fine-tuning Wan 2.2 T2V A14B. Add data.train, and a precision.
# `videodit plan`: 16 GPUs of 48 GiB with strategy.ulysses=4.
defaults:
  - override /task: t2v
  - override /strategy: fsdp

model: {variant: t2v-a14b}
data: {frames: 81, height: 720, width: 1280, global_batch_size: 8, caption_dropout: 0.1}
