# The small model with the first frame clean among its tokens, as Wan 2.2 TI2V-5B has it.
like: nano
model: {form: ti2v}
