# @package _global_
# QAT of Wan 2.1 T2V 14B after `videodit quantize`. Add init_from=PACKED data.train=PROMPTS.
# `videodit plan`: 8 GPUs of 55 GiB with strategy.ulysses=4.
defaults:
  - wan_t2v_14b
  - shared/fp4_qat
