"""Turning clips into latents and text embeddings, during training or ahead of it."""
