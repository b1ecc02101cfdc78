lr: ???
betas: ???
eps: 1.0e-8
weight_decay: ???
warmup_steps: ???  # the rate rises linearly over these first steps,
decay_fraction: ???  # and falls linearly over this last share of the run; 0 keeps it constant
max_grad_norm: 1.0  # 0 is no clipping
