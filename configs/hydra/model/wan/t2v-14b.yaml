like: pretrained
model: {pretrained: Wan-AI/Wan2.1-T2V-14B-Diffusers}
data: {frames: 81, height: 720, width: 1280, fps: 16}
method: {shift: 5.0}
validation: {steps: 50, shift: 5.0, guidance: 5.0}
