like: pretrained
model: {pretrained: Lightricks/LTX-2}
