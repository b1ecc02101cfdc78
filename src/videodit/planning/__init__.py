"""`videodit plan`: what a run will need, found by running its code on tensors with no data."""
