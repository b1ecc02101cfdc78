# @package _global_
# A LoRA on one card, from a folder of clips and photos as they are: see docs/finetuning.md.
defaults:
  - override /adapter: lora

data: {height: 480, width: 832}  # the area of each bucket
trainer: {max_steps: 2000}
validation: {tiled_decoding: true}
when:
  # What the LoRA learns should come up with its trigger alone. ZeRO-3 cannot run this loss.
  data.trigger!=null and adapter._target_=videodit.lora.LoRA and strategy.stage!=3:
    method: {preservation_weight: 1.0}
