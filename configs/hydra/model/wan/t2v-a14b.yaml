like: pretrained
model: {pretrained: Wan-AI/Wan2.2-T2V-A14B-Diffusers}
data: {frames: 81, height: 720, width: 1280, fps: 16}
method: {shift: 12.0}
validation: {steps: 40, shift: 12.0, guidance: 4.0}
when:
  validation.guidance=???: {validation: {guidance_2: 3.0}}  # one that the user sets is for both
