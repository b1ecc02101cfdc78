# @package _global_
# A few small steps through every stage, to try an install, a dataset or a change to the code.
data: {frames: 9, height: 64, width: 64}
trainer: {max_steps: 10}
validation: {every: 5, steps: 2}
checkpoint: {every: 5}
log: {every: 1}
