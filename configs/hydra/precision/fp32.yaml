_target_: videodit.quant.Dense
compute_dtype: fp32  # with no autocast
start: 0  # a dense run has nothing to delay
