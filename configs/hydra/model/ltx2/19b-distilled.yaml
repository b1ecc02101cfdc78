like: distilled
model: {pretrained: Lightricks/LTX-2/ltx-2-19b-distilled.safetensors}
