# A whole copy of the model and the optimizer on every device.
_target_: videodit.parallel.DataParallel
backend: auto  # nccl on GPUs and gloo on CPUs; gloo on GPUs is slow, but lets ranks share one
