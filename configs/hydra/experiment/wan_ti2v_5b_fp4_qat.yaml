# @package _global_
# QAT of Wan 2.2 TI2V 5B after `videodit quantize`. Add init_from=PACKED data.train=PROMPTS.
# `videodit plan`: 4 GPUs of 42 GiB.
defaults:
  - wan_ti2v_5b_t2v
  - shared/fp4_qat
