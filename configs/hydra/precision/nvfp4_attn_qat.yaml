defaults:
  - nvfp4_qat
  - attn_qat
  - _self_

_target_: videodit.quant.NVFP4AttentionQAT
