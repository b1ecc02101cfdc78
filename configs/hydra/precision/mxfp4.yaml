defaults:
  - shared/linears
  - _self_

_target_: videodit.quant.MXFP4
start: 0  # steps to train dense first, or a fraction of the run
scale_rule: even  # Primus's; floor is the MX specification's, and rceil never clips
stochastic_rounding: false  # of the output's gradient
backward: mxfp4  # or fp8: both backward products in E5M2
