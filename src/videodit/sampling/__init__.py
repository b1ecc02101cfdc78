"""Generating latents from noise."""
