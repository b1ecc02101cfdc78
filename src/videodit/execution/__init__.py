"""How a block runs, with the same result: recomputed, compiled, or with tensors on the host."""
