# @package _global_
# A LoRA for Wan 2.1 T2V 14B, from a raw folder. Add data.train and data.trigger.
# `videodit plan`: 1 GPU of 19 GiB.
defaults:
  - shared/lora_on_a_folder
  - _self_

model: {variant: t2v-14b}
trainer: {offload_weights: blocks, activation_checkpointing: offload}
