defaults:
  - shared/linears
  - _self_

_target_: videodit.quant.FP8
start: 0  # steps to train dense first, or a fraction of the run
scaling: tensor  # one scale for each tensor, or for each row
kernel: auto  # scaled_mm on a GPU with FP8 units, or else reference, which emulates it
