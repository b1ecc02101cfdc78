_target_: torch.optim.AdamW
lr: ???  # the peak learning rate
betas: ???  # null leaves them to the optimizer
eps: 1.0e-8  # null leaves it to the optimizer
weight_decay: ???  # null leaves it to the optimizer
options: {}  # its other arguments, such as +optim.options.amsgrad=true

scale_lr: none  # multiplies lr by the global batch size, or by its root
warmup_steps: ???  # lr rises linearly over these first steps, or this fraction of the run
schedule: plateau  # the rate after the warm-up; plateau holds it until decay_fraction
decay_fraction: ???  # the last share of the run, over which a plateau falls linearly
final_lr_ratio: 0.0  # where a fall ends, as a share of the peak

max_grad_value: 0.0  # each value of the gradient is clipped to this; 0 is off
max_grad_norm: 1.0  # its norm is then clipped to this; 0 is off
freeze: null  # the parameters that do not train: a list of names, or a regular expression

# Train only the low-rank branch, norms, tables and biases of a calibrated model, and none of its
# matrices. auto does so if init_from is calibrated, except for a LoRA or DMD2.
fixed_codes: auto
relative_lr: 1.0e-3  # with fixed codes, in place of lr: the peak rate as a share of each tensor's size
