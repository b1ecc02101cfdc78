like: pretrained
model: {pretrained: diffusers/LTX-2.3-Diffusers}
