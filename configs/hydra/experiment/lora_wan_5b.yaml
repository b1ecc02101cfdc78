# @package _global_
# A LoRA for Wan 2.2 TI2V 5B, from a raw folder. Add data.train and data.trigger.
# `videodit plan`: 1 GPU of 21 GiB.
defaults:
  - shared/lora_on_a_folder
  - _self_

model: {variant: ti2v-5b}
