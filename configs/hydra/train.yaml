# `???` marks a key whose default depends on the model: see model/wan/nano.yaml and
# model/wan/pretrained.yaml. Intervals count optimizer steps, and 0 turns one off.
defaults:
  - _self_
  - model: wan
  - task: t2v
  - method: flow
  - precision: bf16
  - strategy: single
  - logger: local
  - data: clips
  - optim: adamw
  - callbacks: default
  - experiment: null

seed: 0
resume: auto  # never: refuse a folder that already holds a run

run:
  dir: null  # runs/MODEL-VARIANT-PRECISION-HASH, the hash being of the keys that affect training

trainer:
  max_steps: ???
  accelerator: auto  # cuda if there is one, or cpu
  devices: 1
  num_nodes: 1
  activation_checkpointing: ???  # none, or full: run each block again in the backward pass

validation:
  every: ???  # also at step 0 and at the end
  clips: ???  # how many of data.val, or else of data.train, from the first on
  steps: ???  # Euler steps
  shift: ???
  guidance: ???  # 1 is off
  negative_prompt: ""
  seed: 0

checkpoint:
  every: ???  # also at the end
  keep: 2  # the newest ones; 0 keeps all

log:
  every: 10  # also the first and the last step
  sample_keys: false  # add the names of each logged step's samples to metrics.jsonl
