like: pretrained
model: {pretrained: Wan-AI/Wan2.2-TI2V-5B-Diffusers}
grid: {pixels_per_token: 32}
data: {frames: 121, height: 704, width: 1280, fps: 24}
method: {shift: 5.0}
validation: {steps: 50, shift: 5.0, guidance: 5.0}
