# Any other optimizer: optim=custom optim._target_=torch.optim.SGD +optim.options.momentum=0.9
defaults:
  - adamw
  - _self_

_target_: torch.optim.SGD
betas: null  # left to the optimizer
eps: null  # left to the optimizer
weight_decay: null  # left to the optimizer
