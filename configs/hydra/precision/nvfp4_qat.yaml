_target_: videodit.quant.NVFP4QAT
compute_dtype: auto  # of everything but the FP4 forward: auto, bf16 or fp32
start: ???  # steps to train dense first, or a fraction of the run such as 0.5
include: null  # a regular expression over layer names; null takes every linear in the blocks
kernel: auto  # fused where it runs; `fused` insists on it, and `reference` is plain PyTorch
