# @package _global_
# QAT of Wan 2.1 T2V 1.3B after `videodit quantize`. Add init_from=PACKED data.train=PROMPTS.
# `videodit plan`: 1 GPU of 37 GiB.
defaults:
  - wan_t2v_1_3b
  - shared/fp4_qat
