# @package _global_
# A LoRA on one card, from a folder of clips and photos as they are: see docs/finetuning.md.
defaults:
  - override /adapter: lora

data:
  height: 480
  width: 832
  buckets: {auto: true}
  window: all
  keep_encoded: 1000
trainer: {max_steps: 2000}
validation: {every: 250, tiled_decoding: true}
checkpoint: {every: 250}
