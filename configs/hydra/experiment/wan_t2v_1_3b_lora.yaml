# @package _global_
# A LoRA for Wan 2.1 T2V 1.3B. Add data.train, and a precision.
# `videodit plan`: 1 GPU of 19 GiB.
defaults:
  - override /task: t2v
  - override /strategy: fsdp
  - override /adapter: lora

model: {variant: t2v-1.3b}
data: {frames: 81, height: 480, width: 832, global_batch_size: 8, caption_dropout: 0.1}
