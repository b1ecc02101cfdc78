# DeepSpeed's ZeRO. It needs the `deepspeed` extra.
_target_: videodit.parallel.DeepSpeed
stage: 3  # 2 shards the gradients and the optimizer state; 3 the weights too
offload: none  # what stays on the host; all adds stage 3's weights
bucket_size: 50_000_000  # elements in one collective
backend: auto  # nccl on GPUs and gloo on CPUs; gloo on GPUs is slow, but lets ranks share one
