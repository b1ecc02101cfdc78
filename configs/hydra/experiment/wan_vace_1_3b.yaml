# @package _global_
# Fine-tuning Wan 2.1 VACE 1.3B. Add data.train, and a precision.
# `videodit plan`: 1 GPU of 28 GiB.
defaults:
  - override /task: vace
  - override /strategy: fsdp

model: {variant: vace-1.3b}
data: {frames: 81, height: 480, width: 832, global_batch_size: 8, caption_dropout: 0.1}
