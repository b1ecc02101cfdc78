like: distilled
model: {pretrained: Lightricks/LTX-2.5-Diffusers}
