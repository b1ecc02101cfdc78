# The small model, trained from scratch to reproduce a clip in a few minutes on a CPU.
model: {layers: 3, heads: 4, head_dim: 48, ffn_dim: 768}
data: {frames: 9, height: 176, width: 176, fps: 16}  # MS-SSIM's five scales need sides of 176
method: {shift: 3.0}
# There are no pretrained weights to start from, so it makes its own first.
precision: {start: 0.6, damping: 5.0, backward: dequantized}
optim: {lr: 2.0e-3, betas: [0.8, 0.95], weight_decay: 0.1, warmup_steps: 50, decay_fraction: 0.4}
trainer: {max_steps: 2400, activation_checkpointing: none}
validation: {every: 300, clips: 4, steps: 16, shift: 3.0, guidance: 1.0}
checkpoint: {every: 300}
