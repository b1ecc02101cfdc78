"""Trainable sparse self-attention: VSA (Zhang et al., 2025), as FastWan's checkpoints have it."""
