# Fine-tuning real weights at 480p. The variants of Wan's own models start from this.
model: {layers: null, heads: null, head_dim: null, ffn_dim: null, form: t2v, boundary: null}
data: {frames: 81, height: 480, width: 832, fps: 16}
task: {trains: branch}
adapter: {rank: 32}
method: {shift: 3.0}
precision: {start: 0, damping: 0.0, backward: unquantized}
optim: {lr: 1.0e-5, betas: [0.9, 0.999], weight_decay: 0.0, warmup_steps: 20, decay_fraction: 0.0}
trainer: {max_steps: 1000, activation_checkpointing: full}
validation: {every: 250, clips: 1, steps: 30, shift: 5.0, guidance: 5.0, guidance_2: null, loss_clips: 4}
checkpoint: {every: 250}
when:
  adapter._target_=videodit.lora.LoRA: {optim: {lr: 1.0e-4}}
  model.from_scratch=True: {optim: {lr: 1.0e-4, warmup_steps: 0.02}, task: {trains: all}}
