# AdamW with 2 bytes of state for each parameter.
defaults:
  - adamw
  - _self_

_target_: videodit.optim.AdamW8bit
