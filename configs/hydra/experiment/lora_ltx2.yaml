# @package _global_
# A LoRA for LTX-2 19B, with any sound, from a raw folder. Add data.train and data.trigger.
# `videodit plan`: 1 GPU of 19 GiB.
defaults:
  - shared/lora_on_a_folder
  - _self_
  - override /model: ltx2

model: {variant: 19b}
data: {offload_text_encoder: true}
trainer: {offload_weights: blocks}
