# Any pretrained model with FP4 linears, at its own clip size, shift and rates.
# Add model.variant or model.pretrained, and data.train: clips, or a file of prompts.
all:
  - precision=nvfp4_qat

finetune:
  - optim.lr=2e-6
