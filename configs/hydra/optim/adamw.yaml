_target_: torch.optim.AdamW
lr: ???
betas: ???  # null leaves any of these three to the optimizer
eps: 1.0e-8
weight_decay: ???
options: {}  # its other arguments, such as +optim.options.amsgrad=true

scale_lr: none  # or multiply it by the global batch size (linear), or by its root (sqrt)
warmup_steps: ???  # the rate rises linearly over these first steps, or this fraction of the run
schedule: plateau  # after that: constant, linear, cosine, or plateau, which holds and then
decay_fraction: ???  # falls linearly over this last share of the run
final_lr_ratio: 0.0  # where a fall ends

max_grad_value: 0.0  # each value is clipped to this, and then the norm; 0 is no clipping
max_grad_norm: 1.0
freeze: null  # a regular expression over parameters' names
