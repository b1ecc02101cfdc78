# A value for every key that the config leaves as ???. Anything on the command line wins.
model: {layers: 3, heads: 4, head_dim: 48}
data: {frames: 9, height: 176, width: 176, fps: 24}
task: {trains: all, first_frame: 0.0}
adapter: {rank: 16}
method: {shift: 3.0, timesteps: uniform}
# There are no pretrained weights to start from, so it trains dense first.
precision: {start: 0.6, damping: 5.0, backward: dequantized}
optim: {lr: 2.0e-3, betas: [0.8, 0.95], weight_decay: 0.1, warmup_steps: 50, decay_fraction: null}
trainer: {max_steps: 2400, activation_checkpointing: none}
validation: {
  every: 300, clips: 4, loss_clips: 4, steps: 16, shift: 3.0, last_sigma: null,
  solver: euler, sigmas: null, guidance: 1.0, guidance_2: null, audio_guidance: null,
}
checkpoint: {every: 300}
when:
  adapter._target_=videodit.lora.LoRA: {precision: {damping: 0.0}}
  optim.schedule=plateau: {optim: {decay_fraction: 0.4}}
