like: pretrained
model: {pretrained: Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers}
data: {frames: 81, height: 720, width: 1280, fps: 16}
method: {shift: 5.0}
validation: {steps: 50, shift: 16.0, guidance: 5.0}
