# Fine-tuning real weights at 480p. The variants of Lightricks' own models start from this.
model: {layers: null, heads: null, head_dim: null, audio_head_dim: null}
grid: {model: LTX-2, frames_per_token: 8, pixels_per_token: 32, min_tokens_per_side: 2}
data: {frames: 81, height: 480, width: 832, fps: 24}
task: {first_frame: 0.1, trains: all}
adapter: {rank: 32}
method: {shift: tokens, timesteps: stretched}
precision: {start: 0, damping: 0.0, backward: unquantized}
optim: {lr: 1.0e-5, betas: [0.9, 0.999], weight_decay: 0.0, warmup_steps: 20, decay_fraction: 0.0}
trainer: {max_steps: 1000, activation_checkpointing: auto}
validation: {
  every: 250, clips: 1, loss_clips: 4, steps: 30, last_sigma: 0.1,
  shift: 7.768,  # what `tokens` gives at 4,096, where Lightricks' pipelines fix it
  solver: euler, sigmas: null, guidance: 3.0, guidance_2: null, audio_guidance: null,
  negative_prompt: &flaws "${videodit.constant:diffusers.pipelines.ltx2.utils.DEFAULT_NEGATIVE_PROMPT}",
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
  validation.guidance=???: {validation: {audio_guidance: 7.0}}  # one that the user sets is for both
  model.audio=False: {validation: {audio_guidance: null}}
