# @package _global_
# QAT of Wan 2.2 T2V A14B after `videodit quantize`. Add init_from=PACKED data.train=PROMPTS.
# `videodit plan`: 16 GPUs of 52 GiB with strategy.ulysses=4.
defaults:
  - wan_t2v_a14b
  - shared/fp4_qat
