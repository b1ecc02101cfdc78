# Random latents and text embeddings, for timing a model.
defaults:
  - clips
  - _self_

synthetic: 16  # how many different samples
buckets:
  auto: false  # its samples have one shape
window: start  # its samples have no other windows
