# The small model, trained from scratch to reproduce a clip in a few minutes on a CPU.
model: {layers: 3, heads: 4, head_dim: 48, ffn_dim: 768, form: t2v, boundary: null}
grid: {model: Wan, frames_per_token: 4, pixels_per_token: 16}
data: {frames: 9, height: 176, width: 176, fps: 16}  # MS-SSIM's five scales need sides of 176
task: {trains: all, first_frame: 0.0}
adapter: {rank: 16}
method: {shift: 3.0, timesteps: uniform}
# There are no pretrained weights to start from, so it makes its own first.
precision: {start: 0.6, damping: 5.0, backward: dequantized}
optim: {lr: 2.0e-3, betas: [0.8, 0.95], weight_decay: 0.1, warmup_steps: 50, decay_fraction: null}
trainer: {max_steps: 2400, activation_checkpointing: none}
validation: {
  every: 300, clips: 4, loss_clips: 4, steps: 16, shift: 3.0, last_sigma: null,
  solver: euler, sigmas: null, guidance: 1.0, guidance_2: null, audio_guidance: null,
}
checkpoint: {every: 300}
when:
  method._target_=videodit.methods.DMD2:
    # Memorised clips are told apart only near pure noise. Without draws there, or with a critic
    # that lags, the student collapses to one of them.
    method: {rollout: simulate, student_every: 5, guidance: 1.0, shift: 40.0, clamp: [0.02, 0.999]}
    optim: {lr: 4.0e-5, betas: [0.0, 0.99], weight_decay: 0.0, warmup_steps: 0}
    roles: {critic: {optim: {lr: 5.0e-4}}}
    trainer: {max_steps: 1500}
  optim.schedule=plateau: {optim: {decay_fraction: 0.4}}
  task._target_=videodit.tasks.ImageToVideo: {model: {form: i2v_clip}}
  task._target_=videodit.tasks.FirstLastFrameToVideo: {model: {form: flf2v_clip}}
  task._target_=videodit.tasks.VACE: {model: {form: vace}}
  adapter._target_=videodit.lora.LoRA: {precision: {damping: 0.0}}
  # Its input and output layers know only the clips that it has learnt, and a LoRA cannot reach them.
  init_from!=null and optim.freeze=null: {adapter: {also_train: '^((vace_)?patch_embedding|proj_out)'}}
