# Fine-tuning real weights at 480p. The variants of Wan's own models start from this.
model: {layers: null, heads: null, head_dim: null, ffn_dim: null, form: t2v, boundary: null}
grid: {model: Wan, frames_per_token: 4, pixels_per_token: 16}
data: {frames: 81, height: 480, width: 832, fps: 16}
task: {trains: branch, first_frame: 0.0}
adapter: {rank: 32}
method: {shift: 3.0, timesteps: uniform}
precision: {start: 0, damping: 0.0, backward: unquantized}
optim: {lr: 1.0e-5, betas: [0.9, 0.999], weight_decay: 0.0, warmup_steps: 20, decay_fraction: 0.0}
trainer: {max_steps: 1000, activation_checkpointing: auto}
validation: {
  every: 250, clips: 1, loss_clips: 4, steps: 30, shift: 5.0, last_sigma: null,
  solver: unipc, sigmas: null, guidance: 5.0, guidance_2: null, audio_guidance: null,
  negative_prompt: &flaws "garish colours, blown-out highlights, washed-out grey, soft focus, smeared
    detail, compression blocks, a frozen picture, a drawing, captions, a watermark, warped faces,
    mangled hands, too many fingers, extra legs, a cluttered crowd behind, motion in reverse",
}
checkpoint: {every: 250}
when:
  method._target_=videodit.methods.DMD2:
    method: {
      rollout: data, student_every: 5, guidance: 3.0, clamp: [0.02, 0.98], negative_prompt: *flaws,
    }
    optim: {lr: 2.0e-6, weight_decay: 0.01, warmup_steps: 0}
    trainer: {max_steps: 2000}
  adapter._target_=videodit.lora.LoRA: {optim: {lr: 1.0e-4}}
  model.from_scratch=True: {optim: {lr: 1.0e-4, warmup_steps: 0.02}, task: {trains: all}}
