defaults:
  - shared/linears
  - _self_

_target_: videodit.quant.Int8QAT
start: ???  # steps to train dense first, or a fraction of the run such as 0.5
rotate: true  # rotate inputs and weights in groups of 256, which spreads outliers; only this form can be packed
kernel: auto  # auto is the fastest that runs
