# @package _global_
# QAT from a calibrated model, taught by the pretrained one: see docs/quantize.md.
defaults:
  - override /precision: nvfp4_qat

method: {teacher_weight: 1.0}
roles: {teacher: {init_from: model}}
# The codes stay fixed, and the rest trains at optim.relative_lr. lr is for optim.fixed_codes=false.
optim: {lr: 2.0e-6, warmup_steps: 0.05, decay_fraction: 0.5}
validation: {every: 100}  # only a step that is measured can be exported
trainer: {max_steps: 400}
