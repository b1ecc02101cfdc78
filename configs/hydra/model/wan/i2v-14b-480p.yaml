like: pretrained
model: {pretrained: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers}
data: {frames: 81, height: 480, width: 832, fps: 16}
method: {shift: 3.0}
validation: {steps: 40, shift: 3.0, guidance: 5.0}
