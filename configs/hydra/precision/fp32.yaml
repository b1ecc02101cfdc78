_target_: videodit.quant.Dense
compute_dtype: fp32
start: 0
