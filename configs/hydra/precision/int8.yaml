# INT8 from the first step: the precision to sample in on a GPU without FP4 units.
defaults:
  - int8_qat
  - _self_

start: 0  # steps to train dense first, or a fraction of the run
