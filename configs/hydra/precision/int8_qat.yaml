defaults:
  - shared/linears
  - _self_

_target_: videodit.quant.Int8QAT
start: ???  # steps to train dense first, or a fraction of the run such as 0.5
