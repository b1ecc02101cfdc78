# `???` marks a key whose default depends on the model: see the variants in
# model/wan and model/ltx2. Intervals count optimizer steps, and 0 turns one off.
defaults:
  - _self_
  - model: wan
  - task: t2v
  - method: flow
  - precision: bf16
  - adapter: none
  - strategy: single
  - logger: local
  - data: clips
  - optim: adamw
  - callbacks: default
  - experiment: null
  - optional experiment/by_precision@precision: ${experiment}-${precision}

seed: 0  # seeds the weights, the data's order and every draw in training
resume: auto  # auto takes the newest checkpoint, a path names one, and never refuses a used folder
init_from: null  # a run, checkpoint or export whose weights, and nothing else, start a new run
# The metric, such as val/loss, whose last value a Hydra sweeper plugin optimizes; or a list of them.
# Without a plugin it is shown in the run's summary and in a sweep's table.
optimized_metric: null

run:
  # A path, or an s3:// or gs:// URL. null is runs/MODEL-VARIANT-PRECISION-HASH, the hash being of
  # the keys that affect training.
  dir: null

# The other models of method=dmd2, and flow's teacher. Give a section's keys, as in
# roles.critic.optim.lr=8e-6, or a choice, as in roles.critic.precision=nvfp4_qat, or both.
roles:
  teacher:
    init_from: null  # as the run's, or `model` for the model's own weights; null is the student's start
    model: null  # keys of `model`; null is the student's
    precision: null  # a choice or its keys; null is dense
    adapter: null  # only `merge`; null is the student's
  critic:
    init_from: null  # as the teacher's; null is the teacher's weights
    model: null  # keys of `model`; null is the teacher's
    precision: null  # a choice or its keys; null is dense
    adapter: null  # a choice or its keys; null is of the student's kind
    optim: null  # a choice or its keys; null is the student's, and on nano at a higher lr

trainer:
  max_steps: ???  # optimizer steps in the whole run
  epochs: null  # in place of max_steps: how many passes over data.train
  accelerator: auto  # auto takes a GPU if there is one
  devices: auto  # ranks on each node: what torchrun or srun started, or else one for each GPU
  num_nodes: auto  # what torchrun or srun started, or else 1
  max_bad_steps: 2  # how many steps in a row may be skipped as not finite; one more stops the run

  # auto, the fastest that fits; none; full, which runs each block again in the backward pass;
  # attention or matmul, which keep those products; offload, which is full with the blocks' inputs
  # on the host; or custom
  activation_checkpointing: ???
  keep_activations: []  # for custom: attention, matmul, or patterns over a block's layers
  offload_activations: []  # for custom: the same, or `input`, to be kept on the host
  offload_weights: none  # which frozen weights stay on the host

  compile: auto  # compiles each block; auto does so for a long run of a pretrained model on GPUs
  attention: auto  # the attention kernel; auto times them, and takes the fastest
  sparse_attention: auto  # the kernel of model.sparsity; auto is the first that works
  deterministic: false  # only kernels that give the same bits each time
  tf32: null  # whether a GPU's fp32 products and convolutions use TF32; null is only convolutions

validation:
  every: ???  # steps between validations; there is one at step 0 and at the end too
  # The most of a run's work that previews take. The other validations only measure the loss. null
  # samples at each, and is the default for nano or if you set `every`.
  preview_share: ???
  clips: ???  # how many clips are sampled
  every_prompt: ???  # also sample all further prompts of data.val; true unless `clips` is set
  videos: 16  # how many of the clips are written as videos, beside those prompts
  solver: ???  # the solver; renoise is for a few-step model
  steps: ???  # the sampler's steps
  sigmas: ???  # each step's sigma before the shift, such as [1,0.9,0.5]; null spaces them evenly
  shift: ???  # the sampler's shift, as in method.shift
  last_sigma: ???  # stretch the sigmas so that the last step starts here; null leaves them
  guidance: ???  # classifier-free guidance; 1 is off
  guidance_2: ???  # the low-noise expert's guidance; null is the same
  audio_guidance: ???  # the sound's guidance; null is the same as the video's
  guidance_rescale: 0.0  # from 0 to 1: bring the guided velocity back to the unguided one's spread
  negative_prompt: ???  # what guidance steers away from
  cache: none  # cfg skips some negative passes, and sen some whole steps
  tiled_decoding: false  # saves the VAE's memory
  decoding: auto  # auto decodes a large video in bf16, if a corner of it comes out as good
  dense_first_steps: 0  # on how many of the first steps NVFP4 layers do not round their inputs
  dense_last_steps: 0  # the same for the last steps
  paired: true  # where activations are rounded, round guidance's two passes as a pair, in one batch
  seed: 0  # seeds the sampler's noise
  loss_clips: ???  # how many clips val/loss is the mean over; 0 is off
  timesteps: [125, 250, 375, 500, 625, 750, 875]  # where val/loss is measured, as 1000 times the sigma
  # Export the state with the least held-out error, which may be the start. auto does so if init_from
  # is calibrated, except for a LoRA or DMD2.
  keep_best: auto
  # The vision-language model that scores val/prompt_match, as a Hub id or a folder. auto is
  # Qwen/Qwen3-VL-2B-Instruct for a pretrained model, and none for nano. null is none.
  judge: auto
  fid_network: null  # Inception's weights, for val/fid; or DINOv2's folder or id, for val/fd_dinov2
  fid_statistics: null  # an .npz of mu and sigma, as `videodit statistics` writes

checkpoint:
  every: ???  # steps between checkpoints; there is one at the end too
  keep: 2  # how many of the newest stay; 0 keeps all
  # Also keep the best one by this metric. auto is val/loss if clips are held out, and otherwise
  # keeps none, as null does.
  best: auto
  best_is: auto  # which end is best; auto is min for a loss, a Fréchet distance, a time or memory
  optimizer: true  # false makes them a third of the size, but a resume is then not exact
  asynchronous: false  # copy to host memory, and write while training goes on

ema:
  decay: 0.0  # such as 0.999: validate and export a moving average of the weights; 0 is off

slurm:
  requeue: true  # requeue the job after saving on SIGUSR1

log:
  every: 10  # steps between rows; the first and the last step have one too
  sample_keys: false  # add the names of each logged step's samples to metrics.jsonl
  # Also send loggers your own clips and pictures beside the samples, with their captions and names.
  footage: false
  quantization_every: 0  # steps between logs of each layer's rounding error and lost values
  peak_tflops: null  # one device's peak, for perf/mfu; null knows the usual GPUs

profile:
  steps: 0  # how many steps to record in RUN/profile
  skip: 5  # how many of the launch's steps to let pass first
