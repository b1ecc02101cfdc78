_target_: videodit.quant.AttentionQAT
compute_dtype: auto  # of everything that is not quantized: auto, bf16 or fp32
start: ???  # steps to train dense first, or a fraction of the run such as 0.5
attention: qkpv  # or qk, which leaves P and V in the compute dtype
attention_kernel: auto  # triton on a GPU, or else reference, which is tiled PyTorch
