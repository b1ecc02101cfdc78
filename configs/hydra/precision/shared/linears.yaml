# @package precision
# What every precision with quantized linears has.
compute_dtype: auto  # of everything that is not quantized: auto, bf16 or fp32

layers: null  # one of the model's named sets, such as all or ffn; null is its default
include: null  # or a regular expression over layer names
exclude: null  # a regular expression for layers to leave dense
first_blocks: 0  # how many blocks at each end to keep
last_blocks: 0
edge_precision: bf16  # in this: bf16 (the compute dtype) or fp8
