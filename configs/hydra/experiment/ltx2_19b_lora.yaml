# @package _global_
# A LoRA for LTX-2 19B, with sound if the clips have it. Add data.train, and a precision.
# `videodit plan`: 1 GPU of 57 GiB.
defaults:
  - override /model: ltx2
  - override /adapter: lora
  - override /strategy: fsdp

model: {variant: 19b}
data: {global_batch_size: 8}
trainer: {max_steps: 2000}
