# Several groups of devices, each of which shards a whole copy as fsdp does.
defaults:
  - fsdp
  - _self_

_target_: videodit.parallel.HybridSharded
replicate: null  # how many copies; null is one for each node, or -1 if all other sizes are given
