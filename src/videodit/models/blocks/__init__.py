"""How a transformer block runs: activation checkpointing, compilation and CPU offload."""
