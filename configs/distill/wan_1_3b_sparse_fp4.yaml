# Three steps with sparse attention and FP4 linears, at FastWan's sparsity and with its ramp.
like: wan_1_3b
all:
  - precision=nvfp4_qat
  - model.sparsity=0.8

finetune:
  - model.sparsity_ramp=1350
