defaults:
  - shared/linears
  - _self_

_target_: videodit.quant.NVFP4QAT
start: ???  # steps to train dense first, or a fraction of the run such as 0.5
damping: ???  # each quantized step pulls weights to their codes by this * optim.lr * step / max_steps
kernel: auto  # auto is the fastest that runs
weight_only: false  # W4A16: leave the activations dense
fused_scales: auto  # one global scale for the weights that engines fuse, as --format modelopt needs; auto is on in a run wherever it applies
backward: ???  # the operands that the backward pass uses

activation_scale: dynamic  # dynamic is each sample's own, static is calibrated, and unit is 1
static_start: 0.9  # the step, or fraction of the run, after which static scales are frozen
calibration_steps: 64  # static scales are the largest of this many steps before static_start
