# @package precision
# What every precision with quantized linears has.
compute_dtype: auto  # the dtype of all that is not quantized

layers: null  # one of the model's named sets, such as all or ffn; null is its default
include: null  # in place of a set, a regular expression over layer names
exclude: null  # a regular expression for layers to leave dense
first_blocks: 0  # how many of the first blocks stay in edge_precision
last_blocks: 0  # how many of the last ones do
edge_precision: bf16  # those blocks' precision; bf16 means the compute dtype
fp8_layers: null  # a regular expression for layers to put in FP8 instead
