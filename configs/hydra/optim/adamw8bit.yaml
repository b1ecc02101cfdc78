defaults:
  - adamw
  - _self_

_target_: videodit.optim.AdamW8bit
