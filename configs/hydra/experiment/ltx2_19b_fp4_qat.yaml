# @package _global_
# QAT of LTX-2 19B after `videodit quantize`. Add init_from=PACKED data.train=PROMPTS.
# `videodit plan`: 8 GPUs of 56 GiB.
defaults:
  - shared/fp4_qat
  - override /model: ltx2
  - override /strategy: fsdp

model: {variant: 19b}
data: {global_batch_size: 8, caption_dropout: 0.1}
