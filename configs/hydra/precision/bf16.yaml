_target_: videodit.quant.Dense
compute_dtype: auto  # bf16, or fp32 on hardware without bf16 instructions; master weights are fp32
start: 0  # a dense run has nothing to delay
