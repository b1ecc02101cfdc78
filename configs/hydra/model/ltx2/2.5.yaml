like: pretrained
model: {pretrained: Lightricks/LTX-2.5-Diffusers}
