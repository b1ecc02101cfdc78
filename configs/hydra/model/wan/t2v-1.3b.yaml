like: pretrained
model: {pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers}
data: {frames: 81, height: 480, width: 832, fps: 16}
method: {shift: 3.0}
validation: {steps: 50, shift: 5.0, guidance: 5.0}
