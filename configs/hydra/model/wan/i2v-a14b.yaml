like: pretrained
model: {pretrained: Wan-AI/Wan2.2-I2V-A14B-Diffusers}
data: {frames: 81, height: 720, width: 1280, fps: 16}
method: {shift: 5.0}
validation: {steps: 40, shift: 5.0, guidance: 3.5}
