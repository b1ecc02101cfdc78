_target_: videodit.quant.AttentionQAT
compute_dtype: auto  # the dtype of all that is not quantized
start: ???  # steps to train dense first, or a fraction of the run such as 0.5
attention: qkpv  # qk leaves P and V in the compute dtype
attention_kernel: auto  # triton on a GPU, or else reference, which is tiled PyTorch
