# @package _global_
# A LoRA for both experts of Wan 2.2 T2V A14B, from a raw folder. Add data.train and data.trigger.
# `videodit plan`: 1 GPU of 21 GiB.
defaults:
  - shared/lora_on_a_folder
  - _self_

model: {variant: t2v-a14b}
trainer: {offload_weights: blocks, activation_checkpointing: offload}
