defaults:
  - shared/linears
  - _self_

_target_: videodit.quant.MXFP4
start: 0  # steps to train dense first, or a fraction of the run
scale_rule: even  # even is Primus's, floor is the MX specification's, and rceil never clips
stochastic_rounding: false  # rounds the output's gradient at random
backward: mxfp4  # fp8 runs both backward products in E5M2
