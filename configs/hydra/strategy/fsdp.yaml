# Weights, gradients and optimizer state sharded over the devices.
# The sizes multiply to the number of ranks. One of them may be -1, for all that the others leave.
_target_: videodit.parallel.FullySharded

shard: null  # groups of ranks that take samples of their own; null is -1, unless another size is
ulysses: 1  # ranks that split a sample's tokens, and trade them for heads in attention
ring: 1  # ranks that split a sample's tokens, and pass keys round in attention
tensor: 1  # ranks that split each layer's heads and features

prefetch: 1  # how many blocks ahead to gather, in both passes; 0 leaves it to FSDP
cpu_offload: false  # keep the shards in host memory, and step the optimizer there
backend: auto  # nccl on GPUs and gloo on CPUs; gloo on GPUs is slow, but lets ranks share one
