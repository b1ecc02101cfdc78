like: distilled
model: {pretrained: diffusers/LTX-2.3-Distilled-Diffusers}
