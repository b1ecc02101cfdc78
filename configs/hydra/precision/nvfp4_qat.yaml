defaults:
  - shared/linears
  - _self_

_target_: videodit.quant.NVFP4QAT
start: ???  # steps to train dense first, or a fraction of the run such as 0.5
damping: ???  # each quantized step pulls weights to their codes by this * optim.lr * step / max_steps
kernel: auto  # the fastest that runs; or insist on flashinfer, fused or reference
weight_only: false  # W4A16: leave the activations dense
fused_scales: auto  # one global scale for the weights that engines fuse, as --format modelopt needs; auto is on in a run wherever it applies
backward: ???  # unquantized or dequantized: the operands that the gradients are taken at

activation_scale: dynamic  # each sample's own; static, which is calibrated; or unit, which is 1
static_start: 0.9  # the step, or fraction of the run, after which static scales are frozen
calibration_steps: 64  # static scales are the largest of this many steps before static_start
