# The same with FP4 linears as well, so that the packed export is the model that was trained.
like: wan_1_3b
all:
  - precision=nvfp4_attn_qat
